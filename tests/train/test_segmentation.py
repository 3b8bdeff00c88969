from pathlib import Path

import pytest

from kdtool.methods.functional import pixel_weights
from tests.support import interrupt_at_step, run_cli


def test_teacher_and_control_use_student_pixel_balance(distill, segmentation_data, models, monkeypatch):
    balances = []
    monkeypatch.setattr(
        "kdtool.tasks.segmentation.training.pixel_weights",
        lambda masks, balance: balances.append(balance) or pixel_weights(masks, balance),
    )
    distill("--data", segmentation_data, "--teacher", models["cnn"], "--control", "--no-export")
    assert set(balances) == {0.5}


@pytest.mark.parametrize(
    ("recipe", "teacher", "student"), [("default", "vit", "small_cnn"), ("kd", "swin", "vit")]
)
def test_resume_with_unlabelled_images_matches_uninterrupted_run(
    distill, segmentation_data, models, data, monkeypatch, recipe, teacher, student
):
    arguments = ("--data", segmentation_data, "--unlabelled", data / "val", "--recipe", recipe, "--no-export", "--teacher",
                models[teacher], "--student", models[student], "--set", "teacher.finetune_epochs=1",
                "--set", "teacher.adapt=finetune")  # fmt: skip
    distill(*arguments, "--out", "reference")
    for step in (0, 5):  # interrupts the teacher's decoder training, then the student's
        interrupt_at_step(monkeypatch, step)
        distill(*arguments, "--resume", code=130)
    summary = distill(*arguments, "--resume").json
    assert len({Path(run, "student/model.safetensors").read_bytes() for run in ("run", "reference")}) == 1
    for role, model in (("student", "run"), ("teacher", "run/teacher")):
        accuracy = run_cli("eval", model, "--data", segmentation_data, "--json").json["accuracy"]
        assert accuracy == pytest.approx(summary[role]["accuracy"], abs=0.1)


def test_adapted_teacher_is_reused_and_classification_methods_are_rejected(
    distill, segmentation_run, segmentation_data
):
    arguments = ("--data", segmentation_data, "--teacher", segmentation_run / "teacher", "--no-export")
    assert "dkd is for classification" in distill(*arguments, "--recipe", "dkd", code=2).stderr
    assert "used as it is" in distill(*arguments).stderr
