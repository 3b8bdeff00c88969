"""The record of a model's training images is exported with it, and export's gates use it."""

import json
import shutil
from pathlib import Path

import pytest

from kdtool.data.dataset import list_images
from kdtool.data.samples import validate_images
from kdtool.data.training_record import encode_training_record, match_training_records
from kdtool.models.onnx_model import OnnxModel
from tests.support import run_cli


@pytest.fixture
def student(classification_run, data):
    """A model directory outside its run, so that only its metadata identifies the training images."""
    directory = Path(shutil.copytree(classification_run / "student", "student"))
    config = json.loads((directory / "config.json").read_text())
    config["kdtool"]["trained_on"] = encode_training_record(validate_images(list_images(data / "train")))
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def run_export(model, *options, code=0):
    return run_cli("export", model, "--out", "model.onnx", "--json", *options, code=code).json


@pytest.mark.parametrize(
    "options",
    [("--embedding",), ("--precision", "fp16", "--uint8-input"), ("--precision", "int8", "--batch-size", 2)],
)
def test_exported_file_contains_training_record(student, data, options):
    run_export(student, *options, *(("--data", data) if "int8" in options else ()))
    expected = json.loads((student / "config.json").read_text())["kdtool"]["trained_on"]
    assert OnnxModel(Path("model.onnx")).metadata.trained_on == expected


@pytest.mark.parametrize("options", [("--max-drop", 1), ("--precision", "int8")])
def test_gate_fails_on_training_images(student, data, options):
    result = run_export(student, "--data", data / "train", *options, code=3)
    assert any("trained on all" in message for message in result["missed"])
    assert not Path("model.onnx").exists()


@pytest.mark.parametrize(
    ("options", "exit_code"), [(("--max-drop", 1), 3), (("--precision", "int8"), 3), ((), 0)]
)
def test_unreadable_validation_image_is_noted_and_fails_gate(student, writable_data, options, exit_code):
    (writable_data / "val/red/0.png").write_text("version https://git-lfs.github.com/spec/v1\n")
    result = run_export(student, "--data", writable_data, *options, code=exit_code)
    assert result["images"] == 11
    assert any("unreadable" in note for note in result["notes"])
    assert Path("model.onnx").exists() == (exit_code == 0)


def test_export_creates_training_record_for_stored_run():
    stored = Path(__file__).parents[1] / "stored/format1"
    run_export(stored / "finished")
    records = [OnnxModel(Path("model.onnx")).metadata.trained_on]
    train, val = (validate_images(list_images(stored / "data" / split)) for split in ("train", "val"))
    assert match_training_records(train, records).all()
    assert not match_training_records(val, records).any()
