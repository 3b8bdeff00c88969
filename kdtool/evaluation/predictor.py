"""Open any model as a `Predictor`. Torch is imported only for a PyTorch model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kdtool.config import MAX_SIZE, MIN_SIZE, validate_settings
from kdtool.data.image_size import ImageSize
from kdtool.data.preprocess import Preprocess
from kdtool.evaluation.class_names import resolve_output_names
from kdtool.evaluation.evaluator import Predictor
from kdtool.models.metadata import ModelMetadata
from kdtool.models.onnx_model import OnnxModel
from kdtool.models.source import ModelSource
from kdtool.tasks import get_model_task
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError

SIZE_KEYS = frozenset({"height", "width"})


def apply_class_names(metadata: ModelMetadata, class_names: list[str] | None) -> ModelMetadata:
    """Return `metadata` with the names from --classes, if any were given."""
    return (
        metadata
        if class_names is None
        else metadata.with_classes(resolve_output_names(metadata, class_names))
    )


def merge_overrides(size: int | None, preprocess: Mapping[str, Any] | None) -> dict[str, Any]:
    """Validate --size and --preprocess, and return them as `Preprocess` fields."""
    overrides = {**({} if size is None else dict.fromkeys(SIZE_KEYS, size)), **(preprocess or {})}
    if size is not None and not MIN_SIZE <= size <= MAX_SIZE:
        raise InputError(f"--size must be from {MIN_SIZE} to {MAX_SIZE}, got {size}.")
    validated = validate_settings(Preprocess, overrides, "preprocess.")
    for key in sorted(SIZE_KEYS):
        if not MIN_SIZE <= (value := getattr(validated, key)) <= MAX_SIZE:
            raise InputError(f"preprocess.{key} must be from {MIN_SIZE} to {MAX_SIZE}, got {value}.")
    return {key: getattr(validated, key) for key in overrides}


def _apply_overrides(metadata: ModelMetadata, overrides: Mapping[str, Any]) -> ModelMetadata:
    task = get_model_task(metadata)
    for key, required in task.required_preprocess.items():
        if overrides.get(key, required) != required:
            raise InputError(f"A {task.name} model needs preprocess.{key}={required}, got {overrides[key]}.")
    preprocess = metadata.preprocess.model_copy(update=overrides)
    if "mean" in overrides and max(preprocess.mean) * preprocess.scale > 256:
        raise InputError(
            f"preprocess.mean={list(preprocess.mean)} is in pixel values, but they are first divided by "
            f"scale={preprocess.scale:g}. Add --preprocess scale=1, and give std in pixel values too."
        )
    return metadata.model_copy(update={"preprocess": preprocess})


def _open_onnx(source: ModelSource, embedding: bool, overrides: Mapping[str, Any]) -> Predictor:
    model = OnnxModel(Path(source.target), overrides, embedding)
    model.metadata = _apply_overrides(model.metadata, overrides)
    if SIZE_KEYS & set(overrides):  # a graph with dynamic axes may still reject the size
        model(np.zeros((1, *model.metadata.preprocess.size, 3), np.uint8))
    return model


def _open_network(
    source: ModelSource, device: str, embedding: bool, overrides: Mapping[str, Any]
) -> Predictor:
    from kdtool.evaluation.torch_predictor import TorchPredictor
    from kdtool.hardware.device import select_device
    from kdtool.models.loading import load_network

    selected_device = select_device(device)
    # A transformer must be built for its input size. An override of one side is checked by a dry run.
    height, width = overrides.get("height"), overrides.get("width")
    network = load_network(
        source, ImageSize(height, width) if height and width else None, warn_if_assumed=False
    )
    loaded_size = network.size
    network.metadata = _apply_overrides(network.metadata, overrides)
    network.set_preprocess()
    has_partial_patches = any(side % network.size_multiple for side in network.size)
    if network.size != loaded_size and (has_partial_patches or not network.accepts_size(network.size)):
        raise InputError(
            f"'{source.name}' does not support height={network.size.height}, width={network.size.width}; "
            f"expected height={loaded_size.height}, width={loaded_size.width}. Give both sides, or --size."
        )
    if embedding:
        network.reset_head([])
    else:
        network.require_classifier()
    return TorchPredictor(network, selected_device)


def open_predictor(
    source: ModelSource, device: str, embedding: bool, overrides: Mapping[str, Any]
) -> Predictor:
    """`overrides` is a result of `merge_overrides`. With `embedding`, the predictor outputs embeddings."""
    if source.kind != "onnx":
        return _open_network(source, device, embedding, overrides)
    if device.lower() not in ("auto", "cpu"):
        logger.info(f"'{source.name}' is an ONNX file and runs on the CPU, so --device does not apply to it.")
    return _open_onnx(source, embedding, overrides)
