"""Everything that needs a GPU, in one command and with no network: the tests, the main job and the speed table.

python benchmarks/cuda_check.py DATA_DIRECTORY [--teacher MODEL --student MODEL]

It runs from a checkout. Without `--teacher` and `--student`, the main job starts from random weights, so it
shows that the path works, but not its accuracy.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
from harness import print_header, print_row, run_kdtool
from timm.models import save_for_hf

ROOT = Path(__file__).resolve().parents[1]
TESTS = ("tests/train/test_cuda.py", "tests/train/test_transforms.py")
ARCHITECTURES = {"teacher": "vit_base_patch16_224", "student": "mobilenetv3_large_100"}


def run_main_job(args: argparse.Namespace, work: Path) -> None:
    models = {role: getattr(args, role) or work / role for role in ARCHITECTURES}
    for role in (role for role in ARCHITECTURES if not getattr(args, role)):
        save_for_hf(timm.create_model(ARCHITECTURES[role]), work / role, safe_serialization=True)
    os.environ["KDTOOL_CACHE"] = str(work / "cache")
    run = run_kdtool(
        "distill", "--teacher", models["teacher"], "--student", models["student"], "--data", args.data,
        "--size", 128, "--teacher-size", 128, "--device", "cuda", "--out", work / "run",
    )  # fmt: skip
    exported = run_kdtool("eval", work / "run/student.onnx", "--data", args.data).result
    print_header(["teacher", "student", "ONNX", "seconds"])
    scores = run.result["teacher"], run.result["student"], exported
    print_row([*(f"{score['accuracy']:.1f}" for score in scores), f"{run.seconds:.0f}"])
    if abs(exported["accuracy"] - run.result["student"]["accuracy"]) > 0.5:
        sys.exit("The ONNX file's accuracy differs from the student's on CUDA.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--teacher")
    parser.add_argument("--student")
    args, start = parser.parse_args(), time.monotonic()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device.")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, timm {timm.__version__}", flush=True)
    exit_codes = [
        subprocess.call(
            [sys.executable, "-m", "pytest", "-q", "--tb=short", "--maxprocesses", "8", *TESTS], cwd=ROOT
        )
    ]
    exit_codes.append(subprocess.call([sys.executable, ROOT / "benchmarks/gpu_speed.py", args.data]))
    with TemporaryDirectory() as directory:
        run_main_job(args, Path(directory))
    print(f"Finished in {time.monotonic() - start:.0f} s.")
    sys.exit(any(exit_codes))


if __name__ == "__main__":
    main()
