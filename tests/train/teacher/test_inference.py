import json
from pathlib import Path

import pytest


def test_teacher_computes_each_view_once_across_runs(distill, teacher_batch_sizes):
    distill("--no-export", "--epochs", 6, "--set", "views.count=3")
    assert sum(teacher_batch_sizes) == 24 * 3 + 12
    teacher_batch_sizes.clear()
    distill("--no-export", "--epochs", 6, "--set", "views.count=3", "--seed", 1, "--out", "second")
    assert teacher_batch_sizes == []


@pytest.mark.parametrize("recipe", ["default", "tat"])
def test_live_and_cached_signals_give_equal_loss(distill, teacher_batch_sizes, recipe):
    distill("--no-export", "--recipe", recipe, "--epochs", 3)
    cached_run_image_count = sum(teacher_batch_sizes)
    distill("--no-export", "--recipe", recipe, "--epochs", 3, "--set", "cache.enabled=false", "--out", "live")
    assert sum(teacher_batch_sizes) > 2 * cached_run_image_count
    first_epochs = [
        json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[0]) for run in ("run", "live")
    ]
    assert first_epochs[0]["loss"] == pytest.approx(first_epochs[1]["loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("override", "changed_view_count"),
    [("teacher.size=32", 60), ("views.centre=0.8", 36), ("views.seed=1", 24)],
)
def test_changed_views_miss_cache(distill, teacher_batch_sizes, override, changed_view_count):
    """There are 24 center views, 24 random crops and 12 validation images."""
    distill("--no-export")
    initial_image_count = sum(teacher_batch_sizes)
    distill("--no-export", "--set", override, "--out", "second")
    assert sum(teacher_batch_sizes) == initial_image_count + changed_view_count
