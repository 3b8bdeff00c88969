"""View parameters: the crop, flip and mix of an image, as a pure function of (digest, view number, seed).

A view is one row of a structured array. `train/transforms.py` turns rows into pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from kdtool.config import DEFAULT_MIN_AREA, AugmentConfig, ResizeMode, ViewsConfig
from kdtool.data.image_size import ImageSize
from kdtool.data.samples import Sample

CENTER = 0  # the view number of the unaugmented view
MAX_ASPECT_RATIO = 4 / 3
BETA_TABLE_SIZE = 4096

# Boxes are (left, top, right, bottom), as fractions of the image. With padding they extend beyond 0 and 1.
CROP_DTYPE = np.dtype([("image", "i8"), ("box", "f4", 4), ("flip", "?"), ("angle", "f4"), ("shift", "f4", 2)])
VIEW_DTYPE = np.dtype(
    [
        ("crop", CROP_DTYPE),
        ("partner", CROP_DTYPE),  # equal to `crop` in an unmixed view
        ("mixup_weight", "f4"),  # of the partner
        ("cutmix_box", "f4", 4),  # the part of the output that shows the partner
    ]
)
_CROP_STREAM, _PARTNER_STREAM, _MIX_STREAM = range(3)


@dataclass(frozen=True)
class Crop:
    """One of several color-distorted crops that a method requests in place of the plain view."""

    area: tuple[float, float]
    blur: float  # probability
    solarise: float = 0.0  # probability


def _splitmix64(state: np.ndarray) -> np.ndarray:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@cache
def _get_beta_quantiles(alpha: float) -> np.ndarray:
    return np.sort(np.random.default_rng(0).beta(alpha, alpha, BETA_TABLE_SIZE))


def _place_boxes(extents: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return boxes of (width, height) `extents` inside the unit square, at `positions` from 0 to 1."""
    origins = positions * (1 - extents)
    return np.hstack([origins, origins + extents])


def sample_boxes(
    frame_ratios: np.ndarray | float, area: tuple[float, float], uniforms: np.ndarray
) -> np.ndarray:
    """Return boxes that cover a fraction `area` of frames with the given width / height, with sides within 3:4.

    `uniforms` has shape (N, 4). A minimum area of 1 gives the whole frame.
    """
    if area[0] == 1:
        return _place_boxes(np.ones((len(uniforms), 2)), uniforms[:, 2:])
    areas = area[0] + (area[1] - area[0]) * uniforms[:, 0]
    ratios = MAX_ASPECT_RATIO ** (2 * uniforms[:, 1] - 1) / frame_ratios
    widths = np.minimum(np.sqrt(areas * ratios), MAX_ASPECT_RATIO / frame_ratios)
    heights = np.minimum(np.sqrt(areas / ratios), MAX_ASPECT_RATIO * frame_ratios)
    return _place_boxes(np.stack([widths, heights], 1).clip(max=1), uniforms[:, 2:])


def jitter_views(views: np.ndarray, max_area: float, flip: bool, rng: np.random.Generator) -> np.ndarray:
    """Return a copy of `views` that loses up to `max_area` of each crop, with a new flip if `flip` is set."""
    views, uniforms = views.copy(), rng.random((len(views), 5))
    inner = sample_boxes(1.0, (1 - max_area, 1.0), uniforms[:, :4])
    for crops in (views["crop"], views["partner"]):
        origins, extents = crops["box"][:, :2], crops["box"][:, 2:] - crops["box"][:, :2]
        crops["box"] = np.tile(origins, 2) + inner * np.tile(extents, 2)
        crops["flip"] ^= flip & (uniforms[:, 4] < 0.5)
    return views


def get_partner_fractions(views: np.ndarray) -> np.ndarray:
    """Return the fraction of each view that shows its partner, which is the weight of the partner's label."""
    boxes = views["cutmix_box"]
    return views["mixup_weight"] + (boxes[:, 2:] - boxes[:, :2]).prod(1)


