"""Similarity preservation (Tung and Mori, 2019): match the pairwise similarities within a batch."""

import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from kdtool.methods.base import Losses, Method, MethodConfig, Step


def _compute_similarities(features: Tensor) -> Tensor:
    rows = features.flatten(1)
    return F.normalize(rows @ rows.T)


class SP(Method):
    class Config(MethodConfig):
        weight: NonNegativeFloat = 3000.0

    capturable = True
    needs = taps = frozenset({"features"})

    def forward(self, step: Step) -> Losses:
        student, teacher = (
            _compute_similarities(step.student["features"]),
            _compute_similarities(step.teacher["features"]),
        )
        return {"similarity": F.mse_loss(student, teacher)}
