"""Which preprocessing a model states, which model receives an override, and the check of what is assumed."""

import random
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from kdtool.data.dataset import Dataset, list_images
from kdtool.data.preprocess import NORMALIZATION_KEYS, Preprocess
from kdtool.data.samples import Sample, get_white_level, validate_images
from kdtool.evaluation.evaluator import Predictor
from kdtool.evaluation.predictor import SIZE_KEYS
from kdtool.evaluation.preprocess_search import (
    GEOMETRY_KEYS,
    MAX_SEARCH_IMAGES,
    SCREENING_IMAGES,
    format_preprocess,
    search_preprocess,
)
from kdtool.models.metadata import ModelMetadata
from kdtool.models.onnx_model import read_stated_keys
from kdtool.models.source import ModelSource
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError

ALL_KEYS = frozenset(Preprocess.model_fields)
COLOR_KEYS = NORMALIZATION_KEYS | {"channel_order"}


def get_stated_keys(source: ModelSource) -> frozenset[str]:
    """Return the `Preprocess` fields that the model itself determines. The others are assumptions."""
    if source.kind == "onnx":
        return read_stated_keys(Path(source.target))
    if not source.weights and source.kind != "code":
        return ALL_KEYS

    from kdtool.models.config_file import read_metadata

    return ALL_KEYS if read_metadata(source) else frozenset()


def split_overrides(
    overrides: Mapping[str, Any], model_keys: Set[str], baseline_keys: Set[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the overrides for MODEL and for the --against model, given the keys that each of them states.

    A key applies to each model that does not state it. If both state it, it applies to MODEL.
    """
    for_baseline = {key: value for key, value in overrides.items() if key not in baseline_keys}
    for_model = {
        key: value for key, value in overrides.items() if key not in model_keys or key in baseline_keys
    }
    return for_model, for_baseline


def get_fixed_keys(stated_keys: Set[str], override_keys: Set[str]) -> set[str]:
    """Return the fields that are not assumptions. Overriding one color or geometry field fixes its group."""
    groups = (group for group in (COLOR_KEYS, GEOMETRY_KEYS) if group & override_keys)
    return {*stated_keys, *override_keys}.union(*groups)


def warn_if_assumed(model_name: str, metadata: ModelMetadata, fixed_keys: Set[str]) -> None:
    if keys := (COLOR_KEYS | GEOMETRY_KEYS | SIZE_KEYS) - fixed_keys:
        logger.warning(
            f"'{model_name}' does not state its preprocessing. Using {format_preprocess(metadata.preprocess, keys)}; "
            "--preprocess changes it."
        )


def load_search_samples(data_path: Path, scored_samples: Sequence[Sample]) -> list[Sample]:
    """Return a subset of the training split with the labels of `scored_samples`, or [] if there is too little."""
    records, labels = list_images(data_path), {sample.label for sample in scored_samples}
    if not any(record.split in ("val", "test") for record in records):
        return []
    records = [record for record in records if record.split in (None, "train") and record.label in labels]
    samples, records = [], random.Random(0).sample(records, min(len(records), 2 * MAX_SEARCH_IMAGES))
    with suppress(InputError):  # eval does not require a readable training split
        samples = validate_images(records, white_level=get_white_level(scored_samples))
    scored_digests = {sample.digest for sample in scored_samples}
    samples = [sample for sample in samples if sample.digest not in scored_digests]
    return samples if len(samples) >= min(len(scored_samples), SCREENING_IMAGES) else []


def verify_preprocess(
    model_name: str, predictor: Predictor, dataset: Dataset, data_path: Path, fixed_keys: Set[str]
) -> None:
    """Correct the assumed preprocessing of `predictor` by the labels. Raises InputError if none fits them."""
    if fixed_keys >= COLOR_KEYS:
        return
    # The training images of a k-NN or linear probe are divided into queries and reference images.
    training_samples = dataset.train[::2] or load_search_samples(data_path, dataset.val)
    result = search_preprocess(
        predictor,
        training_samples or dataset.val,
        dataset.classes,
        fixed_keys=fixed_keys,
        reference_samples=dataset.train[1::2],
    )
    images = f"{result.image_count} {'training images' if training_samples else 'of the scored images'}"
    if not dataset.train and result.metric.is_at_chance():
        raise InputError(
            f"'{model_name}' does not state its preprocessing, and no usual one fits the labels: it scores "
            f"{result.metric.accuracy:.1f}% on {images}, which is chance level. Check the order of --classes, "
            "or state the preprocessing with --preprocess scale=... --preprocess mean=... --preprocess std=..."
        )
    if change := result.format_change():
        logger.warning(f"The preprocessing of '{model_name}' was selected on {images}: {change}.")
