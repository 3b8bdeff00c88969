"""Static analysis of an ONNX file: its weight files, parameter count and multiply-accumulates (MACs)."""

import math
from dataclasses import dataclass
from pathlib import Path, PurePath

import onnx
from google.protobuf.message import DecodeError

from kdtool.utils.errors import InputError

# Operator type -> index of the weight among its inputs.
_CONVOLUTION_OPERATORS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "ConvTranspose": 1}
_MATMUL_OPERATORS = {"MatMul": 1, "MatMulInteger": 1, "QLinearMatMul": 3, "Gemm": 1}
_MAC_OPERATORS = _CONVOLUTION_OPERATORS | _MATMUL_OPERATORS
_UNSUPPORTED_OPERATORS = {"Einsum", "Attention", "If", "Loop", "Scan", "LSTM", "GRU", "RNN"}
MAX_SHAPE_ELEMENTS = 64  # a larger constant is not a shape, so shape inference does not need its values

Shapes = dict[str, list[int]]  # by tensor name


@dataclass(frozen=True)
class GraphStats:
    bytes: int
    params: int
    macs: int | None  # per image; None if the graph has unsupported operators or unknown shapes


def read_onnx(path: Path) -> onnx.ModelProto:
    """Parse `path` without its external weight files."""
    try:
        return onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(f"'{path}' is truncated or is not an ONNX file.") from error


def _get_external_data_names(model: onnx.ModelProto, path: Path) -> list[str]:
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    names = sorted({entry.value for entry in entries if entry.key == "location"})
    for name in names:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts or not (path.parent / name).is_file():
            raise InputError(
                f"'{path}' stores its weights in '{name}', which is not a file in its directory."
            )
    return names


def list_weight_files(path: Path) -> list[str]:
    """Return the model's external data files, relative to its directory."""
    return _get_external_data_names(read_onnx(path), path)


def set_input_shapes(graph: onnx.GraphProto, shapes: Shapes) -> None:
    """Set the leading axes of each input in `shapes`, and every other axis with the same symbolic name."""
    lengths = {}
    for tensor in graph.input:
        for axis, length in zip(tensor.type.tensor_type.shape.dim, shapes.get(tensor.name, ()), strict=False):
            lengths[axis.dim_param] = length
            axis.dim_value = length
    for tensor in (*graph.value_info, *graph.output):
        for axis in tensor.type.tensor_type.shape.dim:
            if axis.dim_value < 0:  # Paddle marks a dynamic axis with -1
                axis.Clear()
            elif axis.dim_param and axis.dim_param in lengths:
                axis.dim_value = lengths[axis.dim_param]


def _infer_shapes(model: onnx.ModelProto, input_shapes: Shapes) -> Shapes:
    """Return each tensor's shape, with 0 for an unknown axis. Clears the weights of `model`."""
    graph = model.graph
    set_input_shapes(graph, input_shapes)
    for weight in graph.initializer:
        if math.prod(weight.dims) > MAX_SHAPE_ELEMENTS:
            weight.ClearField("raw_data")
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    return {weight.name: list(weight.dims) for weight in graph.initializer} | {
        tensor.name: [axis.dim_value for axis in tensor.type.tensor_type.shape.dim]
        for tensor in (*inferred.input, *inferred.value_info, *inferred.output)
    }


def _count_macs(node: onnx.NodeProto, shapes: Shapes) -> int:
    """Return 0 if a shape is unknown."""
    names = (node.input[0], node.input[_MAC_OPERATORS[node.op_type]], node.output[0])
    input_shape, weight_shape, output_shape = (shapes.get(name) or [0] for name in names)
    if node.op_type in _CONVOLUTION_OPERATORS:
        element_count = math.prod(input_shape if node.op_type == "ConvTranspose" else output_shape)
        return element_count * math.prod(weight_shape[1:])
    is_transposed = any(attribute.name == "transA" and attribute.i for attribute in node.attribute)
    return math.prod(output_shape) * input_shape[0 if is_transposed else -1]


def get_constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the initializers and the outputs of Constant nodes, by name."""
    return {weight.name: weight for weight in graph.initializer} | {
        node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"
    }


def _count_parameters(graph: onnx.GraphProto) -> int:
    """Count constant elements, excluding int64 shapes and quantization scales and zero points."""
    excluded = {
        name for node in graph.node if node.op_type.endswith("uantizeLinear") for name in node.input[1:]
    }
    initializers = {weight.name for weight in graph.initializer}
    for node in graph.node:
        if node.op_type == "Mul" and set(node.input) <= initializers:
            excluded.update(node.input)
    return sum(
        math.prod(weight.dims)
        for name, weight in get_constants(graph).items()
        if weight.dims and weight.data_type != onnx.TensorProto.INT64 and name not in excluded
    )


def compute_graph_stats(path: Path, input_shapes: Shapes) -> GraphStats:
    model = read_onnx(path)
    file_names = (path.name, *_get_external_data_names(model, path))
    byte_count = sum((path.parent / name).stat().st_size for name in file_names)
    nodes = model.graph.node
    parameter_count = _count_parameters(model.graph)
    if any(node.op_type in _UNSUPPORTED_OPERATORS or node.domain not in ("", "ai.onnx") for node in nodes):
        return GraphStats(byte_count, parameter_count, None)
    shapes = _infer_shapes(model, input_shapes)
    mac_counts = [_count_macs(node, shapes) for node in nodes if node.op_type in _MAC_OPERATORS]
    batch_size = (next(iter(input_shapes.values()), None) or [1])[0]
    return GraphStats(byte_count, parameter_count, sum(mac_counts) // batch_size if all(mac_counts) else None)
