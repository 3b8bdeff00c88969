import numpy as np
import pytest
from onnx import TensorProto

from kdtool.models.onnx_model import load_onnx_model
from kdtool.tasks import get_model_task
from kdtool.utils.errors import InputError
from tests.models.onnx_graphs import UNIT_RANGE, create_node, save_classifier, save_graph

CROPS = np.full((2, 8, 8, 3), (255, 102, 0), np.uint8)
EXPECTED_LOGITS = np.array([[0, 1.6, 4]] * 2)
NEGATE_LOGITS = create_node("Neg", "z", "negated")


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def compute_outputs(path, **options):
    return load_onnx_model(path, None, UNIT_RANGE, **options)(CROPS)


@pytest.mark.parametrize(
    "outputs",
    [
        {"embedding": "e", "logits": "z"},
        {"features": "e", "output": "z"},
        {"pre_logits": "e", "fc": "z"},
        {"output0": "e", "classScores": "z"},
        {"class_embedding": "e", "771": "z"},
        {"aux_logits": "negated", "output": "z"},
        {"feature_map": "x", "output": "z"},
        {"probabilities": "p", "logits": "z"},
        {"output0": "e", "output1": "p", "output2": "z"},
    ],
    ids=str,
)
def test_select_output_finds_logits(outputs):
    assert compute_outputs(save_classifier(outputs, [NEGATE_LOGITS])) == pytest.approx(EXPECTED_LOGITS)


def test_select_output_prefers_softmax_among_unnamed_outputs():
    outputs = compute_outputs(save_classifier({"Identity": "e", "Identity_1": "p"}))
    assert outputs == pytest.approx(np.log(compute_softmax(EXPECTED_LOGITS)), abs=1e-5)


def test_select_output_uses_class_count_from_metadata():
    path = save_classifier({"output0": "e", "output1": "z"}, properties={"labels": '["a", "b", "c"]'})
    assert compute_outputs(path) == pytest.approx(EXPECTED_LOGITS)


@pytest.mark.parametrize(
    "outputs",
    [
        {"output0": "e", "output1": "z"},
        {"color_logits": "z", "shape_logits": "e"},
        {"color": "p", "shape_logits": "e"},
    ],
    ids=str,
)
def test_select_output_rejects_ambiguous_outputs(outputs):
    with pytest.raises(InputError, match="', '".join(outputs)):
        load_onnx_model(save_classifier(outputs))


def test_select_output_rejects_top_k_values():
    nodes = [create_node("TopK", "p k", "values order")]
    path = save_classifier({"scores": "values", "indices": "order"}, nodes, {"k": [2]})
    with pytest.raises(InputError, match="outputs no class scores"):
        load_onnx_model(path)


def test_select_output_rejects_detector():
    with pytest.raises(InputError, match="object detector"):
        load_onnx_model(save_classifier({"boxes": "e", "scores": "p"}))


def test_sole_embedding_output_is_not_class_scores():
    metadata = load_onnx_model(save_classifier({"embedding": "e"})).metadata
    assert (metadata.output, metadata.classes) == ("embedding", [])


@pytest.mark.parametrize(
    "outputs", [{"logits": "z", "embedding": "e"}, {"output": "e"}, {"a": "p", "b": "e"}]
)
def test_embedding_option_selects_embedding(outputs):
    expected = np.array([[0] * 11 + [1, 0.4, 0, 0, 0]] * 2)
    assert compute_outputs(save_classifier(outputs), embedding=True) == pytest.approx(expected)


