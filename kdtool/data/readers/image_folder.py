"""Read the ImageFolder layout: one directory per class, optionally under one directory per split."""

import os
import re
from collections import Counter
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from kdtool.data.class_names import normalize_class_name, validate_label_spellings
from kdtool.data.image_files import find_images, is_image_name, list_subdirectories
from kdtool.data.readers.csv import is_label_table, read_csv
from kdtool.data.records import SPLIT_BY_NAME, ImageRecord, Split, parse_split
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError, format_list

MAX_DIRECTORIES_WITH_SPLITS = 5  # among more directories, a name that contains a split word is a class
METADATA_FILE_NAME = "metadata.csv"
_SPLIT_WORDS = "|".join(sorted(SPLIT_BY_NAME, reverse=True))
_SUFFIXED_SPLIT = re.compile(rf"({_SPLIT_WORDS})[ _-]?(\d+|set|data|images?|imgs?)", re.IGNORECASE)
_LABELLED_FILE_NAME = re.compile(r"([^\W\d][^.]*)\.\d+\.\w+")  # cat.0.jpg
_IMAGE_STORE = re.compile(
    r"(jpeg|png)?images|imgs|leftimg8bit|(train|val|test)[ab]|(images?|imgs?|shard|chunk|fold|split)[ _-]?\d+",
    re.IGNORECASE,
)
# A date or a numbered recording, which groups the images of one class.
_GROUP_NAME = re.compile(
    r"\D*(19|20)\d\d(\d{4})?(\D.*)?"
    r"|(batch|cam|camera|clip|day|lot|part|patient|run|scene|seq|sequence|session|set|subject|take|vid|video)[ _-]?\d+",
    re.IGNORECASE,
)
_ANNOTATION_DIRECTORY_NAMES = {"jpegimages", "imagesets", "segmentationclass", "leftimg8bit", "gtfine"}


def _list_loose_images(directory: Path) -> list[Path]:
    return sorted(child for child in directory.iterdir() if is_image_name(child.name) and not child.is_dir())


def _parse_file_name_labels(images: list[Path]) -> list[str]:
    """Return the labels of images that are all named as `cat.0.jpg`, or else an empty list."""
    labels = []
    for image in images:
        if not (match := _LABELLED_FILE_NAME.fullmatch(image.name)):
            return []
        labels.append(normalize_class_name(match[1]))
    counts = Counter(labels)
    return labels if len(counts) > 1 and min(counts.values()) > 1 else []


def _has_labels(directory: Path) -> bool:
    return bool(
        list_subdirectories(directory)
        or is_label_table(directory / METADATA_FILE_NAME)
        or _parse_file_name_labels(_list_loose_images(directory))
    )


def _is_dataset_root(directory: Path) -> bool:
    children = {child.name.lower(): child for child in list_subdirectories(directory)}
    splits = [child for name, child in children.items() if name in SPLIT_BY_NAME]
    return bool(
        children.keys() & _ANNOTATION_DIRECTORY_NAMES
        or {"images", "masks"} <= children.keys()
        or (len(splits) > 1 and all(map(list_subdirectories, splits)))
    )


def _validate_class_directories(directories: list[Path]) -> None:
    """Reject directories that organize files and do not name classes. One directory is never a classifier."""
    if len(directories) < 2:
        return
    if roots := list(filter(_is_dataset_root, directories)):
        raise InputError(
            f"{format_list(roots, 3)}: a data set of its own, not a class. Give one data set as --data."
        )
    stores = [directory for directory in directories if _IMAGE_STORE.fullmatch(directory.name)]
    if stores and (len(directories) <= MAX_DIRECTORIES_WITH_SPLITS or 2 * len(stores) > len(directories)):
        raise InputError(
            f"The directories {format_list(directory.name for directory in directories)} in '{stores[0].parent}' do not "
            "look like classes. Give the parent of the class directories, or a path,label CSV; pass images without "
            f"labels as --unlabelled. If '{stores[0].name}' is a class, rename it."
        )


