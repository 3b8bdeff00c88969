"""The timing loop, which is the same locally and on a device.

As a program, it takes a JSON request as its argument and prints a JSON response as its last line.
"""

import json
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kdtool.data.image_size import ImageSize
from kdtool.hardware.system import count_usable_cpus, get_cpu_name
from kdtool.runtimes.base import Inputs, NodeProfile, Runtime
from kdtool.runtimes.inputs import create_random_inputs
from kdtool.runtimes.registry import get_runtime_class, load_runtime
from kdtool.utils.errors import InputError

ROUND_COUNT = 5
PROFILE_RUN_COUNT = 20
MAX_DEFAULT_THREADS = 4  # as on a typical edge device; more threads only add noise for a small model
_PROCESS_STATUS = Path("/proc/self/status")

Measurement = dict[str, Any]  # fields of `kdtool.results.Latency`, and `shapes` by input name
ModelFile = tuple[str, ImageSize | None]  # a path, and the size for a dynamic height and width


@dataclass(frozen=True)
class _Job:
    path: str
    size: Sequence[int] | None  # an ImageSize, which JSON turns into a list
    thread_count: int
    provider: str

    def load_model(self) -> Runtime:
        return load_runtime(Path(self.path), self.thread_count, self.provider)

    def create_inputs(self, runtime: Runtime) -> Inputs:
        return create_random_inputs(runtime, ImageSize(*self.size) if self.size else None)


@dataclass(frozen=True)
class _Round:
    latencies_ms: list[float]
    load_ms: float
    provider: str
    shapes: dict[str, list[int]]


def get_default_thread_count() -> int:
    return min(count_usable_cpus(), MAX_DEFAULT_THREADS)


def _time_runs(runtime: Runtime, inputs: Inputs, seconds: float, min_run_count: int) -> list[float]:
    """Return the latency of each inference in milliseconds."""
    latencies_ms: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(latencies_ms) < min_run_count or time.perf_counter() < deadline:
        start = time.perf_counter()
        runtime.run(inputs)
        latencies_ms.append(1000 * (time.perf_counter() - start))
    return latencies_ms


def _time_round(job: _Job, seconds: float) -> _Round:
    get_runtime_class(Path(job.path).suffix)  # the library's import time is not part of `load_ms`
    start = time.perf_counter()
    runtime = job.load_model()
    load_ms = 1000 * (time.perf_counter() - start)
    inputs = job.create_inputs(runtime)
    _time_runs(runtime, inputs, seconds / 5, min_run_count=2)  # warm-up
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    return _Round(_time_runs(runtime, inputs, seconds, min_run_count=3), load_ms, runtime.provider, shapes)


def _summarize_rounds(rounds: Sequence[_Round]) -> Measurement:
    latencies_ms = np.concatenate([result.latencies_ms for result in rounds])
    input_shape = next(iter(rounds[0].shapes.values()))
    batch_size = input_shape[0] if input_shape else 1
    return {
        **{f"p{rank}_ms": round(float(np.percentile(latencies_ms, rank)), 4) for rank in (50, 90, 99)},
        "round_p50_ms": [round(float(np.median(result.latencies_ms)), 4) for result in rounds],
        "runs": len(latencies_ms),
        "images_per_second": round(1000 * batch_size / float(latencies_ms.mean()), 2),
        "load_ms": round(float(np.median([result.load_ms for result in rounds])), 2),
        "provider": rounds[0].provider,
        "input_shape": input_shape,
        "shapes": rounds[0].shapes,
    }


def _profile_nodes(job: _Job) -> list[NodeProfile]:
    runtime = job.load_model()
    return runtime.profile(job.create_inputs(runtime), PROFILE_RUN_COUNT)


def _count_fallback_nodes(job: _Job) -> int:
    """Count the nodes that the provider assigns to the CPU. Fail if that is all of them."""
    if job.provider.lower().startswith("cpu"):
        return 0
    nodes = _profile_nodes(job)
    if all(node.is_cpu_fallback for node in nodes):
        raise InputError(
            f"--provider {job.provider} executes no node of '{Path(job.path).name}': "
            "all of them fall back to the CPU."
        )
    return sum(node.is_cpu_fallback for node in nodes)


