import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

from kdtool.data.image_size import ImageSize
from kdtool.models.onnx_model import load_onnx_model, read_stated_keys
from kdtool.utils.console import collect_notes
from kdtool.utils.errors import InputError
from tests.models.onnx_graphs import create_node, save_classifier

ULTRALYTICS = {
    "author": "Ultralytics",
    "task": "classify",
    "stride": "1",
    "names": "{0: 'b', 1: 'g', 2: 'r'}",
}
PIXEL = np.array([[[[255, 102, 0]]]], np.uint8)


@pytest.mark.parametrize(("size", "resize_argument"), [((16, 16), 16), ((16, 24), (16, 24))])
def test_ultralytics_preprocessing_matches_torchvision(size, resize_argument):
    path = save_classifier(
        properties=ULTRALYTICS | {"imgsz": str(list(size))}, input_shape=["n", 3, "h", "w"]
    )
    with collect_notes() as notes:
        model = load_onnx_model(path)
    assert (model.metadata.classes, model.preprocess_is_assumed, notes) == (["b", "g", "r"], False, [])
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (41, 67, 3), np.uint8))
    expected = transforms.ToTensor()(transforms.CenterCrop(size)(transforms.Resize(resize_argument)(image)))
    preprocess = model.metadata.preprocess
    np.testing.assert_allclose(preprocess.normalize(preprocess.crop(image)[None])[0], expected, atol=1e-6)


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_ultralytics_detector_is_rejected(task):
    with pytest.raises(InputError, match=f"task={task}"):
        load_onnx_model(save_classifier(properties=ULTRALYTICS | {"task": task}))


@pytest.mark.parametrize(
    ("properties", "expected_input"),
    [
        ({"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}, [0, 102, 255]),
        ({"image.nominalpixelrange": "Normalized_1_1"}, [1, -0.2, -1]),
        ({"model_info mean_values": "55 2 0", "model_info scale_values": "100"}, [2, 1, 0]),
        (
            {"model_info scale_values": "0.5 0.5 0.5", "model_info intensity_mode": "scale_to_unit"},
            [2, 0.8, 0],
        ),
        ({"mean": "[0.5, 0.5, 0.5]", "std": "(0.25,)"}, [2, -0.4, -2]),
        ({"image_mean": "[55, 2, 0]", "image_std": "[100, 100, 100]"}, [2, 1, 0]),
    ],
)
def test_stated_normalization_is_used(properties, expected_input):
    model = load_onnx_model(path := save_classifier(properties=properties))
    assert model.metadata.preprocess.normalize(PIXEL).ravel() == pytest.approx(expected_input)
    assert not model.preprocess_is_assumed
    assert read_stated_keys(path) >= {"scale", "mean", "std", "height", "width"}


@pytest.mark.parametrize(
    ("properties", "expected_names"),
    [
        ({"class_names": '{"1": "g", "0": "b", "2": "r"}'}, ["b", "g", "r"]),
        ({"stride": "32", "names": "['b', 'g', 'r']"}, ["b", "g", "r"]),
        ({"model_info labels": "b g r"}, ["b", "g", "r"]),
        ({"classes": '["b", "g"]'}, None),
        ({"labels": "see the model card", "mean": "0.93"}, None),
    ],
)
def test_class_names_are_read_from_properties(properties, expected_names):
    metadata = load_onnx_model(save_classifier(properties=properties)).metadata
    assert (metadata.classes, metadata.named) == (expected_names or ["0", "1", "2"], bool(expected_names))


@pytest.mark.parametrize(
    ("operator", "constant", "expected_scale"),
    [("Mul", 1 / 255, 1), ("Div", 127.5, 1), ("Sub", [[[124]], [[116]], [[104]]], 1), ("Mul", 2, 255)],
)
def test_normalization_in_graph_implies_raw_pixels(operator, constant, expected_scale):
    nodes = [
        create_node("Transpose", "images", "nchw", perm=[0, 3, 1, 2]),
        create_node(operator, "nchw c", "x"),
    ]
    path = save_classifier(
        input_nodes=nodes, constants={"c": np.float32(constant)}, input_shape=["n", 8, 8, 3]
    )
    assert load_onnx_model(path).metadata.preprocess.scale == expected_scale


def test_assumed_preprocessing_is_noted_and_overrides_are_not():
    path = save_classifier(input_shape=["n", 3, "h", "w"])
    with collect_notes() as notes:
        assert load_onnx_model(path).preprocess_is_assumed
        model = load_onnx_model(path, ImageSize(16, 24), {"mean": [0, 0, 0]})
    assert (model.metadata.preprocess.size, model.preprocess_is_assumed) == ((16, 24), False)
    assert ["mean=(" in note and "height=224" in note for note in notes] == [True, False]
