"""Select the images to score a trained model on, and to calibrate its quantization on."""

import random
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

from kdtool.data.duplicates import get_groups, group_duplicates, group_jointly
from kdtool.data.readers.layout import read_splits
from kdtool.data.records import ImageRecord, parse_split
from kdtool.data.samples import (
    Sample,
    compute_fingerprint,
    get_white_level,
    rescale_samples,
    select_stratified_subset,
    select_subset,
    validate_images,
)
from kdtool.data.split import Holdout, hold_out
from kdtool.data.training_record import match_training_records
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError

MAX_HELD_OUT = 2000  # measures an accuracy drop to about half a point


@dataclass(frozen=True)
class TrainingHistory:
    """What is known about one model's training images. The default is that of a third-party model."""

    holdout: Holdout | None = None  # reproduces the split of unchanged data
    digests: Set[bytes] = frozenset()  # from the model's run directory
    record: str = ""  # `ModelMetadata.trained_on`
    white_level: float | None = None  # `Preprocess.white_level`, on which the digests depend

    @property
    def lists_images(self) -> bool:
        return bool(self.digests or self.record)


@dataclass(frozen=True)
class EvaluationSplit:
    """The images to score a model on. A gate must not pass if any of the other fields is set."""

    samples: list[Sample]
    skipped_count: int = 0  # images that were to be scored but are unreadable
    all_trained_on: bool = False  # every sample is a training image, or a near-duplicate of one
    may_be_trained_on: bool = False  # the model's training images could only be estimated


@dataclass(frozen=True, kw_only=True)
class CalibrationSplit(EvaluationSplit):
    calibration: list[Sample]  # disjoint from `samples`


def _match_training_images(
    samples: list[Sample], history: TrainingHistory, is_val_split: bool
) -> tuple[list[bool], bool]:
    """Return whether the model trained on each sample, and whether that is only an estimate."""
    samples, digests, is_estimate = rescale_samples(samples, history.white_level), history.digests, False
    if holdout := history.holdout:
        is_same_data = holdout.fingerprint == compute_fingerprint(samples)
        # The split ranks images by a hash of their pixels, so most stay on their side when the data changes.
        is_estimate = not (is_same_data or history.lists_images or is_val_split)
        if is_same_data or is_estimate:
            as_split = samples if holdout.grouped else [replace(sample, copy_of=None) for sample in samples]
            train, _ = hold_out(as_split, holdout.share, holdout.seed)
            digests = digests | {sample.digest for sample in train}
    return match_training_records(samples, [history.record], digests).tolist(), is_estimate


def _exclude_training_images(
    samples: list[Sample], histories: Sequence[TrainingHistory], is_val_split: bool
) -> EvaluationSplit:
    """`samples` have been through `group_duplicates`."""
    matches, estimates = zip(
        *(_match_training_images(samples, history, is_val_split) for history in histories), strict=True
    )
    trained_groups = get_groups(sample for is_trained in matches for sample in compress(samples, is_trained))
    unseen = [sample for sample in samples if sample.group not in trained_groups]
    verb = "may have trained" if any(estimates) else "trained"
    if not unseen:
        logger.warning(f"The model {verb} on all of these images, so this score overestimates its accuracy.")
    elif len(unseen) < len(samples):
        logger.warning(f"Left out {len(samples) - len(unseen)} image(s) that the model {verb} on.")
    elif not (is_val_split or histories[0].lists_images):
        logger.warning("No validation split: the images were scored whether trained on or not.")
    # Training images of the other models raise only their scores, which cannot make a gate pass.
    return EvaluationSplit(unseen or samples, all_trained_on=not unseen, may_be_trained_on=estimates[0])


def _is_val_split(path: Path, val_records: list[ImageRecord]) -> bool:
    return bool(val_records) or parse_split(path.absolute().name) in ("val", "test")


def load_evaluation_split(path: Path, *histories: TrainingHistory) -> EvaluationSplit:
    """Return the validation split, or all labelled images if there is none, without any model's training images.

    The first of `histories` is that of the model that the gates apply to.
    """
    histories = histories or (TrainingHistory(),)
    train_records, val_records = read_splits(path)
    records = val_records or [record for record in train_records if record.label is not None]
    samples = validate_images(records, "validation", histories[0].white_level)
    if not samples:
        raise InputError(
            f"'{path}' has no readable labelled images. Give class directories or a path,label CSV."
        )
    if any(history.holdout or history.lists_images for history in histories):
        samples = group_duplicates(samples)
    split = _exclude_training_images(samples, histories, _is_val_split(path, val_records))
    return replace(split, skipped_count=len(records) - len(samples))


def load_calibration_split(path: Path, history: TrainingHistory, calibration_count: int) -> CalibrationSplit:
    """Calibrate on up to `calibration_count` training images or, if none are known, on a fifth of all images."""
    train_records, val_records = read_splits(path)
    if val_records:  # decode only a subset of a large training split
        train_records = random.Random(0).sample(
            train_records, min(len(train_records), 16 * calibration_count)
        )
    train = validate_images(train_records, "training", history.white_level)
    val = validate_images(val_records, "validation", history.white_level or get_white_level(train))
    train, val = group_jointly(train, val)
    split = _exclude_training_images(val or train, [history], _is_val_split(path, val_records))
    held_out, held_out_groups = split.samples, get_groups(split.samples)
    candidates = (sample for sample in train if sample.group not in held_out_groups)
    calibration = select_stratified_subset(candidates, calibration_count)
    if calibration_count and not calibration:
        calibration = select_subset(held_out, min(calibration_count, max(1, len(held_out) // 5)))
        calibration_groups = get_groups(calibration)
        held_out = [sample for sample in held_out if sample.group not in calibration_groups]
    if len(held_out) < 2:
        raise InputError(f"'{path}' has too few readable images to calibrate on some and measure on others.")
    return CalibrationSplit(
        select_subset(held_out, MAX_HELD_OUT),
        len(val_records or train_records) - len(val or train),
        split.all_trained_on,
        split.may_be_trained_on,
        calibration=calibration,
    )
