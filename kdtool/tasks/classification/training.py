"""Training for single-label classification."""

import torch.nn.functional as F
from torch import Tensor

from kdtool.config import DEFAULT_MIN_AREA, ModelConfig, Recipe, TrainConfig, ViewsConfig
from kdtool.data.dataset import Dataset
from kdtool.models.network import ModelOutputs, Network
from kdtool.tasks.training import AugmentationTest, TargetSource, TeacherAdapter, TrainingTask
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError


class ClassificationTraining(TrainingTask):
    default_resize = "crop"

    def resolve_recipe(self, recipe: Recipe, image_count: int) -> Recipe:
        batch_size = recipe.train.batch_size
        if batch_size == "auto":  # a small data set gains from more steps
            batch_size = 32 if image_count < 2000 else 64 if image_count < 20_000 else 128
        return recipe.with_settings(train={"batch_size": batch_size, "pixel_balance": 0.0})

    def resolve_views(self, views: ViewsConfig, dataset: Dataset, test: AugmentationTest) -> ViewsConfig:
        flip, resize = views.flip, views.resize
        if flip == "auto" and not (flip := test.is_flip_harmless()):
            logger.info(
                "The training images do not show that a horizontal flip keeps the label, so none is used."
            )
        if resize == "auto":
            resize = "crop" if test.is_crop_harmless() else "squash"
            if resize == "squash":
                logger.info(
                    "The training images do not show that a crop keeps the label, so the whole frame is used."
                )
        min_area = views.min_area or (1.0 if resize in ("squash", "pad") else DEFAULT_MIN_AREA)
        return views.model_copy(update={"flip": flip, "resize": resize, "min_area": min_area})

    def attach_head(
        self, network: Network, dataset: Dataset, config: ModelConfig, is_teacher: bool
    ) -> Network:
        if network.metadata.task != dataset.task:
            raise InputError(
                f"'{config.model}' is a {network.metadata.task} model, but the data has no masks."
            )
        return network

    def adapt_teacher(self, adapter: TeacherAdapter) -> bool:
        return adapter.fit_linear_probe()

    def create_targets(self, source: TargetSource, teacher: ModelOutputs) -> Tensor | None:
        targets = source.get_label_weights()
        if "logits" not in teacher:
            return targets
        return targets + (1 - targets.sum(1, keepdim=True)) * teacher["logits"].softmax(1)

    def get_unlabelled_needs(self) -> set[str]:
        return {"logits"}

    def compute_label_loss(self, logits: Tensor, targets: Tensor, config: TrainConfig) -> Tensor:
        return F.cross_entropy(logits, targets, label_smoothing=config.label_smoothing)


TASK = ClassificationTraining()
