import json
from pathlib import Path

from kdtool.api import search
from kdtool.deploy.latency import LatencyBenchmark
from tests.support import interrupt_at_step, run_cli


def test_auto_selects_best_student_within_budget_and_resumes_with_it(models, data, monkeypatch):
    small_model, large_model = str(models["small_cnn"]), str(models["cnn"])
    measure_files = LatencyBenchmark.measure_files

    def simulate_latency(self, files, sizes=None):
        latencies = measure_files(self, files, sizes)
        for latency in latencies:
            latency.p50_ms = latency.input_shape[2] / (16 if latency.path == large_model else 32)
        return latencies

    monkeypatch.setattr(LatencyBenchmark, "measure_files", simulate_latency)
    monkeypatch.setattr(search, "STUDENTS", (small_model, large_model))
    monkeypatch.setattr(search, "SIZES", (32, 64, 96))
    monkeypatch.setattr(search, "select_student_size", lambda *_: 96)
    monkeypatch.setattr(search.StudentProbe, "score_student", lambda _, network: float(network.size.height))
    command = ("distill", "--teacher", models["vit"], "--student", "auto", "--data", data, "--out", "run", "--json",
               "--epochs", 2, "--set", "train.min_steps=0")  # fmt: skip
    assert "--max-latency-ms" in run_cli(*command, code=2).stderr
    assert run_cli(*command, "--max-latency-ms", 0.5, code=3).json["student"]["accuracy"] is None
    interrupt_at_step(monkeypatch, 0)
    run_cli(*command, "--max-latency-ms", 2.5, code=130)
    monkeypatch.setattr(search, "time_candidates", None)
    summary = run_cli(*command, "--max-latency-ms", 2.5, "--resume").json
    assert [(candidate["size"], candidate["chosen"]) for candidate in summary["candidates"]] == [
        (64, True),
        (32, False),
    ]
    assert (summary["student"]["model"], summary["student"]["size"]) == (small_model, 64)
    assert json.loads(Path("run/summary.json").read_text())["student"]["latency_ms"] == 2