def _count_subdirectory_images(directory: Path, images: list[Path]) -> Counter[str]:
    """Count the images below `directory` by the name of their own subdirectory."""
    prefix_length = len(str(directory))
    parents = Counter(str(image).rpartition(os.sep)[0][prefix_length:] for image in images)
    counts = Counter[str]()
    for parent, count in parents.items():
        if parent:
            counts[parent.rpartition(os.sep)[2]] += count
    return counts


def _validate_class_level(images_by_class: dict[Path, list[Path]]) -> None:
    """Reject directories whose subdirectories may be the classes, as in `2019/cat` beside `2020/cat`."""
    counts = {child: _count_subdirectory_images(child, images) for child, images in images_by_class.items()}
    names = {child.name for child in counts}
    for child, subdirectories in counts.items():
        siblings = [name for name in subdirectories if name in names and name != child.name]
        if len(siblings) >= max(2, len(subdirectories) / 2):
            raise InputError(
                f"'{child}' holds the classes {format_list(siblings, 3)} again, so it is not a class. "
                "Give it as --data, or move it out of the data."
            )
    occurrences = Counter(name for subdirectories in counts.values() for name in subdirectories)
    shared_names = [
        name
        for name, count in occurrences.items()
        if count >= max(2, len(counts) / 2) and not parse_split(name)
    ]
    shared_count = sum(subdirectories[name] for subdirectories in counts.values() for name in shared_names)
    if len(shared_names) < 2 or 2 * shared_count <= sum(map(len, images_by_class.values())):
        return
    if all(map(_GROUP_NAME.fullmatch, shared_names)) and not all(map(_GROUP_NAME.fullmatch, names)):
        return
    raise InputError(
        f"The directories {format_list(sorted(names), 3)} in '{child.parent}' have the same subdirectories, "
        f"{format_list(shared_names, 3)}, so either level could name the classes. Put each class's images directly "
        "in one directory, or list them in a path,label CSV."
    )


def _find_inner_splits(images_by_class: dict[Path, list[Path]]) -> dict[Path, Split]:
    """Return each image's split if the splits are inside the classes, as in `cat/train` and `cat/val`."""
    splits = {}
    for child, images in images_by_class.items():
        for image in images:
            if not (split := SPLIT_BY_NAME.get(image.relative_to(child).parts[0].lower())):
                return {}
            splits[image] = split
    return splits if "train" in splits.values() else {}


def _separate_masks(images: list[Path], masks: list[Path]) -> list[Path]:
    """Return `images` without the files named as another's mask (`a_mask.png`), which are appended to `masks`."""
    candidates = [image for image in images if "_mask" in str(image)]
    stems = {image.with_suffix("") for image in images} if candidates else set()
    found = {
        image for image in candidates if image.parent / re.sub(r"_mask(_\d+)?\.png$", "", image.name) in stems
    }
    masks += sorted(found)
    return [image for image in images if image not in found] if found else images


def _warn_ignored(paths: list[Path], description: str) -> None:
    if paths:
        logger.warning(f"Ignoring {len(paths)} {description}: {format_list(paths, 3)}.")


def _read_metadata(directory: Path, split: Split | None) -> list[ImageRecord]:
    """Read Hugging Face's imagefolder layout. At the root, the first directory of a path may name its split."""
    records = read_csv(directory / METADATA_FILE_NAME)
    listed = {record.path for record in records}
    unlisted = [image for image in find_images(directory) if image not in listed]
    _warn_ignored(unlisted, f"image(s) that {METADATA_FILE_NAME} does not list")
    splits = _find_split_directories(list_subdirectories(directory))
    splits = splits if {"train"} < set(splits.values()) else {}

    def get_split(record: ImageRecord) -> Split | None:
        return (
            record.split
            or split
            or next((splits[child] for child in splits if child in record.path.parents), None)
        )

    return [replace(record, split=get_split(record)) for record in records]


def _select_class_directories(children: list[Path], split: Split | None) -> list[Path]:
    """Omit `unlabelled` beside other directories, and `test` or `val` beside the classes of unsplit data."""
    names = {"unlabelled", "unlabeled"}
    if not split and len(children) > 2 and not any(child.name.lower() == "train" for child in children):
        names |= {name for name, value in SPLIT_BY_NAME.items() if value != "train"}
    return [child for child in children if child.name.lower() not in names] or children


