"""What only a GPU can show. Nothing here is timed."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kdtool.methods.kd import KD
from kdtool.recipe import list_builtin_recipes
from tests.support import interrupt_at_step, run_cli

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
FLOAT32 = ("--no-export", "--set", "train.mixed_precision=false", "--epochs", 4)
NO_GRAPH = ("--set", "train.cuda_graph=false")
LONGER = ("--no-export", "--epochs", 20, "--set", "train.learning_rate=0.01")
FALLBACK_NOTICE = "without a CUDA graph"


@pytest.fixture
def replays(monkeypatch):
    """One entry for each replay of a CUDA graph."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    return graphs


def assert_trained_alike(*runs):
    logs = [Path(run, "metrics.jsonl").read_text().splitlines() for run in runs]
    for actual, expected in zip(*(map(json.loads, log) for log in logs), strict=True):
        assert actual["loss"] == pytest.approx(expected["loss"], rel=0.01)
    actual, expected = (load_file(f"{run}/student/model.safetensors") for run in runs)
    for name in (name for name in actual if "running" in name or "tracked" in name):
        torch.testing.assert_close(actual[name], expected[name], rtol=0.05, atol=0.05)


@pytest.mark.parametrize("recipe", list_builtin_recipes())
def test_recipe_replays_graph_and_trains_like_eager(distill, replays, recipe):
    settings = ("--recipe", recipe, "--teacher-size", 48, "--set", "train.learning_rate=0.001")
    settings += ("--set", "methods.dino.prototypes=16", "--set", "methods.dino.hidden=16") * (
        "dino" in recipe
    )
    settings += ("--teacher", "") * (recipe == "papers/dino")
    distill(*FLOAT32, *settings, *NO_GRAPH, "--out", "eager")
    assert not replays
    assert FALLBACK_NOTICE not in distill(*FLOAT32, *settings).stderr
    assert len(replays) >= 7  # of 12 steps, in one or two phases
    assert_trained_alike("run", "eager")
    assert FALLBACK_NOTICE not in distill("--no-export", "--epochs", 4, *settings, "--out", "mixed").stderr


@pytest.mark.parametrize("recipe", ["default", "tat"])
def test_segmentation_replays_graph_and_scores_as_on_cpu(distill, replays, segmentation_data, models, recipe):
    outcome = distill(
        *LONGER, "--recipe", recipe, "--data", segmentation_data, "--teacher", models["cnn"], "--size", 64
    )
    assert replays and FALLBACK_NOTICE not in outcome.stderr
    on_cpu = run_cli("eval", "run", "--data", segmentation_data, "--device", "cpu", "--json").json["accuracy"]
    assert 50 < on_cpu == pytest.approx(outcome.json["student"]["accuracy"], abs=0.1)


def read_on_host(loss, _):
    return loss + 0 * loss.item()


def invalidate_capture(loss, _):
    torch.cuda.current_stream().query()
    return loss


def use_python_state(loss, step):
    """A capture freezes this branch."""
    return loss * (3 if torch.cuda.is_current_stream_capturing() else 1)


@pytest.mark.parametrize("defect", [read_on_host, invalidate_capture, use_python_state])
def test_unsafe_step_falls_back_to_eager(distill, monkeypatch, replays, defect):
    settings = (*FLOAT32, "--recipe", "cakd", "--method", "kd")  # cakd draws random numbers in the step
    distill(*settings, *NO_GRAPH, "--out", "eager")
    forward = KD.forward
    monkeypatch.setattr(KD, "forward", lambda self, step: {"soft": defect(forward(self, step)["soft"], step)})
    assert FALLBACK_NOTICE in distill(*settings).stderr
    assert len(replays) == (defect is use_python_state)
    assert_trained_alike("run", "eager")


def test_transformer_student_gains_a_distillation_token(distill, models, replays):
    outcome = distill("--no-export", "--recipe", "deit", "--student", models["vit"])
    assert "distillation token" in outcome.stderr and FALLBACK_NOTICE not in outcome.stderr and replays


def test_student_scores_the_same_on_cpu(distill, data):
    expected = distill(*LONGER).json["student"]["accuracy"]
    assert (
        run_cli("eval", "run", "--data", data, "--device", "cpu", "--json").json["accuracy"] == expected > 90
    )


def test_resume_matches_uninterrupted_run(distill, monkeypatch):
    distill(*FLOAT32, "--out", "uninterrupted")
    interrupt_at_step(monkeypatch, 4)
    distill(*FLOAT32, code=130)
    assert FALLBACK_NOTICE not in distill(*FLOAT32, "--resume").stderr
    assert_trained_alike("run", "uninterrupted")


def test_host_resident_images_and_signals_train_alike(distill, monkeypatch):
    distill(*FLOAT32, "--out", "device")
    monkeypatch.setattr("kdtool.train.image_store.MAX_DEVICE_FRACTION", 0)
    monkeypatch.setattr("kdtool.train.teacher.signal_table.MAX_DEVICE_FRACTION", 0)
    distill(*FLOAT32)
    assert_trained_alike("run", "device")


def test_float16_with_loss_scaling_is_captured_and_learns(distill, monkeypatch, replays):
    monkeypatch.setattr("kdtool.hardware.device._select_autocast_dtype", lambda _: torch.float16)
    outcome = distill(*LONGER)
    assert replays and FALLBACK_NOTICE not in outcome.stderr
    assert outcome.json["teacher"]["taught_in"] == "float16" and outcome.json["student"]["accuracy"] > 90


@pytest.mark.parametrize("settings", [[], ["--set", "cache.enabled=false", "--set", "augment.mixup=1"]])
def test_host_does_not_wait_at_every_step(distill, settings):
    def count_synchronizations(step_count):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                distill(
                    "--no-export",
                    "--overwrite",
                    "--epochs",
                    1,
                    "--set",
                    f"train.min_steps={step_count}",
                    *settings,
                )
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    count_synchronizations(6)  # fills the teacher's cache
    assert 0 < count_synchronizations(306) - count_synchronizations(6) < 30
