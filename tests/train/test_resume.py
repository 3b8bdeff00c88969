import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from kdtool.train.optimizers import Optimizers
from kdtool.train.teacher.inference import Teacher
from tests.support import interrupt_at_step, read_student_weights, run_cli


def test_resume_after_sigkill_in_each_phase_matches_uninterrupted_run():
    script = Path(__file__).parents[2] / "benchmarks/kills.py"
    process = subprocess.run(
        [sys.executable, script, "4", "default"], capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0 and "4 of 4" in process.stdout, process.stdout + process.stderr


def test_sigterm_during_teacher_inference_prints_resume_command(distill, monkeypatch):
    monkeypatch.setattr(Teacher, "compute_signals", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert "--resume --out run" in distill(code=130).stderr


def test_write_failure_preserves_checkpoint_and_export(distill, monkeypatch):
    distill("--out", "reference")
    interrupt_at_step(monkeypatch, 1)
    distill(code=130)
    original_bytes = {
        file: file.read_bytes()
        for file in (Path("run/checkpoint/student.safetensors"), Path("reference/student.onnx"))
    }
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # writes beyond this size fail
    try:
        failures = distill("--resume", code=2), run_cli("export", "reference", code=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "--resume" in failures[0].stderr and all("too large" in failure.stderr for failure in failures)
    assert original_bytes == {file: file.read_bytes() for file in original_bytes}
    distill("--resume", "--no-export")
    assert read_student_weights("run") == read_student_weights("reference")


def test_resume_rejects_checkpoint_with_flipped_bit(distill, monkeypatch):
    interrupt_at_step(monkeypatch, 1)
    distill(code=130)
    file = Path("run/checkpoint/student.safetensors")
    raw = bytearray(file.read_bytes())
    raw[-100] ^= 1
    file.write_bytes(raw)
    assert "checksum" in distill("--resume", code=2).stderr


def test_resume_rejects_other_student_weights(distill, models):
    student = shutil.copytree(models["small_cnn"], "student")
    assert "nothing to resume" in distill("--no-export", "--student", student, "--resume").stderr
    state = load_file("student/model.safetensors")
    save_file({name: tensor + 1 for name, tensor in state.items()}, "student/model.safetensors")
    assert "student_weights" in distill("--no-export", "--student", student, "--resume", code=2).stderr


def test_resume_after_nan_loss_matches_uninterrupted_run(distill, monkeypatch):
    distill("--no-export", "--out", "reference")
    step_counter, step_main = itertools.count(), Optimizers.step_main
    with monkeypatch.context() as patch:
        patch.setattr(
            Optimizers,
            "step_main",
            lambda self, loss: step_main(self, loss.mul_(torch.nan if next(step_counter) == 4 else 1)),
        )
        assert "diverged by step 5" in distill(code=2).stderr
    assert "epoch 1/" not in distill("--no-export", "--resume").stderr
    assert read_student_weights("run") == read_student_weights("reference")


def test_resume_rejects_other_settings_other_data_and_truncated_checkpoint(
    distill, writable_data, monkeypatch
):
    interrupt_at_step(monkeypatch, 1)
    assert "--resume" in distill("--no-export", code=130).stderr
    assert "train.epochs was 2 and is now 3" in distill("--resume", "--epochs", 3, code=2).stderr
    (writable_data / "train/red/0.png").unlink()
    assert "data.content" in distill("--resume", "--data", writable_data, code=2).stderr
    os.truncate("run/checkpoint/student.safetensors", 100)
    assert "damaged" in distill("--resume", code=2).stderr


def test_resume_with_random_augmentation_matches_uninterrupted_run(distill, monkeypatch):
    arguments = ("--set", "augment={policy: randaugment, erasing: 0.5, mixup: 0.8}", "--no-export")
    distill(*arguments, "--out", "reference")
    interrupt_at_step(monkeypatch, 1)
    distill(*arguments, code=130)
    distill(*arguments, "--resume")
    assert read_student_weights("run") == read_student_weights("reference")
