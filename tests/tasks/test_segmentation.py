import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchmetrics.functional.classification import multiclass_jaccard_index

from kdtool.tasks.segmentation.metric import SegmentationMetric, count_pixels, predict_mask
from tests.support import COLORS, copy_with_transformed_masks, run_cli


@given(st.integers(0, 1000), st.integers(2, 5))
def test_mean_iou_matches_torchmetrics(seed, predicted_class_count):
    rng = np.random.default_rng(seed)
    predictions = rng.integers(0, predicted_class_count, (3, 4, 5))
    targets = rng.choice([0, 1, 2, 255], (3, 4, 5))
    metric = SegmentationMetric(
        np.stack([count_pixels(*pair, 6) for pair in zip(predictions, targets, strict=True)])
    )
    expected = multiclass_jaccard_index(torch.tensor(predictions), torch.tensor(targets), 6, ignore_index=255)
    assert metric.accuracy == pytest.approx(100 * expected.item(), abs=1e-4)


def test_predict_mask_matches_torch_interpolation():
    logits = torch.randn(1, 4, 5, 5, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(logits, (23, 37), mode="bilinear").argmax(1)[0]
    assert (predict_mask(logits[0].numpy(), (37, 23)) == expected.numpy()).all()


def test_summary_eval_and_predicted_masks_agree(segmentation_run, segmentation_data):
    summary = json.loads((segmentation_run / "summary.json").read_text())
    assert min(summary[role]["accuracy"] for role in ("teacher", "student", "control")) > 50
    for model in (segmentation_run, segmentation_run / "student.onnx"):
        result = run_cli("eval", model, "--data", segmentation_data, "--json").json
        assert result["accuracy"] == pytest.approx(summary["student"]["accuracy"], abs=0.1)

    run_cli("predict", segmentation_run / "student.onnx", segmentation_data / "images/val")
    predictions, targets = (
        torch.from_numpy(np.stack([Image.open(path) for path in sorted(directory.iterdir())])).long()
        for directory in (Path("predictions"), segmentation_data / "masks/val")
    )
    mean_iou = 100 * multiclass_jaccard_index(predictions, targets, 4, ignore_index=255).item()
    pixel_accuracy = 100 * (predictions == targets).sum() / (targets != 255).sum().item()
    assert result["accuracy"] == pytest.approx(mean_iou, abs=1e-4)
    assert result["pixel_accuracy"] == pytest.approx(pixel_accuracy)
    assert list(result["per_class"]) == list(COLORS)


def test_mask_classes_are_matched_by_name(segmentation_run, segmentation_data):
    swapped = copy_with_transformed_masks(
        segmentation_data,
        lambda mask: Image.fromarray(np.where(mask < 2, 1 - mask, mask)),
        "green\nblue\nred",
    )
    expected, result = (
        run_cli("eval", segmentation_run, "--data", path, "--json").json
        for path in (segmentation_data, swapped)
    )
    assert result["per_class"] == expected["per_class"]


def test_eval_rejects_missing_masks_and_cropping(segmentation_run, segmentation_data, data):
    assert "no masks" in run_cli("eval", segmentation_run, "--data", data, code=2).stderr
    outcome = run_cli(
        "eval", segmentation_run, "--data", segmentation_data, "--preprocess", "crop_pct=0.8", code=2
    )
    assert "crop_pct=1.0, got 0.8" in outcome.stderr


def test_predict_replaces_only_its_own_masks(segmentation_run, segmentation_data):
    command = ("predict", segmentation_run / "student.onnx")
    run_cli(*command, segmentation_data / "images/val")
    run_cli(*command, segmentation_data / "images/val")
    assert "replace the input" in run_cli(*command, "predictions", code=2).stderr
    copy = copy_with_transformed_masks(segmentation_data, Image.fromarray)
    assert (
        "did not write" in run_cli(*command, copy / "images/val", "--out", copy / "masks/val", code=2).stderr
    )


def test_overlays_replace_only_their_own_files(segmentation_run, segmentation_data):
    command = (
        "eval",
        segmentation_run / "student.onnx",
        "--data",
        segmentation_data,
        "--overlays",
        "overlays",
    )
    run_cli(*command)
    run_cli(*command)
    paths = list(Path("overlays").iterdir())
    assert [Image.open(path).size for path in paths] == [(3 * 80, 48)] * 5
    Image.new("RGB", (2, 2)).save(paths[0])
    assert "did not write" in run_cli(*command, code=2).stderr
    assert Image.open(paths[0]).size == (2, 2)


def test_int8_export_reports_mean_iou(segmentation_run, segmentation_data):
    result = run_cli("export", segmentation_run, "--precision", "int8", "--out", "model.onnx", "--json").json
    expected = run_cli("eval", "model.onnx", "--data", segmentation_data, "--json").json["accuracy"]
    assert result["accuracy"] == pytest.approx(expected)
    assert result["drop"] <= 1
    assert run_cli("bench", "model.onnx", "--seconds", 0, "--json").json["models"][0]["macs"] > 0
