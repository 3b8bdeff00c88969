"""Helper functions that several test modules share."""

import json
import shutil
import signal
import socket
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from typer.testing import CliRunner

from kdtool.cli import app
from kdtool.config import DataConfig
from kdtool.data.dataset import load_dataset
from kdtool.train.optimizers import Optimizers

COLORS = {"blue": (40, 60, 200), "green": (40, 190, 70), "red": (210, 50, 40)}


def write_images(directory, color, count, seed):
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng([seed, *color])
    for index in range(count):
        pixels = np.clip(rng.normal(color, 25, (40, 52, 3)), 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")


@dataclass
class CommandOutput:
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def run_cli(*arguments, code=0):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return CommandOutput(result.stdout, result.stderr)


SHORT_RUN_ARGUMENTS = (
    "--epochs",
    2,
    "--size",
    32,
    "--set",
    "train.min_steps=0",
    "--set",
    "train.batch_size=8",
)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def interrupt_at_step(monkeypatch, stop_step):
    """Raise SIGINT in this process the first time that training reaches `stop_step`."""
    update_schedule, pending = Optimizers.update_schedule, [True]

    def update_and_interrupt(self, step):
        update_schedule(self, step)
        if step == stop_step and pending:
            pending.clear()
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Optimizers, "update_schedule", update_and_interrupt)


def load_test_dataset(path, **settings):
    return load_dataset(DataConfig(path=path, **settings))


def write_third_party_model(name, shape, weights=None):
    """Write an ONNX model without kdtool metadata: channel means times `weights`, by default in BGR order."""
    weights = np.eye(3, dtype=np.float32)[::-1] if weights is None else weights
    nodes = [
        helper.make_node("Cast", ["pixels"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node(
            "ReduceMean", ["floats"], ["means"], axes=[1, 2] if shape[3] == 3 else [2, 3], keepdims=0
        ),
        helper.make_node("MatMul", ["means", "weights"], ["scores"]),
    ]
    pixels = helper.make_tensor_value_info(
        "pixels", TensorProto.UINT8 if shape[3] == 3 else TensorProto.FLOAT, shape
    )
    scores = helper.make_tensor_value_info("scores", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "g", [pixels], [scores], [numpy_helper.from_array(weights, "weights")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7), name)
    Path("classes.txt").write_text("blue\r\ngreen\r\nred\r\n\r\n")
    return name


def read_student_weights(run):
    return Path(run, "student/model.safetensors").read_bytes()


def list_int8_convolutions(file):
    """For each convolution, return whether both its input and its weight are outputs of DequantizeLinear."""
    nodes = onnx.load(file).graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    return [set(node.input[:2]) <= dequantized for node in nodes if node.op_type == "Conv"]


CLASS_COLORS = np.array(list(COLORS.values()), np.uint8)


def copy_with_transformed_masks(segmentation_data, transform_mask, classes=None):
    """Copy the dataset `scenes`, and replace each mask by the image `transform_mask(mask)`."""
    dataset_copy = Path(shutil.copytree(segmentation_data, "own"))
    for file in dataset_copy.glob("masks/*/*"):
        transform_mask(np.array(Image.open(file))).save(file)
    if classes:
        (dataset_copy / "classes.txt").write_text(classes)
    return dataset_copy
