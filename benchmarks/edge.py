"""Deployment benchmarks: INT8 export, QAT, `--student auto` and the latency measurement.

python benchmarks/edge.py int8 PHOTOS_CSV [MODEL...]
python benchmarks/edge.py qat|auto FLOWERS_DIRECTORY
python benchmarks/edge.py bench
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime as ort
from harness import print_header, print_row, run_kdtool

from kdtool import bench


def measure_int8(work_directory: Path, data: str, *models: str) -> None:
    print_header(["model", "chosen", "fp32", "INT8", "agreement", "smaller", "ms, fp32 → INT8", "seconds"])
    for model in models or ("mobilenetv3", "mobilenetv3_small", "resnet18", "vit_t"):
        run = run_kdtool(
            "export", model, "--precision", "int8", "--data", data, "--out", work_directory / "m.onnx"
        )
        quantized, fp32 = run.result, run.result["fp32"]
        scores = (
            f"{score:.1f}" for score in (fp32["accuracy"], quantized["accuracy"], quantized["agreement"])
        )
        latency = f"{fp32['latency_ms']:.1f} → {quantized['latency_ms']:.1f}"
        print_row(
            [
                f"`{model}`",
                quantized["scheme"],
                *scores,
                f"{fp32['bytes'] / quantized['bytes']:.1f}×",
                latency,
                f"{run.seconds:.0f}",
            ]
        )


def measure_qat(work_directory: Path, data: str) -> None:
    model_arguments = ("--teacher", "vit_b", "--student", "mobilenetv3", "--size", 128)
    student = run_kdtool(
        "distill", *model_arguments, "--data", data, "--recipe", "qat", "--out", work_directory
    ).result["student"]
    nodes = onnx.load(work_directory / "student.onnx").graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    is_int8 = [set(node.input[:2]) <= dequantized for node in nodes if node.op_type == "Conv"]
    fp32_file = run_kdtool("export", work_directory).result["path"]
    fp32_ms, int8_ms = (
        latency.p50_ms for latency in bench(fp32_file, work_directory / "student.onnx").models
    )
    print(
        f"{sum(is_int8)} of {len(is_int8)} convolutions in INT8: {student['accuracy']:.1f}%, {int8_ms:.2f} ms."
    )
    print(f"The same weights in float: {student['float_accuracy']:.1f}%, {fp32_ms:.2f} ms.")


def measure_auto_student(work_directory: Path, data: str) -> None:
    common_arguments = ("distill", "--teacher", "vit_b", "--teacher-size", 128, "--data", data)
    run_kdtool("export", "mobilenetv3", "--out", work_directory / "fp32.onnx")
    budget_ms = bench(work_directory / "fp32.onnx").models[0].p50_ms / 2
    auto_result = run_kdtool(
        *common_arguments,
        "--student",
        "auto",
        "--max-latency-ms",
        budget_ms,
        "--out",
        work_directory / "auto",
    ).result
    print_header(["candidate", "px", "ms", "probe accuracy"])
    for candidate in auto_result["candidates"]:
        print_row(
            [
                f"`{candidate['model']}`",
                candidate["size"],
                f"{candidate['latency_ms']:.2f}",
                f"{candidate['accuracy'] or 0:.1f}",
            ]
        )
    print(f"\nWithin {budget_ms:.2f} ms: {auto_result['student']}\n", flush=True)
    fixed_result = run_kdtool(
        *common_arguments, "--student", "mobilenetv3", "--out", work_directory / "named"
    ).result
    print_header(["student", "px", "accuracy", "ms"])
    for result, latency in zip(
        (fixed_result, auto_result), bench(fixed_result["out"], auto_result["out"]).models, strict=True
    ):
        student = result["student"]
        print_row(
            [f"`{student['model']}`", student["size"], f"{student['accuracy']:.1f}", f"{latency.p50_ms:.2f}"]
        )


def measure_raw_session(file: str, threads: int, size: int) -> float:
    """Return the median latency in milliseconds over 3 s, without the first 20% of the runs."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session, feed = (
        ort.InferenceSession(file, options),
        {"images": np.random.rand(1, 3, size, size).astype("f")},
    )
    durations_ms, end_time = [], time.perf_counter() + 3
    while (start_time := time.perf_counter()) < end_time:
        session.run(None, feed)
        durations_ms.append(1000 * (time.perf_counter() - start_time))
    return median(durations_ms[len(durations_ms) // 5 :])


def measure_latency_error(work_directory: Path) -> None:
    files = [str(work_directory / f"{size}.onnx") for size in (224, 256)]
    for file in files:
        run_kdtool("export", "mobilenetv3", "--size", Path(file).stem, "--out", file)
    ratios = [
        (latency := bench(files[0]).models[0]).p50_ms
        / measure_raw_session(files[0], latency.threads or 1, 224)
        for _ in range(3)
    ]
    print("Median latency / that of a raw ONNX Runtime loop:", *(f"{ratio:.3f}" for ratio in ratios))
    baseline = work_directory / "baseline.json"
    baseline.write_text(bench(files[0]).model_dump_json())
    print(
        "Passes against its own baseline, of 20:",
        sum(not bench(files[0], baseline=baseline).missed for _ in range(20)),
    )
    baseline_ms, slower_ms = (latency.p50_ms for latency in bench(*files).models)
    failure_count = sum(bool(bench(files[1], baseline=baseline).missed) for _ in range(3))
    print(f"A model that is {slower_ms / baseline_ms - 1:.0%} slower fails, of 3:", failure_count)


if __name__ == "__main__":
    jobs: dict[str, Callable[..., None]] = {
        "int8": measure_int8,
        "qat": measure_qat,
        "auto": measure_auto_student,
        "bench": measure_latency_error,
    }
    if len(sys.argv) < 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    with TemporaryDirectory() as directory:
        jobs[sys.argv[1]](Path(directory), *sys.argv[2:])
