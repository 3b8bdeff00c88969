import ast
import getpass
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from kdtool.deploy.ssh import PACKAGE_DIRECTORY, REMOTE_MODULES
from tests.support import find_free_port, run_cli, write_third_party_model


def write_script(name, command):
    Path(name).write_text(f'#!/bin/sh\n{command} "$@"\n')
    Path(name).chmod(0o755)


@pytest.fixture
def ssh_options(tmp_path, monkeypatch):
    """Start an sshd on 127.0.0.1, map every host name to it, and yield the options that time on it."""
    sshd = shutil.which("sshd", path=f"/usr/sbin:{os.environ['PATH']}")
    if not sshd:
        pytest.skip("requires sshd")
    for name in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name], check=True)
    port = find_free_port()
    Path("sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host_key\n"
        f"AuthorizedKeysFile {tmp_path}/user_key.pub\n"
        "StrictModes no\nPidFile none\nUsePAM no\nPasswordAuthentication no\n"
    )
    Path("known_hosts").write_text(f"[127.0.0.1]:{port} {Path('host_key.pub').read_text()}")
    Path("ssh_config").write_text(
        f"Host *\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
        f"IdentityFile {tmp_path}/user_key\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {tmp_path}/known_hosts\nBatchMode yes\n"
    )
    write_script("ssh", f"exec {shutil.which('ssh')} -F {tmp_path}/ssh_config")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    # The remote interpreter has only NumPy and onnxruntime.
    Path("packages").mkdir()
    for entry in Path(np.__file__).parents[1].iterdir():
        if entry.name.startswith(("numpy", "onnxruntime")):
            Path("packages", entry.name).symlink_to(entry)
    write_script("python", f"PYTHONPATH={tmp_path}/packages exec {Path(sys.executable).resolve()} -S")
    command = [sshd, "-D", "-e", "-f", tmp_path / "sshd_config"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        while (
            server.poll() is None
            and subprocess.run(["ssh", "device", "true"], capture_output=True).returncode
        ):
            time.sleep(0.1)
        if server.poll() is not None:
            pytest.skip("sshd did not start; as root it requires the directory /run/sshd")
        yield ("--ssh", "device", "--ssh-python", tmp_path / "python")
        server.terminate()


@pytest.mark.parametrize("module", REMOTE_MODULES)
def test_remote_module_is_python_310_and_imports_only_remote_modules(module):
    tree = ast.parse((PACKAGE_DIRECTORY / module).read_text(), feature_version=(3, 10))
    imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    imported |= {
        alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names
    }
    allowed = {f"kdtool.{name.removesuffix('.py').replace('/', '.')}" for name in REMOTE_MODULES}
    third_party = {name for name in imported if name.partition(".")[0] not in sys.stdlib_module_names}
    assert third_party <= {"numpy", "onnxruntime", *allowed}


def test_bench_over_ssh_sends_external_weights_and_quotes_file_name(ssh_options):
    name = "it's $(touch ran).onnx"
    model = onnx.load(write_third_party_model("model.onnx", ["n", 3, "h", "w"]))
    onnx.save(model, name, save_as_external_data=True, location="weights.bin", size_threshold=0)
    options = ("--seconds", 0, "--size", 32, "--profile", "--max-latency-ms", 0, "--json")
    (latency,) = run_cli("bench", name, *options, *ssh_options, code=3).json["models"]
    assert (latency["path"], latency["host"], latency["input_shape"]) == (name, "device", [1, 3, 32, 32])
    assert latency["operators"]


def test_bench_over_ssh_reports_remote_errors(ssh_options):
    command = ("bench", write_third_party_model("model.onnx", ["n", 3, 8, 8]), *ssh_options)
    assert (
        "On 'device': This onnxruntime has no provider"
        in run_cli(*command, "--provider", "qnn", code=2).stderr
    )
    assert "--ssh-python" in run_cli(*command, "--ssh-python", "no-such-python", code=2).stderr
    Path("user_key.pub").write_text("")
    assert "`ssh device` logs in" in run_cli(*command, code=2).stderr


def test_distill_times_student_over_ssh(distill, ssh_options):
    summary = distill(*ssh_options, "--max-latency-ms", 1000).json
    assert summary["host"] == "device"
    assert summary["student"]["latency_ms"] > 0
