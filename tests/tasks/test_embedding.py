import numpy as np

from kdtool.tasks.embedding.knn import compute_knn_votes


def test_knn_votes_weight_the_twenty_nearest_neighbors():
    rng = np.random.default_rng(0)
    bank, labels, query = rng.normal(size=(30, 4)), np.arange(30) % 3, rng.normal(size=4)
    similarities = [row @ query / np.linalg.norm(row) / np.linalg.norm(query) for row in bank]
    votes = np.zeros(3)
    for similarity, label in sorted(zip(similarities, labels, strict=True))[-20:]:
        votes[label] += np.exp(similarity / 0.07)
    np.testing.assert_allclose(compute_knn_votes(bank, labels, query[None])[0], votes / votes.sum())
