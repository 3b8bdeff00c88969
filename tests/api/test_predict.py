import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kdtool import InputError, predict
from tests.support import run_cli, write_third_party_model
from tests.test_docs import PAGES, find_code_blocks


def test_predict_preserves_the_input_order(classification_run, data):
    paths = [data / "val" / name / "0.png" for name in ("red", "blue", "red")]
    lines = run_cli("predict", classification_run / "student.onnx", *paths).stdout.splitlines()
    assert [line.split("\t")[:2] for line in lines] == [[str(path), path.parent.name] for path in paths]


def test_top_is_limited_to_the_class_count(classification_run, data):
    image = data / "val/red/0.png"
    (prediction,) = predict(classification_run, image, top=9).predictions
    assert len(prediction.top) == 3
    assert sum(score.confidence for score in prediction.top) == pytest.approx(1, abs=1e-3)
    with pytest.raises(InputError, match="--top"):
        predict(classification_run, image, top=0)


def test_unreadable_argument_is_an_error(classification_run, data):
    Path("bad.jpg").write_text("no")
    assert (
        "bad.jpg" in run_cli("predict", classification_run, data / "val/red/0.png", "bad.jpg", code=2).stderr
    )


def test_classes_in_another_order_do_not_relabel_outputs(classification_run, data):
    Path("classes.txt").write_text("red\nblue\ngreen")
    result = predict(classification_run / "student.onnx", data / "val/red/0.png", classes="classes.txt")
    assert result.predictions[0].prediction == "red"


def test_only_assumed_preprocessing_is_noted(classification_run, data):
    image = data / "val/red/0.png"
    (note,) = predict(write_third_party_model("model.onnx", ["n", 3, 8, 8]), image).notes
    assert "does not state its preprocessing" in note
    assert predict(classification_run / "student.onnx", image).notes == []


@pytest.mark.parametrize("size", [(52, 40), (33, 101), (20, 20)])
def test_documented_example_matches_predict(classification_run, size, capsys):
    shutil.copy(classification_run / "student.onnx", "student.onnx")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)).save("photo.jpg")
    exec(find_code_blocks("python", PAGES["deployment.md"])[0], {})
    name, confidence = capsys.readouterr().out.split()
    (expected,) = predict("student.onnx", "photo.jpg").predictions
    assert (name, float(confidence)) == (expected.prediction, pytest.approx(expected.confidence, abs=1e-4))
