"""The interface of a metric, and the NumPy functions that tasks share. Scores are in percent."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

Z_95 = 1.96  # the two-sided 95% quantile of the normal distribution


def compute_percentage(flags: np.ndarray) -> float:
    return 100 * int(np.sum(flags)) / len(flags)


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class Metric(ABC):
    """The results of a model on a sequence of images. Each field is an array with one row per image."""

    @staticmethod
    def concatenate[M: "Metric"](parts: Sequence[M]) -> M:
        """Join the metrics of consecutive batches."""
        columns = zip(*(part._get_arrays() for part in parts), strict=True)
        return type(parts[0])(*map(np.concatenate, columns))

    def select(self, indices: slice | np.ndarray) -> Self:
        """Return the metric of the images at `indices`."""
        return type(self)(*(array[indices] for array in self._get_arrays()))

    def _get_arrays(self) -> list[np.ndarray]:
        return [getattr(self, column.name) for column in fields(self)]

    @property
    @abstractmethod
    def accuracy(self) -> float:
        """The main score, which `Task.metric_name` names."""

    @abstractmethod
    def compute_class_scores(self, class_names: list[str]) -> dict[str, float]:
        """Return the score of each class for which it is defined."""

    def compute_secondary_scores(self) -> dict[str, float]:
        """Return further scores, keyed by their fields in `Evaluation`."""
        return {}

    @abstractmethod
    def compare_with(self, other: Self) -> tuple[float, float]:
        """Return `self.accuracy - other.accuracy` on the same images, and its paired 95% margin."""

    def is_at_chance(self) -> bool:
        """Whether there are enough images to conclude that the predictions are independent of the labels."""
        return False

    def list_predictions(self, class_names: list[str]) -> list[tuple[str, float]]:
        """Return each image's (class name, confidence). Only for tasks with the "predictions" artifact."""
        raise NotImplementedError

    def count_confusions(self) -> Counter[tuple[int, int]]:
        """Count the misclassified images by (target index, predicted index)."""
        return Counter()

    def count_exclusive_errors(self, reference: Self) -> int | None:
        """Count the images that only `reference` predicts correctly. None if correctness is not per image."""
        return None

    @abstractmethod
    def select_errors(self, class_names: list[str], reference: Self | None) -> dict[int, str]:
        """Return a caption by image index for the errors that a report shows."""
