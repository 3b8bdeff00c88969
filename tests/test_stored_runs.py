"""Format 1 runs. Every later release opens, evaluates, exports and resumes them.

Release 0.1.0 wrote `finished` and `stopped`; release 0.4.0 wrote the others and `scores.json`.

Never regenerate these files. A new format gets a separate directory in `tests/stored`.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.data.images import create_photo, save_images
from tests.support import interrupt_at_step, run_cli


@pytest.fixture(autouse=True)
def _copy_stored_runs(_isolate_directories):
    shutil.copytree(Path(__file__).parent / "stored/format1", ".", dirs_exist_ok=True)


def read_predictions(file):
    rows = list(csv.DictReader(Path(file).read_text().splitlines()))
    return [(row["path"], row["prediction"]) for row in rows], [float(row["confidence"]) for row in rows]


def test_finished_run_and_its_exports_reproduce_stored_predictions():
    expected_classes, expected_confidences = read_predictions("predictions.csv")
    run_cli("export", "finished", "--out", "new.onnx")
    for model in ("finished", "finished/student.onnx", "new.onnx"):
        run_cli("eval", model, "--data", "data", "--predictions", "actual.csv")
        assert read_predictions("actual.csv") == (
            expected_classes,
            pytest.approx(expected_confidences, abs=1e-3),
        )


def test_finished_run_supports_int8_export_bench_report_and_rerun():
    assert run_cli("export", "finished", "--precision", "int8", "--json").json["accuracy"] == 100
    assert len(run_cli("bench", "finished", "--with-teacher", "--seconds", 0, "--json").json["models"]) == 2
    assert run_cli("report", "finished", "--json").json["runs"][0]["control"]["accuracy"] > 0
    rerun = run_cli("distill", "--recipe", "finished/recipe.yaml", "--out", "rerun", "--no-export", "--json")
    assert (
        rerun.json["student"]["params"]
        == json.loads(Path("finished/summary.json").read_text())["student"]["params"]
    )
    assert "reuse_head: false" in Path("rerun/recipe.yaml").read_text()  # the default in release 0.1.0


def test_release_0_1_run_resumes_from_checkpoint():
    initial_metrics = Path("stopped/metrics.jsonl").read_text()
    resume_arguments = (
        "distill",
        "--recipe",
        "stopped/recipe.yaml",
        "--out",
        "stopped",
        "--resume",
        "--no-export",
    )
    assert "head_rate was 1.0" in run_cli(*resume_arguments, "--set", "train.head_rate=0.5", code=2).stderr
    assert run_cli(*resume_arguments, "--json").json["student"]["accuracy"] == 100
    resumed_metrics = Path("stopped/metrics.jsonl").read_text()
    assert (
        initial_metrics
        and resumed_metrics.startswith(initial_metrics)
        and json.loads(resumed_metrics.splitlines()[-1])["epoch"] == 12
    )


RUN_DATA = {"segmentation": ("scenes",), "dino": ("data", "--knn"), "transformers": ("data",)}


@pytest.mark.parametrize("name", RUN_DATA)
def test_finished_run_and_its_exports_reproduce_stored_scores(name):
    expected = json.loads(Path("scores.json").read_text())[name]
    run = f"{name}-finished"
    run_cli("export", run, "--out", "new.onnx")
    for model in (run, f"{run}/student.onnx", "new.onnx"):
        result = run_cli("eval", model, "--data", *RUN_DATA[name], "--json").json
        assert result["per_class"] == pytest.approx(expected["per_class"], abs=0.1)
    summary = run_cli("report", run, "--json").json["runs"][0]
    assert summary["student"]["accuracy"] == pytest.approx(expected["accuracy"], abs=0.1)


@pytest.mark.parametrize("name", ["segmentation", "transformers"])
def test_adapted_teacher_reproduces_stored_score(name):
    expected = json.loads(Path(f"{name}-finished/summary.json").read_text())["teacher"]["accuracy"]
    result = run_cli("eval", f"{name}-finished/teacher", "--data", *RUN_DATA[name], "--json").json
    assert result["accuracy"] == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("name", RUN_DATA)
def test_interrupted_run_resumes_from_checkpoint(name):
    run = f"{name}-stopped"
    initial_metrics = Path(run, "metrics.jsonl").read_text()
    run_cli("distill", "--recipe", f"{run}/recipe.yaml", "--out", run, "--resume", "--no-export")
    resumed_metrics = Path(run, "metrics.jsonl").read_text()
    assert (
        initial_metrics
        and resumed_metrics.startswith(initial_metrics)
        and json.loads(resumed_metrics.splitlines()[-1])["epoch"] == 12
    )


def test_resume_rejects_other_teacher_weights():
    file = "transformers-model/model.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    run = "transformers-stopped"
    error = run_cli("distill", "--recipe", f"{run}/recipe.yaml", "--out", run, "--resume", code=2).stderr
    assert "teacher.model" in error


@pytest.mark.parametrize("model", ["finished", "finished/student.onnx"])
def test_stored_model_keeps_the_nominal_white_level_of_its_training(model):
    """A new model would read these 12-bit values as a bright image."""
    values = np.arange(1024).reshape(32, 32) % 15
    Image.fromarray((257 * values + 1).astype(np.uint16)).save("16-bit.png")
    Image.fromarray(values.astype(np.uint8)).save("8-bit.png")
    actual, expected = run_cli("predict", model, "16-bit.png", "8-bit.png", "--top", 3, "--json").json[
        "predictions"
    ]
    assert actual["top"] == expected["top"]


def test_run_that_trained_on_a_copy_resumes_without_scoring_its_original(distill, monkeypatch):
    """Earlier releases did not group copies, and stored no `views.resize`."""
    for name, seeds in (("a", range(8)), ("b", range(8, 16))):
        photos = [create_photo(seed) for seed in seeds]
        save_images(photos[:6], f"photos/train/{name}")
        save_images(photos[5:], f"photos/val/{name}", "jpg", quality=90)
    arguments = ("--data", "photos", "--no-export", "--set", "views.resize=null")
    with monkeypatch.context() as patch:
        patch.setattr("kdtool.data.dataset.group_jointly", lambda first, second: (first, second))
        interrupt_at_step(patch, 1)
        distill(*arguments, code=130)
    inputs = json.loads(Path("run/checkpoint/inputs.json").read_text())
    del inputs["views"]["resize"]
    Path("run/checkpoint/inputs.json").write_text(json.dumps(inputs))
    summary = distill(*arguments, "--resume").json
    assert (summary["images"]["train"], summary["images"]["val"]) == (12, 4)
    assert any("Leaving out 2 validation image(s)" in note for note in summary["notes"])
