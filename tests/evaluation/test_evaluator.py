from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import numpy as np
import pytest

from kdtool.data.preprocess import Preprocess
from kdtool.data.samples import Sample
from kdtool.evaluation.evaluator import evaluate_dataset
from kdtool.models.metadata import ModelMetadata
from kdtool.utils.errors import InputError
from tests.support import load_test_dataset


class MeanColorPredictor:
    """Outputs the mean blue, green and red, which is the order of the classes."""

    def __init__(self, output="logits", factor=1.0):
        self.metadata = ModelMetadata(preprocess=Preprocess(height=8, width=8), output=output)
        self.factor, self.batch_sizes = factor, []

    def __call__(self, crops):
        self.batch_sizes.append(len(crops))
        return self.factor * crops.mean((1, 2), dtype=np.float32)[:, ::-1]


class ThreadDevice:
    """One rank of a process group whose ranks are threads."""

    def __init__(self, rank, values, barrier):
        self.rank, self.values, self.barrier = rank, values, barrier

    def get_rank_slice(self, count):
        return slice(count * self.rank // len(self.values), count * (self.rank + 1) // len(self.values))

    def get_inference_batch_size(self, area):
        return 2

    def gather(self, value):
        self.values[self.rank] = value
        self.barrier.wait()
        gathered = list(self.values)
        self.barrier.wait()
        return gathered


@pytest.mark.parametrize("output", ["logits", "embedding"])
@pytest.mark.parametrize("image_count", [2, 11])
def test_each_image_is_scored_once_across_ranks(data, output, image_count):
    dataset = load_test_dataset(data)
    dataset = replace(dataset, val=dataset.val[:image_count])
    values, barrier = [None] * 3, Barrier(3, timeout=60)
    predictors = [MeanColorPredictor(output) for _ in values]

    def evaluate_rank(rank):
        return evaluate_dataset(
            predictors[rank], dataset, ThreadDevice(rank, values, barrier), monitoring=True
        )

    with ThreadPoolExecutor(3) as pool:
        metrics = list(pool.map(evaluate_rank, range(3)))
    for metric in metrics:
        assert (
            metric.predictions.tolist() == metric.targets.tolist() == dataset.get_label_indices(dataset.val)
        )
    batch_sizes = [size for predictor in predictors for size in predictor.batch_sizes]
    assert sum(batch_sizes) == image_count + (len(dataset.train) if output == "embedding" else 0)
    assert max(batch_sizes) <= 2


def test_crop_cache_is_reused_only_for_the_same_geometry(data, monkeypatch):
    dataset, predictor, crop_cache = load_test_dataset(data), MeanColorPredictor(), {}
    evaluate_dataset(predictor, dataset, crop_cache=crop_cache)
    predictor.metadata = ModelMetadata(preprocess=Preprocess(height=16, width=16))
    evaluate_dataset(predictor, dataset, crop_cache=crop_cache)
    assert sorted(len(crop) for crop in crop_cache.values()) == [8] * 12 + [16] * 12
    monkeypatch.delattr(Sample, "load_image")
    assert evaluate_dataset(predictor, dataset, crop_cache=crop_cache).accuracy == 100


def test_non_finite_outputs_are_an_error_unless_monitoring(data):
    dataset, predictor = load_test_dataset(data), MeanColorPredictor(factor=np.nan)
    with pytest.raises(InputError, match="not finite"):
        evaluate_dataset(predictor, dataset)
    assert evaluate_dataset(predictor, dataset, monitoring=True).accuracy == pytest.approx(100 / 3)
