"""One-for-all (Hao et al., 2023): exits turn the student's stages into logits, which any teacher can teach."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from kdtool.methods.base import Losses, Method, MethodConfig, Setup, Step
from kdtool.methods.functional import flatten_to_tokens
from kdtool.models.features import STAGES


def _build_conv_exit(inputs: int, width: int, downsample_count: int, classes: int) -> nn.Module:
    layers: list[nn.Module] = [] if downsample_count else [nn.Conv2d(inputs, width, 1)]
    for remaining in reversed(range(downsample_count)):
        outputs = min(2 * inputs, width) if remaining else width
        layers += [nn.Conv2d(inputs, inputs, 3, 2, 1, groups=inputs, bias=False)]
        layers += [nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        inputs = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


class TokenExit(nn.Module):
    def __init__(self, shape: tuple[int, ...], depth: int, classes: int) -> None:
        super().__init__()
        merge, width = -(-shape[1] // 7), -(-shape[0] // 4) * 4  # to at most 7×7; four heads
        self.merge = nn.Conv2d(shape[0], width, merge, merge)
        self.blocks = nn.Sequential(*(Block(width, num_heads=4) for _ in range(depth)), nn.LayerNorm(width))
        self.head = nn.Linear(width, classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.blocks(flatten_to_tokens(self.merge(features))).mean(1))


class OFA(Method):
    class Config(MethodConfig):
        temperature: PositiveFloat = 1.0
        exponent: PositiveFloat = 1.0  # above 1, stresses the true class where the teacher is uncertain
        exits_weight: NonNegativeFloat = 1.0

    capturable = True
    taps = frozenset(STAGES)

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        classes = setup.student["logits"][0]
        width = max(setup.student["stage4"][0], setup.teacher.get("stage4", (0,))[0])
        self.exits = nn.ModuleDict()
        for stage, remaining in zip(STAGES, (3, 2, 1, 0), strict=True):
            shape = setup.student[stage]
            if setup.student_is_transformer:
                self.exits[stage] = TokenExit(shape, max(remaining, 1), classes)
            else:
                self.exits[stage] = _build_conv_exit(shape[0], width, remaining, classes)

    def forward(self, step: Step) -> Losses:
        assert step.targets is not None
        temperature, teacher = self.config.temperature, step.teacher["logits"]
        one_hot = F.one_hot(step.targets.argmax(1), teacher.shape[1])
        weights = ((teacher / temperature).softmax(1) + one_hot) ** self.config.exponent - one_hot

        def compute_loss(logits: Tensor) -> Tensor:
            return -(weights * (logits / temperature).log_softmax(1)).sum(1).mean()

        exits = torch.stack(
            [compute_loss(branch(step.student[stage])) for stage, branch in self.exits.items()]
        )
        return {
            "logits": compute_loss(step.student["logits"]),
            "exits": self.config.exits_weight * exits.sum(),
        }
