"""Compare kdtool with timm's distillation task and torchdistill: the same models, adapted teacher, data and size.

python benchmarks/against_peers.py DATA_DIRECTORY WORK_DIRECTORY [--teacher vit_b] [--size 128]

Needs `pip install torchdistill`. An interrupted benchmark resumes from the results in WORK_DIRECTORY.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from harness import (
    ProcessResult,
    call_in_subprocess,
    get_median_epoch_seconds,
    load_or_measure,
    print_header,
    print_row,
    run_kdtool,
    run_python,
)

from kdtool import recipe
from kdtool.api.request import make_request
from kdtool.data.dataset import load_dataset
from kdtool.hardware.device import select_device
from kdtool.models.saving import save_network
from kdtool.models.source import resolve_model
from kdtool.train.pipeline import Pipeline
from kdtool.train.teacher.head_adaptation import adapt_head

MAX_EPOCHS, SHORTER_EPOCHS = 20, (10, 5, 3)
TIMED_STEP_COUNT = 100 if torch.cuda.is_available() else 4


def save_adapted_teacher(teacher: str, student: str, size: int, data: Path, output_directory: Path) -> None:
    """Save the teacher that every tool loads. No tool's time includes this step."""
    settings = {
        "teacher.model": teacher,
        "teacher.size": size,
        "student.model": student,
        "student.size": size,
        "data.path": data,
        "views.resize": "crop",  # as in the peers' loaders
        "cache.enabled": False,
    }
    request = make_request("default", settings, [], False)
    dataset = load_dataset(request.recipe.data)
    dataset = replace(dataset, classes=sorted(dataset.classes))  # as in torchvision's ImageFolder
    pipeline = Pipeline(request.create_builder(dataset), select_device())
    assert pipeline.teacher
    pipeline.store.decode_images()
    adapt_head(pipeline.teacher, pipeline.data, seed=0)
    network = pipeline.teacher.merge_head(dataset.classes)
    network.set_preprocess(**pipeline.builder.get_framing(1.0))
    save_network(network.cpu(), output_directory)


class PeerBenchmark:
    def __init__(self, data: Path, work_directory: Path, student: str, size: int) -> None:
        self.data, self.work_directory = data, work_directory
        self.model_arguments = (
            "--teacher",
            work_directory / "teacher",
            "--student",
            resolve_model(student).target,
            "--size",
            size,
        )

    def run_peer(self, name: str, *options: object) -> ProcessResult:
        script = Path(__file__).with_name("peer.py")
        file = self.work_directory / f"{'-'.join(str(part).strip('-') for part in (name, *options))}.json"
        return load_or_measure(
            file, lambda: run_python(script, name, self.data, *self.model_arguments, *options)
        )

    def measure_throughput(self, name: str, *options: object) -> float:
        return self.run_peer(name, "--steps", TIMED_STEP_COUNT, *options).result["images_per_second"]

    def train_timm(self, settings: tuple[object, ...], epochs: int, seed: int) -> ProcessResult:
        """Train in the precision with the higher throughput on this machine."""
        precision = max((), ("--mixed",), key=lambda options: self.measure_throughput("timm", *options))
        return self.run_peer("timm", "--epochs", epochs, "--seed", seed, *precision, *settings)

    def get_kdtool_settings(self) -> tuple[object, ...]:
        """Return the peer arguments that reproduce kdtool's batch size and head learning rate."""
        self.train_kdtool(MAX_EPOCHS, 0)
        train = recipe.load_recipe(str(self.work_directory / f"run-{MAX_EPOCHS}" / "recipe.yaml")).train
        return "--batch", train.batch_size, "--head-rate", train.head_rate

    def train_kdtool(self, epochs: int, seed: int) -> ProcessResult:
        def run_with_cold_cache() -> ProcessResult:
            options = ("--epochs", epochs, "--seed", seed, "--set", "train.min_steps=0", "--no-export")
            with TemporaryDirectory() as cache_directory:
                os.environ["KDTOOL_CACHE"] = cache_directory
                out = ("--out", self.work_directory / f"run-{epochs}", "--overwrite")
                return run_kdtool("distill", "--data", self.data, *self.model_arguments, *options, *out)

        return load_or_measure(self.work_directory / f"kdtool-{epochs}-{seed}.json", run_with_cold_cache)

    def get_cached_throughput(self) -> float:
        image_count = self.train_kdtool(MAX_EPOCHS, 0).result["images"]["train"]
        return image_count / get_median_epoch_seconds(
            self.work_directory / f"run-{MAX_EPOCHS}" / "metrics.jsonl"
        )


