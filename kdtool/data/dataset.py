"""Load the training and validation splits that `--data` and `--unlabelled` define."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

from kdtool.config import DataConfig
from kdtool.data.class_names import get_natural_sort_key
from kdtool.data.duplicates import get_groups, group_jointly
from kdtool.data.readers.layout import read_splits, read_unlabelled
from kdtool.data.records import ImageRecord
from kdtool.data.sample import unpack_sample
from kdtool.data.samples import (
    Sample,
    compute_fingerprint,
    get_white_level,
    index_classes,
    validate_images,
)
from kdtool.data.split import Holdout, hold_out
from kdtool.data.training_record import match_training_records
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError, format_list, suggest_name


@dataclass(frozen=True)
class Dataset:
    classes: list[str]
    train: list[Sample]
    val: list[Sample]
    unlabelled: list[Sample] = field(default_factory=list)
    holdout: Holdout | None = None
    skipped_count: int = 0  # unreadable images of the validation split; a gate must not pass with any
    legacy_fingerprint: str | None = None  # of the splits before copies were removed from `val`

    @property
    def task(self) -> str:
        """The name of the task that the labels are for."""
        return "segmentation" if self.train and self.train[0].mask else "classification"

    @property
    def named(self) -> bool:
        """False for masks whose classes have no names. Those are matched by index."""
        return all(sample.mask.encoding.named for sample in self.train[:1] if sample.mask)

    @property
    def white_level(self) -> float | None:
        """The value for `Preprocess.white_level` of a model that trains on this data."""
        return get_white_level(self.train + self.unlabelled)

    def get_label_indices(self, samples: Iterable[Sample]) -> list[int]:
        """Return each sample's class index, or -1 if it has no label."""
        index_by_label = index_classes(self.classes)
        return [index_by_label[sample.label] for sample in samples]

    def compute_fingerprint(self) -> str:
        if self.legacy_fingerprint:
            return self.legacy_fingerprint
        fingerprints = [compute_fingerprint(split) for split in (self.train, self.val, self.unlabelled)]
        has_masks = any(sample.mask for sample in self.train[:1])  # a mask's digest does not cover the names
        return "-".join([*fingerprints, *(self.classes if has_masks else ())])


def list_images(path: Path) -> list[ImageRecord]:
    return [record for split in read_splits(path) for record in split]


def _get_labels(samples: Iterable[Sample]) -> set[str]:
    return {sample.label for sample in samples if sample.label is not None}


def _exclude_groups(samples: list[Sample], groups: Set[bytes], description: str) -> list[Sample]:
    if excluded := [sample.path for sample in samples if sample.group in groups]:
        logger.warning(f"Leaving out {len(excluded)} {description}: {format_list(excluded, 3)}.")
    return [sample for sample in samples if sample.group not in groups]


def _validate_training_images(
    records: list[ImageRecord], path: Path, white_level: float | None
) -> list[Sample]:
    samples = validate_images(records, "training", white_level, keep_pixels=True)
    if unreadable := sorted({str(record.label) for record in records} - _get_labels(samples)):
        raise InputError(
            f"'{path}' has classes with no readable training image: {format_list(unreadable)}. Restore or remove them."
        )
    return samples


def _build_labelled_dataset(
    path: Path, train: list[Sample], val: list[Sample], config: DataConfig, group_copies: bool
) -> Dataset:
    holdout = None
    first_labels: dict[bytes, str | None] = {}
    if conflicts := [
        sample.path
        for sample in train
        if first_labels.setdefault(sample.digest, sample.label) != sample.label
    ]:
        logger.warning(
            f"{len(conflicts)} image(s) are in more than one class, and train as each: {format_list(conflicts, 3)}."
        )
    if group_copies:
        train, val = group_jointly(train, val)
    if not val:
        if copies := [sample.path for sample in train if sample.copy_of]:
            logger.warning(
                f"{len(copies)} image(s) are resized or recompressed copies of others, and stay on the same side of "
                f"the split: {format_list(copies, 3)}."
            )
        holdout = Holdout(
            fingerprint=compute_fingerprint(train),
            share=config.holdout,
            seed=config.seed,
            grouped=bool(copies),
        )
        train, val = hold_out(train, holdout.share, holdout.seed)
        if not val:
            raise InputError(
                f"'{path}' has one image per class, apart from copies, so none is left to validate on. Add more."
            )
        logger.info(
            f"No validation split: holding out {len(val)} of {len(train) + len(val)} images, by class."
        )
    train = _exclude_groups(
        train, get_groups(val), "training image(s) that are also in the validation split, or copies"
    )
    encoding = train[0].mask.encoding if train and train[0].mask else None
    classes = list(encoding.names) if encoding else sorted(_get_labels(train), key=get_natural_sort_key)
    if unknown := sorted(_get_labels(val) - _get_labels(train)):
        raise InputError(
            f"The validation split of '{path}' has classes with no training image of their own: "
            f"{format_list(unknown)}.{suggest_name(unknown[0], classes)} Rename or remove them, or add images."
        )
    if len(classes) < 2:
        raise InputError(
            f"'{path}' has one class, {format_list(classes)}, and a classifier needs two. "
            "Give the parent of the class directories."
        )
    return Dataset(classes, train, val, holdout=holdout)


