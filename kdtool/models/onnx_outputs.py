"""Select the output of a third-party ONNX file that holds the class scores, and decode it to logits."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from kdtool.data.image_size import ImageSize
from kdtool.data.masks import IGNORE_INDEX
from kdtool.runtimes.onnx_tracing import GraphTracer, OutputEncoding
from kdtool.utils.errors import InputError, format_list

# Regular expressions for the words of an output name.
_LOGIT_WORDS = r"logits?|probs?|probas?|probabilit(y|ies)|softmax"
_SCORE_WORDS = rf"{_LOGIT_WORDS}|scores?|preds?|predictions?|class(es|ifier|ification)?"
_EMBEDDING_WORDS = r"emb(ed(ding)?)?s?|feat(ure)?s?|hidden|pooler|latents?|descriptors?|prelogits"
_AUXILIARY_WORDS = r"aux(iliary)?|saliency|attentions?|attn|cams?|heatmaps?"
_DETECTION_WORDS = r"b?box(es)?|dets|detections?"

MIN_PROBABILITY = 1e-12
# The largest deviation from 1 of a sum of probabilities.
FLOAT_SUM_TOLERANCE = 0.01
INTEGER_SUM_TOLERANCE = 0.05


@dataclass(frozen=True)
class OutputDecoder:
    """Converts one output to float32 (B, channels) or (B, channels, h, w). The default changes no value."""

    index: int = 0
    encoding: OutputEncoding = field(default_factory=OutputEncoding)
    channels_last: bool = False

    def dequantize(self, output: np.ndarray) -> np.ndarray:
        if output.ndim == 4 and min(output.shape[1:]) > 1:
            output = output.transpose(0, 3, 1, 2) if self.channels_last else output
        else:
            output = output.reshape(len(output), -1)
        return output.astype(np.float32) * self.encoding.scale + self.encoding.offset

    def decode(self, output: np.ndarray) -> np.ndarray:
        """Return logits, by inverting the final activation if there is one."""
        values = self.dequantize(output)
        if self.encoding.activation is None:
            return values
        log_values = np.log(values.clip(min=MIN_PROBABILITY))
        if self.encoding.activation == "softmax":
            return log_values
        return log_values - np.log((1 - values).clip(min=MIN_PROBABILITY))


@dataclass(frozen=True)
class SelectedOutput:
    name: str
    decoder: OutputDecoder
    logits: np.ndarray  # of the probe images
    is_embedding: bool = False

    @property
    def channel_count(self) -> int:
        return self.logits.shape[1]

    @property
    def is_map(self) -> bool:
        return self.logits.ndim == 4


def _has_word(name: str, pattern: str) -> bool:
    name = re.sub(r"(?i)pre[_ -]?logits", "prelogits", name)
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return any(re.fullmatch(pattern, word.lower()) for word in words)


def _is_channels_last(shape: Sequence[int], input_size: ImageSize, input_channels_last: bool) -> bool:
    """Choose the layout in which a map has the aspect ratio of the input, or else the input's layout."""
    nchw_error, nhwc_error = (
        abs(math.log(height * input_size.width / (width * input_size.height)))
        for height, width in (shape[2:], shape[1:3])
    )
    return input_channels_last if math.isclose(nchw_error, nhwc_error) else nhwc_error < nchw_error


def _infer_encoding(
    decoder: OutputDecoder, values: np.ndarray, traced: OutputEncoding | None
) -> OutputEncoding | None:
    """Complete `traced` from the values, for a softmax that is built from other operators."""
    if traced and traced.activation:
        return traced
    encoding = traced or OutputEncoding(1 / 255, -np.iinfo(values.dtype).min / 255)
    real_values = replace(decoder, encoding=encoding).dequantize(values)
    tolerance = FLOAT_SUM_TOLERANCE if values.dtype.kind == "f" else INTEGER_SUM_TOLERANCE
    if real_values.min() >= 0 and np.allclose(real_values.sum(1), 1, atol=tolerance):
        return replace(encoding, activation="softmax")
    return traced


