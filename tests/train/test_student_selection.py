import json
from pathlib import Path

import pytest

from kdtool.train import student_selection


def test_teacher_weight_is_reduced_when_teacher_does_not_outperform_student(distill, monkeypatch):
    monkeypatch.setattr(student_selection, "MIN_IMAGES", 0)
    losses = []
    for name, scores in {"better": [90, 50], "equal": [50, 50]}.items():  # [teacher, student]
        monkeypatch.setattr(
            student_selection, "compute_loo_accuracy", lambda *_, remaining=scores: remaining.pop(0)
        )
        distill("--no-export", "--out", name, "--set", "train.learning_rate=1e-9")
        losses.append(json.loads(Path(name, "metrics.jsonl").read_text().splitlines()[0]))
    ratios = [losses[1][term] / losses[0][term] for term in ("label", "kd.soft", "embedding.cosine")]
    assert ratios == pytest.approx([1, 0.1, 0.1], rel=1e-3)