QUANTIZE_PROBABILITIES = create_node("QuantizeLinear", "p scale zero", "y")
MANUAL_SOFTMAX = [
    create_node("Exp", "z", "exp"),
    create_node("ReduceSum", "exp axes", "sum"),
    create_node("Div", "exp sum", "ratio"),
]
ENCODINGS = {
    "uint8 softmax": ([QUANTIZE_PROBABILITIES], 1 / 256, np.uint8(0), TensorProto.UINT8),
    "int8 softmax": ([QUANTIZE_PROBABILITIES], 1 / 256, np.int8(-128), TensorProto.INT8),
    "symmetric int8 softmax": ([QUANTIZE_PROBABILITIES], 1 / 127, np.int8(0), TensorProto.INT8),
    "uint8 logits": ([create_node("QuantizeLinear", "z scale zero", "y")], 0.04, np.uint8(128), TensorProto.UINT8),
    "QLinearSoftmax": (
        [
            create_node("QuantizeLinear", "z logit_scale zero", "q"),
            create_node("QLinearSoftmax", "q logit_scale zero scale zero", "y", domain="com.microsoft", opset=13),
        ],
        1 / 256, np.uint8(0), TensorProto.UINT8,
    ),
    "cast softmax": (
        [create_node("Mul", "scale p", "q"), create_node("Cast", "q", "y", to=TensorProto.UINT8)],
        255, 0, TensorProto.UINT8,
    ),
    "percent": ([create_node("Mul", "p scale", "y")], 100, 0, TensorProto.FLOAT),
    "manual softmax": ([*MANUAL_SOFTMAX, create_node("Identity", "ratio", "y")], 1, 0, TensorProto.FLOAT),
    "cast manual softmax": (
        [*MANUAL_SOFTMAX, create_node("Mul", "ratio scale", "q"), create_node("Cast", "q", "y", to=TensorProto.UINT8)],
        255, 0, TensorProto.UINT8,
    ),
    "sigmoid": ([create_node("Sigmoid", "z", "y")], 1, 0, TensorProto.FLOAT),
}  # fmt: skip


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encoded_output_decodes_to_logits(encoding):
    nodes, scale, zero_point, output_type = ENCODINGS[encoding]
    constants = {"scale": np.float32(scale), "zero": zero_point, "logit_scale": np.float32(0.04), "axes": [1]}
    logits = compute_outputs(save_classifier({"output": "y"}, nodes, constants, output_type=output_type))
    assert logits.dtype == np.float32
    assert compute_softmax(logits) == pytest.approx(compute_softmax(EXPECTED_LOGITS), abs=0.01)


def test_sigmoid_output_keeps_its_probabilities():
    path = save_classifier({"output": "y"}, [create_node("Sigmoid", "z", "y")])
    model = load_onnx_model(path, None, UNIT_RANGE)
    prediction, *_ = get_model_task(model.metadata).postprocess(model(CROPS), [])
    assert prediction.scores == pytest.approx(1 / (1 + np.exp(-EXPECTED_LOGITS[0])), abs=1e-4)


def test_scaled_float_logits_are_unchanged():
    path = save_classifier({"output": "y"}, [create_node("Div", "z two", "y")], {"two": np.float32(2)})
    assert compute_outputs(path) == pytest.approx(EXPECTED_LOGITS / 2)


def test_dequantized_softmax_that_sums_below_one_is_probabilities():
    weight = np.zeros((3, 1000), np.float32)
    weight[0, 7] = 7  # the other classes hold half of the probability, and each rounds to 0
    nodes = [create_node("QuantizeLinear", "p scale", "q"), create_node("DequantizeLinear", "q scale", "y")]
    path = save_classifier({"output": "y"}, nodes, {"weight": weight, "scale": np.float32(1 / 256)})
    assert np.exp(compute_outputs(path)[0, 7]) == pytest.approx(np.exp(7) / (np.exp(7) + 999), abs=0.01)


@pytest.mark.parametrize("input_layout", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("output_layout", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_segmentation_output_is_channels_first(input_layout, output_layout):
    permutation = [input_layout.index(axis) for axis in output_layout]
    nodes = [create_node("Transpose", "images", "out", perm=permutation), create_node("Neg", "out", "aux")]
    input_shape = [(1, 3, 8, 8)[axis] for axis in input_layout]
    model = load_onnx_model(save_graph(nodes, {"aux": 1, "out": 1}, input_shape), None, UNIT_RANGE)
    assert (model.metadata.task, model.metadata.preprocess.crop_mode) == ("segmentation", "squash")
    assert model(CROPS) == pytest.approx(CROPS.transpose(0, 3, 1, 2) / 255)
