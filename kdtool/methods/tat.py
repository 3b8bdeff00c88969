"""Target-aware Transformer (Lin et al., 2022): reconstruct each teacher position from all student positions.

For segmentation, and for any large map, it is hierarchical: positions attend within groups of patches, for
detail, and among pooled anchor points, for the whole image.
"""

import math
from typing import Literal

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from kdtool.methods.base import Losses, Method, MethodConfig, Setup, Step
from kdtool.methods.functional import flatten_to_tokens, pool_to_common_grid

MAX_POSITIONS = 1024  # the attention matrix grows with the square of this


def _build_projector(inputs: int, outputs: int, kernel: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def reconstruct_features(queries: Tensor, keys: Tensor, values: Tensor, scale: float = 1.0) -> Tensor:
    return (queries @ keys.mT * scale).softmax(-1) @ values


def group_patches(features: Tensor, patches: int, group: int) -> Tensor:
    """(B, C, H, W) -> (B * groups, positions in a patch, group * C). What is left over at the edges is dropped."""
    batch, width = features.shape[:2]
    patches = min(patches, *features.shape[2:])
    group = group if patches**2 % group == 0 else 1
    rows, columns = (side // patches for side in features.shape[2:])
    tiles = features[:, :, : rows * patches, : columns * patches].reshape(
        batch, width, patches, rows, patches, columns
    )
    row_major = tiles.permute(0, 2, 4, 1, 3, 5)
    return row_major.reshape(-1, group * width, rows * columns).mT


def pool_anchor_points(features: Tensor, kernel: int) -> Tensor:
    return flatten_to_tokens(F.avg_pool2d(features, min(kernel, *features.shape[2:])))


class TaT(Method):
    class Config(MethodConfig):
        weight: NonNegativeFloat = 0.1
        # The authors' code takes the queries from the student; the paper's per-position equation, from the teacher.
        queries: Literal["student", "teacher"] = "student"
        scaled: bool = False  # divide the scores by the root of the width, for large activations
        patches: PositiveInt = 8  # along each side
        group: PositiveInt = 4  # consecutive patches, joined along their channels
        anchor_kernel: PositiveInt = 4
        anchor_weight: NonNegativeFloat = 0.5

    capturable = True
    needs = taps = frozenset({"features"})
    segments = True

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        (inputs, *grid), (width, *teacher_grid) = setup.student["features"], setup.teacher["features"]
        has_logit_grid = len(setup.student["logits"]) > 1
        self.hierarchical = has_logit_grid or math.prod(map(min, grid, teacher_grid)) > MAX_POSITIONS
        kernel = 1 if self.hierarchical else 3
        self.query, self.value = (
            _build_projector(inputs, width, kernel),
            _build_projector(inputs, width, kernel),
        )
        self.key = _build_projector(width, width, 1) if self.hierarchical else nn.Identity()

    def compute_loss(self, query: Tensor, key: Tensor, value: Tensor, target: Tensor) -> Tensor:
        queries, keys = (query, key) if self.config.queries == "student" else (key, query)
        scale = query.shape[-1] ** -0.5 if self.config.scaled else 1.0
        return F.mse_loss(reconstruct_features(queries, keys, value, scale), target)

    def forward(self, step: Step) -> Losses:
        student, teacher = pool_to_common_grid(step.student["features"], step.teacher["features"])
        maps, config = (self.query(student), self.key(teacher), self.value(student), teacher), self.config
        if not self.hierarchical:
            return {"features": self.compute_loss(*map(flatten_to_tokens, maps))}
        return {
            "patches": self.compute_loss(*(group_patches(x, config.patches, config.group) for x in maps)),
            "anchors": config.anchor_weight
            * self.compute_loss(*(pool_anchor_points(x, config.anchor_kernel) for x in maps)),
        }
