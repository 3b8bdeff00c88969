"""The time until the first training step on 100,000 small images in 1,000 classes, and the run's peak memory.

python benchmarks/many_images.py WORK_DIRECTORY

The images are noise. The teacher is a one-block random ViT with ViT-B's 768-dimensional embedding, so that its
inference is fast and its linear probe is as expensive to fit as a real one. The inputs in WORK_DIRECTORY are reused.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import run_python


def write_inputs(directory: Path, class_count: int, images_per_class: int) -> None:
    import numpy as np
    import timm
    from PIL import Image
    from timm.models import save_for_hf

    rng = np.random.default_rng(0)
    for label in range(class_count):
        class_directory = directory / "data" / f"class{label}"
        class_directory.mkdir(parents=True, exist_ok=True)
        pattern = rng.integers(0, 200, (32, 32, 3), np.uint8)
        for index in range(images_per_class):
            pixels = pattern + rng.integers(0, 56, (32, 32, 3), np.uint8)
            Image.fromarray(pixels).save(class_directory / f"{index}.jpg")
    student = timm.create_model("resnet10t", channels=(8, 8, 16, 16), stem_width=8)
    teacher = timm.create_model(
        "test_vit", img_size=32, patch_size=32, depth=1, embed_dim=768, mlp_ratio=0.25
    )
    save_for_hf(student, directory / "student", safe_serialization=True)
    save_for_hf(teacher, directory / "teacher", safe_serialization=True)


def measure_run(directory: Path) -> dict[str, float]:
    """Train for one epoch from a cold cache. Both timings end with the first step, which includes the imports."""
    start_time, timings = time.monotonic(), {"teacher_seconds": 0.0}

    from unittest.mock import patch

    import kdtool
    from kdtool.train.optimizers import Optimizers
    from kdtool.train.teacher.inference import Teacher
    from kdtool.train.teacher_adaptation import TeacherAdaptation

    def add_teacher_timer(method: Callable[..., Any]) -> Callable[..., Any]:
        def run_with_timer(*args: Any) -> Any:
            call_time, result = time.monotonic(), method(*args)
            if "first_step_seconds" not in timings:
                timings["teacher_seconds"] += time.monotonic() - call_time
            return result

        return run_with_timer

    step_main = Optimizers.step_main

    def step_and_record_time(*args: Any) -> None:
        step_main(*args)
        timings.setdefault("first_step_seconds", time.monotonic() - start_time)

    with (
        patch.object(Teacher, "load_signals", add_teacher_timer(Teacher.load_signals)),
        patch.object(
            TeacherAdaptation, "evaluate_teacher", add_teacher_timer(TeacherAdaptation.evaluate_teacher)
        ),
        patch.object(Optimizers, "step_main", step_and_record_time),
        TemporaryDirectory() as output_directory,
    ):
        os.environ["KDTOOL_CACHE"] = str(Path(output_directory, "cache"))
        inputs = directory / "teacher", directory / "student", directory / "data"
        run_directory = Path(output_directory, "run")
        kdtool.distill(*inputs, size=32, teacher_size=32, epochs=1, out=run_directory, export=False)
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--images-per-class", type=int, default=100)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure_run(args.work_directory)))
        return
    if not (args.work_directory / "teacher").exists():
        write_inputs(args.work_directory, args.classes, args.images_per_class)
    run = run_python(__file__, args.work_directory, "--worker")
    print(
        f"First training step: {run.result['first_step_seconds']:.1f} s, of which "
        f"{run.result['teacher_seconds']:.1f} s for the teacher's passes over both splits."
    )
    print(f"Whole run of one epoch: {run.seconds:.1f} s. Peak memory: {run.peak_gib:.2f} GiB.")


if __name__ == "__main__":
    main()
