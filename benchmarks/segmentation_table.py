"""Segmentation: `tat` from a cold cache to ONNX, then `kd` and the control with the teacher that it adapted.

python benchmarks/segmentation_table.py CAMVID_DIRECTORY WORK_DIRECTORY
"""

import argparse
import os
from pathlib import Path

from harness import load_or_measure, print_header, print_row, run_kdtool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work_directory", type=Path)
    args = parser.parse_args()
    args.work_directory.mkdir(exist_ok=True)
    os.environ["KDTOOL_CACHE"] = str(args.work_directory / "cache")
    common_arguments = ("distill", "--student", "mobilenetv3", "--data", args.data, "--overwrite")

    tat_arguments = (
        *common_arguments,
        "--teacher",
        "resnet50",
        "--recipe",
        "tat",
        "--out",
        args.work_directory / "tat",
    )
    tat_run = load_or_measure(args.work_directory / "tat.json", lambda: run_kdtool(*tat_arguments))
    onnx_result = run_kdtool("eval", args.work_directory / "tat/student.onnx", "--data", args.data).result
    print(
        f"tat: {tat_run.seconds:.0f} s, {tat_run.peak_gib:.1f} GiB; its ONNX file scores {onnx_result['accuracy']:.2f}."
    )
    print(", ".join(f"{name} {iou:.0f}" for name, iou in onnx_result["per_class"].items()), "\n", flush=True)
    kd_arguments = (
        *common_arguments,
        "--teacher",
        args.work_directory / "tat/teacher",
        "--recipe",
        "kd",
        "--out",
        args.work_directory / "kd",
    )
    kd_run = load_or_measure(
        args.work_directory / "kd.json", lambda: run_kdtool(*kd_arguments, "--control", "--no-export")
    )

    print_header(["model", "mean IoU"])
    for name, run, role in (
        ("teacher", tat_run, "teacher"),
        ("control", kd_run, "control"),
        ("`kd`", kd_run, "student"),
        ("`tat`", tat_run, "student"),
    ):
        print_row([name, f"{run.result[role]['accuracy']:.2f}"])


if __name__ == "__main__":
    main()
