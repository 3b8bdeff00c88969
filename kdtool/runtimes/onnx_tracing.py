"""Trace the elementwise operators at the input and at the outputs of an ONNX graph."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx
from onnx import numpy_helper

from kdtool.runtimes.onnx_stats import get_constants

Activation = Literal["softmax", "sigmoid"]

_ACTIVATIONS: dict[str, Activation] = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
_LAYOUT_OPERATORS = {"Identity", "Cast", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_ROUNDING_OPERATORS = {"Round", "Floor", "Clip"}
_ARITHMETIC_OPERATORS = {"Add", "Sub", "Mul", "Div"}
# Operator type -> index of its output scale among its inputs. The zero point follows the scale.
_OUTPUT_SCALE_INDICES = {
    "QuantizeLinear": 1, "QLinearSoftmax": 3, "QLinearSigmoid": 3, "QLinearGlobalAveragePool": 3,
    "QLinearMatMul": 6, "QLinearConv": 6, "QLinearAdd": 6, "QGemm": 7,
}  # fmt: skip
MAX_CHANNEL_COUNT = 3
MIN_PIXEL_CONSTANT = 50  # a mean or a divisor at least this large is in units of 8-bit pixel values


@dataclass(frozen=True)
class OutputEncoding:
    """`output * scale + offset` is the result of `activation`; with no activation, it is the real value."""

    scale: float = 1.0
    offset: float = 0.0
    activation: Activation | None = None

    def compose(self, scale: float, offset: float) -> "OutputEncoding":
        """Return this encoding followed by `x * scale + offset`."""
        return replace(self, scale=self.scale * scale, offset=self.offset * scale + offset)


class GraphTracer:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes = graph.node
        self.producers = {name: node for node in graph.node for name in node.output}
        self.constants = get_constants(graph)

    def _get_constant(self, name: str, max_size: int = 1) -> np.ndarray | None:
        tensor = self.constants.get(name)
        if (
            tensor is None
            or not tensor.data_type
            or tensor.external_data
            or math.prod(tensor.dims) > max_size
        ):
            return None
        return numpy_helper.to_array(tensor).astype(np.float64).ravel()

    def _get_quantization(self, node: onnx.NodeProto, scale_index: int) -> tuple[float, float] | None:
        """Return the per-tensor (scale, zero point) that start at input `scale_index`."""
        scale_name, zero_point_name = [*node.input[scale_index:], "", ""][:2]
        scale = self._get_constant(scale_name)
        zero_point = self._get_constant(zero_point_name) if zero_point_name else np.zeros(1)
        return None if scale is None or zero_point is None else (scale.item(), zero_point.item())

    def _split_operands(self, node: onnx.NodeProto, max_size: int = 1) -> tuple[str, np.ndarray] | None:
        """Return (x, c) for `x + c`, `x - c`, `x * c` or `x / c` with a small constant `c`."""
        if node.op_type not in _ARITHMETIC_OPERATORS:
            return None
        first, second = node.input
        if node.op_type in ("Add", "Mul") and first in self.constants:
            first, second = second, first
        constant = self._get_constant(second, max_size)
        return None if constant is None else (first, constant)

    def _invert_node(self, node: onnx.NodeProto) -> tuple[str, float, float] | None:
        """Return (input name, scale, offset) such that input = output * scale + offset, up to rounding."""
        if node.op_type in _LAYOUT_OPERATORS | _ROUNDING_OPERATORS:
            return node.input[0], 1, 0
        if node.op_type == "DequantizeLinear" and (quantization := self._get_quantization(node, 1)):
            return node.input[0], 1 / quantization[0], quantization[1]
        if (operands := self._split_operands(node)) and (value := operands[1].item()):
            inverses = {"Add": (1, -value), "Sub": (1, value), "Mul": (1 / value, 0), "Div": (value, 0)}
            return operands[0], *inverses[node.op_type]
        return None

    def trace_output(self, name: str, is_integer: bool) -> OutputEncoding | None:
        """Return how the output `name` is encoded. None if it is an integer with no known scale."""
        encoding = OutputEncoding()
        real_encoding = None if is_integer else encoding
        while node := self.producers.get(name):
            scale_index = _OUTPUT_SCALE_INDICES.get(node.op_type)
            if scale_index and (quantization := self._get_quantization(node, scale_index)):
                scale, zero_point = quantization
                encoding = encoding.compose(scale, -zero_point * scale)
                real_encoding = real_encoding or encoding
                if node.op_type == "QuantizeLinear":
                    name = node.input[0]
                    continue
            if activation := _ACTIVATIONS.get(node.op_type.removeprefix("QLinear")):
                return replace(encoding, activation=activation)
            if not (inverse := self._invert_node(node)):
                break
            name, scale, offset = inverse
            encoding = encoding.compose(scale, offset)
        return real_encoding

    def normalizes_pixels(self, name: str) -> bool:
        """Whether the first arithmetic on the input `name` centers or rescales values from 0 to 255."""
        while len(consumers := [node for node in self.nodes if name in node.input]) == 1:
            node = consumers[0]
            if node.op_type not in _LAYOUT_OPERATORS:
                if not (operands := self._split_operands(node, MAX_CHANNEL_COUNT)) or not operands[1].all():
                    return False
                values = operands[1]
                magnitudes = {"Add": -values, "Sub": values, "Mul": 1 / values, "Div": values}[node.op_type]
                return bool((magnitudes >= MIN_PIXEL_CONSTANT).all())
            name = node.output[0]
        return False
