"""The torch half of a task: the head, the targets, the label loss and the recipe defaults."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from typing import ClassVar, Protocol

from torch import Tensor

from kdtool.config import ModelConfig, Recipe, ResizeMode, TrainConfig, ViewsConfig
from kdtool.data.dataset import Dataset
from kdtool.methods.base import Method
from kdtool.models.network import ModelOutputs, Network


class TargetSource(Protocol):
    """The labels of one batch of views, on the training device."""

    def get_label_weights(self) -> Tensor:
        """Return (B, classes). A mixed view has two weights, and an unlabelled image has none."""

    def render_masks(self) -> Tensor:
        """Return (B, H, W) class indices at the student's input size."""


class TeacherAdapter(Protocol):
    """The ways to make a teacher predict the data's classes. Each returns whether it had to train a head."""

    def fit_linear_probe(self) -> bool: ...

    def train_decoder(self) -> bool: ...


class AugmentationTest(Protocol):
    """Whether one label for each image survives an augmentation, judged on the training images."""

    def is_flip_harmless(self) -> bool: ...

    def is_crop_harmless(self) -> bool: ...


class TrainingTask(ABC):
    default_resize: ClassVar[ResizeMode]

    @abstractmethod
    def resolve_recipe(self, recipe: Recipe, image_count: int) -> Recipe:
        """Return `recipe` with this task's defaults for `image_count` training images."""

    @abstractmethod
    def resolve_views(self, views: ViewsConfig, dataset: Dataset, test: AugmentationTest) -> ViewsConfig:
        """Return `views` with values for `flip`, `resize` and `min_area` where they are automatic."""

    def validate_recipe(self, recipe: Recipe, methods: Mapping[str, type[Method]]) -> None:  # noqa: B027
        """Raise InputError for a setting or a method that does not apply to this task."""

    def validate_student_search(self) -> None:  # noqa: B027
        """Raise InputError if `--student auto` does not apply to this task."""

    @abstractmethod
    def attach_head(
        self, network: Network, dataset: Dataset, config: ModelConfig, is_teacher: bool
    ) -> Network:
        """Return `network` if it has this task's kind of head, else a new network on its backbone."""

    @abstractmethod
    def adapt_teacher(self, adapter: TeacherAdapter) -> bool: ...

    @abstractmethod
    def create_targets(self, source: TargetSource, teacher: ModelOutputs) -> Tensor | None: ...

    @abstractmethod
    def compute_label_loss(self, logits: Tensor, targets: Tensor, config: TrainConfig) -> Tensor: ...

    def get_unlabelled_needs(self) -> set[str]:
        """Return the teacher's signals that `create_targets` needs for unlabelled images."""
        return set()

    def get_head_rate(self, config: TrainConfig) -> float:
        """Return the classifier's fraction of the learning rate."""
        return config.head_rate

    def get_finetune_batch_size(self, student_batch_size: int) -> int:
        """Return the batch size for fine-tuning the teacher."""
        return 16


def get_training_task(name: str) -> TrainingTask:
    task: TrainingTask = import_module(f"kdtool.tasks.{name}.training").TASK
    return task
