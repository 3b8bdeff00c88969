"""Accuracy gates of `distill`, and further training of a finished run."""

import json
from pathlib import Path

import pytest

from kdtool.train import student_selection

UNTRAINED = ("--no-export", "--set", "train.learning_rate=1e-9")


def test_missed_gates_exit_with_3_and_keep_the_run(distill):
    summary = distill(*UNTRAINED, "--min-accuracy", 90, "--max-drop", 5, code=3).json
    drop = summary["teacher"]["accuracy"] - summary["student"]["accuracy"]
    assert ["--min-accuracy 90" in summary["missed"][0], f"{drop:.2f} points" in summary["missed"][1]] == [
        True,
        True,
    ]
    assert json.loads(Path("run/summary.json").read_text())["missed"] == summary["missed"]
    at_limits = ("--min-accuracy", summary["student"]["accuracy"], "--max-drop", drop)
    assert distill(*UNTRAINED, *at_limits, "--resume").json["missed"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--min-accuracy", 0.88), "--min-accuracy 88"),
        (("--recipe", "none", "--max-drop", 1), "has none"),
        (
            ("--recipe", "dino", "--data", "data/train/red", "--min-accuracy", 50),
            "labelled validation images",
        ),
        (("--data", "data", "--min-accuracy", 50), "1 image(s) are unreadable"),
    ],
)
def test_gate_that_cannot_be_evaluated_is_refused_before_training(distill, writable_data, arguments, message):
    (writable_data / "val/red/0.png").write_bytes(b"truncated")
    assert message in distill(*arguments, code=2).stderr
    assert not Path("run").exists()


def test_finished_run_trains_further_at_full_teacher_weight(distill, classification_run, monkeypatch):
    """Both frozen models seem equally accurate, as they would on images that the student has memorized."""
    monkeypatch.setattr(student_selection, "MIN_IMAGES", 0)
    monkeypatch.setattr(student_selection, "compute_loo_accuracy", lambda *_: 50)
    assert "10% of their weight" in distill("--no-export", "--out", "new").stderr
    assert "of their weight" not in distill("--no-export", "--student", classification_run).stderr
