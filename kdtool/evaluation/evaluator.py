"""The evaluation loop: score a PyTorch or ONNX model on labelled images."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import batched
from typing import TYPE_CHECKING, Protocol

import numpy as np

from kdtool.data.dataset import Dataset
from kdtool.data.preprocess import Preprocess
from kdtool.data.samples import Sample, load_crops
from kdtool.models.metadata import ModelMetadata
from kdtool.tasks import get_model_task, get_task
from kdtool.tasks.metrics import Metric
from kdtool.utils.console import logger, track_progress
from kdtool.utils.errors import InputError

if TYPE_CHECKING:
    from kdtool.hardware.device import Device

MAX_BATCH_SIZE = 16
MAX_BATCH_PIXELS = 2**21  # bounds the activations of large inputs

CropCache = dict[tuple[str, bytes], np.ndarray]  # by serialized geometry and image digest


class Predictor(Protocol):
    """Maps uint8 crops (B, H, W, 3) to float32 outputs (B, channels, ...), normalizing as `metadata` says."""

    metadata: ModelMetadata

    def __call__(self, crops: np.ndarray) -> np.ndarray: ...


def _load_cached_crops(samples: Sequence[Sample], preprocess: Preprocess, cache: CropCache) -> np.ndarray:
    key = preprocess.remove_normalization().model_dump_json(exclude={"channel_order"})
    if missing := [sample for sample in samples if (key, sample.digest) not in cache]:
        crops = load_crops(missing, preprocess)
        cache.update({(key, sample.digest): crop for sample, crop in zip(missing, crops, strict=True)})
    return np.stack([cache[key, sample.digest] for sample in samples])


def iterate_batches(
    predictor: Predictor,
    samples: Sequence[Sample],
    *,
    batch_size: int | None = None,
    crop_cache: CropCache | None = None,
    check_finite: bool = True,
    show_progress: bool = True,
) -> Iterator[tuple[np.ndarray, Sequence[Sample]]]:
    """Yield (outputs, samples) for each batch. Without `check_finite`, non-finite outputs become 0."""
    preprocess = predictor.metadata.preprocess
    batch_size = batch_size or max(1, min(MAX_BATCH_SIZE, MAX_BATCH_PIXELS // preprocess.size.area))
    progress = track_progress("Evaluating", len(samples)) if show_progress else nullcontext(lambda _: None)
    with progress as advance:
        for batch in batched(samples, batch_size):
            outputs = predictor(
                _load_cached_crops(batch, preprocess, {} if crop_cache is None else crop_cache)
            )
            if not np.isfinite(outputs).all():
                if check_finite:
                    raise InputError(
                        f"The model's outputs are not finite in the batch that starts at '{batch[0].path}'. "
                        "Check its weights and its preprocessing."
                    )
                outputs = np.nan_to_num(outputs, nan=0, posinf=0, neginf=0)
            yield outputs, batch
            advance(len(batch))


@dataclass(frozen=True)
class _ShardedInference:
    """Runs a predictor on this process's slice of the samples, and gathers the results of all processes."""

    predictor: Predictor
    device: "Device | None" = None
    crop_cache: CropCache | None = None
    monitoring: bool = False

    def map_batches[T](
        self, function: Callable[[np.ndarray, Sequence[Sample]], T], samples: Sequence[Sample]
    ) -> list[T]:
        device, area = self.device, self.predictor.metadata.preprocess.size.area
        batches = iterate_batches(
            self.predictor,
            samples[device.get_rank_slice(len(samples))] if device else samples,
            batch_size=device.get_inference_batch_size(area) if device else None,
            crop_cache=self.crop_cache,
            check_finite=not self.monitoring,
            show_progress=not self.monitoring,
        )
        results = [function(outputs, batch) for outputs, batch in batches]
        return [result for shard in device.gather(results) for result in shard] if device else results

    def compute_outputs(self, samples: Sequence[Sample]) -> np.ndarray:
        return np.concatenate(self.map_batches(lambda outputs, _: outputs, samples))


def evaluate_dataset(
    predictor: Predictor,
    dataset: Dataset,
    device: "Device | None" = None,
    crop_cache: CropCache | None = None,
    *,
    monitoring: bool = False,
) -> Metric:
    """Score `predictor` on `dataset.val`. Its outputs must be in the order of `dataset.classes`.

    `predictor.metadata` determines the task: an embedding model is scored by k-NN over `dataset.train`.
    With a `device`, every process must call this function, and each gets the metric of all images.
    `crop_cache` keeps the preprocessed images between calls. `monitoring`, for periodic validation during
    training, disables the progress bar and replaces non-finite outputs by 0 instead of raising InputError.
    """
    task = get_model_task(predictor.metadata)
    inference = _ShardedInference(predictor, device, crop_cache, monitoring)
    classify = task.create_classifier(dataset, inference.compute_outputs)
    parts = inference.map_batches(
        lambda outputs, batch: task.compute_metric(classify(outputs), batch, dataset.classes), dataset.val
    )
    return Metric.concatenate(parts)


def evaluate_linear_probe(predictor: Predictor, dataset: Dataset) -> Metric:
    """Fit a linear classifier on the embeddings of `dataset.train`, and score it on `dataset.val`."""
    import torch

    from kdtool.evaluation.linear_probe import fit_linear_probe

    inference = _ShardedInference(predictor)
    train, val = (
        torch.from_numpy(inference.compute_outputs(split)) for split in (dataset.train, dataset.val)
    )
    labels = torch.tensor(dataset.get_label_indices(dataset.train))
    head, _ = fit_linear_probe(train, labels, len(dataset.classes))
    return get_task(dataset.task).compute_metric(head(val).numpy(), dataset.val, dataset.classes)


def resolve_class_names(metadata: ModelMetadata, samples: Sequence[Sample]) -> list[str]:
    """Return `Task.match_class_names`, and log a warning if labels are matched by index."""
    task = get_model_task(metadata)
    class_names = task.match_class_names(metadata, samples)
    if task.matches_by_index(metadata, samples):
        logger.warning("The labels are numbers, and were read as indices of the model's outputs.")
    return class_names


def evaluate_predictor(predictor: Predictor, samples: Sequence[Sample]) -> Metric:
    """Score `predictor` on `samples`, whose labels are matched to its classes by name."""
    class_names = get_model_task(predictor.metadata).match_class_names(predictor.metadata, samples)
    return evaluate_dataset(predictor, Dataset(class_names, [], list(samples)))
