"""Run kdtool and the peers as subprocesses, and print Markdown tables."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any


@dataclass(frozen=True)
class ProcessResult:
    result: dict[str, Any]
    seconds: float  # wall time of the whole process
    peak_gib: float


def run_python(*arguments: object) -> ProcessResult:
    """Run a Python program that prints one JSON object. Exit if it fails."""
    command = [sys.executable, *map(str, arguments)]
    start_time = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Command exited with code {os.waitstatus_to_exitcode(status)}: {' '.join(command)}")
    rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
    return ProcessResult(
        json.loads(output), time.monotonic() - start_time, usage.ru_maxrss * rss_unit_bytes / 2**30
    )


def run_kdtool(*arguments: object) -> ProcessResult:
    return run_python("-m", "kdtool", *arguments, "--json")


def call_in_subprocess(function: Callable[..., None], *arguments: object) -> None:
    """Keep `function`'s memory out of this process, whose peak RSS each later subprocess inherits on Linux."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        executor.submit(function, *arguments).result()


def load_or_measure(file: Path, measure: Callable[[], ProcessResult]) -> ProcessResult:
    """Cache the result of `measure` in `file`, so that an interrupted benchmark can resume."""
    if not file.exists():
        file.write_text(json.dumps(asdict(measure())))
    return ProcessResult(**json.loads(file.read_text()))


def get_median_epoch_seconds(metrics_file: Path) -> float:
    return median(json.loads(line)["seconds"] for line in metrics_file.read_text().splitlines())


def print_row(cells: Sequence[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(cells: Sequence[str]) -> None:
    print_row(cells)
    print_row(["---"] * len(cells))
