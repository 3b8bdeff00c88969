"""The quantization schemes of each precision, from the fastest to the most accurate."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from kdtool.data.samples import Sample, load_crops
from kdtool.deploy.exporters.onnx_graph import InputSpec, convert_to_fp16
from kdtool.deploy.quantization.quantizer import WEIGHTED_OPERATORS, Quantizer
from kdtool.deploy.quantization.weights_only import quantize_weights
from kdtool.models.metadata import ModelMetadata
from kdtool.models.onnx_model import OnnxModel
from kdtool.utils.console import track_progress

CALIBRATION_IMAGE_COUNT = 128
SENSITIVITY_IMAGES = 16
MAX_BLOCK_COUNT = 12
FLOAT_BLOCK_COUNTS = (1, 3, 6)
# Values of the JSON key `scheme`.
STATIC_SCHEME = "static, per channel"
WEIGHTS_ONLY_SCHEME = "weights only"
FP16_SCHEME = "weights and arithmetic"


def calibrate_quantizer(
    model: onnx.ModelProto, metadata: ModelMetadata, samples: Sequence[Sample]
) -> Quantizer:
    preprocess = metadata.preprocess
    return Quantizer(model, (preprocess.normalize(load_crops([sample], preprocess))[0] for sample in samples))


def _rank_blocks_by_sensitivity(
    quantizer: Quantizer, metadata: ModelMetadata, samples: Sequence[Sample]
) -> list[list[onnx.NodeProto]]:
    """Sort the blocks by the mean squared output error of quantizing each one alone, largest first."""
    blocks = quantizer.split_blocks(MAX_BLOCK_COUNT)
    crops = load_crops(samples[:SENSITIVITY_IMAGES], metadata.preprocess)
    errors = []
    with (
        TemporaryDirectory() as directory,
        track_progress("Measuring layer sensitivity", len(blocks)) as advance,
    ):

        def compute_outputs(model: onnx.ModelProto) -> np.ndarray:
            return OnnxModel(InputSpec().write_model(model, metadata, Path(directory, "model.onnx")))(crops)

        reference_outputs = compute_outputs(quantizer.model)
        for block in blocks:
            float_nodes = [node for other in blocks if other is not block for node in other]
            errors.append(
                np.square(compute_outputs(quantizer.quantize_static(float_nodes)) - reference_outputs).mean()
            )
            advance(1)
    return [blocks[index] for index in np.argsort(errors)[::-1]]


def _count_layers(nodes: Iterable[onnx.NodeProto]) -> int:
    return sum(node.op_type in WEIGHTED_OPERATORS for node in nodes)


def generate_schemes(
    model: onnx.ModelProto, precision: str, metadata: ModelMetadata, calibration_samples: Sequence[Sample]
) -> Iterator[tuple[str, onnx.ModelProto]]:
    """Yield each scheme's name and the converted model. A scheme is computed only when it is requested."""
    if precision == "fp16":
        yield FP16_SCHEME, convert_to_fp16(model)
        return
    quantizer = calibrate_quantizer(model, metadata, calibration_samples)
    yield STATIC_SCHEME, quantizer.quantize_static()
    blocks = _rank_blocks_by_sensitivity(quantizer, metadata, calibration_samples)
    for block_count in (count for count in FLOAT_BLOCK_COUNTS if count < len(blocks)):
        float_nodes = [node for block in blocks[:block_count] for node in block]
        name = f"static, {_count_layers(float_nodes)} of {_count_layers(model.graph.node)} layers in float"
        yield name, quantize_weights(quantizer.quantize_static(float_nodes))
    yield WEIGHTS_ONLY_SCHEME, quantize_weights(model)
