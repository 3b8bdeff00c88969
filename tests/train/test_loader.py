from pathlib import Path

import torch
import yaml

from kdtool.models.network import Network


def test_teacher_and_student_receive_identical_augmented_pixels(distill, monkeypatch):
    batches, forward = [], Network.forward

    def record_pixels(self, pixels, needs=()):
        if len(pixels) == 6:
            batches.append(pixels)
        return forward(self, pixels, needs)

    monkeypatch.setattr(Network, "forward", record_pixels)
    Path("mixed.yaml").write_text(yaml.dump({
        "methods": {"kd": None},
        "augment": {"policy": "trivial", "erasing": 0.5, "mixup": 0.8, "cutmix": 1.0},
        "train": {"repeats": 3},
    }))  # fmt: skip
    distill("--no-export", "--recipe", "mixed.yaml", "--teacher-size", 32, "--set", "train.batch_size=6")
    assert len(batches) == 16
    assert all(
        torch.equal(teacher, student) for teacher, student in zip(batches[::2], batches[1::2], strict=True)
    )
