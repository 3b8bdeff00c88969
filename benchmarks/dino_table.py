"""DINO from scratch against the same network untrained, by k-NN. Training uses no labels.

python benchmarks/dino_table.py [DATA_DIRECTORY]

DATA_DIRECTORY has train and val splits. The default is the packaged Fashion-MNIST sample.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from harness import print_header, print_row, run_kdtool

from kdtool.data.image_size import to_image_size
from kdtool.data.sample import unpack_sample
from kdtool.models.loading import load_network
from kdtool.models.saving import save_network
from kdtool.models.source import resolve_model

STUDENT, SIZE = "wrn_16_1", 28


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    data = parser.parse_args().data or unpack_sample()

    print_header(["network", "k-NN", "seconds"])
    with TemporaryDirectory() as directory:
        untrained, trained = Path(directory, "untrained"), Path(directory, "trained")
        torch.manual_seed(0)
        save_network(load_network(resolve_model(STUDENT), to_image_size(SIZE), pretrained=False), untrained)
        accuracy = run_kdtool("eval", untrained, "--data", data, "--knn").result["accuracy"]
        print_row(["untrained", f"{accuracy:.1f}", ""])
        data_arguments = ("--unlabelled", data / "train")
        run = run_kdtool(
            "distill",
            "--recipe",
            "dino",
            "--student",
            STUDENT,
            *data_arguments,
            "--out",
            trained,
            "--size",
            SIZE,
        )
        accuracy = run_kdtool("eval", trained / "student.onnx", "--data", data, "--knn").result["accuracy"]
        print_row(["`dino`", f"{accuracy:.1f}", f"{run.seconds:.0f}"])


if __name__ == "__main__":
    main()
