"""The accuracy gain of the default recipe over its control, over several seeds.

python benchmarks/control_table.py DATA_DIRECTORY --size 64 [--seeds 3]
"""

import argparse
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from harness import get_median_epoch_seconds, print_header, print_row, run_kdtool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    print_header(["seed", "teacher", "student", "control", "gain", "epoch time / control's"])
    gains = []
    for seed in range(args.seeds):
        with TemporaryDirectory() as out:
            model_arguments = (
                "--teacher",
                "vit_b",
                "--student",
                "mobilenetv3",
                "--size",
                args.size,
                "--seed",
                seed,
            )
            result = run_kdtool(
                "distill", *model_arguments, "--data", args.data, "--control", "--no-export", "--out", out
            ).result
            student_seconds = get_median_epoch_seconds(Path(out, "metrics.jsonl"))
            control_seconds = get_median_epoch_seconds(Path(out, "metrics-control.jsonl"))
        gains.append(result["control"]["gain"])
        scores = (f"{result[role]['accuracy']:.1f}" for role in ("teacher", "student", "control"))
        print_row([seed, *scores, f"{gains[-1]:+.1f}", f"{student_seconds / control_seconds:.2f}×"])
    print(f"\nMean gain: {fmean(gains):+.1f}")


if __name__ == "__main__":
    main()
