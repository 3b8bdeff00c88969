import math
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from kdtool import InputError, evaluate
from kdtool.data.training_record import encode_training_record
from kdtool.models.onnx_metadata import serialize_metadata
from kdtool.models.onnx_model import OnnxModel
from tests.evaluation.support import (
    RAW_PIXEL_FLAGS,
    RAW_PIXELS,
    write_centroid_model,
    write_color_images,
    write_own_model,
)
from tests.support import load_test_dataset, run_cli, write_third_party_model


def run_eval(model, data, *arguments, code=0):
    return run_cli("eval", model, "--data", data, "--json", *arguments, code=code)


def test_classes_are_matched_by_name(classification_run, writable_data):
    shutil.rmtree(writable_data / "val/blue")
    assert run_eval(classification_run, writable_data).json["per_class"] == {"green": 100, "red": 100}
    (writable_data / "val/red").rename(writable_data / "val/reds")
    assert "Did you mean 'red'" in run_eval(classification_run, writable_data, code=2).stderr


def test_classes_in_another_order_do_not_relabel_outputs(classification_run, data):
    Path("classes.txt").write_text("red\nblue\ngreen")
    assert (
        run_eval(classification_run / "student.onnx", data, "--classes", "classes.txt").json["accuracy"]
        == 100
    )


def test_accuracy_gates(classification_run, data):
    constant_model = write_third_party_model("blue.onnx", ["n", 3, 8, 8], np.zeros((3, 3), np.float32))
    common = (constant_model, data, "--classes", "classes.txt")
    assert run_eval(*common, "--min-accuracy", 34, code=3).json["accuracy"] == pytest.approx(100 / 3)
    result = run_eval(*common, "--against", classification_run, "--max-drop", 66, code=3).json
    assert result["drop"] == pytest.approx(200 / 3)
    assert (
        run_eval(*common, "--min-accuracy", 33, "--against", classification_run, "--max-drop", 67).json[
            "missed"
        ]
        == []
    )
    assert "--against" in run_eval(*common, "--max-drop", 1, code=2).stderr
    assert "give --min-accuracy 88" in run_eval(*common, "--min-accuracy", 0.88, code=2).stderr


@pytest.mark.parametrize(
    "threshold",
    [{"min_accuracy": value} for value in (0.88, 1, -5, 101, math.nan)]
    + [{"max_drop": value} for value in (math.nan, math.inf)],
    ids=str,
)
def test_invalid_threshold_is_rejected_before_loading(threshold):
    (name,) = threshold
    with pytest.raises(InputError, match=name.replace("_", "-")):
        evaluate("missing.onnx", "missing", against="missing.onnx", **threshold)


def test_gate_fails_on_unreadable_images(classification_run, writable_data):
    model = classification_run / "student.onnx"
    (writable_data / "val/red/0.png").write_text("version https://git-lfs.github.com/spec/v1")
    assert run_eval(model, writable_data).json["images"] == 11
    for gate in (("--min-accuracy", 50), ("--against", model, "--max-drop", 1)):
        (violation,) = run_eval(model, writable_data, *gate, code=3).json["missed"]
        assert "1 image(s) are unreadable" in violation


def test_gate_fails_on_training_images(classification_run, data):
    assert run_eval(classification_run, data / "train").json["images"] == 24
    (violation,) = run_eval(classification_run, data / "train", "--min-accuracy", 50, code=3).json["missed"]
    assert "trained on all" in violation


def test_training_images_are_excluded(distill, writable_data):
    directory = writable_data / "train"
    summary = distill("--data", directory).json
    shutil.copy("run/student.onnx", "moved.onnx")
    for model in ("run", "run/student.onnx", "moved.onnx"):
        result = run_eval(model, directory).json
        assert (result["images"], result["accuracy"]) == (6, summary["student"]["accuracy"])
    shutil.copy(writable_data / "val/red/0.png", directory / "red/new.png")
    assert run_eval("run/student.onnx", directory).json["images"] == 7
    options = ("--teacher", "run", "--set", "data.holdout=0.9", "--no-export", "--out", "second")
    assert distill("--data", directory, *options).json["images"]["val"] <= 7


def test_training_record_excludes_images_for_a_copied_file(classification_run, data):
    metadata = OnnxModel(classification_run / "student.onnx").metadata
    record = encode_training_record(load_test_dataset(data).train[:20])
    model = onnx.load(classification_run / "student.onnx")
    onnx.helper.set_model_props(model, serialize_metadata(metadata.model_copy(update={"trained_on": record})))
    onnx.save(model, "copy.onnx")
    foreign_path = write_third_party_model("foreign.onnx", ["n", 3, 8, 8])
    assert evaluate("copy.onnx", data / "train").images == 4
    assert evaluate(foreign_path, data / "train", against="copy.onnx", classes="classes.txt").images == 4


