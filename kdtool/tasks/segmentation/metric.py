"""Mean IoU and pixel accuracy, from per-image pixel counts."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np
from PIL import Image

from kdtool.tasks.metrics import Z_95, Metric

BOOTSTRAP_RESAMPLES = 500
MAX_REPORTED_MASKS = 6


def count_pixels(prediction: np.ndarray, target: np.ndarray, class_count: int) -> np.ndarray:
    """Return one image's row of `SegmentationMetric.counts`. Targets from `class_count` up are ignored."""
    is_labelled = target < class_count
    prediction, target = prediction[is_labelled], target[is_labelled]
    pixel_sets = target[prediction == target], target, prediction
    return np.stack([np.bincount(pixels, minlength=class_count) for pixels in pixel_sets])


@dataclass(frozen=True)
class SegmentationMetric(Metric):
    counts: np.ndarray  # (images, 3, classes): the correct, target and predicted pixels

    def _compute_iou(self) -> dict[int, float]:
        """Return the IoU over all images by class index, for classes with target or predicted pixels."""
        correct, target, predicted = self.counts.sum(0)
        union = target + predicted - correct
        return {index: float(100 * correct[index] / union[index]) for index in union.nonzero()[0]}

    @property
    def accuracy(self) -> float:
        return fmean(self._compute_iou().values() or [0.0])

    def compute_class_scores(self, class_names: list[str]) -> dict[str, float]:
        return {class_names[index]: iou for index, iou in self._compute_iou().items()}

    def compute_secondary_scores(self) -> dict[str, float]:
        correct, target, _ = self.counts.sum((0, 2))
        return {"pixel_accuracy": float(100 * correct / max(1, target))}

    def compare_with(self, other: Self) -> tuple[float, float]:
        """The margin is from a paired bootstrap over the images."""
        rng, image_count = np.random.default_rng(0), len(self.counts)
        resamples = (rng.integers(image_count, size=image_count) for _ in range(BOOTSTRAP_RESAMPLES))
        differences = [self.select(rows).accuracy - other.select(rows).accuracy for rows in resamples]
        return self.accuracy - other.accuracy, Z_95 * float(np.std(differences))

    def select_errors(self, class_names: list[str], reference: Self | None) -> dict[int, str]:
        """Select the images with the lowest pixel accuracy."""
        correct, target, _ = self.counts.sum(2).T
        accuracies = np.where(target, 100 * correct / np.maximum(target, 1), 100)
        indices = accuracies.argsort(stable=True)[:MAX_REPORTED_MASKS].tolist()
        return {index: f"{accuracies[index]:.0f}% pixel accuracy" for index in indices}


def predict_mask(logits: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resize `logits` (classes, h, w) bilinearly to `size` (width, height), and return each pixel's argmax."""
    width, height = size
    max_logits, mask = np.full((height, width), -np.inf, np.float32), np.zeros((height, width), np.uint8)
    # One class at a time, because all classes at the size of a photo may exceed the memory.
    for index, plane in enumerate(logits):
        resized = np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))
        mask[resized > max_logits] = index
        np.maximum(max_logits, resized, out=max_logits)
    return mask


def compute_segmentation_metric(
    logits: Iterable[np.ndarray], targets: Iterable[np.ndarray], class_count: int
) -> SegmentationMetric:
    """Compare each image's `logits` with its target mask, at the size of the mask."""
    counts = [
        count_pixels(predict_mask(image_logits, target.shape[::-1]), target, class_count)
        for image_logits, target in zip(logits, targets, strict=True)
    ]
    return SegmentationMetric(np.stack(counts))
