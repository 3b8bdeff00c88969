from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from kdtool.data.preprocess import Preprocess
from kdtool.evaluation.preprocess_search import search_preprocess
from kdtool.models.metadata import ModelMetadata
from kdtool.models.onnx_model import OnnxModel
from tests.evaluation.support import (
    CLASS_COLORS,
    RAW_PIXEL_FLAGS,
    RAW_PIXELS,
    write_centroid_model,
    write_color_images,
)
from tests.support import load_test_dataset, run_cli

UNIT_RANGE = {"mean": (0, 0, 0), "std": (1, 1, 1)}
CONVENTIONS = {
    "imagenet": {},
    "imagenet_bgr": {"channel_order": "BGR"},
    "unit": UNIT_RANGE,
    "symmetric": {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)},
    "raw": RAW_PIXELS,
    "caffe": {**RAW_PIXELS, "mean": (103.939, 116.779, 123.68), "channel_order": "BGR"},
}


def run_eval(model, *arguments, code=0):
    return run_cli(
        "eval", model, "--data", "data", "--classes", "classes.txt", "--json", *arguments, code=code
    )


def create_centroid_network():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 6))


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_search_finds_the_normalization(convention):
    write_color_images("data", 16)
    model = OnnxModel(Path(write_centroid_model("model.onnx", CONVENTIONS[convention])))
    dataset = load_test_dataset(Path("data"))
    result = search_preprocess(model, dataset.train, dataset.classes)
    assert result.metric.accuracy == 100
    assert model.metadata.preprocess == Preprocess(height=8, width=8, **CONVENTIONS[convention])


def test_search_ignores_an_insignificant_gain():
    write_color_images("data", 2)
    model = OnnxModel(Path(write_centroid_model("model.onnx", CONVENTIONS["imagenet_bgr"])))
    dataset = load_test_dataset(Path("data"))
    result = search_preprocess(model, dataset.train, dataset.classes)
    assert result.metric.accuracy < 100
    assert model.metadata.preprocess == result.initial_preprocess


def test_search_finds_that_the_whole_frame_is_needed():
    class MarkPredictor:
        metadata = ModelMetadata(preprocess=Preprocess(height=16, width=16))

        def __call__(self, crops):
            peaks = crops.max((1, 2, 3)).astype(np.float32)
            return np.stack([np.full_like(peaks, 128), peaks], axis=1)

    rng = np.random.default_rng(0)
    for name, level in (("clean", 0), ("marked", 255)):
        Path("data", name).mkdir(parents=True)
        for index in range(16):
            pixels = rng.integers(0, 60, (16, 48, 3), np.uint8)
            pixels[:, :8] = level
            Image.fromarray(pixels).save(f"data/{name}/{index}.png")
    dataset = load_test_dataset(Path("data"))
    result = search_preprocess(MarkPredictor(), dataset.train, dataset.classes)
    assert (result.preprocess.crop_mode, result.metric.accuracy) == ("squash", 100)


@pytest.mark.parametrize(
    ("splits", "expected_note"),
    [(["train", "val"], "24 training images"), (["val"], "24 of the scored images")],
)
def test_eval_states_the_images_that_it_selected_on(splits, expected_note):
    for seed, split in enumerate(splits):
        write_color_images(f"data/{split}", 4, seed)
    result = run_eval(write_centroid_model("model.onnx", RAW_PIXELS)).json
    assert result["accuracy"] == 100
    assert any(expected_note in note and "scale=1.0" in note for note in result["notes"])


def test_eval_searches_when_the_training_split_is_unreadable():
    write_color_images("data/train", 4, seed=1)
    write_color_images("data/val", 4)
    for path in Path("data/train").glob("*/*"):
        path.write_text("version https://git-lfs.github.com/spec/v1")
    assert (
        run_eval(write_centroid_model("model.onnx", RAW_PIXELS), "--min-accuracy", 99).json["accuracy"] == 100
    )


def test_eval_searches_for_a_weights_file():
    write_color_images("data/val", 4)
    centroids = torch.tensor(list(CLASS_COLORS.values())) / 255
    save_file({"2.weight": centroids, "2.bias": -centroids.square().sum(1) / 2}, "weights.safetensors")
    result = run_eval(f"{__name__}:create_centroid_network@weights.safetensors", "--size", 8).json
    assert result["accuracy"] == 100


def test_eval_does_not_change_explicit_preprocessing():
    write_color_images("data/val", 12)
    result = run_eval(write_centroid_model("model.onnx", UNIT_RANGE), *RAW_PIXEL_FLAGS).json
    assert result["accuracy"] == pytest.approx(100 / 6)


def test_eval_rejects_a_model_at_chance_for_every_convention():
    write_color_images("data/val", 12)
    model = write_centroid_model("model.onnx", {"mean": (9, 9, 9), "scale": 0.001})
    assert "chance level" in run_eval(model, code=2).stderr
