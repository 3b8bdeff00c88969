"""The class names and the preprocessing that other tools state or imply in an ONNX file's properties."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kdtool.data.class_names import normalize_class_name
from kdtool.utils.errors import InputError

Properties = Mapping[str, str]  # with keys in lower case
PreprocessFields = dict[str, Any]

RAW_PIXELS: PreprocessFields = {"scale": 1.0, "mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
_UNIT_RANGE = RAW_PIXELS | {"scale": 255.0}
_CLASS_NAME_KEYS = ("names", "class_names", "classes", "labels", "id2label")
_NORMALIZATION_KEYS = (
    ("mean", "std"),
    ("image_mean", "image_std"),
    ("standardization_mean", "standardization_std"),
)
_ULTRALYTICS_DETECTION_TASKS = ("detect", "segment", "pose", "obb")
# The image properties of the ONNX standard (docs/MetadataProps.md).
_PIXEL_FORMATS = {"rgb8": "RGB", "bgr8": "BGR"}
_PIXEL_RANGES = {
    "nominalrange_0_255": RAW_PIXELS,
    "normalized_0_1": _UNIT_RANGE,
    "normalized_1_1": {"scale": 255.0, "mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)},
}
_MODEL_API_CROP_MODES = {"standard": "squash", "crop": "center"}


@dataclass(frozen=True)
class ProducerMetadata:
    class_names: list[str]  # empty if the file has none
    preprocess: PreprocessFields  # only the fields that the file determines; not validated


def _parse_literal(text: str) -> Any:
    """Parse JSON or a Python literal. Return None for any other text."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _read_class_names(properties: Properties) -> list[str]:
    if labels := properties.get("model_info labels"):
        return labels.split()
    for key in _CLASS_NAME_KEYS:
        names = _parse_literal(properties.get(key, ""))
        if isinstance(names, dict):
            names_by_index = {str(index): name for index, name in names.items()}
            names = [names_by_index.get(str(index)) for index in range(len(names))]
        if isinstance(names, list | tuple) and names and all(isinstance(name, str | int) for name in names):
            return list(map(str, names))
    return []


def _read_standard_preprocess(properties: Properties) -> PreprocessFields:
    fields = dict(_PIXEL_RANGES.get(properties.get("image.nominalpixelrange", "").lower(), {}))
    if channel_order := _PIXEL_FORMATS.get(properties.get("image.bitmappixelformat", "").lower()):
        fields["channel_order"] = channel_order
    return fields


def _read_mean_and_std(properties: Properties) -> PreprocessFields:
    for keys in _NORMALIZATION_KEYS:
        mean, std = (_parse_literal(properties.get(key, "")) for key in keys)
        if isinstance(mean, list | tuple) and isinstance(std, list | tuple):
            is_in_pixels = max(*mean, *std) > 1
            return {
                "scale": 1.0 if is_in_pixels else 255.0,
                "mean": _expand_channels(mean),
                "std": _expand_channels(std),
            }
    return {}


def _expand_channels(values: Any) -> tuple[float, ...]:
    return tuple(map(float, values)) * (3 if len(values) == 1 else 1)


def _read_model_api_preprocess(properties: Properties) -> PreprocessFields:
    """Read the `model_info` properties of OpenVINO's Model API, which Geti and its training extensions write."""
    fields: PreprocessFields = {}
    mean, std = (properties.get(f"model_info {key}_values", "").split() for key in ("mean", "scale"))
    if mean or std:
        is_unit_range = properties.get("model_info intensity_mode") == "scale_to_unit"
        fields = {
            "scale": 255.0 if is_unit_range else 1.0,
            "mean": _expand_channels(mean or [0]),
            "std": _expand_channels(std or [1]),
        }
    if crop_mode := _MODEL_API_CROP_MODES.get(properties.get("model_info resize_type", "")):
        fields |= {"crop_mode": crop_mode, "crop_pct": 1.0, "interpolation": "bilinear"}
    return fields


def _read_ultralytics_preprocess(properties: Properties) -> PreprocessFields:
    """Match `classify_transforms` of Ultralytics, and of YOLOv5, whose files have only `stride` and `names`."""
    geometry = {"crop_mode": "center", "crop_pct": 1.0, "interpolation": "bilinear"}
    if properties.get("task") != "classify" or "names" not in properties:
        return geometry if set(properties) == {"stride", "names"} else {}
    fields = _UNIT_RANGE | geometry | {"channel_order": "RGB"}
    if size := _parse_literal(properties.get("imgsz", "")):
        height, width = (size, size) if isinstance(size, int) else size
        fields |= {"height": height, "width": width, "crop_mode": "center" if height == width else "squash"}
    return fields


def read_producer_metadata(properties: Mapping[str, str], path: Path) -> ProducerMetadata:
    properties = {key.lower(): value for key, value in properties.items()}
    if (task := properties.get("task")) in _ULTRALYTICS_DETECTION_TASKS and "stride" in properties:
        raise InputError(
            f"'{path}' is an object detector (task={task}), which is not supported. "
            "Give a classifier or a semantic segmentation model."
        )
    try:
        preprocess = (
            _read_standard_preprocess(properties)
            | _read_ultralytics_preprocess(properties)
            | _read_model_api_preprocess(properties)
            | _read_mean_and_std(properties)
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"The metadata of '{path}' has an invalid size, mean or std: {error}.") from error
    return ProducerMetadata(
        [normalize_class_name(name) for name in _read_class_names(properties)], preprocess
    )
