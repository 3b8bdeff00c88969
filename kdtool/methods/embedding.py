"""Match the teacher's embedding, which says more about an image than a few logits do.

With `reuse_head`, the matched embedding also goes through the teacher's classifier (after SimKD, Chen et al.,
2022), and those logits are added to the student's own. Both steps are linear, so they fold into the student's
classifier and cost nothing once deployed.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kdtool.methods.base import Losses, Method, MethodConfig, Setup, Step
from kdtool.methods.functional import pool_to_common_grid
from kdtool.models.network import ModelOutputs, Network

INITIAL_SCALE = 0.2  # a large random projection would damage pretrained features


class EmbeddingMatch(Method):
    class Config(MethodConfig):
        reuse_head: bool = False

    capturable = True
    needs = frozenset({"embedding"})
    segments = True
    centre: Tensor
    head_weight: Tensor
    head_bias: Tensor

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        self.project = nn.Linear(setup.student["embedding"][0], setup.teacher["embedding"][0])
        has_grid = len(setup.teacher["embedding"]) > 1  # then each image gives hundreds of vectors
        embeddings = setup.teacher_embeddings(16 if has_grid else 1024).movedim(1, -1).flatten(0, -2)
        # What all images share would make up most of the cosine, and teaches nothing.
        self.register_buffer("centre", embeddings.mean(0))
        self.reuses_head = (
            config.reuse_head
            and not has_grid
            and all(h.bias is not None for h in setup.student_copy().get_heads())
        )
        if self.reuses_head:
            weight, bias = (part.cpu() for part in setup.teacher_head())
            # With the standard deviation, the projection learns values of about 1, whatever the teacher's scale.
            self.register_buffer("head_weight", weight * (embeddings - self.centre).std())
            self.register_buffer("head_bias", bias + weight @ self.centre)
            self.project.weight.data *= INITIAL_SCALE

    def _fold_head(self) -> tuple[Tensor, Tensor]:
        return self.head_weight @ self.project.weight, self.head_weight @ self.project.bias + self.head_bias

    def amend(self, student: ModelOutputs) -> ModelOutputs:
        if not self.reuses_head:
            return student
        reused_logits = F.linear(student["embedding"], *self._fold_head())
        return student | {
            name: value + reused_logits for name, value in student.items() if name.endswith("logits")
        }

    def forward(self, step: Step) -> Losses:
        student, teacher = (
            x.movedim(1, -1)
            for x in pool_to_common_grid(step.student["embedding"], step.teacher["embedding"])
        )
        return {
            "cosine": 1 - F.cosine_similarity(self.project(student), teacher - self.centre, dim=-1).mean()
        }

    @torch.no_grad()
    def product(self, student: Network) -> Network:
        if not self.reuses_head:
            return student
        student = copy.deepcopy(student)
        student.add_linear_head(*self._fold_head())
        return student
