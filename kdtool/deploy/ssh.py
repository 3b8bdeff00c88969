"""Run the timing loop on a device through the system's `ssh`, from a temporary directory."""

import json
import shlex
import shutil
import subprocess
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO, Any

from kdtool.runtimes.benchmark import Measurement, ModelFile, parse_response
from kdtool.runtimes.onnx_stats import list_weight_files
from kdtool.runtimes.registry import RUNTIMES
from kdtool.utils.errors import InputError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# pyproject.toml sets ruff's target version for these modules to Python 3.10.
REMOTE_MODULES = (
    "utils/errors.py",
    "data/image_size.py",
    "hardware/system.py",
    "runtimes/base.py",
    "runtimes/inputs.py",
    "runtimes/registry.py",
    "runtimes/benchmark.py",
    *(f"runtimes/{module_name}.py" for module_name, _ in RUNTIMES.values()),
)
BOOTSTRAP_SCRIPT = """
import subprocess, sys, tarfile, tempfile
if sys.version_info < (3, 10):
    sys.exit("Python 3.10 or later is required, found %d.%d." % sys.version_info[:2])
with tempfile.TemporaryDirectory() as directory:
    tarfile.open(fileobj=sys.stdin.buffer, mode="r|").extractall(directory)
    sys.exit(subprocess.call([sys.executable, "-m", "kdtool.runtimes.benchmark", sys.argv[1]], cwd=directory))
"""
SSH_ERROR_CODE = 255


def _write_archive(archive_file: IO[bytes], remote_paths: Mapping[str, str]) -> None:
    """Write a tar archive of `REMOTE_MODULES`, and of each local model path under its remote path."""
    with tarfile.open(fileobj=archive_file, mode="w", dereference=True) as archive:
        for name in REMOTE_MODULES:
            archive.add(PACKAGE_DIRECTORY / name, f"kdtool/{name}")
        for package in {parent for name in REMOTE_MODULES for parent in PurePosixPath(name).parents}:
            archive.addfile(tarfile.TarInfo(str("kdtool" / package / "__init__.py")))  # empty
        for local_path, remote_path in remote_paths.items():
            archive.add(local_path, remote_path)
            for name in list_weight_files(Path(local_path)):
                archive.add(Path(local_path).parent / name, Path(remote_path).parent / name)


@dataclass(frozen=True)
class SshRunner:
    host: str
    python: str = "python3"

    def time_files(self, files: Sequence[ModelFile], **options: Any) -> list[Measurement]:
        """Call `kdtool.runtimes.benchmark.time_files` on the device."""
        if not shutil.which("ssh"):
            raise InputError("--ssh requires the ssh executable, which is not on PATH.")
        remote_paths = {path: f"{index}/{Path(path).name}" for index, (path, _) in enumerate(files)}
        request = {"files": [(remote_paths[path], size) for path, size in files], **options}
        # ssh starts in the home directory, so a relative path is equivalent to ~/ without shell expansion.
        python = self.python.removeprefix("~/")
        remote_command = shlex.join([python, "-W", "ignore", "-c", BOOTSTRAP_SCRIPT, json.dumps(request)])
        command = ["ssh", "-T", "-o", "ConnectTimeout=30", "--", self.host, remote_command]
        with TemporaryFile() as archive_file:
            _write_archive(archive_file, remote_paths)
            archive_file.seek(0)
            process = subprocess.run(
                command, stdin=archive_file, capture_output=True, text=True, errors="replace"
            )
        if process.returncode:
            cause = (process.stderr.strip().splitlines() or [f"exit code {process.returncode}"])[-1]
            fix = (
                f"Check that `ssh {self.host}` logs in."
                if process.returncode == SSH_ERROR_CODE
                else "The device requires Python 3.10 or later with onnxruntime; --ssh-python sets the interpreter."
            )
            raise InputError(f"Benchmark on '{self.host}' failed: {cause}\n{fix}")
        try:
            return parse_response(process)
        except InputError as error:
            raise InputError(f"On '{self.host}': {error}") from None