def _load_unlabelled(records: list[ImageRecord], dataset: Dataset, group_copies: bool) -> list[Sample]:
    if not records:
        return []
    unlabelled, val = validate_images(records, "unlabelled", dataset.white_level), dataset.val
    labelled_digests = {sample.digest for sample in dataset.train + val}
    unlabelled = _exclude_groups(unlabelled, labelled_digests, "unlabelled image(s) that are in --data too")
    if val and group_copies:
        unlabelled, val = group_jointly(unlabelled, val)
    return _exclude_groups(
        unlabelled, get_groups(val), "unlabelled image(s) that are copies of validation images"
    )


def load_dataset(
    config: DataConfig,
    needs_labels: bool = True,
    seen: Set[bytes] = frozenset(),
    *,
    records: Sequence[str] = (),
    white_level: float | None = None,
    legacy_splits: bool = False,
) -> Dataset:
    """`seen` (digests) and `records` identify earlier training images, which are excluded from validation.

    Every split has `white_level`, or else the one that is inferred from the training images.
    `legacy_splits` gives the training images of kdtool 0.4 and earlier, which did not group copies. Their copies
    are then excluded from validation.
    """
    unlabelled_records = read_unlabelled(config.unlabelled) if config.unlabelled else []
    dataset = Dataset([], [], [])
    if config.path or not unlabelled_records:
        path = config.path or unpack_sample()
        train_records, val_records = read_splits(path)
        if not train_records:
            raise InputError(f"'{path}' has no training images. Add a train split.")
        has_one_label = len({record.label for record in train_records}) == 1
        if train_records[0].label is None or (has_one_label and not needs_labels):
            unlabelled_records += [
                replace(record, label=None, mask=None, mask_error=None) for record in train_records
            ]
        else:
            train = _validate_training_images(train_records, path, white_level)
            val = validate_images(val_records, "validation", white_level or get_white_level(train))
            dataset = _build_labelled_dataset(path, train, val, config, not legacy_splits)
            dataset = replace(dataset, skipped_count=len(val_records) - len(val))
    if needs_labels and not dataset.classes:
        raise InputError(
            "There are no readable labelled images. Give --data a directory with one subdirectory per class, or a "
            "path,label CSV; a few images per class are enough beside --unlabelled. "
            "To train with no labels at all, use --recipe dino."
        )

    unlabelled = _load_unlabelled(unlabelled_records, dataset, not legacy_splits)
    if len(dataset.train) + len(unlabelled) < 2:
        raise InputError("Training needs at least two readable images.")
    if legacy_splits:
        fingerprint = replace(
            dataset,
            val=[sample for sample in dataset.val if sample.digest not in seen],
            unlabelled=unlabelled,
        ).compute_fingerprint()
        train, val = group_jointly(dataset.train + unlabelled, dataset.val)
        dataset = replace(dataset, val=val, legacy_fingerprint=fingerprint)
        train_groups = get_groups(train)
        seen = {*seen, *(sample.digest for sample in val if sample.group in train_groups)}
    trained_groups = get_groups(compress(dataset.val, match_training_records(dataset.val, records, seen)))
    val = _exclude_groups(dataset.val, trained_groups, "validation image(s) that an earlier run trained on")
    if dataset.val and not val:
        raise InputError(
            "An earlier run trained this model on all of the validation images. Give it new ones."
        )
    return replace(dataset, val=val, unlabelled=unlabelled)
