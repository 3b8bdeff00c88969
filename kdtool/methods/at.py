"""Attention transfer (Zagoruyko and Komodakis, 2017): match where each stage is most active."""

import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from kdtool.methods.base import Losses, Method, MethodConfig, Setup, Stages, Step
from kdtool.methods.functional import pool_to_common_grid


def _compute_attention_map(features: Tensor) -> Tensor:
    return F.normalize(features.square().mean(1).flatten(1))


class AT(Method):
    class Config(MethodConfig):
        weight: NonNegativeFloat = 1000.0
        stages: Stages = ("stage2", "stage3", "stage4")

    capturable = True

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.needs = self.taps = set(config.stages)

    def forward(self, step: Step) -> Losses:
        pairs = {
            stage: pool_to_common_grid(step.student[stage], step.teacher[stage])
            for stage in self.config.stages
        }
        return {
            stage: F.mse_loss(_compute_attention_map(s), _compute_attention_map(t))
            for stage, (s, t) in pairs.items()
        }
