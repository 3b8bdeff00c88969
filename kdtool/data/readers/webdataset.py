"""Read WebDataset tar shards in place.

The `webdataset` library only streams. Cached signals need random access to an image, so each member is
indexed by its byte range instead.
"""

import json
import re
import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from kdtool.data.class_names import (
    normalize_class_name,
    read_classes,
    validate_label_spellings,
    validate_single_labels,
)
from kdtool.data.file_content import ArchiveMember
from kdtool.data.image_files import IMAGE_EXTENSIONS, is_visible
from kdtool.data.records import SPLIT_BY_NAME, ImageRecord, parse_split
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError, format_list, get_first_line

MAX_LABEL_BYTES = 1_000_000
LABEL_FIELDS = ("cls", "cls2", "json")
PREFERRED_IMAGE_FIELDS = ("jpg", "jpeg", "png", "webp")
_ANNOTATION_FIELD = re.compile(r"(^|[._])(seg|segmentation|mask|label|labels|gt|target|depth|output)[._]")


class _ShardSample(NamedTuple):
    image: tarfile.TarInfo
    label: str | None
    has_label_field: bool  # with no `label`, the shard marks the sample as unlabelled
    ignored_images: list[str]


def find_shards(path: Path) -> list[Path]:
    """`path` is a shard, a directory of shards, or the parent of such directories, one per split."""
    if not path.is_dir():
        return [path] if path.name.lower().endswith((".tar", ".tar.gz", ".tgz")) else []
    split_directories = [
        child for child in path.iterdir() if child.name.lower() in SPLIT_BY_NAME and child.is_dir()
    ]
    return sorted(
        file for directory in (path, *split_directories) for file in directory.glob("[!.]*.[tT][aA][rR]")
    )


def _split_member_name(member: tarfile.TarInfo) -> tuple[str, str]:
    """Return the sample's key and the lowercase field name. The first dot of the file name separates them."""
    directory, separator, name = member.name.rpartition("/")
    stem, _, field = name.partition(".")
    return directory + separator + stem, field.lower()


def _is_sample_member(member: tarfile.TarInfo) -> bool:
    name = member.name.rpartition("/")[2]
    return (
        member.isfile() and "." in name and is_visible(name) and not re.match(r"__[^/]*__($|/)", member.name)
    )


def _normalize_label(value: object) -> str | None:
    """Return `None` for null and negative labels, which mark unlabelled samples."""
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    text = "" if value is None else str(value).strip()
    if match := re.fullmatch(r"([+-]?\d+)(\.0)?", text):
        return str(int(match[1])) if int(match[1]) >= 0 else None
    return None if text.lower() in ("", "null", "nan") else normalize_class_name(text)


def _read_label(archive: tarfile.TarFile, members: dict[str, tarfile.TarInfo]) -> tuple[str | None, bool]:
    """Return the label, and whether the sample has a field for one."""
    for field in LABEL_FIELDS:
        if (
            (member := members.get(field))
            and member.size < MAX_LABEL_BYTES
            and (file := archive.extractfile(member))
        ):
            if field != "json":
                return _normalize_label(file.read().decode()), True
            if isinstance(content := json.load(file), dict) and "label" in content:
                return _normalize_label(content["label"]), True
    return None, False


def _select_image_field(image_fields: list[str], key: str, shard: Path) -> str | None:
    """Prefer `jpg` to `png`, and either to a compound field such as `input.png`. `seg.png` is never the image."""
    plain_fields = [
        field
        for field in (*PREFERRED_IMAGE_FIELDS, *image_fields)
        if field in image_fields and "." not in field
    ]
    fields = plain_fields[:1] or [field for field in image_fields if not _ANNOTATION_FIELD.search(field)]
    if len(fields) > 1:
        raise InputError(
            f"The sample '{key}' in '{shard}' has several images: {format_list(fields, 3)}. A key ends at the "
            "first dot of a file name. Give each image its own key, or name the input image KEY.jpg."
        )
    return next(iter(fields), None)


