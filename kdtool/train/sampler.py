"""Which view of which image each step trains on. It follows from the settings, so a run resumes at any step."""

import math
from collections.abc import Iterator

import numpy as np

from kdtool.config import Recipe


class BatchSampler:
    def __init__(self, image_count: int, recipe: Recipe) -> None:
        train = recipe.train
        self.image_count, self.seed, self.repeats = image_count, recipe.seed, train.repeats
        self.batch_size = min(int(train.batch_size), image_count)
        self.steps_per_pass = math.ceil(image_count / self.batch_size)
        self.passes_per_epoch = max(1, math.ceil(train.min_steps / (train.epochs * self.steps_per_pass)))
        self.steps_per_epoch = self.passes_per_epoch * self.steps_per_pass
        self.step_count = train.epochs * self.steps_per_epoch
        self.pass_count = train.epochs * self.passes_per_epoch
        # Views of each image that training cycles through; 0 if every view is new.
        self.view_count = min(recipe.views.count or 0, self.pass_count * self.repeats)

    def list_repeated_views(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the image indices and view numbers of all repeated views, ordered by view number."""
        numbers, indices = np.divmod(np.arange(self.view_count * self.image_count), self.image_count)
        return indices, numbers

    def iterate_batches(self, start_step: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the image indices and view numbers of each step."""
        first_pass, skipped_steps = divmod(start_step, self.steps_per_pass)
        shape = self.steps_per_pass, self.batch_size
        for pass_index in range(first_pass, self.pass_count):
            permutation = np.random.default_rng([self.seed, pass_index]).permutation(self.image_count)
            # The last batch is filled up from the first, so that every batch has the same shape.
            indices = np.resize(permutation.repeat(self.repeats), shape)
            visits = pass_index * self.repeats + np.arange(indices.size).reshape(shape) % self.repeats
            if self.view_count:
                numbers = (visits + indices) % self.view_count
            else:
                numbers = 1 + visits + self.seed * self.pass_count * self.repeats
            yield from zip(indices[skipped_steps:], numbers[skipped_steps:], strict=True)
            skipped_steps = 0
