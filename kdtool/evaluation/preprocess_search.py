"""Find the preprocessing of a model that does not state it, by scoring the usual conventions on labelled images."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kdtool.data.dataset import Dataset
from kdtool.data.preprocess import NORMALIZATION_KEYS, Preprocess
from kdtool.data.samples import Sample, select_stratified_subset
from kdtool.evaluation.evaluator import CropCache, Predictor, evaluate_dataset
from kdtool.tasks import get_model_task
from kdtool.tasks.metrics import Metric

MAX_SEARCH_IMAGES = 192
SCREENING_IMAGES = 32  # every candidate is scored on these
FINALIST_COUNT = 3  # the best of them are scored on all images
MIN_GAIN_POINTS = 3.0
MARGIN_FACTOR = 1.3  # widens the 95% margin to 99%, because the best of several candidates is tested

GEOMETRY_KEYS = frozenset({"crop_mode", "crop_pct"})
_ZEROS, _HALVES, _ONES = (0.0, 0.0, 0.0), (0.5, 0.5, 0.5), (1.0, 1.0, 1.0)
_RANGES: list[dict[str, Any]] = [
    Preprocess().model_dump(include=set(NORMALIZATION_KEYS)),  # ImageNet's mean and std
    {"scale": 255.0, "mean": _ZEROS, "std": _ONES},  # 0 to 1
    {"scale": 255.0, "mean": _HALVES, "std": _HALVES},  # -1 to 1
    {"scale": 1.0, "mean": _ZEROS, "std": _ONES},  # 0 to 255
]
# In order of preference, which breaks ties. The empty range keeps the model's current one.
NORMALIZATIONS = [
    *({**pixel_range, "channel_order": "RGB"} for pixel_range in _RANGES),
    {"scale": 1.0, "mean": (103.939, 116.779, 123.68), "std": _ONES, "channel_order": "BGR"},  # Caffe
    {"scale": 1.0, "mean": (123.68, 116.779, 103.939), "std": _ONES, "channel_order": "RGB"},
    *({**pixel_range, "channel_order": "BGR"} for pixel_range in ({}, *_RANGES)),
]
GEOMETRIES: list[dict[str, Any]] = [
    {"crop_mode": "center", "crop_pct": 0.875},
    {"crop_mode": "center", "crop_pct": 1.0},
    {"crop_mode": "squash", "crop_pct": 1.0},
]


@dataclass(frozen=True)
class PreprocessSearchResult:
    preprocess: Preprocess
    metric: Metric  # with `preprocess`
    initial_preprocess: Preprocess
    initial_metric: Metric
    image_count: int

    def format_change(self) -> str | None:
        """Return the changed keys in the syntax of --preprocess, with both scores; None if nothing changed."""
        keys = [key for key, value in self.preprocess if value != getattr(self.initial_preprocess, key)]
        if not keys:
            return None
        return (
            f"{format_preprocess(self.preprocess, keys)} scores {self.metric.accuracy:.1f}%, "
            f"and the assumed preprocessing {self.initial_metric.accuracy:.1f}%"
        )


def format_preprocess(preprocess: Preprocess, keys: Collection[str]) -> str:
    """Return the values of `keys` in the syntax of --preprocess."""
    values = preprocess.model_dump(mode="json", include=set(keys))
    return " ".join(f"{key}={value}".replace(" ", "") for key, value in values.items())


def _set_preprocess(predictor: Predictor, preprocess: Preprocess) -> None:
    predictor.metadata = predictor.metadata.model_copy(update={"preprocess": preprocess})


def _list_candidates(
    current: Preprocess, updates: Sequence[Mapping[str, Any]], fixed_keys: Collection[str]
) -> list[Preprocess]:
    candidates = dict.fromkeys(current.model_copy(update=update) for update in updates)
    return [
        candidate
        for candidate in candidates
        if candidate != current
        and all(getattr(candidate, key) == getattr(current, key) for key in fixed_keys)
    ]


def search_preprocess(
    predictor: Predictor,
    samples: Sequence[Sample],
    class_names: list[str],
    *,
    fixed_keys: Collection[str] = (),
    reference_samples: Sequence[Sample] = (),
) -> PreprocessSearchResult:
    """Set `predictor.metadata.preprocess` to another convention if that scores significantly better.

    `samples` should be training images; at most `MAX_SEARCH_IMAGES` are used. `class_names` names the
    outputs, in order, as the labels spell them. The `Preprocess` fields in `fixed_keys` are not changed.
    An embedding model is scored by k-NN over `reference_samples`. Normalization is searched before geometry.
    """
    dataset = Dataset(
        class_names,
        train=select_stratified_subset(reference_samples, MAX_SEARCH_IMAGES),
        val=select_stratified_subset(samples, MAX_SEARCH_IMAGES),
    )
    screening_dataset = replace(dataset, val=dataset.val[:SCREENING_IMAGES])
    fixed_keys = {*fixed_keys, *get_model_task(predictor.metadata).required_preprocess}
    crop_cache: CropCache = {}

    def evaluate_candidate(candidate: Preprocess, images: Dataset) -> Metric:
        _set_preprocess(predictor, candidate)
        return evaluate_dataset(predictor, images, crop_cache=crop_cache, monitoring=True)

    best = initial = predictor.metadata.preprocess
    best_metric = initial_metric = evaluate_candidate(initial, dataset)
    for updates in (NORMALIZATIONS, GEOMETRIES):
        if best_metric.accuracy > 100 - MIN_GAIN_POINTS:
            break
        candidates = _list_candidates(best, updates, fixed_keys)
        if len(dataset.val) > SCREENING_IMAGES:
            threshold = best_metric.select(slice(SCREENING_IMAGES)).accuracy
            scores = {item: evaluate_candidate(item, screening_dataset).accuracy for item in candidates}
            ranking = sorted(candidates, key=lambda item: -scores[item])[:FINALIST_COUNT]
            candidates = [item for item in candidates if item in ranking and scores[item] >= threshold]
        if metrics := {item: evaluate_candidate(item, dataset) for item in candidates}:
            winner = max(metrics, key=lambda item: metrics[item].accuracy)
            gain, margin = metrics[winner].compare_with(best_metric)
            if gain >= MIN_GAIN_POINTS and gain > MARGIN_FACTOR * margin:
                best, best_metric = winner, metrics[winner]
    _set_preprocess(predictor, best)
    return PreprocessSearchResult(best, best_metric, initial, initial_metric, len(dataset.val))
