"""Every command and recipe on a small input and on one ten times its size, each from a cold cache.

python benchmarks/scaling.py CLASS_DIRECTORIES [JOB...]
"""

import argparse
import os
import random
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from harness import ProcessResult, print_header, print_row, run_kdtool

from kdtool.recipe import list_builtin_recipes

SMALL_IMAGE_COUNT, CLASS_COUNT = 100, 3
MODEL_ARGUMENTS = ("--teacher", "vit_t", "--teacher-size", 64, "--student", "mobilenetv3_small", "--size", 64)
SCHEDULE_ARGUMENTS = ("--epochs", 1, "--set", "train.min_steps=0", "--set", "train.batch_size=32")


def write_subset(source: Path, count: int, directory: Path) -> Path:
    """Link `count` images of `source` into `CLASS_COUNT` classes. The subset has no validation split."""
    images = sorted(file for file in source.glob("*/*") if file.is_file())
    class_names = sorted({image.parent.name for image in images})
    for index, image in enumerate(random.Random(0).sample(images, count)):
        link = directory / str(class_names.index(image.parent.name) % CLASS_COUNT) / f"{index}{image.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(image.resolve())
    return directory


def measure_job(job: str, data: Path, work_directory: Path) -> ProcessResult:
    os.environ["KDTOOL_CACHE"] = mkdtemp(dir=work_directory)
    run, model = work_directory / f"run-{data.name}", work_directory / f"run-{data.name}" / "student.onnx"
    distill_arguments = ("distill", *MODEL_ARGUMENTS, *SCHEDULE_ARGUMENTS, "--data", data, "--overwrite")
    if job in list_builtin_recipes():
        return run_kdtool(
            *distill_arguments, "--recipe", job, "--no-export", "--out", work_directory / "other"
        )
    commands = {
        "distill": (*distill_arguments, "--out", run),
        "eval RUN": ("eval", run, "--data", data),
        "eval ONNX": ("eval", model, "--data", data),
        "eval --knn": ("eval", run, "--data", data, "--knn"),
        "predict": ("predict", model, data),
        "export": ("export", run, "--data", data, "--out", work_directory / "fp32.onnx"),
        "export int8": (
            "export",
            run,
            "--precision",
            "int8",
            "--max-drop",
            100,
            "--out",
            work_directory / "int8.onnx",
        ),
        "bench": ("bench", model),
    }
    if job != "distill" and not model.exists():
        run_kdtool(*commands["distill"])
    return run_kdtool(*commands[job])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*")
    args = parser.parse_args()
    commands = ["distill", "eval RUN", "eval ONNX", "eval --knn", "predict", "export", "export int8", "bench"]
    print_header(
        [
            "job",
            f"seconds, {SMALL_IMAGE_COUNT} images",
            f"{10 * SMALL_IMAGE_COUNT:,} images",
            "peak GiB, small",
            "large",
        ]
    )
    with TemporaryDirectory() as directory:
        work_directory = Path(directory)
        inputs = [
            write_subset(args.data, count, work_directory / str(count))
            for count in (SMALL_IMAGE_COUNT, 10 * SMALL_IMAGE_COUNT)
        ]
        for job in args.jobs or [*commands, *(name for name in list_builtin_recipes() if "/" not in name)]:
            runs = [measure_job(job, data, work_directory) for data in inputs]
            print_row(
                [
                    f"`{job}`",
                    *(f"{run.seconds:.1f}" for run in runs),
                    *(f"{run.peak_gib:.2f}" for run in runs),
                ]
            )


if __name__ == "__main__":
    main()
