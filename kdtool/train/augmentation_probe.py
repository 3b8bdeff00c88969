"""Test on the training images whether a flip or a crop destroys the label, before the run uses either.

An augmentation counts as harmless only on evidence. A probe that cannot separate the classes gives none.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F

from kdtool.config import AugmentConfig, ResizeMode, ViewsConfig
from kdtool.data.samples import Sample, select_stratified_subset
from kdtool.data.views import CENTER, ViewGenerator
from kdtool.hardware.device import Device
from kdtool.models.network import Network
from kdtool.train.image_store import ImageStore, select_store_side
from kdtool.train.ridge_probe import compute_embeddings, compute_loo_scores
from kdtool.train.view_batch import ViewBatch

MIN_IMAGES, MAX_IMAGES, IMAGES_PER_CLASS, MAX_CLASSES = 400, 1000, 10, 200
PENALTY = 0.3
EXPORTED_CROP = 0.875
# A label that can lie anywhere in the frame is in this crop at most 25% of the time, which caps the AUC at 0.63.
TIGHT_CROP = 0.5
MIN_MEAN_AUC, MIN_PAIR_AUC = 0.8, 0.72
MIN_PAIR_IMAGES = 25  # for each class; with fewer, one pair's AUC is mostly noise
MIN_CLASS_DROP, MIN_OVERALL_DROP = 0.15, 0.05
SIGNIFICANCE = 0.05


def separates_classes(scores: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether `scores` (N, classes) rank the images of every two classes well, by pairwise AUC."""
    counts, membership = np.bincount(labels), np.eye(scores.shape[1])[labels]
    wins = np.empty(
        (len(counts), len(counts))
    )  # pairs of a row's image and a column's image that are in order
    for label in range(len(counts)):
        margins = scores[:, [label]] - scores  # of this class over each other class
        other_margins = margins[np.arange(len(labels)), labels]
        wins[label] = (margins[labels == label][:, labels] > other_margins).sum(0) @ membership
    rows, columns = np.triu_indices(len(counts), 1)
    aucs = wins[rows, columns] / (counts[rows] * counts[columns])
    is_populated = np.minimum(counts[rows], counts[columns]) >= MIN_PAIR_IMAGES
    return bool(aucs.mean() >= MIN_MEAN_AUC and (aucs[is_populated] >= MIN_PAIR_AUC).all())


def _is_significant_drop(before: np.ndarray, after: np.ndarray, min_drop: float, significance: float) -> bool:
    """Apply the one-sided exact McNemar test to the correctness of paired predictions."""
    lost, gained = int((before & ~after).sum()), int((~before & after).sum())
    p_value = sum(math.comb(lost + gained, count) for count in range(gained + 1)) / 2 ** (lost + gained)
    return lost - gained >= min_drop * len(before) and p_value < significance


def loses_recall(reference_scores: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether `scores` are significantly worse than `reference_scores`, overall or for any class."""
    before, after, class_count = (
        reference_scores.argmax(1) == labels,
        scores.argmax(1) == labels,
        scores.shape[1],
    )
    return _is_significant_drop(before, after, MIN_OVERALL_DROP, SIGNIFICANCE) or any(
        _is_significant_drop(
            before[labels == label], after[labels == label], MIN_CLASS_DROP, SIGNIFICANCE / class_count
        )
        for label in range(class_count)
    )


class AugmentationProbe:
    """A leave-one-out linear probe on a frozen network's embeddings. Nothing is computed until it is asked."""

    def __init__(self, network: Network, samples: Sequence[Sample], device: Device) -> None:
        self.network, self.device = network, device
        counts = Counter(sample.label for sample in samples)
        # Leave-one-out needs a second image of the class.
        self._indices = {
            label: index for index, (label, count) in enumerate(counts.most_common(MAX_CLASSES)) if count > 1
        }
        image_count = min(max(MIN_IMAGES, IMAGES_PER_CLASS * len(self._indices)), MAX_IMAGES)
        self.samples = select_stratified_subset(
            [sample for sample in samples if sample.label in self._indices], image_count
        )
        self.labels = np.array([self._indices[sample.label] for sample in self.samples])

    @cached_property
    def _store(self) -> ImageStore:
        store = ImageStore(self.samples, select_store_side(max(self.network.size)), self.device)
        store.decode_images()
        return store

    def _embed_views(
        self, resize: ResizeMode, center_fraction: float = 1.0, flip: bool = False
    ) -> torch.Tensor:
        config, indices = ViewsConfig(centre=center_fraction, min_area=1.0), np.arange(len(self.samples))
        generator = ViewGenerator(self.samples, config, AugmentConfig(), resize, self.network.size)
        views = generator.generate_views(indices, np.full_like(indices, CENTER))
        views["crop"]["flip"] = flip
        return compute_embeddings(self.network, ViewBatch(self._store, views))

    def _compute_scores(self, embeddings: torch.Tensor, queries: torch.Tensor | None = None) -> np.ndarray:
        return compute_loo_scores(embeddings, F.one_hot(torch.from_numpy(self.labels)), [PENALTY], queries)[
            0
        ].numpy()

    @cached_property
    def _frame_embeddings(self) -> torch.Tensor:
        return self._embed_views("squash")

    def _is_harmless(self, scores: np.ndarray, evidence_scores: np.ndarray) -> bool:
        frame_scores = self._compute_scores(self._frame_embeddings)
        return separates_classes(evidence_scores, self.labels) and not loses_recall(
            frame_scores, scores, self.labels
        )

    def is_flip_harmless(self) -> bool:
        """Fit on the frames as they are, and predict their mirror images."""
        if len(self._indices) < 2:
            return False
        scores = self._compute_scores(self._frame_embeddings, self._embed_views("squash", flip=True))
        return self._is_harmless(scores, scores)

    def is_crop_harmless(self) -> bool:
        """The exported crop must lose no recall, and a much tighter crop must still separate the classes."""
        if len(self._indices) < 2:
            return False
        scores = [
            self._compute_scores(self._embed_views("crop", fraction))
            for fraction in (EXPORTED_CROP, TIGHT_CROP)
        ]
        return self._is_harmless(*scores)