def _summarize_operators(nodes: Sequence[NodeProfile]) -> list[dict[str, Any]]:
    """Return the fields of `kdtool.results.Operator` for each operator type, slowest first."""
    nodes_by_operator: dict[str, list[NodeProfile]] = defaultdict(list)
    for node in nodes:
        nodes_by_operator[node.operator].append(node)
    rows: list[dict[str, Any]] = [
        {
            "operator": operator,
            "nodes": len(group),
            "ms": round(sum(node.median_ms for node in group), 4),
            "slowest": max(group, key=lambda node: node.median_ms).name,
        }
        for operator, group in nodes_by_operator.items()
    ]
    return sorted(rows, key=lambda row: -row["ms"])


def _read_memory_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", _PROCESS_STATUS.read_text())[0])


def _measure_peak_bytes(job: _Job) -> int:
    """Return the resident memory that loading and running the model adds. Requires a new process."""
    get_runtime_class(Path(job.path).suffix)  # the library's own memory is part of the baseline
    baseline_bytes = _read_memory_bytes("VmRSS")
    runtime = job.load_model()
    _time_runs(runtime, job.create_inputs(runtime), 0, min_run_count=3)
    return _read_memory_bytes("VmHWM") - baseline_bytes


def _measure_peak_bytes_in_subprocess(job: _Job) -> int | None:
    if not _PROCESS_STATUS.exists():
        return None
    command = [sys.executable, "-m", "kdtool.runtimes.benchmark", json.dumps({"memory_job": asdict(job)})]
    return parse_response(
        subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)
    )


def parse_response(process: subprocess.CompletedProcess[str]) -> Any:
    """Return the result that `main` printed, ignoring earlier output from a login script or a library."""
    responses = re.findall(r'\{"(?:result|error)": .*', process.stdout)
    if not responses:
        raise InputError(
            f"Benchmark subprocess exited with code {process.returncode} without a result. "
            "It may have run out of memory."
        )
    response = json.loads(responses[-1])
    if "error" in response:
        raise InputError(response["error"])
    return response["result"]


def time_files(
    files: Sequence[ModelFile],
    threads: int | None,
    provider: str,
    seconds: float,
    memory: bool,
    profile: bool,
) -> list[Measurement]:
    """Time each file for about `seconds`. With no files, only validate `provider`.

    Rounds are interleaved, so that background load affects all models alike. Only one model is loaded at a
    time, because the threads of an idle session keep spinning.
    """
    if not files:
        get_runtime_class().resolve_provider(provider)
    thread_count = threads or get_default_thread_count()
    jobs = [_Job(str(Path(path).absolute()), size, thread_count, provider) for path, size in files]
    fallback_counts = [_count_fallback_nodes(job) for job in jobs]
    rounds = [[_time_round(job, seconds / ROUND_COUNT) for job in jobs] for _ in range(ROUND_COUNT)]
    return [
        {
            **_summarize_rounds(job_rounds),
            "threads": thread_count,
            "cpu": get_cpu_name(),
            "peak_bytes": _measure_peak_bytes_in_subprocess(job) if memory else None,
            "operators": _summarize_operators(_profile_nodes(job)) if profile else [],
            "nodes_on_cpu": fallback_count,
        }
        for job, fallback_count, *job_rounds in zip(jobs, fallback_counts, *rounds, strict=True)
    ]


def main() -> None:
    request = json.loads(sys.argv[1])
    response: dict[str, Any] = {}
    try:
        if "memory_job" in request:
            response["result"] = _measure_peak_bytes(_Job(**request["memory_job"]))
        else:
            response["result"] = time_files(**request)
    except InputError as error:
        response["error"] = str(error)
    print(json.dumps(response))


if __name__ == "__main__":
    main()
