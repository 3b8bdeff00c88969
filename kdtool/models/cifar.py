"""CIFAR ResNets and Wide ResNets from the distillation literature, registered with timm. Not pretrained."""

from collections.abc import Callable
from typing import Any

from timm.models import build_model_with_cfg, register_model
from torch import Tensor, nn


def _create_conv(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def _create_norm_relu(width: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(width), nn.ReLU())


class BasicBlock(nn.Module):
    """He et al., 2016."""

    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _create_conv(in_channels, width, 3, stride),
            _create_norm_relu(width),
            _create_conv(width, width),
            nn.BatchNorm2d(width),
        )
        self.shortcut: nn.Module = nn.Identity()
        if (in_channels, stride) != (width, 1):
            self.shortcut = nn.Sequential(_create_conv(in_channels, width, 1, stride), nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


class WideBlock(nn.Module):
    """Zagoruyko and Komodakis, 2016: a pre-activation block."""

    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.enter = _create_norm_relu(in_channels)
        self.body = nn.Sequential(
            _create_conv(in_channels, width, 3, stride), _create_norm_relu(width), _create_conv(width, width)
        )
        self.shortcut = (
            _create_conv(in_channels, width, 1, stride) if (in_channels, stride) != (width, 1) else None
        )

    def forward(self, x: Tensor) -> Tensor:
        activated = self.enter(x)
        return self.body(activated) + (self.shortcut(activated) if self.shortcut else x)


class CifarNet(nn.Module):
    def __init__(self, wide: bool, blocks: int, widths: list[int], num_classes: int, **_: Any) -> None:
        super().__init__()
        block = WideBlock if wide else BasicBlock
        self.stem = nn.Sequential(
            _create_conv(3, widths[0]), nn.Identity() if wide else _create_norm_relu(widths[0])
        )
        self.stages = nn.Sequential()
        for in_channels, width, stride in zip(widths, widths[1:], (1, 2, 2), strict=False):
            remaining_blocks = (block(width, width, 1) for _ in range(blocks - 1))
            self.stages.append(nn.Sequential(block(in_channels, width, stride), *remaining_blocks))
        self.norm = _create_norm_relu(widths[-1]) if wide else nn.Identity()
        self.feature_info = [{"module": name} for name in ("stem", "stages.0", "stages.1", "stages.2")]
        self.num_features = widths[-1]
        self.reset_classifier(num_classes)

    def get_classifier(self) -> nn.Module:
        return self.fc

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.fc: nn.Module = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()

    def forward_features(self, x: Tensor) -> Tensor:
        return self.norm(self.stages(self.stem(x)))

    def forward_head(self, x: Tensor) -> Tensor:
        return self.fc(x.mean((2, 3)))

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


def _register_architecture(
    name: str, wide: bool, block_count: int, widths: list[int]
) -> Callable[..., nn.Module]:
    def create_model(pretrained: bool = False, **settings: Any) -> nn.Module:
        settings.update(wide=wide, blocks=block_count, widths=widths)
        return build_model_with_cfg(CifarNet, name, pretrained, **settings)

    create_model.__name__ = name
    default_cfgs[name] = {"input_size": (3, 32, 32), "crop_pct": 1.0, "num_classes": 100, "classifier": "fc"}
    return register_model(create_model)


default_cfgs: dict[str, dict[str, Any]] = {}  # timm looks this name up in the registering module

for _depth, _widen_factor in ((16, 1), (16, 2), (40, 1), (40, 2)):
    _register_architecture(
        f"wrn_{_depth}_{_widen_factor}",
        True,
        (_depth - 4) // 6,
        [16, 16 * _widen_factor, 32 * _widen_factor, 64 * _widen_factor],
    )
for _depth in (20, 56):
    _register_architecture(f"resnet{_depth}", False, (_depth - 2) // 6, [16, 16, 32, 64])
for _depth in (8, 32):
    _register_architecture(f"resnet{_depth}x4", False, (_depth - 2) // 6, [32, 64, 128, 256])
