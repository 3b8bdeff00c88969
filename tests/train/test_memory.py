from pathlib import Path

import torch

from kdtool.models.metadata import ModelMetadata
from kdtool.models.network import Network
from kdtool.train.memory import measure_activation_bytes


def test_activation_bytes_count_each_saved_tensor_once():
    layers = [
        torch.nn.Conv2d(3, 8, 1),
        torch.nn.ReLU(),
        torch.nn.Conv2d(8, 2, 1, stride=224),
        torch.nn.Flatten(),
    ]
    network = Network(torch.nn.Sequential(*layers), ModelMetadata())
    assert measure_activation_bytes(network) == 4 * (3 + 8) * 224 * 224


def test_run_that_cannot_fit_in_memory_is_refused_before_it_starts(distill, monkeypatch):
    monkeypatch.setattr("kdtool.train.memory.get_memory_limit", lambda: 200_000_000)
    error = distill("--size", 2048, "--device", "cpu", code=2).stderr
    assert "2048 px" in error and "train.batch_size=" in error and not Path("run").exists()
