"""Embedding models: features (B, width), scored by a k-NN classifier over the training images."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from kdtool.data.dataset import Dataset
from kdtool.data.samples import Sample
from kdtool.tasks.base import Classifier
from kdtool.tasks.classification import ClassificationTask
from kdtool.tasks.embedding.knn import KNN_TEMPERATURE, compute_knn_votes
from kdtool.tasks.metrics import normalize_rows


class EmbeddingTask(ClassificationTask):
    name = "embedding"
    metric_name = "k-NN"
    pipeline_tag = "image-feature-extraction"
    classifier_name = "knn"

    def create_classifier(
        self, dataset: Dataset, compute_outputs: Callable[[Sequence[Sample]], np.ndarray]
    ) -> Classifier:
        bank = normalize_rows(compute_outputs(dataset.train))
        return partial(
            compute_knn_votes, bank, np.array(dataset.get_label_indices(dataset.train)), is_normalized=True
        )

    def compute_agreement_logits(self, outputs: np.ndarray, reference_outputs: np.ndarray) -> np.ndarray:
        """The prediction of an embedding model is its nearest neighbor among the other images."""
        similarities = normalize_rows(outputs[..., 0]) @ normalize_rows(reference_outputs[..., 0]).T
        np.fill_diagonal(similarities, -1)
        return similarities[..., None] / KNN_TEMPERATURE
