import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from kdtool.data.evaluation_split import TrainingHistory, load_calibration_split
from kdtool.deploy.quantization import quantizer, schemes
from kdtool.deploy.quantization.validation import QuantizationValidator, get_threshold_violations
from kdtool.models.metadata import ModelMetadata
from kdtool.runtimes.base import TensorSpec
from kdtool.runtimes.registry import load_runtime
from tests.support import COLORS, list_int8_convolutions, run_cli, write_third_party_model


def run_export(model, *options, code=0):
    return run_cli("export", model, "--out", "model.onnx", "--json", *options, code=code).json


def test_int8_calibrates_on_run_data_and_validates_on_held_out_images(classification_run, data):
    result = run_export(classification_run, "--precision", "int8")
    assert result["scheme"] == schemes.STATIC_SCHEME
    assert (result["accuracy"], result["drop"], result["images"]) == (100, 0, 12)
    assert min(result["fp32"]["latency_ms"], result["latency_ms"]) > 0
    assert any("only 12 images" in note for note in result["notes"])
    assert run_cli("eval", "model.onnx", "--data", data, "--json").json["accuracy"] == 100
    model = onnx.load("model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 18)]
    assert model.ir_version == 8
    assert all(list_int8_convolutions("model.onnx"))
    weights = [weight for weight in model.graph.initializer if weight.data_type == onnx.TensorProto.INT8]
    assert max(np.abs(onnx.numpy_helper.to_array(weight)).max() for weight in weights) == 64


def test_int8_skips_failing_schemes_and_keeps_previous_file_if_all_fail(
    classification_run, data, monkeypatch
):
    def set_oversized_ranges(self):
        for name in self.ranges:
            self.ranges[name] = quantizer.TensorData(lowest=np.float32(0), highest=np.float32(1e6))

    monkeypatch.setattr(quantizer.Quantizer, "_adjust_ranges", set_oversized_ranges)
    result = run_export(classification_run, "--precision", "int8", "--data", data)
    assert [attempt["passed"] for attempt in result["tried"]] == [False, False, False, False, True]
    assert (result["scheme"], result["accuracy"]) == ("weights only", 100)
    assert not any(list_int8_convolutions("model.onnx"))
    previous_bytes = Path("model.onnx").read_bytes()
    assert run_export(classification_run, "--precision", "int8", "--max-drop", -1, code=3)["path"] is None
    assert Path("model.onnx").read_bytes() == previous_bytes


def test_int8_without_labels_measures_agreement(classification_run, writable_data):
    result = run_export(classification_run, "--precision", "int8", "--data", writable_data / "val/red")
    assert (result["accuracy"], result["agreement"], result["images"]) == (None, 100, 3)


def test_int8_requires_data(models):
    assert "--data" in run_cli("export", models["cnn"], "--precision", "int8", code=2).stderr


@pytest.mark.parametrize("subdirectory", ["", "train", "train/red"])
def test_calibration_and_held_out_images_are_disjoint(data, subdirectory):
    split = load_calibration_split(data / subdirectory, TrainingHistory(), 6)
    calibration_digests = {sample.digest for sample in split.calibration}
    assert calibration_digests
    assert calibration_digests.isdisjoint(sample.digest for sample in split.samples)
    assert subdirectory or {sample.label for sample in split.calibration} == set(COLORS)


@pytest.mark.parametrize(("outlier_index", "expected_maximum"), [(None, 1), (0, 2), (39, 2)])
def test_first_and_last_image_affect_calibration_range(outlier_index, expected_maximum):
    model = onnx.load(write_third_party_model("model.onnx", ["n", 3, 8, 8]))
    images = [np.full((3, 8, 8), 41 if index == outlier_index else 1, np.float32) for index in range(40)]
    assert quantizer.Quantizer(model, images).ranges["means"].highest.item() == pytest.approx(
        expected_maximum
    )


def test_validator_rejects_low_agreement_at_equal_accuracy(data):
    samples = load_calibration_split(data, TrainingHistory(), 0).samples
    class_names = list(COLORS)

    class FakePredictor:
        metadata = ModelMetadata().with_classes(class_names)

        def __init__(self, error_index):
            predictions = np.array([class_names.index(sample.label) for sample in samples])
            predictions[error_index] += 1
            self.logits = 5 * np.eye(3)[predictions % 3]

        def __call__(self, crops):
            return self.logits

    validator = QuantizationValidator(FakePredictor(error_index=0), samples, class_names)
    metrics = validator.compare_model(FakePredictor(error_index=1), 1)
    assert metrics.drop == 0
    assert get_threshold_violations(metrics, 1)
    assert not get_threshold_violations(validator.compare_model(FakePredictor(error_index=0), 1), 1)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_fixed_batch_uint8_export_matches_run_predictions(classification_run, data, precision):
    run_export(classification_run, "--precision", precision, "--batch-size", 5, "--uint8-input")
    onnx.checker.check_model("model.onnx", full_check=True)
    specs = load_runtime(Path("model.onnx")).get_input_specs()
    assert specs == [TensorSpec("images", np.dtype(np.uint8), (5, 32, 32, 3))]
    assert "Shape" not in {node.op_type for node in onnx.load("model.onnx").graph.node}
    actual_rows, expected_rows = (
        run_cli("predict", model, data / "val", "--json").json["predictions"]
        for model in ("model.onnx", classification_run)
    )
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        assert actual["prediction"] == Path(expected["path"]).parent.name
        assert actual["confidence"] == pytest.approx(expected["confidence"], abs=0.05)


def test_fp16_halves_file_size_without_data(models):
    fp32_bytes = run_export(models["vit"])["bytes"]
    assert run_export(models["vit"], "--precision", "FP16")["bytes"] < 0.6 * fp32_bytes


def test_default_output_name_includes_precision(classification_run):
    run = shutil.copytree(classification_run, "run")
    assert run_cli("export", run, "--precision", "fp16", "--json").json["path"] == "run/student-fp16.onnx"
