"""The weighted k-NN classifier of DINO."""

import numpy as np

from kdtool.tasks.metrics import normalize_rows

NEIGHBOR_COUNT = 20
KNN_TEMPERATURE = 0.07


def compute_knn_votes(
    bank: np.ndarray, labels: np.ndarray, queries: np.ndarray, is_normalized: bool = False
) -> np.ndarray:
    """Return each class's fraction of each query's vote, by DINO's weighted k-NN over `bank`."""
    bank, k = bank if is_normalized else normalize_rows(bank), min(NEIGHBOR_COUNT, len(bank))
    votes = np.zeros((len(queries), labels.max() + 1))
    chunk_size = max(1, 2**24 // len(bank))
    for start in range(0, len(queries), chunk_size):
        similarities = normalize_rows(queries[start : start + chunk_size]) @ bank.T
        nearest = np.argpartition(similarities, -k)[:, -k:]
        weights = np.exp(np.take_along_axis(similarities, nearest, 1) / KNN_TEMPERATURE)
        np.add.at(votes, (start + np.arange(len(similarities))[:, None], labels[nearest]), weights)
    return votes / votes.sum(1, keepdims=True)