def _read_split_directory(directory: Path, split: Split | None) -> list[ImageRecord]:
    if is_label_table(directory / METADATA_FILE_NAME):
        return _read_metadata(directory, split)
    children = list_subdirectories(directory)
    if split and [child.name for child in children] == [directory.name]:  # extracted as train/train
        return _read_split_directory(children[0], split)
    children = _select_class_directories(children, split)
    other_files: list[Path] = []
    masks: list[Path] = []
    images_by_class = {child: _separate_masks(find_images(child, other_files), masks) for child in children}
    populated = {child: images for child, images in images_by_class.items() if images}
    _validate_class_directories(list(populated))
    _validate_class_level(populated)
    records, inner_splits = [], {} if split else _find_inner_splits(populated)
    for child, images in images_by_class.items():
        label = normalize_class_name(child.name)
        records += [
            ImageRecord(image, label, inner_splits[image] if inner_splits else split) for image in images
        ]
    loose_images = _list_loose_images(directory)
    if not records:
        labels = _parse_file_name_labels(loose_images)
        return [ImageRecord(image, label, split) for image, label in zip_longest(loose_images, labels)]
    _warn_ignored(loose_images, "image(s) outside any class directory")
    _warn_ignored(other_files, "file(s) with no image extension")
    _warn_ignored(masks, "mask(s) among the images")
    _warn_ignored([child for child in children if child not in populated], "class directories without images")
    return records


def _parse_suffixed_split(name: str) -> Split | None:
    return SPLIT_BY_NAME[match[1].lower()] if (match := _SUFFIXED_SPLIT.fullmatch(name)) else None


def _find_split_directories(children: list[Path]) -> dict[Path, Split]:
    splits = {child: split for child in children if (split := SPLIT_BY_NAME.get(child.name.lower()))}
    if len(children) > MAX_DIRECTORIES_WITH_SPLITS:
        return splits
    if splits:
        for child in children:  # test1 beside train
            if (split := _parse_suffixed_split(child.name)) and split not in splits.values():
                splits[child] = split
        return splits
    splits = {  # seg_train, TrainImages
        child: split
        for child in children
        if (split := parse_split(child.name) or _parse_suffixed_split(child.name))
    }
    share_affixes = len({re.sub(_SPLIT_WORDS, "", child.name.lower()) for child in splits}) == 1
    has_known_suffixes = all(_SUFFIXED_SPLIT.fullmatch(child.name) for child in splits)
    if {"train"} < set(splits.values()) and (
        share_affixes or has_known_suffixes or all(map(_has_labels, splits))
    ):
        return splits
    return {}


def _read_directories(root: Path) -> list[ImageRecord]:
    children = list_subdirectories(root)
    splits = _find_split_directories(children)
    if not splits or is_label_table(root / METADATA_FILE_NAME):
        return _read_split_directory(root, None)
    has_other_directories, is_flat = len(children) > len(splits), not any(map(_has_labels, splits))
    if is_flat and {"train"} < set(splits.values()) and len(children) <= MAX_DIRECTORIES_WITH_SPLITS:
        logger.info(
            f"{format_list(splits)} are named as splits but have no class directories, so the images have no labels. "
            "If they are classes, rename one."
        )
        if has_other_directories or any(child.name.lower() not in SPLIT_BY_NAME for child in splits):
            return [ImageRecord(image, None) for image in find_images(root)]
    elif is_flat and has_other_directories:  # "train" is a valid class name
        return _read_split_directory(root, None)
    if len(set(splits.values())) < len(splits):
        raise InputError(
            f"'{root}' has two directories for one split: {format_list(splits)}. Keep one of them."
        )
    return [record for child, split in splits.items() for record in _read_split_directory(child, split)]


def read_image_folder(root: Path) -> list[ImageRecord]:
    records = _read_directories(root)
    validate_label_spellings((record.label for record in records), root)
    return records
