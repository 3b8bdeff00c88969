"""Batched tensor operations that turn view parameters into pixels and masks on the training device."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kdtool.data.image_size import ImageSize
from kdtool.data.masks import IGNORE_INDEX
from kdtool.data.preprocess import Preprocess
from kdtool.train.image_store import ImageStore


def _evaluate_bicubic(distances: Tensor) -> Tensor:
    inner = (1.5 * distances - 2.5) * distances.square() + 1
    outer = ((2.5 - 0.5 * distances) * distances - 4) * distances + 2
    return inner.where(distances < 1, outer)


# Pillow's filters: the radius, and the weight at an absolute distance within that radius.
_FILTERS: dict[str, tuple[float, Callable[[Tensor], Tensor]]] = {
    "bilinear": (1.0, lambda distances: 1 - distances),
    "bicubic": (2.0, _evaluate_bicubic),
    "lanczos": (3.0, lambda distances: distances.sinc() * (distances / 3).sinc()),
}


class _Axis(NamedTuple):
    """Where one axis of each output lies in its window. Each tensor is (N, 1) except `centers`."""

    centers: Tensor  # (N, output length): the source coordinate of each output pixel
    scales: Tensor  # source pixels per output pixel, at least 1
    lengths: Tensor  # of the window's part that lies inside the image
    max_scale: float

    def get_inside_mask(self) -> Tensor:
        return (self.centers >= 0) & (self.centers < self.lengths)

    def get_nearest_indices(self) -> Tensor:
        return self.centers.clamp(min=0).minimum(self.lengths - 1).long()


def _read_crops(
    store: ImageStore, crops: np.ndarray, size: ImageSize, radius: float
) -> tuple[Tensor, _Axis, _Axis]:
    """Return the window around each crop, with a margin for a filter of `radius`, and its rows and columns."""
    image_sizes = store.sizes[crops["image"]]
    starts, ends = (crops["box"][:, corner] * image_sizes for corner in ([1, 0], [3, 2]))
    steps = (ends - starts) / size
    scales = steps.clip(min=1)
    origins = np.floor(starts - radius * scales).clip(0, image_sizes - 1).astype(np.int64)
    lengths = np.ceil(ends + radius * scales).clip(origins + 1, image_sizes) - origins
    windows = store.read_windows(crops["image"], origins, ImageSize(*map(int, lengths.max(0))))

    flipped = crops["flip"]
    starts[flipped, 1], steps[flipped, 1] = ends[flipped, 1], -steps[flipped, 1]
    table = np.stack([starts - origins, steps, scales, lengths]).T[..., None]  # (axis, N, column, 1)
    axes = []
    for columns, output_length, max_scale in zip(
        store.device.send(torch.from_numpy(table.astype(np.float32, order="C"))),
        size,
        scales.max(0),
        strict=True,
    ):
        start, step, scale, length = columns.unbind(1)
        positions = torch.arange(0.5, output_length, device=windows.device)
        axes.append(_Axis(start.addcmul(step, positions), scale, length, float(max_scale)))
    return windows, axes[0], axes[1]


def _resample_axis(pixels: Tensor, axis: _Axis, interpolation: str) -> Tensor:
    """Resample dimension 1 of (N, length, width, 3), with Pillow's antialiasing."""
    batch_size, length, *row_shape = pixels.shape
    if interpolation == "nearest":
        indices, weights = axis.get_nearest_indices()[..., None], None
    else:
        radius, evaluate_filter = _FILTERS[interpolation]
        scales, lengths = axis.scales[..., None], axis.lengths[..., None]
        centers = axis.centers.clamp(min=0).minimum(axis.lengths)[..., None]
        tap_offsets = torch.arange(math.ceil(2 * radius * axis.max_scale), device=pixels.device)
        taps = (centers - radius * scales + 0.5).floor().clamp(min=0) + tap_offsets
        distances = ((taps + 0.5 - centers) / scales).abs()
        weights = evaluate_filter(distances) * ((distances < radius) & (taps < lengths))
        weights = (weights / weights.sum(2, keepdim=True)).flatten(0, 1)
        indices = taps.clamp(max=length - 1).long()
    indices = indices + torch.arange(0, batch_size * length, length, device=pixels.device)[:, None, None]
    # Each output row is a weighted sum of a few input rows, which is what an embedding bag computes.
    rows = F.embedding_bag(
        indices.flatten(0, 1), pixels.reshape(batch_size * length, -1), mode="sum", per_sample_weights=weights
    )
    return rows.view(batch_size, -1, *row_shape)


