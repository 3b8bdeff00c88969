"""Weight-only INT8 quantization: the file is smaller, and the arithmetic stays float."""

import copy
import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from kdtool.deploy.quantization.quantizer import WEIGHTED_OPERATORS

FLOAT_WEIGHT_FRACTION = 0.04  # the file is still more than three times smaller


def _iterate_float_weights(graph: onnx.GraphProto) -> Iterator[tuple[TensorProto, int]]:
    """Yield each float weight of a weighted layer, with its output channel axis."""
    weights = {
        weight.name: weight
        for weight in graph.initializer
        if weight.data_type == TensorProto.FLOAT and len(weight.dims) > 1
    }
    for node in graph.node:
        if node.op_type in WEIGHTED_OPERATORS and (weight := weights.pop(node.input[1], None)):
            is_transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
            yield weight, 0 if node.op_type == "Conv" or is_transposed else len(weight.dims) - 1


def _compute_channel_maxima(values: np.ndarray, channel_axis: int) -> np.ndarray:
    other_axes = tuple(axis for axis in range(values.ndim) if axis != channel_axis)
    return np.maximum(np.abs(values).max(other_axes, keepdims=True), 1e-12)


def quantize_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy whose float weights are INT8, with a scale per output channel and per input channel.

    Runtimes fold Cast and Mul at load time, whereas DequantizeLinear would run on every inference. The
    smallest tensors stay float: they account for few bytes and much of the error.
    """
    model = copy.deepcopy(model)
    graph = model.graph
    float_budget = FLOAT_WEIGHT_FRACTION * sum(math.prod(weight.dims) for weight in graph.initializer)
    for weight, output_axis in sorted(
        _iterate_float_weights(graph), key=lambda pair: math.prod(pair[0].dims)
    ):
        name = weight.name
        values = numpy_helper.to_array(weight)
        float_budget -= values.size
        if float_budget >= 0:
            continue
        input_axis = output_axis - 1 if output_axis else 1
        output_scales = _compute_channel_maxima(values, output_axis) / 127
        input_scales = _compute_channel_maxima(values / output_scales, input_axis) / 127
        quantized = (values / output_scales / input_scales).round().astype(np.int8)
        weight.CopyFrom(numpy_helper.from_array(quantized, f"{name}.int8"))
        graph.initializer.append(numpy_helper.from_array(output_scales, f"{name}.output_scales"))
        graph.initializer.append(numpy_helper.from_array(input_scales, f"{name}.input_scales"))
        nodes = [
            helper.make_node("Cast", [f"{name}.int8"], [f"{name}.float"], to=TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}.output_scales", f"{name}.input_scales"], [f"{name}.scale"]),
            helper.make_node("Mul", [f"{name}.float", f"{name}.scale"], [name]),
        ]
        for index, node in enumerate(nodes):
            graph.node.insert(index, node)
    return model
