"""Formulas that several methods share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kdtool.data.masks import IGNORE_INDEX

FRACTION_OFFSET = 0.002  # added to each class's fraction, so that a few stray pixels do not dominate a batch


def pixel_weights(masks: Tensor, balance: float) -> Tensor:
    """Return class-balancing weights for the pixels of `masks`. They sum to 1, or to 0 if no pixel has a label."""
    # `bincount` would make the host wait for a GPU.
    counts = masks.new_zeros(IGNORE_INDEX + 1).scatter_add_(
        0, masks.flatten(), (masks != IGNORE_INDEX).flatten().long()
    )
    weights = (counts / counts.sum().clamp(min=1) + FRACTION_OFFSET) ** -balance * (counts > 0)
    return (weights / (weights * counts).sum().clamp(min=1e-6))[masks]


def compute_kl(student: Tensor, teacher: Tensor, weights: Tensor | None = None) -> Tensor:
    """KL(teacher || student) between logits along axis 1, averaged over all other axes, evenly or by `weights`."""
    divergences = F.kl_div(
        student.log_softmax(1), teacher.log_softmax(1), reduction="none", log_target=True
    ).sum(1)
    return divergences.mean() if weights is None else (divergences * weights).sum()


def compute_kd_loss(
    student: Tensor, teacher: Tensor, temperature: float, weights: Tensor | None = None
) -> Tensor:
    # The square keeps the gradient's scale constant as the temperature changes.
    return compute_kl(student / temperature, teacher / temperature, weights) * temperature**2


def _pool_to_grid(features: Tensor, grid: tuple[int, int]) -> Tensor:
    if features.shape[2:] == grid:
        return features
    # MPS pools only to a grid that divides the input.
    return F.adaptive_avg_pool2d(features.cpu() if features.is_mps else features, grid).to(features.device)


def pool_to_common_grid(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Pool the larger of two feature maps down to the smaller. Vectors stay as they are."""
    if first.ndim == 2:
        return first, second
    grid = min(first.shape[2], second.shape[2]), min(first.shape[3], second.shape[3])
    return _pool_to_grid(first, grid), _pool_to_grid(second, grid)


def flatten_to_tokens(features: Tensor) -> Tensor:
    """(B, C, H, W) -> (B, H * W, C)."""
    return features.flatten(2).transpose(1, 2)


def jitter_colors(pixels: Tensor, brightness: float, contrast: float, saturation: float) -> Tensor:
    """Scale each property of each image by a factor drawn from 1 - strength to 1 + strength."""
    draws = 2 * torch.rand(3, len(pixels), 1, 1, 1, device=pixels.device) - 1
    pixels = pixels * (1 + brightness * draws[0])
    pixels = pixels.mean((1, 2, 3), keepdim=True).lerp(pixels, 1 + contrast * draws[1])
    return pixels.mean(1, keepdim=True).lerp(pixels, 1 + saturation * draws[2]).clamp(0, 255)


def compute_ramp(progress: Tensor | float, start: float, end: float) -> Tensor:
    """Return 0 up to `start`, then a straight line to 1 at `end`."""
    progress = torch.as_tensor(progress)
    return ((progress - start) / max(end - start, 1e-9)).clamp(min=0).masked_fill(progress >= end, 1)
