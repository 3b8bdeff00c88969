"""Prepare a run's teacher: adapt it to the data's classes, train it where that is needed, and evaluate it."""

from typing import Any

import torch

from kdtool.config import TrainConfig
from kdtool.evaluation.evaluator import evaluate_dataset
from kdtool.models.network import Network
from kdtool.models.saving import save_network
from kdtool.run_directory import RunDirectory
from kdtool.tasks.metrics import Metric
from kdtool.train.pipeline import Pipeline
from kdtool.train.teacher.head_adaptation import adapt_head, list_class_mappings
from kdtool.train.teacher.inference import Teacher, TeacherPredictor
from kdtool.utils.console import logger

DECODER_LEARNING_RATE = 3e-3
MIN_FINETUNE_STEPS = 30


class TeacherAdaptation:
    """The `TeacherAdapter` that a task chooses from."""

    def __init__(self, pipeline: Pipeline, teacher: Teacher, run: RunDirectory) -> None:
        self.pipeline, self.teacher, self.run = pipeline, teacher, run
        self.recipe, self.dataset = pipeline.recipe, pipeline.dataset

    def _train_network(self, title: str, network: Network, name: str, **settings: Any) -> None:
        pipeline, recipe = self.pipeline, self.recipe
        pipeline.builder.prepare_for_training(network, recipe.views.centre)
        inherited = recipe.train.model_dump(include={"pixel_balance", "cuda_graph"})
        schedule = TrainConfig(
            epochs=recipe.teacher.finetune_epochs, transformer_rate=1.0, **inherited, **settings
        )
        network = pipeline.train_on_labels(
            title, network, recipe.model_copy(update={"train": schedule}), self.run, name
        ).network
        if pipeline.device.rank == 0:
            with self.run.manifest.write_entry(self.run.teacher) as directory:
                save_network(network, directory)
        self.teacher = pipeline.teacher = pipeline.create_teacher(network)

    def fit_linear_probe(self) -> bool:
        will_change = self.recipe.teacher.adapt == "finetune"
        adapt_head(
            self.teacher,
            self.pipeline.data,
            self.recipe.data.seed,
            set() if will_change else self.pipeline.get_cached_names(),
        )
        return self.teacher.head is not None

    def train_decoder(self) -> bool:
        network, train, classes = self.teacher.network, self.recipe.train, self.dataset.classes
        if (
            not self.pipeline.builder.teacher_has_new_head
            and self.dataset.named
            and network.metadata.find_class_names(classes)
        ):
            logger.info("The teacher segments these classes already, and is used as it is.")
            self.teacher.class_indices = self.teacher.device.send(
                torch.tensor(list_class_mappings(network.metadata, classes)[0])
            )
            return False
        torch.manual_seed(self.recipe.seed)
        network.reset_head(classes)
        network.requires_grad_(True).backbone.requires_grad_(False)
        self._train_network(
            "Training a head on the frozen teacher",
            network,
            "teacher-head",
            batch_size=train.batch_size,
            min_steps=train.min_steps,
            learning_rate=DECODER_LEARNING_RATE,
        )
        return True

    def finetune_teacher(self) -> None:
        batch_size = self.pipeline.builder.task.get_finetune_batch_size(self.pipeline.sampler.batch_size)
        self._train_network(
            "Fine-tuning the teacher",
            self.teacher.merge_head(self.dataset.classes).requires_grad_(True),
            "teacher",
            learning_rate=self.recipe.teacher.finetune_learning_rate,
            batch_size=max(batch_size, 2 * self.pipeline.device.world_size),
            min_steps=min(self.recipe.train.min_steps, MIN_FINETUNE_STEPS),
        )

    def evaluate_teacher(self) -> Metric:
        """A linear probe was fitted on the center view. The teacher's own head keeps its own preprocessing."""
        metadata = self.teacher.network.metadata.with_classes(self.dataset.classes)
        if self.teacher.head is not None:
            framing = self.pipeline.builder.get_framing(self.recipe.views.centre)
            metadata = metadata.model_copy(
                update={"preprocess": metadata.preprocess.model_copy(update=framing)}
            )
        return evaluate_dataset(TeacherPredictor(self.teacher, metadata), self.dataset, self.teacher.device)


def prepare_teacher(pipeline: Pipeline, run: RunDirectory) -> Metric | None:
    """Return the teacher's metric on the validation split."""
    if not pipeline.teacher or not pipeline.dataset.classes:
        return None
    pipeline.store.decode_images()
    adaptation = TeacherAdaptation(pipeline, pipeline.teacher, run)
    has_new_head = pipeline.builder.task.adapt_teacher(adaptation)
    if pipeline.recipe.teacher.adapt == "finetune":
        if has_new_head:
            adaptation.finetune_teacher()
        else:
            logger.info("It is not fine-tuned, since it knows these classes already.")
    return adaptation.evaluate_teacher()
