"""Training images per second on a GPU, beside timm and the limit. It needs no network: the weights are random.

python benchmarks/gpu_speed.py DATA_DIRECTORY

The limit is a captured step of the student alone, on resident random tensors. Each variant is a process. The
compiled ones compile at the same time, and all are timed one at a time.
`--teacher test_vit --student test_resnet --size 32 --steps 4 --variants timm cached` tries it without a GPU.
"""

import argparse
import multiprocessing
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import BrokenBarrierError
from typing import Any

import timm
import torch
from harness import print_header, print_row
from peer import create_image_loader, create_timm_loss
from timm.models import save_for_hf
from torchvision.datasets import ImageFolder

import kdtool
from kdtool.train.step import TrainStep
from kdtool.train.teacher import precision
from kdtool.utils.console import logger

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TIMEOUT_SECONDS = 300
STARTUP_STEPS = 8  # compilation and capture
VARIANTS = (
    "timm",
    "cached",
    "live",
    "limit",
    "cached-eager",
    "timm+compile",
    "cached+compile",
    "live+compile",
    "limit+compile",
)


class TimingFinishedError(Exception):
    """Ends a training loop once its steps are timed."""


class StepTimer:
    """Call `count_step` before each step. After start-up it waits for the other processes, and then for its turn."""

    def __init__(self, step_count: int, barrier: Any, lock: Any) -> None:
        self.barrier, self.lock, self.step, self.seconds = barrier, lock, 0, 0.0
        self.has_passed_barrier = self.holds_lock = False
        # These steps drain batches prefetched while waiting.
        self.first_step = STARTUP_STEPS + step_count // 4
        self.last_step = self.first_step + step_count

    def wait_for_others(self) -> None:
        if not self.has_passed_barrier:
            self.has_passed_barrier = True
            with suppress(BrokenBarrierError):  # another variant was killed
                self.barrier.wait(TIMEOUT_SECONDS)

    def release_turn(self) -> None:
        self.wait_for_others()
        if self.holds_lock:
            self.lock.release()

    def count_step(self) -> None:
        if self.step in (STARTUP_STEPS, self.first_step, self.last_step):
            torch.get_device_module(DEVICE).synchronize()
        if self.step == STARTUP_STEPS:
            self.startup_end = time.monotonic()
            self.wait_for_others()
            self.holds_lock = self.lock.acquire(timeout=TIMEOUT_SECONDS)
        if self.step == self.first_step:
            self.seconds -= time.monotonic()
        if self.step == self.last_step:
            self.seconds += time.monotonic()
            raise TimingFinishedError
        self.step += 1


def load_model(directory: Path) -> Any:
    return timm.create_model(f"local-dir:{directory}", pretrained=True).to(
        DEVICE, memory_format=torch.channels_last
    )


def train_kdtool(args: argparse.Namespace, variant: str, timer: StepTimer) -> None:
    """Time steps inside `distill`, with the default recipe and timm's flips and crops."""
    precision.MIN_COSINE = -1  # a teacher with random weights must run in timm's precision too
    begin_step = TrainStep.begin_step

    def begin_timed_step(self: TrainStep, step: int) -> object:
        timer.count_step()
        return begin_step(self, step)

    TrainStep.begin_step = begin_timed_step
    settings = {
        "train.batch_size": args.batch,
        "train.compile": variant.endswith("+compile"),
        "train.cuda_graph": "eager" not in variant,
        "views.flip": True,
        "views.resize": "crop",
        "views.count": None if variant.startswith("live") else 2,
    }
    kdtool.distill(
        args.work / "teacher", args.work / "student", args.data, size=args.size, teacher_size=args.size,
        epochs=timer.last_step, settings=settings, out=args.work / variant, export=False,
    )  # fmt: skip


def train_timm(args: argparse.Namespace, variant: str, timer: StepTimer) -> None:
    student, teacher = load_model(args.work / "student"), load_model(args.work / "teacher").eval()
    compute_loss = create_timm_loss(student, teacher, DEVICE, variant.endswith("+compile"))
    images, optimizer = ImageFolder(args.data / "train"), torch.optim.AdamW(student.parameters(), fused=True)
    images.samples = random.choices(images.samples, k=(timer.last_step + 2) * args.batch)  # one long epoch
    for pixels, labels in create_image_loader(images, student, args.size, args.batch, DEVICE):
        timer.count_step()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = compute_loss(pixels.contiguous(memory_format=torch.channels_last), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def train_limit(args: argparse.Namespace, variant: str, timer: StepTimer) -> None:
    student = load_model(args.work / "student")
    forward = torch.compile(student) if variant.endswith("+compile") else student
    optimizer = torch.optim.AdamW(student.parameters(), fused=True, capturable=True)
    pixels = torch.randn(args.batch, args.size, args.size, 3, device=DEVICE).permute(0, 3, 1, 2)
    labels = torch.randint(student.num_classes, (args.batch,), device=DEVICE)

    def run_step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(forward(pixels), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        run_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run_step()
    while True:
        timer.count_step()
        graph.replay()


def measure_variant(args: argparse.Namespace, variant: str, timer: StepTimer, results: Any) -> None:
    multiprocessing.set_start_method("fork", force=True)  # for timm's loader workers
    os.environ["KDTOOL_CACHE"], start = str(args.work / f"cache-{variant}"), time.monotonic()
    logger.addFilter(lambda record: "without" in record.getMessage())  # only a fallback to eager execution
    trainers: dict[str, Callable[..., None]] = {"timm": train_timm, "limit": train_limit}
    train = trainers.get(variant.removesuffix("+compile"), train_kdtool)
    torch.backends.cudnn.benchmark = train is not train_kdtool
    try:
        with suppress(TimingFinishedError):
            train(args, variant, timer)
        results[variant] = args.steps * args.batch / timer.seconds, timer.startup_end - start
    finally:
        timer.release_turn()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--teacher", default="vit_base_patch16_224")
    parser.add_argument("--student", default="mobilenetv3_large_100")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")
    with TemporaryDirectory() as directory, context.Manager() as manager:
        args.work, results = Path(directory), manager.dict()
        class_count = len(list((args.data / "train").iterdir()))
        for role in ("teacher", "student"):
            model = timm.create_model(getattr(args, role), num_classes=class_count)
            save_for_hf(model, args.work / role, safe_serialization=True)
        print_header(["variant", "images/s", "start-up seconds"])
        for is_compiled in (False, True):
            variants = [name for name in args.variants if name.endswith("+compile") == is_compiled]
            barrier, lock = context.Barrier(max(1, len(variants))), context.Lock()
            processes = [
                context.Process(
                    target=measure_variant, args=(args, name, StepTimer(args.steps, barrier, lock), results)
                )
                for name in variants
            ]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
            for name in variants:
                print_row(
                    [name, *(f"{value:.0f}" for value in results[name])]
                    if name in results
                    else [name, "failed", ""]
                )
        raise SystemExit(len(results) < len(args.variants))


if __name__ == "__main__":
    main()
