"""The layout of a run directory, format 1. `kdtool.api.run_writer` starts, resumes and replaces runs."""

import json
import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from kdtool.data.samples import DIGEST_BYTES
from kdtool.run_directory.manifest import Manifest
from kdtool.utils.errors import InputError
from kdtool.utils.files import read_text

FORMAT = 1
_TRAINING_NAMES = ("student", "control", "teacher", "teacher-head")
_EXPORT_NAME = re.compile(r"student(-embedding)?(-\d+px)?(-fp32|-fp16|-int8)?(-batch\d+)?(-uint8)?\.onnx")


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def select_default(cls, name: str, resume: bool) -> "RunDirectory":
        """Return the first unused of runs/NAME, runs/NAME-2, ..., or with `resume` the last used."""
        runs = (cls(Path("runs", name if number == 1 else f"{name}-{number}")) for number in count(1))
        last_used = None
        while (run := next(runs)).list_existing_entries():
            last_used = run
        return last_used if resume and last_used else run

    @classmethod
    def find_containing(cls, model: Path | None) -> "RunDirectory | None":
        """Return the run that contains the model directory, weights file or ONNX file `model`."""
        if model and model.name == "model.safetensors":
            model = model.parent
        run = cls(model.parent) if model else None
        is_run = run and run.recipe.exists() and (run.training_digests.exists() or run.summary.exists())
        return run if is_run else None

    @classmethod
    def find_by_student(cls, model: Path | None) -> "RunDirectory | None":
        run = cls.find_containing(model)
        return run if run and model == run.student else None

    @staticmethod
    def format_variant(
        embedding: bool, size: int | None, precision: str | None, batch_size: int | None, uint8: bool
    ) -> str:
        """Return the file name suffix that distinguishes an export from the other variants of the model."""
        parts = (
            embedding and "embedding",
            size and f"{size}px",
            precision,
            batch_size and f"batch{batch_size}",
            uint8 and "uint8",
        )
        return "".join(f"-{part}" for part in parts if part)

    def get_export_path(self, variant: str) -> Path:
        return self.path / f"student{variant}.onnx"

    @property
    def student(self) -> Path:
        return self.path / "student"

    @property
    def model_card(self) -> Path:
        return self.student / "README.md"

    @property
    def alternate_model_card(self) -> Path:
        """Receives the generated card if the user has edited `model_card`."""
        return self.path / "model-card.md"

    @property
    def teacher(self) -> Path:
        return self.path / "teacher"

    @property
    def onnx(self) -> Path:
        return self.get_export_path("")

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def details(self) -> Path:
        return self.path / "details.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def training_digests(self) -> Path:
        return self.path / "trained-on.bin"

    @property
    def checkpoint_directory(self) -> Path:
        return self.path / "checkpoint"

    @property
    def inputs(self) -> Path:
        """The settings, data and weights that the run started with. It marks the run as resumable."""
        return self.checkpoint_directory / "inputs.json"

    @property
    def pending(self) -> "RunDirectory":
        """The run that `--overwrite` is training, and that replaces this one when it has finished."""
        return RunDirectory(self.checkpoint_directory / ".pending")

    @property
    def manifest(self) -> Manifest:
        return Manifest(self.path)

    def get_checkpoint_path(self, name: str) -> Path:
        return self.checkpoint_directory / f"{name}.safetensors"

    def get_metrics_path(self, name: str = "student") -> Path:
        """Return the metrics file of `name`. "teacher-head" and "teacher" share one."""
        role = name.partition("-")[0]
        return self.path / ("metrics.jsonl" if role == "student" else f"metrics-{role}.jsonl")

    def get_tensorboard_directory(self, name: str) -> Path:
        return self.path / "tensorboard" / name

    def remove_tensorboard_events(self, name: str) -> None:
        """Delete the event files that kdtool wrote in the TensorBoard directory of `name`, and nothing else."""
        for file in self.get_tensorboard_directory(name).glob("*"):
            if self.manifest.is_unedited(file):
                file.unlink()

    def list_metrics_files(self) -> list[Path]:
        return [file for file in dict.fromkeys(map(self.get_metrics_path, _TRAINING_NAMES)) if file.exists()]

    def list_exports(self) -> list[Path]:
        return [file for file in self.path.glob("student*.onnx") if _EXPORT_NAME.fullmatch(file.name)]

    def list_directories(self) -> list[Path]:
        return [
            self.student,
            self.teacher,
            self.checkpoint_directory,
            *map(self.get_tensorboard_directory, _TRAINING_NAMES),
        ]

    def list_existing_entries(self) -> list[Path]:
        """Return the existing files and directories whose names belong to the format."""
        files = (self.summary, self.details, self.report, self.recipe, self.training_digests)
        entries = (*files, *self.list_metrics_files(), *self.list_exports(), *self.list_directories())
        return [entry for entry in entries if entry.exists()]

    def read_inputs(self) -> dict[str, Any]:
        """Return the content of `inputs`, which is empty if the run has not started."""
        try:
            return dict(json.loads(read_text(self.inputs))) if self.inputs.exists() else {}
        except (ValueError, TypeError) as error:
            raise InputError(
                f"'{self.inputs}' is damaged. Restore it, or restart with --overwrite."
            ) from error

    def read_training_digests(self) -> set[bytes]:
        """Return the digests of the labelled images that this run's models were trained on."""
        content = self.training_digests.read_bytes() if self.training_digests.exists() else b""
        return {content[start : start + DIGEST_BYTES] for start in range(0, len(content), DIGEST_BYTES)}

    def get_training_seconds(self) -> float:
        """Return the total duration of the epochs that earlier processes completed."""
        contents = (file.read_bytes() for file in self.list_metrics_files())
        return sum(
            float(match) for content in contents for match in re.findall(rb'"seconds": ([\d.]+)', content)
        )


def read_training_digests(*models: Path | None) -> set[bytes]:
    """Return the digests of the training images that the run directories of `models` record."""
    return {
        digest
        for model in models
        if (run := RunDirectory.find_containing(model))
        for digest in run.read_training_digests()
    }
