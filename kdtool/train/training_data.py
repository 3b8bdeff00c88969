"""A data set with its image store and view generator: the inputs that every phase of a run shares."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from kdtool.config import Recipe, ResizeMode
from kdtool.data.dataset import Dataset
from kdtool.data.image_size import ImageSize
from kdtool.data.samples import Sample
from kdtool.data.views import CENTER, Crop, ViewGenerator
from kdtool.train.image_store import ImageStore
from kdtool.train.view_batch import ViewBatch


class TrainingData:
    def __init__(
        self, dataset: Dataset, store: ImageStore, recipe: Recipe, resize: ResizeMode, input_size: ImageSize
    ) -> None:
        """`store` starts with `dataset.train`, followed by `dataset.unlabelled`."""
        self.dataset, self.store, self.resize = dataset, store, resize
        self.samples = dataset.train + dataset.unlabelled
        self._generator = ViewGenerator(self.samples, recipe.views, recipe.augment, resize, input_size)

    @cached_property
    def labels(self) -> np.ndarray:
        """Each image's class index, or -1 if it is unlabelled."""
        return np.array(self.dataset.get_label_indices(self.samples))

    @cached_property
    def _indices(self) -> dict[int, int]:
        return {id(sample): index for index, sample in enumerate(self.samples)}

    def get_views(self, indices: np.ndarray, numbers: np.ndarray, crop: Crop | None = None) -> ViewBatch:
        return ViewBatch(self.store, self._generator.generate_views(indices, numbers, crop))

    def get_center_views(self, samples: Sequence[Sample]) -> ViewBatch:
        indices = np.array([self._indices[id(sample)] for sample in samples])
        return self.get_views(indices, np.full_like(indices, CENTER))
