import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import SHORT_RUN_ARGUMENTS, find_free_port, run_cli


@pytest.mark.parametrize("recipe", ["default", "cakd"])
def test_two_processes_train_one_student_and_evaluate_each_image_once(writable_data, models, recipe):
    (writable_data / "val/red/0.png").unlink()
    model_arguments = ("--teacher", models["vit"], "--student", models["small_cnn"], "--recipe", recipe)
    torchrun_arguments = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        find_free_port(),
        "-m",
        "kdtool",
    )
    device = "cuda" if torch.cuda.device_count() > 1 else "cpu"
    schedule_arguments = (
        "--epochs",
        15,
        "--set",
        "train.learning_rate=0.01",
        "--device",
        device,
        "--no-export",
        "--json",
    )
    command = [
        sys.executable,
        *torchrun_arguments,
        "distill",
        *model_arguments,
        "--data",
        writable_data,
        "--out",
        "run",
        *SHORT_RUN_ARGUMENTS,
        *schedule_arguments,
    ]
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    summary = json.loads(process.stdout)
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["images"] == 11
    assert (
        run_cli("eval", "run", "--data", writable_data, "--json").json["accuracy"]
        == summary["student"]["accuracy"]
        > 60
    )