def test_file_without_training_record_is_not_gated_on_changed_data():
    """A file from release 0.4 has only the parameters of its held-out split."""
    write_color_images("images", 10)
    dataset = load_test_dataset(Path("images"))
    model = write_own_model("old.onnx", holdout=dataset.holdout)
    assert evaluate(model, "images", min_accuracy=50).missed == []
    write_color_images("test", 5, seed=1)
    shutil.copy("test/gray/0.png", "images/gray/new.png")
    result = evaluate(model, "images", min_accuracy=50, predictions="scored.csv")
    assert "Export it again" in result.missed[0]
    scored = Path("scored.csv").read_text()
    assert result.images == 12 and not any(str(sample.path) in scored for sample in dataset.train)

    result = evaluate(model, "test", min_accuracy=50)
    assert (result.images, result.missed) == (30, [])
    new_model = write_own_model("new.onnx", trained_on=encode_training_record(dataset.train))
    assert evaluate(new_model, "images", against=model, max_drop=0).missed == []


def test_third_party_model_is_gated_on_every_image_of_unsplit_data():
    write_color_images("images", 5)
    result = evaluate(
        write_centroid_model("model.onnx", {}), "images", classes="classes.txt", min_accuracy=99
    )
    assert (result.images, result.missed) == (30, [])


def test_preprocess_applies_to_both_models_that_state_none():
    write_color_images("data/val", 1)  # too few images for the preprocessing search
    old, new = (
        write_centroid_model("old.onnx", RAW_PIXELS),
        write_centroid_model("new.onnx", RAW_PIXELS, ["navy"]),
    )
    options = ("--classes", "classes.txt", "--against", old, "--max-drop", 1, *RAW_PIXEL_FLAGS)
    result = run_eval(new, "data", *options, code=3).json
    assert (result["against_accuracy"], result["drop"]) == (100, pytest.approx(100 / 6))


def test_against_model_recovers_from_preprocess_meant_for_the_other():
    write_color_images("data/val", 4)
    old, new = write_centroid_model("old.onnx", {}), write_centroid_model("new.onnx", RAW_PIXELS)
    result = run_eval(new, "data", "--classes", "classes.txt", "--against", old, *RAW_PIXEL_FLAGS).json
    assert (result["accuracy"], result["against_accuracy"]) == (100, 100)


@pytest.mark.parametrize("own_model_first", [True, False])
def test_overrides_skip_the_model_that_states_its_own(classification_run, data, own_model_first):
    paths = [
        write_third_party_model("bgr.onnx", ["n", 3, "h", "w"], np.eye(3, dtype=np.float32)),
        classification_run / "student.onnx",
    ]
    model, baseline = reversed(paths) if own_model_first else paths
    options = ("--classes", "classes.txt", "--preprocess", "channel_order=BGR", "--size", 16)
    result = run_eval(model, data, "--against", baseline, *options).json
    assert (result["accuracy"], result["against_accuracy"]) == (100, 100)
    assert any("student.onnx' keeps its own channel_order, height, width" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocess": {"width": 50}}, "width=50"),
        ({"preprocess": {"height": 50}}, "height=50"),
        ({"preprocess": {"height": 100_000}}, "height"),
        ({"preprocess": {"width": 1}}, "width"),
        ({"preprocess": {"crop_pct": 87.5}}, "crop_pct"),
        ({"preprocess": {"mean": [123, 116, 103]}}, "scale=1"),
        ({"preprocess": {"fill": [300, 0, 0]}}, "fill"),
        ({"size": 100_000}, "--size"),
        ({"size": 0}, "--size"),
        ({"size": 50}, "multiple of 16"),
    ],
    ids=str,
)
def test_invalid_preprocessing_is_rejected(models, data, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(models["vit"], data, knn=True, **options)


def test_fixed_size_transformer_rejects_another_width(models, data):
    with pytest.raises(InputError, match="width=128; expected height=64, width=64"):
        evaluate(models["swin"], data, knn=True, preprocess={"width": 128})


def test_supported_sizes_are_accepted(models, data):
    assert evaluate(models["vit"], data, knn=True, preprocess={"height": 32, "width": 32}).accuracy == 100
    assert evaluate(models["cnn"], data, linear=True, preprocess={"width": 96}).accuracy == 100


def test_fixed_onnx_input_rejects_another_size(data):
    model = write_third_party_model("model.onnx", ["n", 3, 8, 8])
    assert "fixed width of 8, got 16" in run_eval(model, data, "--preprocess", "width=16", code=2).stderr


def test_knn_uses_the_outputs_of_a_foreign_file_as_embeddings(data):
    result = run_eval(
        write_third_party_model("model.onnx", ["n", 3, 8, 8], np.eye(3, 5, 1, np.float32)), data, "--knn"
    ).json
    assert (result["accuracy"], result["classifier"]) == (100, "knn")