def _rotate_and_shift(pixels: Tensor, crops: np.ndarray, store: ImageStore, mode: str) -> Tensor:
    """Rotate counter-clockwise and shift by whole pixels. Uncovered pixels are 0."""
    if not (crops["angle"].any() or crops["shift"].any()):
        return pixels
    height, width = pixels.shape[2:]
    cosines, sines = np.cos(np.radians(crops["angle"])), np.sin(np.radians(crops["angle"]))
    rotations = np.stack([cosines, -sines * height / width, sines * width / height, cosines], 1).reshape(
        -1, 2, 2
    )
    shifts = 2 * (crops["shift"] * (width, height)).round() / (width, height)
    matrices = np.concatenate([rotations, -rotations @ shifts[..., None]], 2, dtype=np.float32)
    # `affine_grid` is a matrix product, so the caller must not be under autocast.
    grid = F.affine_grid(
        store.device.send(torch.from_numpy(matrices)), list(pixels.shape), align_corners=False
    )
    return F.grid_sample(pixels, grid, mode, align_corners=False)


def render_crops(store: ImageStore, crops: np.ndarray, preprocess: Preprocess) -> Tensor:
    """Return float32 (N, 3, height, width) from 0 to 255, in `channels_last` layout, for `CROP_DTYPE` rows."""
    interpolation = preprocess.interpolation
    radius = 1.0 if interpolation == "nearest" else _FILTERS[interpolation][0]
    windows, rows, columns = _read_crops(store, crops, preprocess.size, radius)
    pixels = _resample_axis(windows[..., :3].float(), rows, interpolation)
    pixels = _resample_axis(pixels.transpose(1, 2), columns, interpolation).clamp_(0, 255).transpose(1, 2)
    if crops["box"].min() < 0 or crops["box"].max() > 1:
        inside = rows.get_inside_mask()[:, :, None] & columns.get_inside_mask()[:, None]
        color = store.device.send(torch.tensor(preprocess.border_color, dtype=torch.float32))
        pixels = pixels.where(inside[..., None], color)
    pixels = _rotate_and_shift(pixels.permute(0, 3, 1, 2), crops, store, "bilinear")
    return pixels.contiguous(memory_format=torch.channels_last)


def render_masks(store: ImageStore, crops: np.ndarray, size: ImageSize) -> Tensor:
    """Return int64 (N, height, width): the class of each pixel of `render_crops`, never interpolated."""
    windows, rows, columns = _read_crops(store, crops, size, radius=1.0)
    images = torch.arange(len(crops), device=windows.device)[:, None, None]
    masks = windows[..., 3][
        images, rows.get_nearest_indices()[:, :, None], columns.get_nearest_indices()[:, None]
    ]
    inside = rows.get_inside_mask()[:, :, None] & columns.get_inside_mask()[:, None]
    centered = (masks.float() - IGNORE_INDEX) * inside  # so that every uncovered pixel becomes IGNORE_INDEX
    return _rotate_and_shift(centered[:, None], crops, store, "nearest")[:, 0].long() + IGNORE_INDEX


def mix_pixels(pixels: Tensor, partner_pixels: Tensor, views: np.ndarray, store: ImageStore) -> Tensor:
    """Apply the Mixup weight and the CutMix box of each `VIEW_DTYPE` row."""
    table = store.device.send(torch.from_numpy(np.column_stack([views["cutmix_box"], views["mixup_weight"]])))
    left, top, right, bottom, weights = table.T[..., None, None, None]
    rows, columns = (torch.arange(0.5, length, device=pixels.device) / length for length in pixels.shape[2:])
    in_box = ((rows[:, None] >= top) & (rows[:, None] < bottom)) & ((columns >= left) & (columns < right))
    return pixels.lerp(partner_pixels, weights + in_box)


def resize_pixels(pixels: Tensor, size: ImageSize) -> Tensor:
    if pixels.shape[2:] == size:
        return pixels
    return F.interpolate(pixels, size, mode="bicubic", antialias=True).clamp_(0, 255)
