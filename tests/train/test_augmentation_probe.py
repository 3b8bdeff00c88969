"""The default augmentation keeps labels that a flip or a crop would destroy."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from kdtool.train.augmentation_probe import loses_recall, separates_classes
from kdtool.train.ridge_probe import compute_loo_scores
from tests.support import interrupt_at_step, run_cli

# Pools to a 2x2 grid, so that positions and small spots reach the embedding.
MODEL_SOURCE = """
import torch
from torch import nn
def build():
    torch.manual_seed(0)
    features = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.AdaptiveMaxPool2d({grid})
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(16 * {grid} ** 2, 7))
"""


def write_frames(draw, classes):
    """Write 16:9 gray frames. `draw(pixels, name, rng)` adds what shows the class."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 40), ("val", 20)):
        for name in classes:
            Path("frames", split, name).mkdir(parents=True)
            for index in range(count):
                pixels = rng.integers(90, 130, (36, 64, 3), np.uint8)
                draw(pixels, name, rng)
                Image.fromarray(pixels).save(f"frames/{split}/{name}/{index}.png")


def draw_defect(pixels, name, rng):
    row, column = rng.integers(32), rng.integers(58)
    if name == "defect":
        pixels[row : row + 4, column : column + 6] = 255


def draw_direction(pixels, name, _):
    pixels[{"left": np.s_[10:26, :32], "right": np.s_[10:26, 32:], "up": np.s_[:18, 24:40]}[name]] = 255


def distill_frames(distill, grid, *arguments, code=0):
    Path(f"grid{grid}_model.py").write_text(MODEL_SOURCE.format(grid=grid))
    model = f"grid{grid}_model:build"
    models = ("--teacher", model, "--teacher-size", 32, "--student", model)
    schedule = ("--epochs", 12, "--set", "train.learning_rate=0.01")
    return distill(*models, *schedule, "--data", "frames", *arguments, code=code)


def read_views():
    return yaml.safe_load(Path("run/recipe.yaml").read_text())["views"]


def test_direction_classes_are_not_flipped(distill):
    write_frames(draw_direction, ["left", "right", "up"])
    summary = distill_frames(distill, 2, "--no-export").json
    assert read_views()["flip"] is False
    assert summary["teacher"]["accuracy"] == summary["student"]["accuracy"] == 100


@pytest.mark.parametrize(
    ("arguments", "resize", "crop_mode"), [((), "squash", "squash"), (("--resize", "pad"), "pad", "border")]
)
def test_defects_near_the_sides_are_found(distill, arguments, resize, crop_mode):
    write_frames(draw_defect, ["ok", "defect"])
    summary = distill_frames(distill, 1, *arguments).json
    views, metadata = read_views(), json.loads(Path("run/student/config.json").read_text())["kdtool"]
    assert (views["resize"], views["min_area"], views["flip"]) == (resize, 1, True)
    assert (metadata["preprocess"]["crop_mode"], metadata["preprocess"]["crop_pct"]) == (crop_mode, 1)
    exported = run_cli("eval", "run/student.onnx", "--data", "frames", "--json").json
    assert summary["teacher"]["accuracy"] == exported["accuracy"] == 100


def test_harmless_flips_and_crops_are_kept(distill):
    distill("--no-export")
    assert (read_views()["flip"], read_views()["resize"], read_views()["min_area"]) == (True, "crop", 0.5)


def test_resume_keeps_the_stored_decisions(distill, monkeypatch):
    interrupt_at_step(monkeypatch, 1)
    distill("--no-export", code=130)
    monkeypatch.setattr("kdtool.train.augmentation_probe.separates_classes", lambda *_: False)
    distill("--no-export", "--resume")
    assert read_views()["flip"] is True


@pytest.mark.parametrize("is_sided", [True, False])
def test_masks_with_left_and_right_classes_are_not_flipped(distill, is_sided):
    rng = np.random.default_rng(0)
    for kind in ("images", "masks"):
        Path("lanes", kind).mkdir(parents=True)
    for index in range(20):
        mask = np.zeros((32, 32), np.uint8)
        mask[:, 4:10], mask[:, 20:26] = (1, 2) if is_sided or index % 2 else (2, 1)
        Image.fromarray(mask).save(f"lanes/masks/{index}.png")
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(f"lanes/images/{index}.png")
    distill("--recipe", "none", "--data", "lanes", "--no-export")
    assert read_views()["flip"] is not is_sided


def test_loo_scores_of_queries_match_refitted_ridge_regression():
    torch.manual_seed(0)
    embeddings, queries, targets = torch.randn(12, 5), torch.randn(12, 5), torch.randn(12, 3)
    rows, query_rows = (
        torch.cat([torch.nn.functional.normalize(values - embeddings.mean(0)), torch.ones(12, 1)], 1)
        for values in (embeddings, queries)
    )
    for index, actual in enumerate(compute_loo_scores(embeddings, targets, [0.5], queries)[0]):
        x, y = rows[torch.arange(12) != index], targets[torch.arange(12) != index]
        expected = query_rows[index] @ torch.linalg.solve(x.T @ x + 0.5 * torch.eye(6), x.T @ y)
        torch.testing.assert_close(actual.float(), expected, atol=1e-4, rtol=1e-4)


def test_one_confused_pair_among_easy_classes_is_detected():
    labels = np.arange(300) % 10
    scores = np.eye(10)[labels] + np.random.default_rng(0).normal(0, 0.1, (300, 10))
    swapped = scores[:, [1, 0, *range(2, 10)]]
    assert separates_classes(scores, labels) and not separates_classes(swapped, labels)
    assert loses_recall(scores, swapped, labels) and not loses_recall(scores, scores, labels)


def test_pairwise_auc_matches_its_definition(monkeypatch):
    labels = np.arange(23) % 4
    scores = np.eye(4)[labels] + np.random.default_rng(0).normal(0, 1, (23, 4))
    aucs = []
    for first, second in combinations(range(4), 2):
        margins = scores[:, first] - scores[:, second]
        aucs.append(np.mean([a > b for a in margins[labels == first] for b in margins[labels == second]]))
    for offset, expected in ((-1e-6, True), (1e-6, False)):
        monkeypatch.setattr("kdtool.train.augmentation_probe.MIN_MEAN_AUC", np.mean(aucs) + offset)
        assert separates_classes(scores, labels) is expected
