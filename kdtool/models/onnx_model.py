"""Run an ONNX file, from kdtool or from another tool, as a predictor. This needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kdtool.config import MAX_SIZE, validate_settings
from kdtool.data.image_size import ImageSize
from kdtool.data.preprocess import NORMALIZATION_KEYS, Preprocess
from kdtool.models.metadata import ModelMetadata
from kdtool.models.onnx_metadata import METADATA_KEY, deserialize_metadata
from kdtool.models.onnx_outputs import OutputDecoder, select_output
from kdtool.models.onnx_producers import RAW_PIXELS, PreprocessFields, read_producer_metadata
from kdtool.runtimes.base import Runtime
from kdtool.runtimes.inputs import ImageInput, check_input_shape, find_image_input
from kdtool.runtimes.onnx_stats import read_onnx
from kdtool.runtimes.onnx_tracing import GraphTracer
from kdtool.runtimes.registry import load_runtime
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError, format_list

_REPORTED_KEYS = ("height", "width", "crop_mode", "crop_pct", "channel_order", "scale", "mean", "std")
_INTEGER_INPUTS: dict[str, PreprocessFields] = {
    "uint8": RAW_PIXELS,
    "int8": RAW_PIXELS | {"mean": (128.0, 128.0, 128.0)},  # the convention of TensorFlow Lite's converter
}
MAX_BATCH_PIXELS = 2**22  # bounds the memory of one inference with a dynamic batch size


def _get_image_input(runtime: Runtime) -> ImageInput:
    specs = runtime.get_input_specs()
    image_input = find_image_input(specs)
    if image_input is None or len(specs) > 1:
        inputs = format_list(f"{spec.name} {list(spec.shape)}" for spec in specs)
        raise InputError(
            f"'{runtime.path}' must have one input, a batch of images, but has {inputs or 'none'}."
        )
    if max(size := image_input.resolve_size()) > MAX_SIZE:
        raise InputError(
            f"The input of '{runtime.path}' is {size.width}x{size.height} px, and the limit is {MAX_SIZE} px per "
            "side. Export the model at a smaller size."
        )
    return image_input


def _get_fixed_sides(image_input: ImageInput) -> dict[str, int]:
    sides = {"height": image_input.height, "width": image_input.width}
    return {key: length for key, length in sides.items() if length}


def _read_stated_preprocess(runtime: Runtime, image_input: ImageInput) -> PreprocessFields:
    """Return the `Preprocess` fields that follow from the file's metadata, input type and input shape."""
    properties = runtime.get_properties()
    if METADATA_KEY in properties:
        return dict(deserialize_metadata(properties, runtime.path).preprocess)
    return (
        read_producer_metadata(properties, runtime.path).preprocess
        | _INTEGER_INPUTS.get(image_input.dtype.name, {})
        | _get_fixed_sides(image_input)
    )


def read_onnx_metadata(path: Path) -> ModelMetadata | None:
    """Return the metadata that kdtool stored in the file, or None for a third-party file."""
    properties = load_runtime(path).get_properties()
    return deserialize_metadata(properties, path) if METADATA_KEY in properties else None


def read_stated_keys(path: Path) -> frozenset[str]:
    """Return the `Preprocess` fields that the file determines, without running the model."""
    runtime = load_runtime(path)
    return frozenset(_read_stated_preprocess(runtime, _get_image_input(runtime)))


