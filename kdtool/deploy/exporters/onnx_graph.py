"""Transformations of an exported ONNX graph: fp16, dynamic size, fixed batch size and uint8 input."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from kdtool.deploy.exporters.checksum import add_checksum
from kdtool.models.metadata import ModelMetadata
from kdtool.models.onnx_metadata import serialize_metadata
from kdtool.runtimes.onnx_stats import MAX_SHAPE_ELEMENTS, set_input_shapes

MIN_IR_VERSION = 4  # earlier versions require every initializer to be a graph input


def convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy in fp16. The input and the output stay float32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(convert_float_to_float16(copy.deepcopy(model), keep_io_types=True))
    converted.topological_sort()
    return converted.model


def make_size_dynamic(model: onnx.ModelProto) -> None:
    """Make the height and width of a convolutional `model` dynamic, in place."""
    graph = model.graph
    graph.ClearField("value_info")
    for axis, name in zip(graph.input[0].type.tensor_type.shape.dim[2:], ("height", "width"), strict=True):
        axis.dim_param = name
    for axis in graph.output[0].type.tensor_type.shape.dim[2:]:
        axis.Clear()


def _fix_batch_size(model: onnx.ModelProto, batch_size: int) -> onnx.ModelProto:
    from onnxscript.optimizer import fold_constants, remove_unused_nodes

    set_input_shapes(model.graph, {model.graph.input[0].name: [batch_size]})
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    # Accelerators do not support shape arithmetic. The size limit keeps INT8 weights from being dequantized.
    fold_constants(model, onnx_shape_inference=True, input_size_limit=MAX_SHAPE_ELEMENTS)
    remove_unused_nodes(model)
    return model


def _add_uint8_input(model: onnx.ModelProto, metadata: ModelMetadata) -> ModelMetadata:
    """Make the input uint8 NHWC and normalize it in the graph. Returns the metadata for that input."""
    graph = model.graph
    preprocess = metadata.preprocess
    graph_input = graph.input[0]
    for node in graph.node:
        node.input[:] = ["normalized" if name == graph_input.name else name for name in node.input]
    nodes = [
        helper.make_node("Transpose", [graph_input.name], ["channels_first"], perm=[0, 3, 1, 2]),
        helper.make_node("Cast", ["channels_first"], ["pixels"], to=TensorProto.FLOAT),
        helper.make_node("Sub", ["pixels", "pixel_mean"], ["centered"]),
        helper.make_node("Div", ["centered", "pixel_std"], ["normalized"]),
    ]
    for index, node in enumerate(nodes):
        graph.node.insert(index, node)
    for name, values in (("pixel_mean", preprocess.mean), ("pixel_std", preprocess.std)):
        scaled = preprocess.scale * np.array(values, np.float32).reshape(3, 1, 1)
        graph.initializer.append(numpy_helper.from_array(scaled, name))
    nchw_shape = [axis.dim_param or axis.dim_value for axis in graph_input.type.tensor_type.shape.dim]
    nhwc_shape = [nchw_shape[axis] for axis in (0, 2, 3, 1)]
    graph_input.CopyFrom(helper.make_tensor_value_info(graph_input.name, TensorProto.UINT8, nhwc_shape))
    return metadata.model_copy(update={"preprocess": preprocess.remove_normalization()})


def _minimize_versions(model: onnx.ModelProto) -> None:
    """Remove unused operator domains and set the lowest IR version, which old runtimes require."""
    used_domains = {"", *(node.domain for node in model.graph.node)}
    for entry in [entry for entry in model.opset_import if entry.domain not in used_domains]:
        model.opset_import.remove(entry)
    min_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(MIN_IR_VERSION, min_version)


def _remove_debug_info(graph: onnx.GraphProto) -> None:
    """Remove the exporter's stack traces, which contain local paths."""
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        proto.ClearField("metadata_props")
        proto.ClearField("doc_string")


@dataclass(frozen=True)
class InputSpec:
    """The input format of an exported file."""

    batch_size: int | None = None  # None for a dynamic batch size
    uint8: bool = False

    def write_model(self, model: onnx.ModelProto, metadata: ModelMetadata, path: Path) -> Path:
        """Save `model` with this input format and `metadata`."""
        if self.batch_size or self.uint8:
            model = copy.deepcopy(model)
        if self.batch_size:
            model = _fix_batch_size(model, self.batch_size)
        if self.uint8:
            metadata = _add_uint8_input(model, metadata)
        _minimize_versions(model)
        _remove_debug_info(model.graph)
        helper.set_model_props(model, serialize_metadata(metadata))
        add_checksum(model)
        onnx.save(model, path, format="protobuf")
        return path