def _iterate_samples(shard: Path) -> Iterator[_ShardSample]:
    """As in the `webdataset` library, a sample is a run of consecutive members with one key. Keys may recur."""
    keys_without_label: set[str] = set()
    with tarfile.open(shard, "r:") as archive:
        for key, run in groupby(
            filter(_is_sample_member, archive), lambda member: _split_member_name(member)[0]
        ):
            members: dict[str, tarfile.TarInfo] = {}
            for member in run:
                if members.setdefault(_split_member_name(member)[1], member) is not member:
                    raise InputError(
                        f"'{shard}' has '{member.name}' twice in one sample. Give each sample its own key."
                    )
            image_fields = [field for field in members if f".{field.rpartition('.')[2]}" in IMAGE_EXTENSIONS]
            if image_field := _select_image_field(image_fields, key, shard):
                ignored_images = [members[field].name for field in image_fields if field != image_field]
                yield _ShardSample(members[image_field], *_read_label(archive, members), ignored_images)
            elif "cls" in members and key in keys_without_label:
                raise InputError(
                    f"The image '{key}' in '{shard}' has no .cls file next to it, but one later in the shard. "
                    "Write the files of a sample consecutively (tar --sort=name)."
                )
            if "cls" not in members:
                keys_without_label.add(key)
        if shard.stat().st_size < archive.offset + tarfile.BLOCKSIZE:  # tarfile raises no error for this
            raise tarfile.ReadError("the file is truncated")


def _index_shard(shard: Path) -> list[_ShardSample]:
    if not shard.is_file():
        raise InputError(f"The shard '{shard}' is not a regular file. Remove it from the data.")
    try:
        return list(_iterate_samples(shard))
    except (tarfile.TarError, ValueError) as error:
        raise InputError(
            f"'{shard}' is not a complete, uncompressed WebDataset shard: {get_first_line(error)}."
        ) from error


def _resolve_class_name(label: str | None, classes: list[str], image: Path) -> str | None:
    if not (classes and label and label.isdecimal()):
        return label
    if int(label) >= len(classes):
        raise InputError(
            f"'{image}' has the label {label}, but classes.txt lists {len(classes)} classes, from index 0."
        )
    return classes[int(label)]


def read_shards(path: Path, shards: list[Path], with_labels: bool = True) -> list[ImageRecord]:
    """If any sample has a label, those that are marked as unlabelled are left out."""
    root = path if path.is_dir() else path.parent
    classes_file = root / "classes.txt"
    classes = read_classes(classes_file) if shards and with_labels and classes_file.exists() else []
    records, without_label_field, ignored_images = [], [], []
    for shard in shards:
        split = parse_split(str(shard.relative_to(root))) if path.is_dir() else None
        for member, label, has_label_field, other_images in _index_shard(shard):
            image = shard / member.name.lstrip("/")
            name = _resolve_class_name(label, classes, image) if with_labels else None
            records.append(
                ImageRecord(image, name, split, ArchiveMember(shard, member.offset_data, member.size))
            )
            ignored_images += other_images
            if not has_label_field and split != "test":
                without_label_field.append(image)
    if ignored_images:
        logger.warning(
            f"Ignoring {len(ignored_images)} additional image(s) of samples: {format_list(ignored_images, 3)}."
        )
    if not any(record.label for record in records):
        return records
    if without_label_field:
        raise InputError(
            f"'{without_label_field[0]}' has no .cls file next to it in the shard, but other images do. Write the files "
            "of a sample consecutively (tar --sort=name), and pass images without a label as --unlabelled."
        )
    validate_label_spellings((record.label for record in records), path)
    validate_single_labels((record.label for record in records), path)
    if unlabelled := [record.path for record in records if record.label is None]:
        logger.warning(
            f"Ignoring {len(unlabelled)} image(s) with a null or negative label: {format_list(unlabelled, 3)}."
        )
    return [record for record in records if record.label is not None]
