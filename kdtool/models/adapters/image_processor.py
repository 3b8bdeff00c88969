"""Convert a `transformers` image processor to a `Preprocess`, verified on probe images."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from kdtool.config import validate_settings
from kdtool.data.image_size import ImageSize
from kdtool.data.preprocess import Preprocess
from kdtool.utils.errors import InputError

CONVNEXT_SQUASH_SIZE = 384  # ConvNeXt's processor, which ResNet shares, does not crop from this size up
LEVIT_RESIZE_RATIO = 256 / 224
MAX_PIXEL_ERROR = 1.5  # mean absolute difference, in 8-bit levels
PROBE_SIZES = (ImageSize(384, 768), ImageSize(768, 384))  # at 2:1 a resize needs no rounding


def _get_setting(processor: Any, name: str, default: Any = None) -> Any:
    value = getattr(processor, name, None)
    return default if value is None else value


def _create_probe(size: ImageSize) -> Image.Image:
    """Return a smooth random image: sensitive to the crop and the channel order, not to the resampler."""
    cells = np.random.default_rng(0).integers(0, 256, (size.height // 64, size.width // 64, 3), np.uint8)
    return Image.fromarray(cells).resize(size[::-1], Image.Resampling.BICUBIC)


def _get_crop_fraction(side: int, resized_side: int) -> float:
    """Return the `crop_pct` for which `Preprocess` resizes to exactly `resized_side`."""
    fraction = side / resized_side
    return fraction if math.floor(side / fraction) == resized_side else math.nextafter(fraction, 0)


def _iterate_geometries(processor: Any, size: ImageSize) -> Iterator[dict[str, Any]]:
    """Yield the crop settings that the processor's attributes may stand for, the most common first."""
    configured = _get_setting(processor, "size", {})
    shortest_edge = configured.get("shortest_edge")
    resized_side = shortest_edge or configured.get("height") or size.height
    crop_pct = _get_setting(processor, "crop_pct")
    if crop_pct and not _get_setting(processor, "do_center_crop"):
        is_squashed = size.height >= CONVNEXT_SQUASH_SIZE
        yield {
            "crop_pct": 1.0 if is_squashed else crop_pct,
            "crop_mode": "squash" if is_squashed else "center",
        }
    resized_sides = [resized_side, int(LEVIT_RESIZE_RATIO * resized_side), size.height]
    resized_sides += [int(resized_side / crop_pct)] if crop_pct else []  # PoolFormer
    resized_sides += [side] if (side := _get_setting(processor, "resize_short")) else []  # PP-LCNet
    for side, mode in product(resized_sides, ("center", "squash") if shortest_edge else ("squash", "center")):
        yield {"crop_pct": _get_crop_fraction(size.height, side), "crop_mode": mode}


def _iterate_normalizations(processor: Any) -> Iterator[dict[str, Any]]:
    """Yield the normalization in RGB order, and in BGR order with the flip after and before it."""
    mean, std = np.zeros(3), np.ones(3)
    if _get_setting(processor, "do_normalize"):
        mean, std = mean + processor.image_mean, std * processor.image_std
    # EfficientNet's processor may subtract 1 first, and divide by the standard deviation a second time.
    if _get_setting(processor, "rescale_offset"):
        mean = mean + 1
    if _get_setting(processor, "include_top"):
        std = std * processor.image_std
    is_rescaled = _get_setting(processor, "do_rescale", True)
    scale = 1 / _get_setting(processor, "rescale_factor", 1 / 255) if is_rescaled else 1
    for order, step in (("RGB", 1), ("BGR", 1), ("BGR", -1)):
        yield {
            "channel_order": order,
            "scale": scale,
            "mean": mean[::step].tolist(),
            "std": std[::step].tolist(),
        }


def _measure_pixel_error(preprocess: Preprocess, probe: Image.Image, expected: np.ndarray) -> float:
    """Return the mean absolute error in 8-bit levels, at the best offset of up to one pixel.

    Libraries round the offset of a center crop differently.
    """
    actual = preprocess.normalize(preprocess.crop(probe)[None])[0]
    levels_per_unit = preprocess.scale * np.array(preprocess.std)[:, None, None]
    height, width = preprocess.size
    return min(
        float(np.mean(levels_per_unit * abs(shifted - expected[:, 1:-1, 1:-1])))
        for top, left in product(range(3), repeat=2)
        for shifted in [actual[:, top : top + height - 2, left : left + width - 2]]
    )


def infer_preprocess(processor: Any, model_name: str) -> Preprocess:
    """Return the preprocessing that reproduces `processor` on a landscape and a portrait image.

    Raises InputError if there is none.
    """
    probes = [_create_probe(size) for size in PROBE_SIZES]
    outputs = [processor(probe, return_tensors="pt")["pixel_values"][0].float().numpy() for probe in probes]
    fix = "Save the model with a processor that resizes to a fixed size, with or without a center crop."
    if outputs[0].shape != outputs[1].shape or outputs[0].ndim != 3 or len(outputs[0]) != 3:
        raise InputError(
            f"The {type(processor).__name__} of '{model_name}' must return one shape (3, height, width), but "
            f"returns {outputs[0].shape} for a landscape and {outputs[1].shape} for a portrait image. {fix}"
        )
    size = ImageSize(*outputs[0].shape[1:])
    interpolation = Image.Resampling(int(processor.resample)).name.lower()
    errors = []
    for geometry, normalization in product(
        _iterate_geometries(processor, size), _iterate_normalizations(processor)
    ):
        settings = {**size._asdict(), "interpolation": interpolation, **geometry, **normalization}
        try:
            preprocess = validate_settings(Preprocess, settings, "preprocess.")
        except InputError:  # out of range, so this candidate is not what the processor does
            continue
        errors.append(
            max(_measure_pixel_error(preprocess, *pair) for pair in zip(probes, outputs, strict=True))
        )
        if errors[-1] <= MAX_PIXEL_ERROR:
            return preprocess
    detail = (
        f"the closest differs by {min(errors):.1f} of 255 levels" if errors else f"resample={interpolation}"
    )
    raise InputError(
        f"No supported preprocessing reproduces the {type(processor).__name__} of '{model_name}' ({detail}). {fix}"
    )