class MeanResult(NamedTuple):
    accuracy: float
    seconds: float


def measure_tool(
    name: str, train: Callable[[int, int], ProcessResult], epochs: int, seed_count: int
) -> MeanResult:
    runs = [train(epochs, seed) for seed in range(seed_count)]
    accuracy = fmean(run.result.get("student", run.result)["accuracy"] for run in runs)
    seconds = fmean(run.seconds for run in runs)
    print_row([name, epochs, f"{accuracy:.1f}", f"{seconds:.0f}", f"{max(run.peak_gib for run in runs):.1f}"])
    return MeanResult(round(accuracy, 2), seconds)


def compare_time_to_accuracy(benchmark: PeerBenchmark, seed_count: int) -> None:
    print_header(["tool", "epochs", "accuracy", "seconds", "peak GiB"])
    tools: dict[str, Callable[[int, int], ProcessResult]] = {
        "kdtool": benchmark.train_kdtool,
        "timm": partial(benchmark.train_timm, ()),
    }
    full_results = {name: measure_tool(name, train, MAX_EPOCHS, seed_count) for name, train in tools.items()}
    if full_results["kdtool"].accuracy >= full_results["timm"].accuracy:
        # The settings alone may explain the difference.
        name = "timm, with kdtool's batch size and head rate"
        tools[name] = partial(benchmark.train_timm, benchmark.get_kdtool_settings())
        full_results[name] = measure_tool(name, tools[name], MAX_EPOCHS, seed_count)
    best_peer = max(
        (name for name in tools if name != "kdtool"), key=lambda name: full_results[name].accuracy
    )
    target_accuracy = full_results[best_peer].accuracy

    def measure_time_to_target(name: str) -> float:
        shorter = (measure_tool(name, tools[name], epochs, seed_count) for epochs in SHORTER_EPOCHS)
        sufficient = takewhile(lambda run: run.accuracy >= target_accuracy, shorter)
        return min(run.seconds for run in (full_results[name], *sufficient))

    ratio = "kdtool did not reach it"
    if full_results["kdtool"].accuracy >= target_accuracy:
        ratio = f"{measure_time_to_target(best_peer) / measure_time_to_target('kdtool'):.1f}×"
    equal_epoch_ratio = full_results[best_peer].seconds / full_results["kdtool"].seconds
    print(
        f"\nTime to {target_accuracy:.1f}%: {ratio}. At {MAX_EPOCHS} epochs each: {equal_epoch_ratio:.1f}×.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--teacher", default="vit_b")
    parser.add_argument("--student", default="mobilenetv3")
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    if not (args.work_directory / "teacher").exists():
        call_in_subprocess(
            save_adapted_teacher,
            args.teacher,
            args.student,
            args.size,
            args.data,
            args.work_directory / "teacher",
        )
    benchmark = PeerBenchmark(args.data, args.work_directory, args.student, args.size)

    compare_time_to_accuracy(benchmark, args.seeds)
    print_header(["training loop", "images/s", "with bfloat16 autocast"])
    print_row(["kdtool, warm cache", f"{benchmark.get_cached_throughput():.1f}", ""])
    for name in ("timm", "torchdistill", "plain"):
        print_row(
            [name, *(f"{benchmark.measure_throughput(name, *options):.1f}" for options in ((), ("--mixed",)))]
        )


if __name__ == "__main__":
    main()
