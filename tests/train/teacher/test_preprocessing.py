from pathlib import Path

import numpy as np
import torch
from PIL import Image


def test_assumed_normalization_of_a_teacher_is_corrected(distill):
    """The teacher takes values from 0 to 255, and predicts `bright` above 100."""
    rng = np.random.default_rng(0)
    for name, level in (("bright", 130), ("dark", 70)):
        Path("levels", name).mkdir(parents=True)
        for index in range(30):
            Image.fromarray(rng.normal(level, 15, (32, 32, 3)).astype(np.uint8)).save(
                f"levels/{name}/{index}.png"
            )
    Path("level_model.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))"
    )
    torch.save(
        {"2.weight": torch.tensor([[1.0] * 3, [0.0] * 3]), "2.bias": torch.tensor([0.0, 300.0])}, "levels.pt"
    )
    outcome = distill(
        "--teacher", "level_model:build@levels.pt", "--teacher-size", 32, "--data", "levels", "--no-export"
    )
    assert "used as it is" in outcome.stderr and outcome.json["teacher"]["accuracy"] == 100
    assert any("scale=1.0" in note for note in outcome.json["notes"])
