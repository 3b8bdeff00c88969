import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from kdtool.deploy import gates
from kdtool.results import Latency
from tests.support import run_cli, write_third_party_model


def run_bench(*arguments, code=0):
    return run_cli("bench", *arguments, "--seconds", 0, "--json", code=code)


def test_with_teacher_times_both_models_and_gates_only_student(classification_run):
    result = run_bench(
        classification_run, "--with-teacher", "--threads", 1, "--max-latency-ms", 0, code=3
    ).json
    assert len(result["missed"]) == 1
    assert "teacher" in result["models"][1]["path"]
    for latency in result["models"]:
        assert 0 < latency["p50_ms"] <= latency["p90_ms"] <= latency["p99_ms"]
        assert latency["threads"] == 1


@pytest.mark.parametrize(("baseline_ms", "exit_code"), [(1e6, 0), (1e-6, 3)])
def test_baseline_gates_latency_and_notes_different_cpu(baseline_ms, exit_code):
    model = write_third_party_model("model.onnx", ["n", 3, 8, 8])
    timing = {"path": model, "p50_ms": baseline_ms, "cpu": "another"}
    Path("baseline.json").write_text(json.dumps({"models": [timing]}))
    (note,) = run_bench(model, "--baseline", "baseline.json", code=exit_code).json["notes"]
    assert "another" in note


@pytest.mark.parametrize(
    ("baseline_rounds", "current_rounds", "expected_failure"),
    [
        ([10, 10], [10.9, 20], False),
        ([10, 10], [11.1, 11.1], True),
        ([10, 11.5], [11.4, 12], False),
        ([10, 30], [13, 13], True),
    ],
)
def test_baseline_gate_tolerates_bounded_noise(baseline_rounds, current_rounds, expected_failure):
    baseline, current = (
        Latency.model_construct(path="model", p50_ms=np.median(rounds), round_p50_ms=rounds)
        for rounds in (baseline_rounds, current_rounds)
    )
    assert bool(gates.check_baseline(current, baseline)) == expected_failure


def test_bench_rejects_unavailable_provider():
    model = write_third_party_model("model.onnx", ["n", 3, 8, 8])
    assert "CPUExecutionProvider" in run_bench(model, "--provider", "qnn", code=2).stderr


def test_bench_rejects_truncated_file():
    path = Path(write_third_party_model("model.onnx", ["n", 3, 8, 8]))
    path.write_bytes(path.read_bytes()[:99])
    assert "cannot load" in run_bench(path, code=2).stderr


@pytest.mark.skipif(
    "AzureExecutionProvider" not in ort.get_available_providers(), reason="requires a second provider"
)
def test_bench_rejects_provider_that_executes_no_node():
    model = write_third_party_model("model.onnx", ["n", 3, 8, 8])
    assert "executes no node" in run_bench(model, "--provider", "azure", code=2).stderr


def test_bench_profiles_operators_and_counts_external_weights(classification_run):
    model = onnx.load(classification_run / "student.onnx")
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.bin")
    (latency,) = run_bench("model.onnx", "--profile").json["models"]
    assert latency["bytes"] == sum(Path(name).stat().st_size for name in ("model.onnx", "weights.bin"))
    assert any("Conv" in row["operator"] for row in latency["operators"])
    assert latency["load_ms"] > 0
    assert latency["images_per_second"] > 0
    assert latency["peak_bytes"] or sys.platform != "linux"
    assert "slowest node" in run_cli("bench", "model.onnx", "--seconds", 0, "--profile").stdout


def test_with_teacher_times_saved_teacher_of_segmentation_run():
    run = shutil.copytree(Path(__file__).parents[1] / "stored/format1/segmentation-finished", "run")
    _, teacher = run_bench(run, "--with-teacher").json["models"]
    (expected,) = run_bench("run/teacher").json["models"]
    assert teacher["path"] == "run/teacher (teacher, 32 px)"
    assert (teacher["params"], teacher["input_shape"]) == (expected["params"], [1, 3, 32, 32])


def test_with_teacher_ignores_user_files_in_teacher_directory():
    shutil.copytree(Path(__file__).parents[1] / "stored/format1", ".", dirs_exist_ok=True)
    Path("finished/teacher").mkdir()
    Path("finished/teacher/notes.txt").write_text("user content")
    assert run_bench("finished", "--with-teacher").json["models"][1]["path"].startswith("model (teacher")
