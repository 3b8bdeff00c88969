"""The main job on real photos, from a cold teacher cache to an evaluated ONNX file.

python benchmarks/main_job.py FLOWERS_DIRECTORY [JOB...]
"""

import argparse
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import print_header, print_row, run_kdtool

LABELS_PER_CLASS = 5
JOBS = {
    "vit": ("vit_b", "mobilenetv3"),
    "few-labels": ("vit_b", "mobilenetv3"),
    "cnn": ("resnet50", "mobilenetv3_small"),
    "to-vit": ("resnet50", "vit_t"),
}


def write_few_label_dataset(data_directory: Path, directory: Path) -> Path:
    for class_directory in (data_directory / "train").iterdir():
        (directory / "train" / class_directory.name).mkdir(parents=True)
        for image in sorted(class_directory.iterdir())[:LABELS_PER_CLASS]:
            shutil.copy(image, directory / "train" / class_directory.name)
    (directory / "val").symlink_to((data_directory / "val").resolve())
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", help=", ".join(JOBS))
    parser.add_argument("--keep", type=Path, help="keep the runs and caches in this directory")
    args = parser.parse_args()

    print_header(["job", "models", "teacher", "student", "ONNX", "control", "ms", "seconds", "peak GiB"])
    with TemporaryDirectory() as temporary_directory:
        directory = args.keep or Path(temporary_directory)
        for job in args.jobs or JOBS:
            teacher, student = JOBS[job]
            os.environ["KDTOOL_CACHE"] = str(directory / f"cache-{teacher}")  # cold for a teacher's first job
            data_arguments = ["--data", args.data]
            if job == "few-labels":
                data_arguments = [
                    "--data",
                    write_few_label_dataset(args.data, directory / "few"),
                    "--unlabelled",
                    args.data / "train",
                    "--control",
                ]
            run = run_kdtool(
                "distill",
                "--teacher",
                teacher,
                "--student",
                student,
                *data_arguments,
                "--size",
                128,
                "--out",
                directory / job,
            )
            onnx_result = run_kdtool("eval", directory / job / "student.onnx", "--data", args.data).result
            result = run.result
            scores = [result["teacher"], result["student"], onnx_result, result["control"]]
            print_row(
                [
                    job,
                    f"`{teacher}` → `{student}`",
                    *(f"{score['accuracy']:.1f}" if score else "" for score in scores),
                    f"{result['teacher']['latency_ms']:.0f} → {result['student']['latency_ms']:.1f}",
                    f"{run.seconds:.0f}",
                    f"{run.peak_gib:.1f}",
                ]
            )


if __name__ == "__main__":
    main()
