"""SIGKILL a run at random times, resume it, and compare its student with that of an uninterrupted run.

python benchmarks/kills.py [KILL_COUNT] [RECIPE...]

The models are tiny and randomly initialized, and the teacher is fine-tuned, so that a run has every phase. The
trials cycle through the phases, and the kill time is uniformly distributed within the phase.
"""

import argparse
import os
import random
import signal
import sys
import time
from collections import Counter
from itertools import cycle, product
from multiprocessing import get_context
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from timm.models import save_for_hf

import kdtool.api.distill
from kdtool.api import finalize
from kdtool.recipe import list_builtin_recipes
from kdtool.train.loader import BatchLoader
from kdtool.train.pipeline import Pipeline
from kdtool.utils.console import suppress_logging

# The module or class, and its function, that run each phase.
PHASES = {
    "teacher adaptation": (kdtool.api.distill, "prepare_teacher"),
    "cache fill": (BatchLoader, "prepare_inputs"),
    "training": (Pipeline, "train_student"),
    "export": (finalize, "_export_student"),
}
TEACHER_PHASES = {"teacher adaptation", "cache fill"}


def write_inputs(directory: Path) -> None:
    rng = np.random.default_rng(0)
    for label, index in product(range(3), range(10)):
        (directory / "data" / str(label)).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 128, (32, 32, 3), np.uint8) + 127 * np.eye(3, dtype=np.uint8)[label]
        Image.fromarray(pixels).save(directory / "data" / str(label) / f"{index}.png")
    teacher = timm.create_model("test_vit", img_size=32, depth=2)
    student = timm.create_model("resnet10t", channels=(8, 8, 16, 16), stem_width=8)
    save_for_hf(teacher, directory / "teacher", safe_serialization=True)
    save_for_hf(student, directory / "student", safe_serialization=True)


def instrument_phase(phase: str, sender: Connection) -> None:
    """Send the start and end times of `phase` to `sender`. A teacher phase without a teacher sends nothing."""
    owner, function_name = PHASES[phase]
    function = getattr(owner, function_name)

    def run_with_timestamps(*args: Any) -> Any:
        if phase in TEACHER_PHASES and not args[0].teacher:
            return function(*args)
        sender.send(time.monotonic())
        result = function(*args)
        sender.send(time.monotonic())
        return result

    setattr(owner, function_name, run_with_timestamps)


def run_distill(
    directory: Path, recipe: str, run_name: str, phase: str | None, export: bool, sender: Connection
) -> None:
    if phase:
        instrument_phase(phase, sender)
    os.environ["KDTOOL_CACHE"] = str(directory / f"{run_name}-cache")
    settings = {
        "teacher.adapt": "finetune",
        "teacher.finetune_epochs": 2,
        "train.min_steps": 0,
        "train.batch_size": 8,
    }
    if recipe == "dino":
        settings |= {f"methods.dino.{key}": 16 for key in ("hidden", "prototypes", "bottleneck")}
    kdtool.api.distill.TIMING_SECONDS = 0
    with suppress_logging():
        kdtool.distill(
            directory / "teacher", directory / "student", directory / "data", recipe=recipe,
            out=directory / run_name, epochs=4, size=32, teacher_size=32, settings=settings, resume=True,
            export=export, device="cpu",
        )  # fmt: skip


def start_run(
    directory: Path, recipe: str, run_name: str, phase: str | None, export: bool
) -> tuple[BaseProcess, Connection]:
    """Return the process, and the connection that receives the timestamps of `phase`."""
    context = get_context("fork")  # the child inherits the imported modules
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_distill, args=(directory, recipe, run_name, phase, export, sender))
    process.start()
    sender.close()
    return process, receiver


def run_trial(directory: Path, recipe: str, phase: str, index: int) -> bool | None:
    """Return whether the resumed run is identical, or None if `recipe` lacks `phase` or the run exited first."""
    export, reference_name, killed_name = phase == "export", f"reference{index}", f"killed{index}"
    process, receiver = start_run(directory, recipe, reference_name, phase, export)
    process.join()
    if process.exitcode:
        sys.exit(f"The uninterrupted run of recipe '{recipe}' exited with code {process.exitcode}.")
    try:
        start_time, end_time = receiver.recv(), receiver.recv()
    except EOFError:
        return None

    process, receiver = start_run(directory, recipe, killed_name, phase, export)
    receiver.recv()
    time.sleep(random.Random(index).uniform(0, end_time - start_time))
    process.kill()
    process.join()
    if process.exitcode != -signal.SIGKILL:
        return None

    start_run(directory, recipe, killed_name, None, export)[0].join()
    files = ["student/model.safetensors", *["student.onnx"] * export]
    return (directory / killed_name / "summary.json").exists() and all(
        (directory / killed_name / file).read_bytes() == (directory / reference_name / file).read_bytes()
        for file in files
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kill_count", type=int, nargs="?", default=30)
    parser.add_argument("recipes", nargs="*")
    args = parser.parse_args()
    recipes = args.recipes or [name for name in list_builtin_recipes() if "/" not in name]

    torch.set_num_threads(1)
    kill_counts, failures = Counter[str](), []
    with TemporaryDirectory() as directory:
        write_inputs(Path(directory))
        for index, (recipe, phase) in enumerate(zip(cycle(recipes), cycle(PHASES))):
            if kill_counts.total() == args.kill_count:
                break
            if (is_identical := run_trial(Path(directory), recipe, phase, index)) is not None:
                kill_counts[phase] += 1
                if not is_identical:
                    failures.append(f"{recipe}, {phase}")
    identical_count = args.kill_count - len(failures)
    print(f"{identical_count} of {args.kill_count} resumed runs are identical. Kills: {dict(kill_counts)}")
    for failure in failures:
        print(f"Mismatch: {failure}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
