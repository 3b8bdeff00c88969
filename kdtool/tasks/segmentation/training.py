"""Training for semantic segmentation."""

from collections.abc import Mapping

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from kdtool.config import DEFAULT_MIN_AREA, AugmentConfig, ModelConfig, Recipe, TrainConfig, ViewsConfig
from kdtool.data.dataset import Dataset
from kdtool.data.masks import IGNORE_INDEX
from kdtool.data.samples import select_subset
from kdtool.methods.base import Method
from kdtool.methods.functional import pixel_weights
from kdtool.models.network import ModelOutputs, Network
from kdtool.models.segmenter import build_segmenter
from kdtool.tasks.training import AugmentationTest, TargetSource, TeacherAdapter, TrainingTask
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError

DEFAULT_BATCH_SIZE = 8  # one mask holds thousands of labels
DEFAULT_VIEW_COUNT = 6  # masks rule out jitter, and fewer views overfit
SIDE_TEST_IMAGES, SIDE_TEST_ROWS = 200, 256
MIN_SIDED_IMAGES, MIN_SIDED_FRACTION = 12, 0.95


def _has_sided_classes(dataset: Dataset) -> bool:
    """Return whether one class nearly always lies left of another, as lanes or a person's two hands do."""
    class_count = len(dataset.classes)
    # Images in which the row's class is left of the column's.
    left_counts = np.zeros((class_count, class_count))
    for mask in (sample.mask for sample in select_subset(dataset.train, SIDE_TEST_IMAGES) if sample.mask):
        indices = mask.load_indices()
        indices = indices[:: 1 + len(indices) // SIDE_TEST_ROWS]
        positions = np.broadcast_to(np.linspace(0, 1, indices.shape[1]), indices.shape).ravel()
        pixel_counts, totals = (
            np.bincount(indices.ravel(), weights, class_count)[:class_count] for weights in (None, positions)
        )
        centers = np.where(pixel_counts, totals / pixel_counts.clip(min=1), np.nan)
        left_counts += centers[:, None] < centers
    pair_counts = left_counts + left_counts.T
    return bool(((pair_counts >= MIN_SIDED_IMAGES) & (left_counts >= MIN_SIDED_FRACTION * pair_counts)).any())


class SegmentationTraining(TrainingTask):
    default_resize = "squash"

    def resolve_recipe(self, recipe: Recipe, image_count: int) -> Recipe:
        if recipe.train.batch_size == "auto" or "batch_size" not in recipe.train.model_fields_set:
            recipe = recipe.with_settings(train={"batch_size": DEFAULT_BATCH_SIZE})
        if "count" not in recipe.views.model_fields_set:
            recipe = recipe.with_settings(views={"count": DEFAULT_VIEW_COUNT})
        return recipe

    def resolve_views(self, views: ViewsConfig, dataset: Dataset, test: AugmentationTest) -> ViewsConfig:
        """A mask is cropped with its image, so only a flip can make a label wrong."""
        flip = views.flip
        if flip == "auto" and not (flip := not _has_sided_classes(dataset)):
            logger.info("Some classes differ in their side of the image, so no horizontal flip is used.")
        resize = "squash" if views.resize == "auto" else views.resize
        return views.model_copy(
            update={"flip": flip, "resize": resize, "min_area": views.min_area or DEFAULT_MIN_AREA}
        )

    def validate_recipe(self, recipe: Recipe, methods: Mapping[str, type[Method]]) -> None:
        settings = {
            "augment": recipe.augment != AugmentConfig(),
            "layers": recipe.teacher.layers or recipe.student.layers,
            "drop_path": recipe.student.drop_path,
            f"views.resize={recipe.views.resize}": recipe.views.resize in ("crop", "pad"),
        }
        unsupported = [f"the method {name}" for name, method in methods.items() if not method.segments]
        unsupported += [f"the setting {name}" for name, is_used in settings.items() if is_used]
        if unsupported:
            raise InputError(
                f"This data has masks, and {unsupported[0]} is for classification. "
                "Use the recipe default, kd, tat, qat or none, without it."
            )

    def validate_student_search(self) -> None:
        raise InputError("--student auto is for classification. Name a student, such as mobilenetv3.")

    def attach_head(
        self, network: Network, dataset: Dataset, config: ModelConfig, is_teacher: bool
    ) -> Network:
        if network.metadata.task == dataset.task:
            return network
        return build_segmenter(
            network, dataset.classes, config.decoder or ("deeplab" if is_teacher else "light")
        )

    def adapt_teacher(self, adapter: TeacherAdapter) -> bool:
        return adapter.train_decoder()

    def create_targets(self, source: TargetSource, teacher: ModelOutputs) -> Tensor:
        return source.render_masks()

    def compute_label_loss(self, logits: Tensor, targets: Tensor, config: TrainConfig) -> Tensor:
        logits = F.interpolate(logits.contiguous(), targets.shape[1:], mode="bilinear")
        losses = F.cross_entropy(
            logits,
            targets,
            ignore_index=IGNORE_INDEX,
            reduction="none",
            label_smoothing=config.label_smoothing,
        )
        return (losses * pixel_weights(targets, config.pixel_balance)).sum()

    def get_head_rate(self, config: TrainConfig) -> float:
        return 1.0

    def get_finetune_batch_size(self, student_batch_size: int) -> int:
        return student_batch_size


TASK = SegmentationTraining()
