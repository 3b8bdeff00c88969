"""DINO (Caron et al., 2021): label-free self-distillation, or the same loss from a fixed teacher."""

import copy
import math
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from timm.layers import DropPath
from torch import Tensor, nn

from kdtool.config import Fraction, PositiveFraction
from kdtool.data.views import Crop
from kdtool.methods.base import Losses, Method, MethodConfig, Setup, Step, Views
from kdtool.methods.functional import compute_ramp
from kdtool.models.network import Network

MAX_FIXED_PROTOTYPES = 4096
COLLAPSE_THRESHOLD = 0.01  # nats that the targets hold about which image they belong to


class DINOHead(nn.Module):
    """An MLP, then the cosine to each prototype."""

    def __init__(self, inputs: int, hidden: int, batch_norm: bool, prototypes: Tensor) -> None:
        super().__init__()
        norm = nn.BatchNorm1d if batch_norm else nn.Identity
        self.mlp = nn.Sequential(
            *(nn.Linear(inputs, hidden), norm(hidden), nn.GELU()),
            *(nn.Linear(hidden, hidden), norm(hidden), nn.GELU()),
            *(nn.Linear(hidden, prototypes.shape[1]), norm(prototypes.shape[1], affine=False)),
        )
        for layer in self.mlp:
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
        self.prototypes = nn.Parameter(F.normalize(prototypes))

    def compute_cosines(self, points: Tensor, frozen: bool = False) -> Tensor:
        return F.normalize(points) @ F.normalize(self.prototypes.detach() if frozen else self.prototypes).T

    def forward(self, embedding: Tensor, frozen: bool = False) -> Tensor:
        return self.compute_cosines(self.mlp(embedding), frozen)


def _compute_entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1).mean()


class DINO(Method):
    class Config(MethodConfig):
        prototypes: Annotated[int, Field(ge=2, le=1 << 20)] = 4096
        hidden: PositiveInt = 2048
        bottleneck: PositiveInt = 256
        local_crops: Annotated[int, Field(ge=0, le=32)] = 8
        local_size: PositiveFraction = 96 / 224  # of the student's input size
        global_area: tuple[PositiveFraction, PositiveFraction] | None = (
            None  # 0.4 to 1; 0.14 with no local crops
        )
        local_area: tuple[PositiveFraction, PositiveFraction] = (0.05, 0.4)
        student_temperature: PositiveFloat = 0.1
        teacher_temperature: tuple[PositiveFloat, PositiveFloat] = (0.04, 0.04)  # at the start, and warmed up
        temperature_warmup: Fraction = 0.1
        momentum: Fraction | None = None  # of the teacher, at the start. Default: 0.996, less for a short run
        centring: bool | None = None  # default: on, except for a fixed teacher, which cannot collapse
        centre_momentum: Fraction = 0.9
        frozen_epochs: NonNegativeInt | None = 1  # in which the prototypes do not move; none: they never do
        # Self-distillation only. Without these two, a small CNN collapses in a short run.
        batch_norm: bool = False  # in the head
        balancing: Annotated[int, Field(ge=0, le=100)] = 0  # rounds of Sinkhorn-Knopp on the targets

    capturable = True
    needs_teacher = None
    needs_labels = False
    prototypes_are_frozen = False
    centre: Tensor

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        area = config.global_area or (0.4 if config.local_crops else 0.14, 1.0)
        large = [Crop(area, blur=1.0), Crop(area, blur=0.1, solarise=0.2)]
        self.views = Views(large, [Crop(config.local_area, blur=0.5)] * config.local_crops, config.local_size)
        self.has_fixed_teacher = bool(setup.teacher)
        self.needs = {"embedding"} if self.has_fixed_teacher else set()
        width = setup.student["embedding"][0]
        if self.has_fixed_teacher:  # a random head would give poor targets, so real images are the prototypes
            prototypes = setup.teacher_embeddings(min(config.prototypes, MAX_FIXED_PROTOTYPES))
            self.head = DINOHead(width, config.hidden, False, prototypes)
        else:
            self.head = DINOHead(
                width, config.hidden, config.batch_norm, torch.randn(config.prototypes, config.bottleneck)
            )
            self.average_head = copy.deepcopy(self.head).requires_grad_(False)
            self.peers.append(setup.student_copy().requires_grad_(False))
            for module in self.peers.modules():
                if isinstance(module, DropPath):
                    module.drop_prob = 0.0
        self.head.prototypes.requires_grad_(not self.has_fixed_teacher and config.frozen_epochs is not None)
        # The average must have time to forget its starting point many times over.
        default_momentum = min(0.996, max(0.5, 1 - 20 / setup.steps))
        self.momentum = default_momentum if config.momentum is None else config.momentum
        self.register_buffer("centre", torch.zeros(len(self.head.prototypes)))

    def select_phase(self, progress: float, epoch: int) -> bool:
        self.prototypes_are_frozen = epoch < (self.config.frozen_epochs or 0)
        return self.prototypes_are_frozen

    def forward(self, step: Step) -> Losses:
        config = self.config
        with torch.no_grad():
            if self.has_fixed_teacher:
                teacher = self.head.compute_cosines(step.teacher["embedding"])
            else:
                teacher = self.average_head(step.peers[0]["embedding"])
            initial, final = config.teacher_temperature
            temperature = initial + (final - initial) * compute_ramp(
                step.progress, 0, config.temperature_warmup
            )
            scores = (teacher - self.centre) / temperature
            # Each prototype gets equal total mass.
            for _ in range(0 if self.has_fixed_teacher else config.balancing):
                scores = scores.log_softmax(1).log_softmax(0)
            targets = scores.softmax(1).unflatten(0, (2, -1))
            if not self.has_fixed_teacher if config.centring is None else config.centring:
                self.centre.lerp_(teacher.mean(0), 1 - config.centre_momentum)

        student = self.head(step.student["embedding"], frozen=self.prototypes_are_frozen)
        log_probabilities = (
            (student / config.student_temperature).log_softmax(1).unflatten(0, (-1, targets.shape[1]))
        )
        # For each global crop, the sum over every other crop.
        other_crops = log_probabilities.sum(0) - log_probabilities[:2]
        return {
            "crops": -(targets * other_crops).sum(2).mean() / (len(log_probabilities) - 1),
            "_entropy": _compute_entropy(targets),
            "_batch_entropy": _compute_entropy(targets.mean((0, 1))),
        }

    @torch.no_grad()
    def after_step(self, student: Network, progress: Tensor) -> None:
        if not self.has_fixed_teacher:
            rate = (1 - self.momentum) * (1 + torch.cos(math.pi * torch.as_tensor(progress))) / 2
            averages: list[Tensor] = [*self.peers.parameters(), *self.average_head.parameters()]
            differences = torch._foreach_sub([*student.parameters(), *self.head.parameters()], averages)
            torch._foreach_mul_(differences, rate)
            torch._foreach_add_(averages, differences)

    def product(self, student: Network) -> Network:
        return student if self.has_fixed_teacher else next(m for m in self.peers if isinstance(m, Network))

    def diagnose(self, means: dict[str, float]) -> str | None:
        if means["_batch_entropy"] - means["_entropy"] >= COLLAPSE_THRESHOLD:
            return None
        uniform = means["_entropy"] > math.log(len(self.centre)) / 2
        symptom, fix = ("are near uniform", "lower") if uniform else ("pick the same prototypes", "higher")
        return (
            f"The outputs have collapsed: the targets {symptom} for every image. "
            f"Try a lower train.learning_rate, or a {fix} methods.dino.teacher_temperature."
        )
