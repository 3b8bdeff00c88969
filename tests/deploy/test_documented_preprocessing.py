import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kdtool.data.preprocess import Preprocess
from kdtool.deploy.exporters.onnx_graph import InputSpec
from kdtool.models.metadata import ModelMetadata
from kdtool.models.onnx_model import OnnxModel
from kdtool.runtimes.onnx_stats import read_onnx
from tests.support import run_cli, write_third_party_model

PAGE = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
(EXAMPLE,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def write_model(name, preprocess, uint8):
    model = read_onnx(Path(write_third_party_model(name, ["n", 3, *preprocess.size])))
    model.graph.input[0].name = model.graph.node[0].input[0] = "images"
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "cast"
    metadata = ModelMetadata(preprocess=preprocess).with_classes(["blue", "green", "red"])
    return InputSpec(uint8=uint8).write_model(model, metadata, Path(name))


@pytest.mark.parametrize("uint8", [False, True])
@pytest.mark.parametrize(("height", "width", "crop_pct"), [(32, 32, 1.0), (32, 32, 0.875), (24, 40, 0.9)])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_example_matches_kdtool(crop_mode, height, width, crop_pct, uint8, capsys):
    preprocess = Preprocess(height=height, width=width, crop_pct=crop_pct, crop_mode=crop_mode)
    write_model("student.onnx", preprocess, uint8)
    float_model = OnnxModel(write_model("float.onnx", preprocess, uint8=False))
    for shape in [(45, 80), (81, 47), (50, 50), (20, 27)]:
        pixels = np.random.default_rng(0).integers(0, (90, 250, 160), (*shape, 3), np.uint8)
        Image.fromarray(pixels).save("photo.jpg")
        namespace = {}
        exec(EXAMPLE, namespace)
        class_name, confidence = capsys.readouterr().out.split()
        expected_crop = preprocess.crop(Image.open("photo.jpg"))
        np.testing.assert_array_equal(namespace["canvas"], expected_crop)
        assert namespace["logits"] == pytest.approx(float_model(expected_crop[None])[0], abs=1e-4)
        (prediction,) = run_cli("predict", "student.onnx", "photo.jpg", "--json").json["predictions"]
        assert prediction["prediction"] == class_name
        assert prediction["confidence"] == pytest.approx(float(confidence), abs=1e-3)
