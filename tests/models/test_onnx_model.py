import numpy as np
import pytest
from onnx import TensorProto

from kdtool.data.image_size import ImageSize
from kdtool.models.onnx_model import load_onnx_model
from kdtool.utils.errors import InputError
from tests.models.onnx_graphs import create_node, save_classifier, save_graph
from tests.support import run_cli, write_third_party_model


@pytest.mark.parametrize("shape", [["n", 3, "h", "w"], [5, 3, 8, 12], [1, 8, 8, 3]])
def test_eval_and_bench_accept_third_party_input_layouts(data, shape):
    model = write_third_party_model("model.onnx", shape)
    assert "--classes" in run_cli("eval", model, "--data", data, code=2).stderr
    command = ("eval", model, "--data", data, "--classes", "classes.txt", "--json")
    assert run_cli(*command).json["accuracy"] == 100
    per_class = run_cli(*command, "--preprocess", "channel_order=BGR").json["per_class"]
    assert per_class == {"blue": 0, "green": 100, "red": 0}
    (latency,) = run_cli("bench", model, "--seconds", 0, "--json").json["models"]
    assert latency["input_shape"][0] == (5 if 5 in shape else 1)


def test_eval_accepts_channels_last_int8_segmentation_model(segmentation_data):
    nodes = [
        create_node("Cast", "images", "rgb", to=TensorProto.FLOAT),
        create_node("MatMul", "rgb weight", "y"),
    ]
    constants = {"weight": np.eye(3, 4, dtype=np.float32)[::-1]}
    path = save_graph(nodes, {"y": TensorProto.FLOAT}, [1, 32, 32, 3], constants, input_type=TensorProto.INT8)
    assert run_cli("eval", path, "--data", segmentation_data, "--json").json["accuracy"] > 90


@pytest.mark.parametrize("shape", [[1, 3, 50_000, 50_000], [1_000_000, 3, 224, 224]])
@pytest.mark.parametrize("command", ["eval", "predict", "bench"])
def test_oversized_input_is_rejected(data, command, shape):
    arguments = {"eval": ["--data", data], "predict": [data / "val"], "bench": []}[command]
    error = run_cli(command, save_classifier(input_shape=shape), *arguments, code=2).stderr
    assert str(max(shape)) in error
    assert "the limit is" in error


@pytest.mark.parametrize("shape", [[2, 3, 1024, 2048], [64, 3, 224, 224]])
def test_large_ordinary_input_is_accepted(shape):
    model = load_onnx_model(save_classifier(input_shape=shape))
    assert model(np.zeros((3, *shape[2:], 3), np.uint8)).shape == (3, 3)


def test_size_cannot_change_fixed_input():
    with pytest.raises(InputError, match="fixed height of 8, got 16"):
        load_onnx_model(save_classifier(), ImageSize(16, 16))
