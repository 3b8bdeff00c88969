"""Choose the reader for a data path."""

import os
from collections import Counter
from pathlib import Path

from kdtool.data.class_names import get_natural_sort_key
from kdtool.data.image_files import find_images, is_image_name, walk_directories
from kdtool.data.readers.csv import read_csv
from kdtool.data.readers.image_folder import read_image_folder
from kdtool.data.readers.segmentation import read_segmentation
from kdtool.data.readers.webdataset import find_shards, read_shards
from kdtool.data.records import ImageRecord
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError, format_list, require_path

MAX_LOGGED_CLASSES = 20


def _read_records(path: Path) -> list[ImageRecord]:
    shards = find_shards(path)
    if not path.is_dir():
        return read_shards(path, shards) if shards else read_csv(path)
    # Shards come last: archives beside images are usually what those were extracted from.
    return read_segmentation(path) or read_image_folder(path) or read_shards(path, shards)


def _warn_unused_directories(root: Path, records: list[ImageRecord]) -> None:
    """Name each outermost directory that has images, none of which is in `records` or is the mask of one."""
    files = [record.path for record in records] + [record.mask.path for record in records if record.mask]
    directories = {Path(name) for name in {str(file).rpartition(os.sep)[0] for file in files}}
    used = {root, *directories, *(parent for directory in directories for parent in directory.parents)}
    image_counts = Counter[Path]()
    for directory, names in walk_directories(root, skip_unreadable=True):
        if directory not in used and (count := sum(map(is_image_name, names))):
            image_counts[next(path for path in (directory, *directory.parents) if path.parent in used)] += (
                count
            )
    if image_counts:
        logger.warning(
            f"Ignoring {image_counts.total()} image(s) outside the training and validation splits, "
            f"in {format_list(image_counts, 5)}."
        )


def _log_classes(path: Path, records: list[ImageRecord]) -> None:
    mask = next((record.mask for record in records if record.mask), None)
    labels = {record.label for record in records if record.label is not None}
    if classes := mask.encoding.names if mask else sorted(labels, key=get_natural_sort_key):
        kind = "segmentation class(es)" if mask else "class(es)"
        logger.info(f"Found {len(classes)} {kind} in '{path}': {format_list(classes, MAX_LOGGED_CLASSES)}.")


def read_splits(path: Path) -> tuple[list[ImageRecord], list[ImageRecord]]:
    """Return (train, validation). The test split is used if there is no validation split."""
    path = require_path(path, "The data")
    records = _read_records(path)
    if not records:
        raise InputError(
            f"No images found in '{path}'. Give a directory of class directories, or a path,label CSV."
        )
    labelled = [record for record in records if record.label is not None]
    val = [record for record in labelled if record.split == "val"]
    if not val and (val := [record for record in labelled if record.split == "test"]):
        logger.warning(f"'{path}' has no val split, so its test split is used for validation.")
    train = [record for record in records if record.split in (None, "train")]
    if path.is_dir():
        _warn_unused_directories(path, train + val)
    _log_classes(path, train + val)
    return train, val


def read_unlabelled(path: Path) -> list[ImageRecord]:
    """List every image under `path`, or in its shards, with no label."""
    path = require_path(path, "The unlabelled directory")
    records = [ImageRecord(image, None) for image in find_images(path)] if path.is_dir() else []
    records = records or read_shards(path, find_shards(path), with_labels=False)
    if not records:
        raise InputError(f"No images found in '{path}'. --unlabelled takes a directory of images.")
    return records
