"""Compose the sampler, the image store, the transforms and the teacher into the tensors of each step."""

from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kdtool.config import Recipe
from kdtool.data.image_size import ImageSize
from kdtool.data.preprocess import Preprocess
from kdtool.data.views import jitter_views
from kdtool.methods.base import Views
from kdtool.models.network import ModelOutputs, Network
from kdtool.train.augmentation import create_policy_distortion, distort_crops
from kdtool.train.model import Batch, DistillationModel
from kdtool.train.sampler import BatchSampler
from kdtool.train.teacher.inference import Teacher
from kdtool.train.teacher.signal_table import SignalTable
from kdtool.train.training_data import TrainingData
from kdtool.train.transforms import resize_pixels
from kdtool.train.view_batch import ViewBatch
from kdtool.utils.console import logger

MAX_CROPS = 64  # of one view, for a method that requests several
_AUGMENTATION_STREAM = 1  # separates these random numbers from those of the step


def _scale_preprocess(network: Network, fraction: float) -> Preprocess:
    """Return the network's preprocessing at about `fraction` of its size, if the network accepts that size."""
    multiple, preprocess = network.size_multiple, network.metadata.preprocess
    size = ImageSize(*(multiple * max(1, round(length * fraction / multiple)) for length in network.size))
    return preprocess.model_copy(update=size._asdict()) if network.accepts_size(size) else preprocess


def can_cache(
    teacher: Teacher, sampler: BatchSampler, recipe: Recipe, crops: Views | None, names: Set[str]
) -> bool:
    """Cached signals serve only views that repeat with the same pixels, within the cache's size limit."""
    view_count = sampler.image_count * sampler.view_count
    return (
        view_count > 0 and not crops and not recipe.augment.distorts and teacher.fits_cache(view_count, names)
    )


class BatchLoader:
    """On a GPU it only enqueues work, so the host prepares the next batches while a step runs."""

    def __init__(
        self, recipe: Recipe, data: TrainingData, model: DistillationModel, teacher: Teacher | None
    ) -> None:
        self.recipe, self.data, self.device, self.task = recipe, data, model.device, model.task
        self.sampler = BatchSampler(len(data.samples), recipe)
        self.teacher, self.crops = teacher if model.needs else None, model.views
        self.signal_names = self.teacher.get_raw_names(model.needs) if self.teacher else set()
        self.is_cached = bool(
            self.teacher and can_cache(self.teacher, self.sampler, recipe, self.crops, self.signal_names)
        )
        self.run_teacher: Callable[[Tensor], ModelOutputs] | None = None  # the trainer may compile it
        if self.teacher:
            self.run_teacher = partial(self.teacher.compute_signals, names=self.signal_names)
        self._table: SignalTable | None = None
        self._policy = create_policy_distortion(recipe.augment)

        self._student_input = model.student.metadata.preprocess
        self._teacher_input = (
            self.teacher.network.metadata.preprocess if self.teacher else self._student_input
        )
        # A distorted image is rendered once, at the larger size, and resized for each model.
        self._shared_input = max(
            self._student_input, self._teacher_input, key=lambda input_: input_.size.area
        )
        if self.crops:
            self._small_input = _scale_preprocess(model.student, self.crops.small_share)

        # Targets and signals with spatial axes are tied to positions, which a crop for the student alone would move.
        shapes = [model.student_shapes.get("logits", ())]
        shapes += [self.teacher.shapes[name] for name in self.signal_names if self.teacher]
        is_aligned = any(len(shape) > 1 for shape in shapes) or recipe.augment.cutmix
        keeps_frame = data.resize != "crop" and recipe.views.min_area == 1
        self._jitter = recipe.views.jitter if recipe.views.count and not (is_aligned or keeps_frame) else 0.0

    def prepare_inputs(self) -> None:
        """Decode the images, and compute the teacher's signals for the repeated views."""
        self.data.store.decode_images()
        if self.teacher and self.is_cached:
            views = self.data.get_views(*self.sampler.list_repeated_views())
            self._table = SignalTable(self.teacher, views, self.signal_names)
        elif self.teacher:
            logger.info("The teacher runs at every step: its signals for this recipe cannot all be cached.")

    def _render_method_crops(
        self, indices: np.ndarray, numbers: np.ndarray, crops: Views
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the large crops, and a list that holds the small crops if there are any."""
        inputs = [self._shared_input] * len(crops.large) + [self._small_input] * len(crops.small)
        rendered = [
            self.data.get_views(indices, MAX_CROPS * numbers + index, crop).render_pixels(
                preprocess, partial(distort_crops, crop=crop)
            )
            for index, (crop, preprocess) in enumerate(zip(crops.large + crops.small, inputs, strict=True))
        ]
        large, small = rendered[: len(crops.large)], rendered[len(crops.large) :]
        return torch.cat(large), [torch.cat(small)] if small else []

    def _render_student_views(self, views: ViewBatch, step: int) -> Tensor:
        if self._jitter:
            rng = np.random.default_rng([self.recipe.seed, step, self.device.rank, _AUGMENTATION_STREAM])
            views = replace(
                views, views=jitter_views(views.views, self._jitter, self.recipe.views.flip is True, rng)
            )
        return views.render_pixels(self._student_input)

    def load_batch(self, step: int, indices: np.ndarray, numbers: np.ndarray) -> Batch:
        views, signals = self.data.get_views(indices, numbers), {}
        if self.crops or self._policy:
            self.device.set_seed(self.recipe.seed, step, _AUGMENTATION_STREAM)
            if self.crops:
                shared, small = self._render_method_crops(indices, numbers, self.crops)
            else:
                shared, small = views.render_pixels(self._shared_input, self._policy), []
            images = [resize_pixels(shared, self._student_input.size), *small]
            if self.run_teacher:
                signals = self.run_teacher(resize_pixels(shared, self._teacher_input.size))
        else:
            images = [self._render_student_views(views, step)]
            if self._table:
                signals = self._table.read_signals(numbers * self.sampler.image_count + indices)
            elif self.run_teacher:
                signals = self.run_teacher(views.render_pixels(self._teacher_input))
        signals = self.teacher.convert_signals(signals) if self.teacher else {}
        targets = self.task.create_targets(_TargetSource(self.data, views, self._student_input.size), signals)
        return Batch(images, signals, targets)

    def iterate_batches(self, start_step: int) -> Iterator[Batch]:
        own_part = self.device.get_rank_slice(self.sampler.batch_size)
        for step, (indices, numbers) in enumerate(self.sampler.iterate_batches(start_step), start_step):
            yield self.load_batch(step, indices[own_part], numbers[own_part])


class _TargetSource:
    """The `TargetSource` of one batch."""

    def __init__(self, data: TrainingData, views: ViewBatch, size: ImageSize) -> None:
        self.data, self.views, self.size = data, views, size

    def get_label_weights(self) -> Tensor:
        device, fractions = self.data.store.device, self.views.partner_fractions
        columns = device.send(torch.from_numpy(self.data.labels[self.views.image_indices] + 1))
        weights = device.send(torch.from_numpy(np.stack([1 - fractions, fractions], 1)))
        rows = weights.new_zeros(len(weights), len(self.data.dataset.classes) + 1)  # column 0: no label
        return rows.scatter_add_(1, columns, weights)[:, 1:].contiguous()

    def render_masks(self) -> Tensor:
        return self.views.render_masks(self.size)
