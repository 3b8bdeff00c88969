"""Top-1 accuracy, per-class recall and the paired comparison of two classifiers."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np

from kdtool.data.class_names import get_natural_sort_key
from kdtool.tasks.metrics import Z_95, Metric, compute_percentage

MAX_REPORTED_ERRORS = 24
MIN_CHANCE_TEST_IMAGES = 64


def compute_paired_difference(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Return the accuracy difference of two boolean arrays over the same images, and its 95% margin.

    Adds 0.5 to each cell of the contingency table (Agresti and Min, 2005), so that the margin is positive
    when two models agree on a small sample.
    """
    count = len(first) + 2
    first_only, second_only = int(np.sum(first & ~second)) + 0.5, int(np.sum(~first & second)) + 0.5
    standard_error = math.sqrt(first_only + second_only - (first_only - second_only) ** 2 / count) / count
    return compute_percentage(first) - compute_percentage(second), 100 * Z_95 * standard_error


@dataclass(frozen=True)
class ClassificationMetric(Metric):
    predictions: np.ndarray  # class indices
    targets: np.ndarray
    confidences: np.ndarray  # the probability of the prediction

    @property
    def is_correct(self) -> np.ndarray:
        return self.predictions == self.targets

    @property
    def accuracy(self) -> float:
        return compute_percentage(self.is_correct)

    def compute_class_scores(self, class_names: list[str]) -> dict[str, float]:
        """Return the recall of each class that has images, in natural sort order."""
        correct, support = np.bincount(self.targets, self.is_correct), np.bincount(self.targets)
        indices = sorted(support.nonzero()[0], key=lambda index: get_natural_sort_key(class_names[index]))
        return {class_names[index]: float(100 * correct[index] / support[index]) for index in indices}

    def compare_with(self, other: Self) -> tuple[float, float]:
        return compute_paired_difference(self.is_correct, other.is_correct)

    def is_at_chance(self) -> bool:
        """Compare the accuracy with its expected value for shuffled predictions."""
        count, class_count = len(self.targets), max(self.predictions.max(), self.targets.max()) + 1
        predicted, support = (
            np.bincount(row, minlength=class_count) for row in (self.predictions, self.targets)
        )
        chance = float(predicted @ support) / count**2
        margin = Z_95 * math.sqrt(chance * (1 - chance) / count)
        # With one class, or one dominant class, a perfect model is within the margin too.
        is_conclusive = count >= MIN_CHANCE_TEST_IMAGES and chance + 3 * margin < 1
        return is_conclusive and self.accuracy / 100 <= chance + margin

    def list_predictions(self, class_names: list[str]) -> list[tuple[str, float]]:
        names = (class_names[index] for index in self.predictions)
        return list(zip(names, self.confidences.tolist(), strict=True))

    def count_confusions(self) -> Counter[tuple[int, int]]:
        is_error = ~self.is_correct
        return Counter(zip(self.targets[is_error].tolist(), self.predictions[is_error].tolist(), strict=True))

    def count_exclusive_errors(self, reference: Self) -> int:
        return int(np.sum(~self.is_correct & reference.is_correct))

    def select_errors(self, class_names: list[str], reference: Self | None) -> dict[int, str]:
        """Select misclassified images; with a `reference`, only those that it predicts correctly."""
        is_error = ~self.is_correct & (reference.is_correct if reference else True)
        return {
            index: f"{class_names[self.targets[index]]}, predicted as {class_names[self.predictions[index]]}"
            for index in is_error.nonzero()[0][:MAX_REPORTED_ERRORS].tolist()
        }
