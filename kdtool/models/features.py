"""Locate classifier and attention layers, and convert layer outputs to feature maps."""

import copy
import math
from typing import Any, Literal, get_args

from timm.layers import Attention
from torch import Tensor, nn

from kdtool.data.image_size import ImageSize

Stage = Literal["stage1", "stage2", "stage3", "stage4"]
STAGES: tuple[str, ...] = get_args(Stage)
MAX_PREFIX_TOKENS = 8  # class, distillation and register tokens
_TOKEN_STRIDES = (2, 4, 8, 16, 32, 64)


class DualClassifier(nn.Module):
    """Two classifiers that share one embedding. The output is the mean of their logits."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.pair = nn.ModuleList([classifier, copy.deepcopy(classifier)])

    def forward(self, x: Tensor) -> Tensor:
        return (self.pair[0](x) + self.pair[1](x)) / 2


def find_classifiers(model: Any) -> list[nn.Module]:
    """Return the layers whose outputs are averaged into the logits: usually one, none for a bare backbone."""
    if getattr(model, "num_classes", None) == 0:
        return []
    layer_types: tuple[type[nn.Module], ...] = (nn.Linear,)
    roots = [model]
    if hasattr(model, "get_classifier"):
        layer_types, classifier = (nn.Linear, nn.Conv2d), model.get_classifier()
        roots = list(classifier) if isinstance(classifier, tuple | nn.ModuleList) else [classifier]
        if hasattr(classifier, "head_dist"):  # RepViT nests its two heads in one module
            roots = [classifier.head, classifier.head_dist]
    layers: list[nn.Module] = []
    for root in roots:
        if dual := next((module for module in root.modules() if isinstance(module, DualClassifier)), None):
            return list(dual.pair)
        layers += [module for module in root.modules() if isinstance(module, layer_types)][-1:]
    return layers


def find_last_attention(model: Any) -> Any:
    """Return the last block's attention module if it is timm's global attention, else None."""
    blocks = getattr(model, "blocks", None)
    if not isinstance(blocks, nn.Sequential | nn.ModuleList):
        return None
    attention = getattr(blocks[-1], "attn", None)
    return attention if isinstance(attention, Attention) else None


def split_qkv(output: Tensor, attention: Any) -> Tensor:
    """Reshape a `qkv` layer's output to (batch, 3, heads, tokens, head_dim), prefix tokens included."""
    qkv = output.unflatten(-1, (3, attention.num_heads, -1)).permute(0, 2, 3, 1, 4).clone()
    qkv[:, 0], qkv[:, 1] = attention.q_norm(qkv[:, 0].clone()), attention.k_norm(qkv[:, 1].clone())
    return qkv


def infer_token_grid(
    token_count: int, input_size: ImageSize | None, prefix_count: int = 0, patch_size: ImageSize | None = None
) -> ImageSize | None:
    """Return the grid of the patch tokens that end a sequence of `token_count`, or None if no grid fits.

    `input_size=None` means any square. `prefix_count` is tried first; some blocks have another number.
    """
    if token_count <= prefix_count:
        return None
    if input_size is None or input_size.height == input_size.width:
        sides = [math.isqrt(token_count - prefix_count), math.isqrt(token_count)]
        grids = [ImageSize(side, side) for side in sides]
    else:
        strides = [patch_size] if patch_size else []
        strides += [ImageSize(stride, stride) for stride in _TOKEN_STRIDES]
        grids = [
            ImageSize(rounding(input_size.height / stride.height), rounding(input_size.width / stride.width))
            for stride in strides
            for rounding in (math.floor, math.ceil)
        ]
    matches = [grid for grid in grids if token_count - grid.area == prefix_count]
    matches += [grid for grid in grids if grid.area and 0 <= token_count - grid.area <= MAX_PREFIX_TOKENS]
    return matches[0] if matches else None


def _has_input_aspect_ratio(height: int, width: int, input_size: ImageSize | None) -> bool:
    if input_size is None or input_size.height == input_size.width:
        return height == width
    # Strided layers round each side by less than one cell.
    return abs(height * input_size.width - width * input_size.height) < input_size.height + input_size.width


def to_feature_map(
    output: Any, model: Any, input_size: ImageSize | None = None, patch_size: ImageSize | None = None
) -> Tensor | None:
    """Convert a layer's tokens or map to (batch, channels, height, width); None if it has no spatial grid.

    `input_size` is the size of the model's input; None means any square.
    """
    while isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor) or output.ndim not in (3, 4):
        return None
    if output.ndim == 3:
        grid = infer_token_grid(
            output.shape[1], input_size, getattr(model, "num_prefix_tokens", 0), patch_size
        )
        if grid is None:
            return None
        return output[:, -grid.area :].unflatten(1, (grid.height, grid.width)).permute(0, 3, 1, 2)
    fits_nhwc = _has_input_aspect_ratio(output.shape[1], output.shape[2], input_size)
    fits_nchw = _has_input_aspect_ratio(output.shape[2], output.shape[3], input_size)
    is_nhwc = fits_nhwc and (not fits_nchw or getattr(model, "output_fmt", None) == "NHWC")
    return output.permute(0, 3, 1, 2) if is_nhwc else output
