"""Static INT8 quantization, built on ONNX Runtime's calibrator and QDQ quantizer."""

import copy
import math
from collections.abc import Collection, Iterable
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QDQQuantizer, QuantType, create_calibrator
from onnxruntime.quantization.calibrate import TensorData

from kdtool.utils.console import suppress_library_output

MIN_INT8_OPSET = 13  # the first with per-channel scales
WEIGHTED_OPERATORS = ("Conv", "Gemm", "MatMul")
# The operators between a CNN's weighted layers. Quantizing them keeps the whole graph in INT8.
INTERMEDIATE_OPERATORS = (
    "Relu", "Clip", "HardSwish", "HardSigmoid", "Sigmoid", "Add", "Mul", "Concat", "ReduceMean",
    "GlobalAveragePool", "AveragePool", "MaxPool", "Reshape", "Flatten", "Resize",
)  # fmt: skip


class _ImageReader(CalibrationDataReader):
    def __init__(self, input_name: str, images: Iterable[np.ndarray]) -> None:
        self.inputs = ({input_name: np.ascontiguousarray(image[None])} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.inputs, None)


class Quantizer:
    """Calibrates once on normalized CHW `images`, then quantizes any subset of the model's nodes."""

    def __init__(self, model: onnx.ModelProto, images: Iterable[np.ndarray]) -> None:
        self.model = onnx.shape_inference.infer_shapes(model)
        graph = self.model.graph
        for index, node in enumerate(graph.node):
            node.name = f"{node.op_type}_{index}"  # nodes are excluded by name, so names must be unique
        # A transformer's residual stream has outliers that do not fit an 8-bit range.
        is_transformer = any(node.op_type in ("Softmax", "LayerNormalization") for node in graph.node)
        self.operator_types = [*WEIGHTED_OPERATORS, *(() if is_transformer else INTERMEDIATE_OPERATORS)]
        # The classifier and all later nodes.
        self.head_nodes = graph.node[max(self._get_layer_indices(), default=0) :]
        with TemporaryDirectory() as directory, suppress_library_output():
            onnx.save(self.model, Path(directory, "float.onnx"))
            # With batches of one, `moving_average` is the mean of the per-image minima and maxima. It is
            # robust to outliers, keeps no activations in memory, and matches the ranges of `qat`.
            calibrator = create_calibrator(
                Path(directory, "float.onnx"),
                self.operator_types,
                str(Path(directory, "augmented.onnx")),
                extra_options={"moving_average": True},
            )
            calibrator.collect_data(_ImageReader(graph.input[0].name, images))
            self.ranges = calibrator.compute_data()
        self._adjust_ranges()

    def _get_layer_indices(self) -> list[int]:
        nodes = self.model.graph.node
        return [index for index, node in enumerate(nodes) if node.op_type in WEIGHTED_OPERATORS]

    def _adjust_ranges(self) -> None:
        nodes = self.model.graph.node
        # Clipped logits would tie in the argmax.
        for name in (name for node in self.head_nodes for name in node.output if name in self.ranges):
            low, high = self.ranges[name].range_value
            self.ranges[name] = TensorData(lowest=2 * low, highest=2 * high)
        # HardSwish is 0 below -3, so the range of an input with no other consumer can start there.
        other_inputs = {name for node in nodes if node.op_type != "HardSwish" for name in node.input}
        for name in {node.input[0] for node in nodes if node.op_type == "HardSwish"} - other_inputs:
            if name in self.ranges:
                low, high = self.ranges[name].range_value
                self.ranges[name] = TensorData(lowest=np.maximum(low, np.float32(-3)), highest=high)

    def split_blocks(self, max_count: int) -> list[list[onnx.NodeProto]]:
        """Split the nodes into at most `max_count` consecutive blocks, at weighted layers."""
        nodes = list(self.model.graph.node)
        layer_indices = self._get_layer_indices()
        stride = max(1, math.ceil(len(layer_indices) / max_count))
        boundaries = [0, *layer_indices[::stride][1:], len(nodes)]
        return [nodes[start:end] for start, end in pairwise(boundaries)]

    def quantize_static(self, float_nodes: Collection[onnx.NodeProto] = ()) -> onnx.ModelProto:
        """Return the QDQ model. Weights have 7 bits, because 8 bits saturate on x86 without VNNI."""
        with suppress_library_output():
            quantizer = QDQQuantizer(
                copy.deepcopy(self.model),
                per_channel=True,
                reduce_range=True,
                weight_qType=QuantType.QInt8,
                activation_qType=QuantType.QUInt8,
                tensors_range=copy.deepcopy(self.ranges),
                nodes_to_quantize=[],
                nodes_to_exclude=[node.name for node in (*float_nodes, *self.head_nodes[1:])],
                op_types_to_quantize=self.operator_types,
                extra_options={
                    "MatMulConstBOnly": True,
                    "QDQOpTypePerChannelSupportToAxis": {"MatMul": 1},
                    "OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"],
                },
            )
            quantizer.quantize_model()
            quantizer.model.topological_sort()
        return quantizer.model.model
