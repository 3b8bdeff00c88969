"""The phases of a run around its shared parts: the image store, the teacher and the model builder."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kdtool.config import Recipe
from kdtool.data.dataset import Dataset
from kdtool.data.samples import select_subset
from kdtool.hardware.device import Device
from kdtool.models.digest import DIGEST_PREFIX, compute_legacy_digest
from kdtool.models.network import Network
from kdtool.run_directory import RunDirectory
from kdtool.train.builder import ModelBuilder
from kdtool.train.image_store import ImageStore, select_store_side
from kdtool.train.loader import BatchLoader, can_cache
from kdtool.train.memory import validate_memory
from kdtool.train.model import DistillationModel
from kdtool.train.sampler import BatchSampler
from kdtool.train.student_selection import estimate_teacher_weight
from kdtool.train.teacher.inference import Teacher
from kdtool.train.teacher.preprocessing import correct_preprocess
from kdtool.train.trainer import Trainer, TrainResult
from kdtool.train.training_data import TrainingData
from kdtool.utils.console import suppress_logging
from kdtool.utils.errors import InputError

PRECISION_PROBE_IMAGE_COUNT = 8
# Files count by content, not by path, and these settings do not affect what is learnt.
_EXCLUDED_FROM_RESUME: dict[str, Any] = {
    "data": {"path", "unlabelled"},
    "teacher": {"model"},
    "student": {"model"},
    "train": {"compile", "cuda_graph"},
    "cache": True,
}


class Pipeline:
    """Construction validates that the models and methods are compatible. The long work starts later."""

    def __init__(
        self, builder: ModelBuilder, device: Device, stored_inputs: dict[str, Any] | None = None
    ) -> None:
        """`stored_inputs` are those of the run that is being resumed."""
        stored_inputs = stored_inputs or {}
        stored_digest = stored_inputs.get("teacher", {}).get("model") or DIGEST_PREFIX
        self._legacy_digest = None if stored_digest.startswith(DIGEST_PREFIX) else stored_digest
        self.builder, self.dataset, self.device = builder, builder.dataset, device
        samples = self.dataset.train + self.dataset.unlabelled
        self.sampler = BatchSampler(len(samples), self.recipe)
        if self.sampler.batch_size < 2 * device.world_size:
            raise InputError(
                f"`train.batch_size={self.sampler.batch_size}` must be at least `2 * world_size` ({2 * device.world_size})."
            )
        validate_memory(builder.student, self.sampler.batch_size, device)
        self._correct_teacher_preprocess()
        builder.resolve_views(device, stored_inputs.get("views", {}))
        largest_side = max(max(network.size) for network in (builder.student, builder.teacher) if network)
        self.store = ImageStore(samples, select_store_side(largest_side), device)
        self.data = self.create_training_data(self.recipe, self.dataset)
        self.teacher = self.create_teacher(builder.teacher) if builder.teacher else None
        model = self.build_placeholder_model()
        self.needs, self.crops = model.needs, model.views

    @property
    def recipe(self) -> Recipe:
        return self.builder.recipe

    def _correct_teacher_preprocess(self) -> None:
        network, source = self.builder.teacher, self.builder.sources["teacher"]
        # A run that kdtool 0.4 or earlier started keeps the preprocessing that it started with.
        if network and source and not (self.builder.teacher_has_new_head or self._legacy_digest):
            correct_preprocess(network, source, self.recipe.teacher, self.dataset, self.device)

    def create_training_data(self, recipe: Recipe, dataset: Dataset) -> TrainingData:
        return TrainingData(dataset, self.store, recipe, self.builder.resize, self.builder.student.size)

    def create_teacher(self, network: Network) -> Teacher:
        views = self.data.get_center_views(select_subset(self.data.samples, PRECISION_PROBE_IMAGE_COUNT))
        return Teacher(network, self.device, self.recipe.cache, views)

    def build_placeholder_model(self) -> DistillationModel:
        """Build the model without running the teacher, to learn and validate the signals that its methods declare."""
        shapes = self.teacher.shapes if self.teacher else {}

        def create_embeddings(count: int) -> Tensor:
            return torch.ones(min(count, len(self.data.samples)), *shapes["embedding"])

        def create_head() -> tuple[Tensor, Tensor]:
            weight = torch.zeros(len(self.dataset.classes), shapes["embedding"][0])
            return weight, weight[:, 0]

        with suppress_logging():
            return self.builder.build_model(
                self.device, self.sampler.step_count, shapes, create_embeddings, create_head
            )

    def _compute_teacher_embeddings(self, count: int) -> Tensor:
        assert self.teacher
        views = self.data.get_center_views(select_subset(self.data.samples, count))
        signals = self.teacher.collect_signals(
            "Teacher's embeddings", views, {"embedding"}, self.get_cached_names()
        )
        return signals["embedding"].float()

    def _get_teacher_head(self) -> tuple[Tensor, Tensor]:
        assert self.teacher
        return self.teacher.get_linear_head()

    def get_cached_names(self) -> set[str]:
        """Return the signals that an earlier pass over the center views should leave in the cache for training."""
        names = self.needs - {"logits"}
        return (
            names
            if self.teacher and can_cache(self.teacher, self.sampler, self.recipe, self.crops, names)
            else set()
        )

    def _get_teacher_digest(self) -> str | None:
        if not (self.teacher and self._legacy_digest):
            return self.teacher.digest if self.teacher else None
        # The digest of kdtool 0.4 and earlier includes a new head's random weights, which differ between machines.
        # Such a teacher is restored from its checkpoint.
        return (
            self._legacy_digest
            if self.builder.teacher_has_new_head
            else compute_legacy_digest(self.teacher.network)
        )

    def get_resume_inputs(self) -> dict[str, Any]:
        """Return all that must stay the same for a run to resume, in the form that the stored inputs have."""
        inputs = self.recipe.model_dump(mode="json", exclude=_EXCLUDED_FROM_RESUME)
        inputs["data"]["content"] = self.dataset.compute_fingerprint()
        inputs["student"]["model"] = self.builder.student_architecture
        inputs["teacher"]["model"] = self._get_teacher_digest()
        return inputs | {"student_weights": self.builder.student_weights_digest}

    def train_student(self, run: RunDirectory) -> TrainResult:
        shapes = self.teacher.shapes if self.teacher else {}
        model = self.builder.build_model(
            self.device,
            self.sampler.step_count,
            shapes,
            self._compute_teacher_embeddings,
            self._get_teacher_head,
        )
        if self.teacher and self.recipe.teacher.trust == "earned":
            weight = estimate_teacher_weight(
                self.teacher, model.student, self.data, self.builder.list_images_new_to_student()
            )
            model.teacher_weight = self.device.gather(weight)[0]
        return Trainer(
            "Student", model, BatchLoader(self.recipe, self.data, model, self.teacher), run, "student"
        ).fit()

    def train_on_labels(
        self, title: str, network: Network, recipe: Recipe, run: RunDirectory, name: str
    ) -> TrainResult:
        """Train `network` with no teacher, on the labelled images only."""
        recipe = recipe.without_teacher()
        data = self.create_training_data(recipe, replace(self.dataset, unlabelled=[]))
        model = DistillationModel(network, {}, recipe.train, self.device)
        return Trainer(title, model, BatchLoader(recipe, data, model, None), run, name).fit()

    def train_control(self, run: RunDirectory) -> TrainResult:
        return self.train_on_labels("Control", self.builder.copy_student(), self.recipe, run, "control")
