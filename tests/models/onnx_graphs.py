"""Small ONNX files, as tools other than kdtool write them."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# With inputs from 0 to 1, `logits` are 4 times the mean of the blue, green and red channel.
CONSTANTS = {
    "weight": 4 * np.eye(3, dtype=np.float32)[::-1],
    "projection": np.eye(3, 16, 11, dtype=np.float32),
}
UNIT_RANGE = {"scale": 255, "mean": (0, 0, 0), "std": (1, 1, 1)}


def create_node(operator, inputs, output, **attributes):
    return helper.make_node(operator, inputs.split(), output.split(), **attributes)


def save_graph(nodes, outputs, input_shape, constants=None, properties=None, input_type=TensorProto.FLOAT):
    """Write model.onnx with the input `images`. `outputs` maps each output name to its element type."""
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info("images", input_type, input_shape)],
        [helper.make_tensor_value_info(name, element_type, None) for name, element_type in outputs.items()],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    helper.set_model_props(model, properties or {})
    onnx.save(model, "model.onnx")
    return Path("model.onnx")


def save_classifier(
    outputs=None,
    nodes=(),
    constants=None,
    properties=None,
    input_shape=("n", 3, 8, 8),
    input_nodes=(),
    output_type=TensorProto.FLOAT,
):
    """Write a linear classifier. `outputs` maps each output name to a tensor: `z` (logits), `e` (embedding),
    `p` (probabilities) or an output of `nodes`.
    """
    outputs = outputs or {"output": "z"}
    all_nodes = [
        *(input_nodes or [create_node("Identity", "images", "x")]),
        create_node("ReduceMean", "x", "means", axes=[2, 3], keepdims=0),
        create_node("MatMul", "means weight", "z"),
        create_node("MatMul", "means projection", "e"),
        create_node("Softmax", "z", "p"),
        *nodes,
        *(create_node("Identity", tensor, name) for name, tensor in outputs.items()),
    ]
    output_types = {name: TensorProto.INT64 if "indices" in name else output_type for name in outputs}
    return save_graph(all_nodes, output_types, input_shape, CONSTANTS | (constants or {}), properties)
