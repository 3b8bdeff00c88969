"""Tiny models and images, so that no test needs the network."""

import os
import shutil

import numpy as np
import pytest
import timm
import torch
from hypothesis import settings
from PIL import Image
from timm.models import save_for_hf

from kdtool.train.teacher.inference import Teacher
from tests.support import CLASS_COLORS, COLORS, SHORT_RUN_ARGUMENTS, run_cli, write_images

torch.set_num_threads(1)  # the models are tiny, and the test processes share the cores

os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)

settings.load_profile("seeded")

ARCHITECTURES = {
    "cnn": ("test_resnet", {}),
    "small_cnn": ("resnet10t", {"channels": (8, 8, 16, 16), "stem_width": 8}),
    "vit": ("test_vit", {"img_size": 48, "depth": 2}),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"img_size": 64, "embed_dim": 8, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 2, 2), "window_size": 2},
    ),
}


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("KDTOOL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("kdtool.api.distill.TIMING_SECONDS", 0.0)
    monkeypatch.setattr("kdtool.api.export.TIMING_SECONDS", 0.0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Three classes that differ in color: 24 training and 12 validation images."""
    root = tmp_path_factory.mktemp("data")
    for name, color in COLORS.items():
        write_images(root / "train" / name, color, 8, seed=0)
        write_images(root / "val" / name, color, 4, seed=1)
    return root


@pytest.fixture
def writable_data(data, tmp_path):
    return shutil.copytree(data, tmp_path / "data")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Saved model directories by family, with random weights and seven unnamed classes."""
    directories = {}
    for family, (name, options) in ARCHITECTURES.items():
        torch.manual_seed(0)
        model = timm.create_model(name, num_classes=7, **options)
        directories[family] = tmp_path_factory.mktemp(family)
        size = options.get("img_size", 64)
        save_for_hf(
            model, directories[family], safe_serialization=True, data_config={"input_size": (3, size, size)}
        )
    return directories


@pytest.fixture
def distill(data, models):
    """Run a short ViT -> CNN distillation with output in ./run. Later arguments override earlier ones."""

    def run_distill(*arguments, code=0):
        model_arguments = ("--teacher", models["vit"], "--student", models["small_cnn"])
        return run_cli(
            "distill",
            *model_arguments,
            "--data",
            data,
            "--out",
            "run",
            *SHORT_RUN_ARGUMENTS,
            "--json",
            *arguments,
            code=code,
        )

    return run_distill


def create_trained_run(directory, teacher, student, data, *arguments):
    """Train a run for a session-scoped fixture. Tests must not modify it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KDTOOL_CACHE", str(directory / "cache"))
        inputs = ("--teacher", teacher, "--student", student, "--data", data, "--out", directory / "run")
        run_cli(
            "distill",
            *inputs,
            *SHORT_RUN_ARGUMENTS,
            "--set",
            "train.learning_rate=0.01",
            "--control",
            *arguments,
        )
    return directory / "run"


@pytest.fixture(scope="session")
def classification_run(data, models, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    return create_trained_run(directory, models["vit"], models["small_cnn"], data, "--epochs", 20)


@pytest.fixture
def teacher_batch_sizes(monkeypatch):
    """The number of images in each batch that the teacher ran on."""
    batch_sizes, compute_signals = [], Teacher.compute_signals

    def record_batch_size(self, pixels, *args, **kwargs):
        batch_sizes.append(len(pixels))
        return compute_signals(self, pixels, *args, **kwargs)

    monkeypatch.setattr(Teacher, "compute_signals", record_batch_size)
    return batch_sizes


@pytest.fixture(scope="session")
def segmentation_data(tmp_path_factory):
    """80×48 images of four colored quadrants. Mask rows 0 and 1 are ignored, and class `never` has no pixels."""
    root, rng = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0)
    (root / "classes.txt").write_text("\n".join([*COLORS, "never"]))
    for split, count in (("train", 16), ("val", 5)):
        for subdirectory in ("images", "masks"):
            (root / subdirectory / split).mkdir(parents=True)
        for index in range(count):
            mask = rng.integers(0, 3, (2, 2), np.uint8).repeat(24, 0).repeat(40, 1)
            image = CLASS_COLORS[mask] + rng.integers(0, 20, (48, 80, 3), np.uint8)
            mask[:2] = 255
            Image.fromarray(image).save(root / "images" / split / f"{split}{index}.png")
            Image.fromarray(mask).save(root / "masks" / split / f"{split}{index}.png")
    return root


@pytest.fixture(scope="session")
def segmentation_run(segmentation_data, models, tmp_path_factory):
    options = ("--recipe", "tat", "--epochs", 12, "--size", 64, "--set", "teacher.finetune_epochs=12")
    return create_trained_run(
        tmp_path_factory.mktemp("segmented"), models["cnn"], models["small_cnn"], segmentation_data, *options
    )