class ViewGenerator:
    def __init__(
        self,
        samples: Sequence[Sample],
        config: ViewsConfig,
        augment: AugmentConfig,
        resize: ResizeMode,
        input_size: ImageSize,
    ) -> None:
        """Only the aspect ratio of `input_size` is used. Mixing partners are drawn from `samples`."""
        self.config, self.augment, self.resize = config, augment, resize
        self._area = config.min_area or DEFAULT_MIN_AREA, 1.0
        self._keys = np.array([int.from_bytes(sample.digest[:8]) for sample in samples], np.uint64)
        # Width / height of each image, in units in which the input is square.
        self._frame_ratios = np.array([sample.size.width / sample.size.height for sample in samples])
        self._frame_ratios *= input_size.height / input_size.width

    def _draw_uniforms(self, indices: np.ndarray, numbers: np.ndarray, stream: int) -> np.ndarray:
        """Return (N, 10) values in [0, 1) from a counter-based generator, so rows are independent of the batch."""
        state = _splitmix64(self._keys[indices] ^ np.uint64(self.config.seed << 8 | stream))
        state = _splitmix64(state ^ numbers.astype(np.uint64))
        return (_splitmix64(state[:, None] + np.arange(10, dtype=np.uint64)) >> np.uint64(11)) / 2**53

    def _generate_crops(
        self, indices: np.ndarray, uniforms: np.ndarray, area: tuple[float, float], is_center: np.ndarray
    ) -> np.ndarray:
        config, ratios = self.config, self._frame_ratios[indices]
        squares = np.stack([1 / ratios, ratios], 1)  # the sides of a square as high, or as wide, as the image
        is_cropped = self.resize == "crop"
        boxes = sample_boxes(ratios if is_cropped else 1.0, area, uniforms[:, :4])
        center_extents = squares.clip(max=1) * config.centre if is_cropped else np.ones_like(squares)
        boxes[is_center] = _place_boxes(center_extents, np.array(0.5))[is_center]
        if self.resize == "pad":
            boxes = 0.5 + (boxes - 0.5) * np.tile(squares.clip(min=1), 2)

        crops = np.zeros(len(indices), CROP_DTYPE)
        crops["image"], crops["box"] = indices, boxes
        crops["flip"] = ~is_center & (uniforms[:, 4] < 0.5) & (config.flip is True)
        is_rotated = ~is_center & (uniforms[:, 5] < 0.5)
        crops["angle"] = np.where(is_rotated, config.rotation * (2 * uniforms[:, 6] - 1), 0) + 0.0  # no -0.0
        crops["shift"] = np.where(is_center[:, None], 0, config.shift * (2 * uniforms[:, 7:9] - 1)) + 0.0
        return crops

    def _mix_views(self, views: np.ndarray, numbers: np.ndarray, is_center: np.ndarray) -> None:
        augment, indices = self.augment, views["crop"]["image"]
        uniforms = self._draw_uniforms(indices, numbers, _MIX_STREAM)
        partners = self._generate_crops(
            (uniforms[:, 0] * len(self._keys)).astype(np.int64),
            self._draw_uniforms(indices, numbers, _PARTNER_STREAM),
            self._area,
            is_center,
        )
        is_mixed = ~is_center & (uniforms[:, 1] < augment.mix_probability)
        views["partner"][is_mixed] = partners[is_mixed]
        cutmix_probability = bool(augment.cutmix) / (bool(augment.cutmix) + bool(augment.mixup))
        is_cutmix, quantiles = (
            uniforms[:, 2] < cutmix_probability,
            (uniforms[:, 3] * BETA_TABLE_SIZE).astype(int),
        )
        if augment.mixup:
            views["mixup_weight"] = _get_beta_quantiles(augment.mixup)[quantiles] * (is_mixed & ~is_cutmix)
        if augment.cutmix:
            half_sides = np.sqrt(_get_beta_quantiles(augment.cutmix)[quantiles])[:, None] / 2
            boxes = np.hstack([uniforms[:, 4:6] - half_sides, uniforms[:, 4:6] + half_sides]).clip(0, 1)
            views["cutmix_box"] = boxes * (is_mixed & is_cutmix)[:, None]

    def generate_views(
        self, indices: np.ndarray, numbers: np.ndarray, crop: Crop | None = None
    ) -> np.ndarray:
        """Return a `VIEW_DTYPE` row for view `numbers[i]` of each image `indices[i]`."""
        is_center = (numbers == CENTER) & (crop is None)
        area = crop.area if crop else self._area
        views = np.zeros(len(indices), VIEW_DTYPE)
        uniforms = self._draw_uniforms(indices, numbers, _CROP_STREAM)
        views["crop"] = views["partner"] = self._generate_crops(indices, uniforms, area, is_center)
        if self.augment.mixes:
            self._mix_views(views, numbers, is_center)
        return views