def _list_candidates(
    outputs: Mapping[str, Any], tracer: GraphTracer, input_size: ImageSize, input_channels_last: bool
) -> list[SelectedOutput]:
    """Return the outputs with the type and shape of one vector, or one map of classes, per image."""
    # The values of a TopK node are sorted, so their positions are not classes.
    top_k_shapes = {
        values.shape
        for values in outputs.values()
        if values is not None and values.dtype in (np.int32, np.int64)
    }
    candidates = []
    for index, (name, values) in enumerate(outputs.items()):
        if (
            values is None
            or values.dtype.kind not in "fiu"
            or not values.size
            or values.shape in top_k_shapes
        ):
            continue
        is_map = values.ndim == 4 and min(values.shape[1:]) > 1
        if not is_map and sum(length > 1 for length in values.shape[1:]) != 1:
            continue
        channels_last = is_map and _is_channels_last(values.shape, input_size, input_channels_last)
        decoder = OutputDecoder(index, channels_last=channels_last)
        traced = tracer.trace_output(name, is_integer=values.dtype.kind != "f")
        if encoding := _infer_encoding(decoder, values, traced):
            decoder = replace(decoder, encoding=encoding)
            candidate = SelectedOutput(name, decoder, decoder.decode(values))
            if not is_map or candidate.channel_count <= IGNORE_INDEX:
                candidates.append(candidate)
    return candidates


def _is_softmax_of(probabilities: SelectedOutput, logits: SelectedOutput) -> bool:
    if not probabilities.decoder.encoding.activation or logits.decoder.encoding.activation:
        return False
    if probabilities.logits.shape != logits.logits.shape:
        return False
    first, second = (
        np.exp(output.logits - output.logits.max(1, keepdims=True)) for output in (probabilities, logits)
    )
    return np.allclose(first, second, atol=FLOAT_SUM_TOLERANCE)


def select_output(
    path: Path,
    outputs: Mapping[str, Any],
    tracer: GraphTracer,
    input_size: ImageSize,
    input_channels_last: bool,
    class_count: int | None,
    embedding: bool,
) -> SelectedOutput:
    """Select the class scores, or the embedding if `embedding` is set or the file has no class scores.

    `outputs` holds each output for the probe images, with one row per image, or None if it has no batch axis.
    `class_count` is the number of class names in the file's metadata.
    """
    shapes = ", ".join(
        f"'{name}' ({'no batch axis' if values is None else f'{values.dtype} {list(values.shape[1:])}'})"
        for name, values in outputs.items()
    )
    if any(_has_word(name, _DETECTION_WORDS) for name in outputs):
        raise InputError(f"'{path}' is an object detector, which is not supported. Its outputs are {shapes}.")

    def has_activation(output: SelectedOutput) -> bool:
        return output.decoder.encoding.activation is not None

    def is_embedding(output: SelectedOutput) -> bool:
        is_scores = output.decoder.encoding.activation == "softmax" or _has_word(output.name, _LOGIT_WORDS)
        return _has_word(output.name, _EMBEDDING_WORDS) and not is_scores

    def is_primary(output: SelectedOutput) -> bool:
        return not _has_word(output.name, _AUXILIARY_WORDS)

    candidates = _list_candidates(outputs, tracer, input_size, input_channels_last)
    candidates = [output for output in candidates if is_primary(output)] or candidates
    scores = [output for output in candidates if not is_embedding(output)]
    embedding = embedding or not scores
    preferences: list[Callable[[SelectedOutput], bool]]
    if embedding:
        candidates = [output for output in candidates if not output.is_map]
        preferences = [
            is_embedding,
            lambda output: not has_activation(output) and not _has_word(output.name, _SCORE_WORDS),
        ]
    else:
        # Logits that are also output as probabilities are the class scores, and are the more precise form.
        duplicates = [
            (first, second) for first in scores for second in scores if _is_softmax_of(first, second)
        ]
        duplicate_names = {probabilities.name for probabilities, _ in duplicates}
        logit_names = {logits.name for _, logits in duplicates}
        candidates = [output for output in scores if output.name not in duplicate_names]
        preferences = [
            lambda output: output.channel_count == class_count,
            lambda output: (
                output.name in logit_names or has_activation(output) or _has_word(output.name, _SCORE_WORDS)
            ),
        ]
    for is_preferred in preferences:
        candidates = list(filter(is_preferred, candidates)) or candidates

    kind = "embedding" if embedding and scores else "class scores"
    if not candidates:
        raise InputError(
            f"'{path}' outputs no {kind}. Expected (batch, classes) or (batch, classes, height, width), as floats "
            f"or quantized with a scale, but per image its outputs are {shapes}."
        )
    if len(candidates) > 1:
        raise InputError(
            f"Any of the outputs {format_list(output.name for output in candidates)} of '{path}' could hold the "
            f"{kind}. Export it with one of them, or remove the others with onnx.utils.extract_model."
        )
    selected = candidates[0]
    if not embedding:
        return selected
    decoder = replace(selected.decoder, encoding=replace(selected.decoder.encoding, activation=None))
    return replace(selected, decoder=decoder, is_embedding=True)
