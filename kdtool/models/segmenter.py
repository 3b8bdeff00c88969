"""A timm backbone with a segmentation decoder, registered with timm so that it saves and loads as a timm model."""

from collections.abc import Sequence
from typing import Any, Literal

import timm
import torch
import torch.nn.functional as F
from timm.layers import to_2tuple
from timm.models import build_model_with_cfg, get_model_args, register_model
from torch import Tensor, nn
from torchvision.models.segmentation.deeplabv3 import ASPP
from torchvision.ops import Conv2dNormActivation

from kdtool.models.adapters.timm import TimmAdapter, to_size_argument
from kdtool.models.config_file import read_config
from kdtool.models.network import Network
from kdtool.models.source import ModelSource
from kdtool.models.stages import get_quarter_indices
from kdtool.utils.errors import InputError

Decoder = Literal["deeplab", "light"]
ARCHITECTURE = "kdtool_segmenter"
DEEPLAB_WIDTH = 256
SKIP_WIDTH = 48
FPN_WIDTH = 96


def _resize_map(x: Tensor, grid: Any) -> Tensor:
    return x if x.shape[2:] == grid else F.interpolate(x, grid, mode="bilinear")


def _create_separable_conv(in_channels: int, out_channels: int) -> nn.Module:
    """Return a depthwise separable convolution with no final ReLU: TaT reads the pre-activation map."""
    return nn.Sequential(
        Conv2dNormActivation(in_channels, in_channels, groups=in_channels),
        Conv2dNormActivation(in_channels, out_channels, 1, activation_layer=None),
    )


class DeepLab(nn.Module):
    """DeepLabV3+ (Chen et al., 2018). The backbone keeps its stride, so each shallower stage has a skip connection."""

    width, stride = DEEPLAB_WIDTH, 4

    def __init__(self, widths: list[int], grid_height: int) -> None:
        super().__init__()
        rates = [max(step, round(6 * step * grid_height / 33)) for step in (1, 2, 3)]  # 6, 12, 18 at 33 rows
        self.context = ASPP(widths[-1], rates, self.width)
        self.context.project[-1].p = 0.1
        self.skips = nn.ModuleList(Conv2dNormActivation(width, SKIP_WIDTH, 1) for width in widths[:-1])
        self.blend = _create_separable_conv(self.width + SKIP_WIDTH * len(self.skips), self.width)

    def forward(self, maps: list[Tensor], grid: Any) -> Tensor:
        parts = [layer(x) for layer, x in zip((*self.skips, self.context), maps, strict=True)]
        return self.blend(torch.cat([_resize_map(part, grid) for part in parts], dim=1))


class FpnDecoder(nn.Module):
    """A feature pyramid for small students: a top-down sum of the last three stages, then one convolution."""

    width, stride = FPN_WIDTH, 8

    def __init__(self, widths: list[int], grid_height: int) -> None:
        super().__init__()
        self.narrow = nn.ModuleList(Conv2dNormActivation(width, self.width, 1) for width in widths[-3:])
        self.blend = _create_separable_conv(self.width, self.width)

    def forward(self, maps: list[Tensor], grid: Any) -> Tensor:
        *shallow, x = (layer(x) for layer, x in zip(self.narrow, maps[-3:], strict=True))
        for skip in reversed(shallow):
            x = skip + _resize_map(x, skip.shape[2:])
        return self.blend(_resize_map(x, grid))


class Segmenter(nn.Module):
    def __init__(
        self,
        backbone: str,
        backbone_args: dict[str, Any],
        decoder: Decoder,
        side: int | Sequence[int],
        num_classes: int,
        **_: Any,
    ) -> None:
        super().__init__()
        self.backbone: Any = timm.models.model_entrypoint(backbone)(**{**backbone_args, "pretrained": False})
        example = torch.zeros(1, 3, *to_2tuple(side))
        with torch.no_grad():
            maps = self.backbone.eval().forward_intermediates(example, intermediates_only=True)
        is_isotropic = len({x.shape[2:] for x in maps}) == 1
        self.stages = get_quarter_indices(len(maps)) if is_isotropic else list(range(len(maps)))[-4:]
        self.backbone.prune_intermediate_layers(self.stages, prune_head=True)
        decoder_class: Any = {"deeplab": DeepLab, "light": FpnDecoder}[decoder]
        self.decoder: DeepLab | FpnDecoder = decoder_class(
            [maps[stage].shape[1] for stage in self.stages], maps[-1].shape[2]
        )
        self.num_features = decoder_class.width
        self.reset_classifier(num_classes)

    def train(self, mode: bool = True) -> "Segmenter":
        super().train(mode)
        self.backbone.train(mode and any(parameter.requires_grad for parameter in self.backbone.parameters()))
        return self

    def get_classifier(self) -> nn.Module:
        return self.classifier

    def reset_classifier(self, num_classes: int) -> None:
        if not num_classes:
            raise InputError("A segmentation model has no image-level embedding.")
        self.num_classes, self.classifier = num_classes, nn.Conv2d(self.num_features, num_classes, 1)

    def forward_features(self, x: Tensor) -> Tensor:
        maps = self.backbone.forward_intermediates(x, self.stages, norm=True, intermediates_only=True)
        return self.decoder(maps, tuple(-(-side // self.decoder.stride) for side in x.shape[2:]))

    def forward_head(self, x: Tensor) -> Tensor:
        return self.classifier(x.relu())

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


default_cfgs = {ARCHITECTURE: {"num_classes": 2, "classifier": "classifier"}}  # timm looks this name up


@register_model
def kdtool_segmenter(pretrained: bool = False, **settings: Any) -> nn.Module:
    return build_model_with_cfg(Segmenter, ARCHITECTURE, pretrained, **settings)


class SegmenterAdapter(TimmAdapter):
    @classmethod
    def matches(cls, source: ModelSource) -> bool:
        return read_config(source).get("architecture") == ARCHITECTURE

    @property
    def backbone(self) -> nn.Module:
        return self.model.backbone

    def compute_embedding(self, head_inputs: Sequence[Tensor]) -> Tensor:
        """Return one embedding for each position of the decoder's grid."""
        return head_inputs[0]


def build_segmenter(network: Network, classes: list[str], decoder: Decoder) -> Network:
    """Return a new network with the backbone weights of `network` and an untrained decoder."""
    model = network.model
    if not isinstance(network.adapter, TimmAdapter) or not hasattr(model, "forward_intermediates"):
        raise InputError(
            "Segmentation needs a timm backbone with feature maps, such as resnet50 or mobilenetv3."
        )
    segmenter = timm.create_model(
        ARCHITECTURE,
        backbone=network.adapter.architecture,
        backbone_args=get_model_args(model),
        decoder=decoder,
        side=to_size_argument(network.size),
        num_classes=len(classes),
    )
    weights = model.state_dict()
    segmenter.backbone.load_state_dict({name: weights[name] for name in segmenter.backbone.state_dict()})
    metadata = network.metadata.model_copy(update={"task": "segmentation"})
    result = Network(segmenter, metadata, SegmenterAdapter(segmenter))
    result.pretrained = network.pretrained
    result.reset_head(classes)
    result.set_preprocess(crop_pct=1.0, crop_mode="squash")
    result.use_channels_last()
    return result.eval()
