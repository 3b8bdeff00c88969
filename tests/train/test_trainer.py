import json
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kdtool.train import trainer
from kdtool.train.optimizers import Optimizers


@pytest.mark.parametrize(
    "patch_target",
    ["kdtool.train.teacher.inference.Teacher.__init__", "kdtool.train.optimizers.Optimizers.step_main"],
)
def test_gpu_out_of_memory_error_suggests_smaller_batch_size(distill, monkeypatch, patch_target):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(patch_target, raise_out_of_memory)
    assert "train.batch_size" in distill(code=2).stderr


def test_sigint_during_last_checkpoint_stops_run(distill, monkeypatch):
    save_checkpoint = trainer.save_checkpoint

    def interrupt_and_save(*args):
        signal.raise_signal(signal.SIGINT)
        save_checkpoint(*args)

    monkeypatch.setattr(trainer, "save_checkpoint", interrupt_and_save)
    distill("--epochs", 1, code=130)
    assert Path("run/checkpoint/student.safetensors").exists() and not Path("run/student").exists()


def test_validation_and_checkpoints_follow_wall_time(distill, monkeypatch):
    """On a simulated clock, a step, a validation and a checkpoint each take 0.05 s."""
    clock = {"training": 0.0, "overhead": 0.0}

    def add_cost(owner, name, category, seconds):
        function = getattr(owner, name)

        def run_with_cost(*args, **kwargs):
            clock[category] += seconds
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, run_with_cost)

    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: sum(clock.values())))
    add_cost(Optimizers, "step_main", "training", 0.05)
    add_cost(trainer, "save_checkpoint", "overhead", 0.05)
    add_cost(trainer, "evaluate_dataset", "overhead", 0.05)
    distill("--no-export", "--recipe", "none", "--epochs", 200, "--set", "train.batch_size=24")
    epochs = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [epoch["epoch"] for epoch in epochs] == list(range(1, 201))
    assert [epoch["epoch"] for epoch in epochs if "accuracy" in epoch] == [1, 68, 135, 200]
    assert clock["overhead"] < 0.05 * clock["training"]


def test_divergence_stops_run_with_error(distill):
    output = distill("--set", "train.learning_rate=1e30", "--set", "train.optimiser=sgd", code=2)
    assert "diverged" in output.stderr
    assert not Path("run/student").exists()
