"""Cross-architecture distillation (Liu et al., 2022): project a CNN into a transformer's spaces."""

import math
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from kdtool.config import Fraction
from kdtool.methods.base import Losses, Method, MethodConfig, Setup, Step
from kdtool.methods.functional import compute_ramp, flatten_to_tokens, jitter_colors
from kdtool.models.features import STAGES
from kdtool.utils.console import logger

BLOCK_SIZE = 4


class GroupwiseLinear(nn.Module):
    """One linear layer for each 4×4 block of positions."""

    def __init__(self, inputs: int, outputs: int, grid: tuple[int, ...]) -> None:
        super().__init__()
        rows, columns = (range(math.ceil(length / BLOCK_SIZE)) for length in grid)
        self.rows = nn.ModuleList(nn.ModuleList(nn.Linear(inputs, outputs) for _ in columns) for _ in rows)

    def forward(self, features: Tensor) -> Tensor:
        rows = []
        for layers, row in zip(self.rows, features.permute(0, 2, 3, 1).split(BLOCK_SIZE, 1), strict=True):
            blocks = zip(layers.children(), row.split(BLOCK_SIZE, 2), strict=True)
            rows.append(torch.cat([layer(block) for layer, block in blocks], dim=2))
        return torch.cat(rows, dim=1).flatten(1, 2)


def _compute_scores(a: Tensor, b: Tensor) -> Tensor:
    return a @ b.mT / math.sqrt(a.shape[-1])


def _compute_attention(qkv: Tensor) -> Tensor:
    return _compute_scores(qkv[:, 0], qkv[:, 1]).softmax(-1) @ qkv[:, 2]


class CAKD(Method):
    class Config(MethodConfig):
        weight: NonNegativeFloat = 0.2
        # The losses rise from nothing over this part of the run.
        ramp: tuple[Fraction, Fraction] = (
            0.21,
            0.29,
        )
        attention_weight: NonNegativeFloat = 0.2
        values_weight: NonNegativeFloat = 0.05
        tokens_weight: NonNegativeFloat = 0.05
        logits_weight: NonNegativeFloat = 1.0
        embedding_weight: NonNegativeFloat = 1.0
        adversarial_weight: NonNegativeFloat = 0.1
        mixing: Fraction = 0.5  # the probability that an element of Q, K or V is the teacher's
        target: Literal["output", "scores"] = "output"  # "scores" is what the authors' code matches
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
        perturbed: Fraction = 0.5  # the fraction of the student's images that are recolored and masked

    capturable = True

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        width, self.grid = setup.teacher["features"][0], setup.teacher["features"][1:]
        if "qkv" in setup.teacher:
            self.heads = setup.teacher["qkv"][1]
            self.needs = {"logits", "features", "embedding", "qkv"}
        else:
            logger.info("cakd: the teacher is no plain timm ViT, so its final map stands in for Q, K and V.")
            self.heads = min(
                (h for h in range(1, width + 1) if width % h == 0), key=lambda h: abs(width / h - 64)
            )
            self.needs = {"logits", "features"}
        self.stage = min(
            reversed(STAGES), key=lambda name: abs(math.log(setup.student[name][1] / self.grid[0]))
        )
        self.taps = {self.stage}
        inputs = setup.student[self.stage][0]
        attention_width = self.heads * setup.teacher["qkv"][3] if "qkv" in self.needs else width
        self.attention = nn.Conv2d(inputs, 3 * attention_width, 3, padding=1)  # three convolutions in one
        self.groupwise = nn.Sequential(GroupwiseLinear(inputs, width, self.grid), nn.Dropout(config.dropout))
        pooled = setup.teacher["embedding"][0] if "qkv" in self.needs else width
        self.pooled = nn.Linear(setup.student["embedding"][0], pooled)
        hidden = [nn.Linear(width, 256), nn.LeakyReLU(0.2), nn.Linear(256, 256), nn.LeakyReLU(0.2)]
        self.critic.append(nn.Sequential(*hidden, nn.Linear(256, 1)))

    def perturb(self, pixels: Tensor) -> Tensor:
        """The generator's color jitter and patch masks. Its crops and rotations are the recipe's views."""
        count, device = len(pixels), pixels.device
        jittered = jitter_colors(pixels, brightness=0.4, contrast=0.4, saturation=0.4)
        masked = F.interpolate(torch.rand(count, 1, 8, 8, device=device), pixels.shape[2:]) < 0.1
        is_perturbed = torch.rand(count, 1, 1, 1, device=device) < self.config.perturbed
        return jittered.masked_fill(masked, 127.5).where(is_perturbed, pixels)

    def _resize_student_map(self, step: Step) -> Tensor:
        return F.interpolate(step.student[self.stage], self.grid, mode="bilinear")

    def _get_teacher_tokens(self, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Return the patch tokens, their Q, K and V, and the class token."""
        patches = flatten_to_tokens(step.teacher["features"])
        if "qkv" in self.needs:
            return patches, step.teacher["qkv"][..., -patches.shape[1] :, :], step.teacher["embedding"]
        patches = F.layer_norm(patches, patches.shape[2:])
        split = patches.unflatten(2, (self.heads, -1)).transpose(1, 2)
        return patches, torch.stack([split] * 3, dim=1), patches.mean(1)

    def critic_loss(self, step: Step) -> Tensor:
        with torch.no_grad():
            projected = self.groupwise(self._resize_student_map(step))
        real, fake = self.critic[0](self._get_teacher_tokens(step)[0]), self.critic[0](projected)
        return (F.softplus(-real).mean() + F.softplus(fake).mean()) / 2

    def forward(self, step: Step) -> Losses:
        config, features = self.config, self._resize_student_map(step)
        patches, teacher_qkv, class_token = self._get_teacher_tokens(step)
        student_qkv = (
            flatten_to_tokens(self.attention(features))
            .unflatten(2, (3, self.heads, -1))
            .permute(0, 2, 3, 1, 4)
        )
        mixed = teacher_qkv.where(
            torch.rand(student_qkv.shape, device=student_qkv.device) < config.mixing, student_qkv
        )
        if config.target == "output":
            attention = F.mse_loss(_compute_attention(mixed), _compute_attention(teacher_qkv))
        else:
            student_scores, teacher_scores = (
                _compute_scores(qkv[:, 0], qkv[:, 1]).mean(1) for qkv in (mixed, teacher_qkv)
            )
            attention = F.mse_loss(student_scores, teacher_scores)
        projected = self.groupwise(features)
        losses = {
            "attention": attention,
            "values": F.mse_loss(
                _compute_scores(student_qkv[:, 2], student_qkv[:, 2]),
                _compute_scores(teacher_qkv[:, 2], teacher_qkv[:, 2]),
            ),
            "tokens": F.mse_loss(projected, patches),
            "logits": F.mse_loss(step.student["logits"], step.teacher["logits"]),
            "embedding": F.mse_loss(self.pooled(step.student["embedding"]), class_token),
            "adversarial": F.softplus(-self.critic[0](projected)).mean(),
        }
        scale = compute_ramp(step.progress, *config.ramp)
        return {name: scale * getattr(config, f"{name}_weight") * loss for name, loss in losses.items()}
