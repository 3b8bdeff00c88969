"""Decoupled knowledge distillation (Zhao et al., 2022): separate terms for the target and non-target classes."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from kdtool.config import Fraction
from kdtool.methods.base import Losses, Method, MethodConfig, Step
from kdtool.methods.functional import compute_kl, compute_ramp


def _split_logits(logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits of (true class, any other class), and those of the other classes."""
    positions = torch.arange(logits.shape[1] - 1, device=logits.device)
    non_target = logits.gather(1, positions + (positions >= label))
    return torch.cat([logits.gather(1, label), non_target.logsumexp(1, keepdim=True)], dim=1), non_target


class DKD(Method):
    class Config(MethodConfig):
        temperature: PositiveFloat = 4.0
        target_weight: NonNegativeFloat = 1.0
        others_weight: NonNegativeFloat = 8.0
        warmup: Fraction = 1 / 12  # the paper's 20 epochs of 240

    capturable = True

    def forward(self, step: Step) -> Losses:
        assert step.targets is not None
        config, label = self.config, step.targets.argmax(1, keepdim=True)
        student = _split_logits(step.student["logits"] / config.temperature, label)
        teacher = _split_logits(step.teacher["logits"] / config.temperature, label)
        scale = compute_ramp(step.progress, 0, config.warmup) * config.temperature**2
        return {
            "target": scale * config.target_weight * compute_kl(student[0], teacher[0]),
            "others": scale * config.others_weight * compute_kl(student[1], teacher[1]),
        }
