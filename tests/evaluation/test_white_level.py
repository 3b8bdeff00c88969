from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kdtool import evaluate, predict
from kdtool.data.records import ImageRecord
from kdtool.data.samples import validate_images
from kdtool.data.training_record import encode_training_record
from kdtool.models.onnx_model import OnnxModel
from tests.evaluation.support import write_own_model


@pytest.fixture
def dark_images():
    """Four images that are black with 12 bits, and gray with 8."""
    paths = [Path(f"val/black/{index}.png") for index in range(4)]
    paths[0].parent.mkdir(parents=True)
    for seed, path in enumerate(paths):
        Image.fromarray(np.random.default_rng(seed).integers(100, 156, (8, 8), np.uint16)).save(path)
    return paths


def test_one_dark_image_is_scaled_as_in_training(dark_images):
    model = write_own_model("model.onnx", 4095)
    result = predict(model, dark_images[0])
    assert (result.predictions[0].prediction, result.notes) == ("black", [])
    assert predict(model, dark_images[0], preprocess={"white_level": 255}).predictions[0].prediction == "gray"


def test_each_model_has_its_own_white_level_and_training_images(dark_images):
    trained_on = encode_training_record(validate_images([ImageRecord(dark_images[0], None)], white_level=255))
    baseline = write_own_model("baseline.onnx", 255, trained_on=trained_on)
    result = evaluate(write_own_model("model.onnx", 4095), "val", against=baseline)
    assert (result.images, result.accuracy, result.against_accuracy) == (3, 100, 0)


def test_run_stores_white_level_of_its_training_images(distill, writable_data):
    for path in writable_data.glob("*/*/*.png"):
        Image.fromarray(np.asarray(Image.open(path), np.uint16)[..., 0] * 15).save(path)
    distill("--data", writable_data)
    assert OnnxModel(Path("run/student.onnx")).metadata.preprocess.white_level == 4095
    image = writable_data / "val/blue/0.png"
    alone, among_others = (predict("run", image, *others).predictions[0] for others in ((), (writable_data,)))
    assert alone.confidence == pytest.approx(among_others.confidence, abs=1e-3)
