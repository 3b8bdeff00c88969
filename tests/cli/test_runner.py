import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kdtool as api
from tests.support import run_cli


def test_help_and_onnx_commands_never_import_torch(classification_run, data):
    Path("torch.py").write_text("raise SystemExit('torch was imported')")
    model = classification_run / "student.onnx"
    for arguments in (["--help"], ["distill", "--help"], ["recipes"], ["cache"], ["eval", model, "--data", data],
                      ["bench", model, "--seconds", "0"], ["predict", model, data]):  # fmt: skip
        process = subprocess.run([sys.executable, "-m", "kdtool", *arguments], capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
    Path("torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    process = subprocess.run(
        [sys.executable, "-m", "kdtool", "export", classification_run], capture_output=True, text=True
    )
    assert process.returncode == 2 and "needs torch" in process.stderr


def test_library_output_is_redirected_to_stderr(data):
    Path("noisy.py").write_text(
        "import os, torch\n"
        "def net():\n"
        "    print('python'); os.write(1, b'native')\n"
        "    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3))"
    )
    command = [sys.executable, "-m", "kdtool", "eval", "noisy:net", "--data", data, "--knn", "--json"]
    process = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert json.loads(process.stdout)["accuracy"] == 100
    assert "python" in process.stderr and "native" in process.stderr


def test_command_succeeds_with_closed_pipe_and_single_cpu(classification_run):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    command = [
        sys.executable,
        "-m",
        "kdtool",
        "bench",
        classification_run,
        "--seconds",
        "0.05",
        "--markdown",
        "out.md",
    ]
    single_cpu = {min(os.sched_getaffinity(0))}
    process = subprocess.run(
        command,
        stdout=write_descriptor,
        stderr=write_descriptor,
        preexec_fn=lambda: os.sched_setaffinity(0, single_cpu),
    )
    os.close(write_descriptor)
    assert process.returncode == 0 and "1 thread" in Path("out.md").read_text()


def test_python_api_matches_json_output(classification_run, data):
    assert (
        api.evaluate(classification_run, str(data)).model_dump()
        == run_cli("eval", classification_run, "--data", data, "--json").json
    )
    with pytest.raises(api.InputError, match="Did you mean 'vit_b'"):
        api.distill("vit_bb", "mobilenetv3")


@pytest.mark.parametrize("allocate", [bytearray, lambda size: torch.empty(size, dtype=torch.uint8)])
def test_failed_cpu_allocation_exits_with_fix(allocate, distill, monkeypatch):
    for target in ("kdtool.api.models.models", "kdtool.api.distill.prepare_teacher"):
        monkeypatch.setattr(target, lambda *_: allocate(2**60))
    assert "out of memory" in run_cli("models", code=2).stderr
    assert "train.batch_size=4" in distill("--no-export", code=2).stderr