class OnnxModel:
    """A model whose outputs are logits, or an embedding if `metadata.output` says so.

    Attributes:
        metadata: Complete for any file. For a third-party file, it comes from the properties and a probe run.
        assumed_keys: The `Preprocess` fields that neither the file nor `preprocess_overrides` determines.
    """

    def __init__(
        self, path: Path, preprocess_overrides: Mapping[str, Any] | None = None, embedding: bool = False
    ) -> None:
        self.path = path
        self.runtime = load_runtime(path)
        self.image_input = _get_image_input(self.runtime)
        self.decoder = OutputDecoder()
        properties = self.runtime.get_properties()
        stated = _read_stated_preprocess(self.runtime, self.image_input)
        fields = stated | dict(preprocess_overrides or {})
        self.assumed_keys = frozenset(Preprocess.model_fields) - set(fields)
        if METADATA_KEY in properties:
            metadata = deserialize_metadata(properties, path)
            self.metadata = metadata.model_copy(update={"preprocess": self._validate_preprocess(fields)})
        else:
            self.decoder, self.metadata = self._infer_metadata(fields, embedding)
        if embedding and self.metadata.output != "embedding":
            raise InputError(
                f"'{path}' outputs classes. Give its run directory, or export it with --embedding."
            )

    @property
    def preprocess_is_assumed(self) -> bool:
        """Whether the normalization is a default, which neither the file nor an override determines."""
        return self.assumed_keys >= NORMALIZATION_KEYS

    def _validate_preprocess(self, fields: PreprocessFields) -> Preprocess:
        preprocess = validate_settings(Preprocess, fields, "preprocess.")
        for key, length in _get_fixed_sides(self.image_input).items():
            if (value := getattr(preprocess, key)) != length:
                raise InputError(f"The input of '{self.path}' has a fixed {key} of {length}, got {value}.")
        check_input_shape(self.image_input.get_shape(preprocess.size), f"The input of '{self.path}'")
        return preprocess

    def _infer_metadata(
        self, fields: PreprocessFields, embedding: bool
    ) -> tuple[OutputDecoder, ModelMetadata]:
        """Probe a third-party file. `fields` are the stated and overridden preprocessing."""
        tracer = GraphTracer(read_onnx(self.path).graph)
        if self.preprocess_is_assumed and tracer.normalizes_pixels(self.image_input.name):
            fields = RAW_PIXELS | fields
        preprocess = self._validate_preprocess(fields)
        class_names = read_producer_metadata(self.runtime.get_properties(), self.path).class_names
        output = select_output(
            self.path,
            self._probe_outputs(preprocess),
            tracer,
            preprocess.size,
            self.image_input.channels_last,
            len(class_names) or None,
            embedding,
        )
        metadata = ModelMetadata(
            preprocess=preprocess, has_sigmoid=output.decoder.encoding.activation == "sigmoid"
        )
        if output.is_map:  # a mask covers the whole image
            whole_image = {"crop_pct": 1.0, "crop_mode": "squash"}
            self.assumed_keys -= set(whole_image)
            metadata = ModelMetadata(
                preprocess=self._validate_preprocess(whole_image | fields), task="segmentation"
            )
        if output.is_embedding:
            return output.decoder, metadata.with_classes([], named=False)
        if len(class_names) == output.channel_count:
            return output.decoder, metadata.with_classes(class_names)
        if class_names:
            logger.warning(
                f"'{self.path.name}' has {len(class_names)} class names for {output.channel_count} outputs, "
                "so the names are ignored."
            )
        return output.decoder, metadata.with_numbered_classes(output.channel_count)

    def _probe_outputs(self, preprocess: Preprocess) -> dict[str, np.ndarray | None]:
        """Return each output for a dark and a bright random image; None for an output with no batch axis."""
        noise = np.random.default_rng(0).integers(0, 128, (1, *preprocess.size, 3), np.uint8)
        runs = [self._run_batch(preprocess.normalize(crops)) for crops in (noise, 255 - noise)]
        return {
            name: np.concatenate(outputs)
            if all(output is not None and output.shape == outputs[0].shape for output in outputs)
            else None
            for name, *outputs in zip(self.runtime.get_output_names(), *runs, strict=True)
        }

    def _run_batch(self, images: np.ndarray) -> list[Any]:
        """Run one inference. Each output has one row per image, or is None if it has no batch axis."""
        image_input = self.image_input
        image_count = len(images)
        batch_size = image_input.batch_size or image_count
        if image_input.channel_count == 1:
            images = images.mean(1, keepdims=True)
        if image_input.channels_last:
            images = images.transpose(0, 2, 3, 1)
        images = np.ascontiguousarray(images, image_input.dtype)
        if image_count < batch_size:  # a fixed batch is padded by repetition
            images = np.resize(images, (batch_size, *images.shape[1:]))
        return [
            output[:image_count]
            if isinstance(output, np.ndarray) and output.shape[:1] == (batch_size,)
            else None
            for output in self.runtime.run({image_input.name: images})
        ]

    def _compute_batch_logits(self, images: np.ndarray) -> np.ndarray:
        output = self._run_batch(images)[self.decoder.index]
        if output is None:
            raise InputError(
                f"'{self.path}' does not output one row per image for a batch of {len(images)}. "
                "Export it with a dynamic batch size throughout, or with a fixed one."
            )
        return self.decoder.decode(output)

    def _split_batches(self, images: np.ndarray) -> list[np.ndarray]:
        batch_size = self.image_input.batch_size or max(
            1, MAX_BATCH_PIXELS // self.metadata.preprocess.size.area
        )
        return [images[start : start + batch_size] for start in range(0, len(images), batch_size)]

    def __call__(self, crops: np.ndarray) -> np.ndarray:
        """Map uint8 (B, H, W, 3) to float32 (B, outputs), or to (B, classes, h, w) for segmentation."""
        batches = map(self.metadata.preprocess.normalize, self._split_batches(crops))
        return np.concatenate([self._compute_batch_logits(batch) for batch in batches])

    def compute_logits(self, images: np.ndarray) -> np.ndarray:
        """Like `__call__`, for normalized (B, 3, H, W) images."""
        return np.concatenate([self._compute_batch_logits(batch) for batch in self._split_batches(images)])


def load_onnx_model(
    path: Path,
    size: ImageSize | None = None,
    preprocess_overrides: Mapping[str, Any] | None = None,
    *,
    embedding: bool = False,
) -> OnnxModel:
    """Open `path` with `size` and then `preprocess_overrides` applied to its preprocessing.

    Logs a warning with the values that are assumed. With `embedding`, the model outputs its embedding.
    """
    model = OnnxModel(path, {**(size._asdict() if size else {}), **(preprocess_overrides or {})}, embedding)
    preprocess = model.metadata.preprocess
    assumed = [f"{key}={getattr(preprocess, key)}" for key in _REPORTED_KEYS if key in model.assumed_keys]
    if assumed:
        logger.warning(
            f"'{path.name}' does not state its preprocessing. Assuming {', '.join(assumed)}. "
            "--preprocess changes it; for a teacher, teacher.mean and teacher.std do."
        )
    return model
