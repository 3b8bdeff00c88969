"""FitNet hints (Romero et al., 2015), in one stage: regress one of the teacher's middle maps."""

import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import nn

from kdtool.methods.base import Losses, Method, MethodConfig, Setup, Stage, Step
from kdtool.methods.functional import pool_to_common_grid


class FitNet(Method):
    class Config(MethodConfig):
        weight: NonNegativeFloat = 100.0
        stage: Stage = "stage3"
        standardise: bool = False  # scale the hint to unit size, so that one weight suits any teacher

    capturable = True

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.needs = self.taps = {config.stage}
        width = setup.teacher[config.stage][0]
        self.regress = nn.Sequential(
            nn.Conv2d(setup.student[config.stage][0], width, 1), nn.BatchNorm2d(width)
        )

    def forward(self, step: Step) -> Losses:
        student, hint = pool_to_common_grid(step.student[self.config.stage], step.teacher[self.config.stage])
        if self.config.standardise:
            hint = F.batch_norm(hint, None, None, training=True)
        prediction = self.regress(student)
        # A ReLU could never reach a hint with negative values, such as a transformer's.
        return {"hint": F.mse_loss(prediction.relu().where(hint.min() >= 0, prediction), hint)}
