"""Deep mutual learning (Zhang et al., 2018): peers teach each other, with no teacher."""

from itertools import permutations
from typing import Annotated

import torch
from pydantic import Field

from kdtool.methods.base import Losses, Method, MethodConfig, Setup, Step
from kdtool.methods.functional import compute_kl


class DML(Method):
    class Config(MethodConfig):
        peers: Annotated[tuple[str, ...], Field(min_length=1, max_length=16)] = ("student",)
        pretrained: bool = False

    capturable = True
    needs_teacher = False
    needs = frozenset()

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.peers.extend(setup.peer(name, config.pretrained) for name in config.peers)

    def forward(self, step: Step) -> Losses:
        logits = [signals["logits"] for signals in (step.student, *step.peers)]
        divergences = [compute_kl(student, teacher.detach()) for student, teacher in permutations(logits, 2)]
        return {"mutual": torch.stack(divergences).sum() / len(step.peers)}
