"""STKD (Su et al., 2022): a frozen prior teacher, and a posterior teacher that learns beside the student."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import nn

from kdtool.methods.base import Losses, Method, MethodConfig, Setup, Stages, Step
from kdtool.methods.functional import compute_kd_loss, compute_kl, pool_to_common_grid


class STKD(Method):
    class Config(MethodConfig):
        posterior: str = "teacher"  # whose architecture: "teacher", "student" or a timm name
        pretrained: bool = False
        stages: Stages = ("stage2", "stage3", "stage4")
        block_weight: NonNegativeFloat = 0.1
        logit_weight: NonNegativeFloat = 0.3
        prior_weight: NonNegativeFloat = 0.7
        temperature: PositiveFloat = 4.0

    capturable = True

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.taps = set(config.stages)
        posterior = setup.peer(config.posterior, config.pretrained)
        self.peers.append(posterior)
        shapes, self.adapters = posterior.get_shapes(), nn.ModuleDict()
        for stage in config.stages:
            inputs, width = setup.student[stage][0], shapes[stage][0]
            self.adapters[stage] = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)

    def forward(self, step: Step) -> Losses:
        config, posterior, logits = self.config, step.peers[0], step.student["logits"]
        block_losses = []
        for stage, adapter in self.adapters.items():
            student_map, posterior_map = pool_to_common_grid(step.student[stage], posterior[stage])
            student_map = adapter(student_map)
            block_losses.append(
                compute_kl(student_map, posterior_map.detach())
                + compute_kl(posterior_map, student_map.detach())
            )
        return {
            "blocks": config.block_weight * torch.stack(block_losses).sum(),
            "logits": config.logit_weight * F.mse_loss(logits, posterior["logits"].detach()),
            "prior": config.prior_weight
            * compute_kd_loss(logits, step.teacher["logits"], config.temperature),
        }
