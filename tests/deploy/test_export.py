import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from kdtool.data.image_size import ImageSize
from kdtool.deploy.exporters import onnx as exporter
from kdtool.models.loading import load_network
from kdtool.models.source import resolve_model
from tests.support import run_cli


def test_exported_file_is_self_contained_with_metadata(classification_run):
    session = ort.InferenceSession(shutil.copy(classification_run / "student.onnx", "copy.onnx"))
    properties = session.get_modelmeta().custom_metadata_map
    assert json.loads(properties["classes"]) == ["blue", "green", "red"]
    assert json.loads(properties["preprocess"])["height"] == 32
    assert session.run(None, {"images": np.zeros((5, 3, 32, 32), np.float32)})[0].shape == (5, 3)
    assert b"site-packages" not in Path("copy.onnx").read_bytes()


def test_exported_file_matches_run_predictions(classification_run, data):
    tables = []
    for model in (classification_run, classification_run / "student.onnx"):
        result = run_cli("eval", model, "--data", data, "--predictions", "predictions.csv", "--json").json
        assert (result["accuracy"], result["images"]) == (100, 12)
        assert list(result["per_class"]) == ["blue", "green", "red"]
        tables.append(list(csv.DictReader(Path("predictions.csv").read_text().splitlines())))
    assert list(tables[0][0]) == ["path", "label", "prediction", "confidence"]
    for expected, actual in zip(*tables, strict=True):
        assert actual["prediction"] == expected["prediction"] == Path(actual["path"]).parent.name
        assert float(actual["confidence"]) == pytest.approx(float(expected["confidence"]), abs=1e-3)


def test_export_writes_requested_opset_and_evaluates_file(classification_run, data):
    options = ("--opset", 20, "--data", data, "--max-drop", 0, "--json")
    result = run_cli("export", classification_run, "--out", "model.onnx", *options).json
    assert (result["accuracy"], result["drop"]) == (100, 0)
    assert result["bytes"] == Path("model.onnx").stat().st_size
    model = onnx.load("model.onnx")
    assert (model.opset_import[0].version, model.ir_version) == (20, 9)


def test_failed_export_keeps_previous_file(classification_run, data, monkeypatch):
    previous_bytes = Path(shutil.copy(classification_run / "student.onnx", "model.onnx")).read_bytes()
    command = ("export", classification_run, "--out", "model.onnx", "--opset", 20)
    assert run_cli(*command, "--data", data, "--max-drop", -1, "--json", code=3).json["path"] is None
    trace_network = exporter.trace_network

    def trace_with_wrong_bias(network, opset):
        network.model.fc.bias.data += 1
        return trace_network(network, opset)

    monkeypatch.setattr(exporter, "trace_network", trace_with_wrong_bias)
    assert "differ from PyTorch" in run_cli(*command, code=2).stderr
    assert [path.name for path in Path().iterdir() if path.name != "cache"] == ["model.onnx"]
    assert Path("model.onnx").read_bytes() == previous_bytes


def test_prepare_for_export_reparameterizes_copy():
    network = load_network(resolve_model("mobileone_s0"), ImageSize(32, 32), pretrained=False)
    parameter_count = network.parameter_count
    assert exporter.prepare_for_export(network).parameter_count < parameter_count / 2
    assert network.parameter_count == parameter_count


def test_export_rejects_oversized_fixed_batch(models):
    error = run_cli("export", models["cnn"], "--size", 512, "--batch-size", 4096, code=2).stderr
    assert "[4096, 3, 512, 512]" in error
