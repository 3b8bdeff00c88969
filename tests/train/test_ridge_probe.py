import pytest
import torch

from kdtool.train import ridge_probe


def test_loo_accuracy_matches_explicit_refitting(monkeypatch):
    monkeypatch.setattr(ridge_probe, "PENALTIES", [1.0])
    torch.manual_seed(0)
    labels = torch.arange(30) % 3
    inputs, targets = torch.randn(30, 8) + torch.eye(8)[labels], torch.eye(3)[labels]
    rows = torch.cat([torch.nn.functional.normalize(inputs - inputs.mean(0)), torch.ones(30, 1)], dim=1)
    correct_count = 0
    for held_out_index in range(30):
        x, y = rows[torch.arange(30) != held_out_index], targets[torch.arange(30) != held_out_index]
        coefficients = torch.linalg.solve(x.T @ x + torch.eye(9), x.T @ y)
        correct_count += (rows[held_out_index] @ coefficients).argmax() == labels[held_out_index]
    assert ridge_probe.compute_loo_accuracy(inputs, targets) == pytest.approx(100 * correct_count.item() / 30)
