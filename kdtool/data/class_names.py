"""Normalization, ordering and validation of class names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Set
from pathlib import Path

from kdtool.utils.errors import InputError, format_list, require_path
from kdtool.utils.files import read_text

MAX_CLASSES_FILE_BYTES = 1 << 26
MIN_AMBIGUOUS_MULTILABEL_FRACTION = 0.2


def normalize_class_name(text: str) -> str:
    """Return the NFC form (macOS decomposes accents), escaping surrogates, which JSON cannot hold."""
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())


def read_classes(file: Path) -> list[str]:
    """Return the non-empty lines of a class list."""
    file = require_path(file, "The classes file")
    if (size := file.stat().st_size) > MAX_CLASSES_FILE_BYTES:
        raise InputError(
            f"'{file}' has {size >> 20} MiB, so it is not a class list. Give one class name per line."
        )
    lines = read_text(file).splitlines()
    return [normalize_class_name(line.strip()) for line in lines if line.strip()]


def get_natural_sort_key(name: str) -> list[str]:
    """Return a sort key under which 2 precedes 10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name).lower(), name]


def validate_label_spellings(labels: Iterable[str | None], source: Path) -> None:
    """Reject labels that differ only in case, surrounding whitespace or a `.0` suffix."""
    label_by_key: dict[str, str] = {}
    for label in dict.fromkeys(filter(None, labels)):
        # Single characters are exempt: in a character data set, 'a' and 'A' are two classes.
        key = re.sub(r"^(\d+)\.0$", r"\1", label.strip().casefold()) if len(label) > 1 else label
        if (other := label_by_key.setdefault(key, label)) != label:
            raise InputError(
                f"'{source}' has the labels '{other}' and '{label}'. Use one spelling if they are one class, "
                "or clearly distinct names if they are two."
            )


def _find_label_lists(labels: Set[str], separator: str, require_all: bool) -> list[str]:
    """Return the labels whose parts recur in other roles: as a whole label, or at another position in a label."""
    parts_by_label = {
        label: [part.strip() for part in label.split(separator) if part.strip()] for label in labels
    }
    positions = defaultdict(set)
    for parts in parts_by_label.values():
        for position, part in enumerate(parts):
            positions[part].add(position if len(parts) > 1 else -1)
    combine = all if require_all else any
    return sorted(
        label
        for label, parts in parts_by_label.items()
        if len(set(parts)) > 1 and combine(len(positions[part]) > 1 for part in parts)
    )


def validate_single_labels(labels: Iterable[str | None], source: Path) -> None:
    """Reject labels that list several classes, but not names such as "hot dog" or "tench, Tinca tinca"."""
    distinct = set(filter(None, labels))
    lists = sorted(label for label in distinct if re.fullmatch(r"[\[{].+[,;].+[\]}]|\[.+' '.+\]", label))
    for separator in ";|,":
        lists = lists or _find_label_lists(distinct, separator, require_all=separator == ",")
    for separator in " +&/":  # common inside class names, so a few matches are a coincidence
        matches = _find_label_lists(distinct, separator, require_all=True)
        is_confirmed = len(matches) > 1 or any(set(label.split(separator)) <= distinct for label in matches)
        if is_confirmed and len(matches) >= MIN_AMBIGUOUS_MULTILABEL_FRACTION * len(distinct):
            lists = lists or matches
    if lists:
        raise InputError(
            f"'{source}' has several labels for one image: {format_list(lists, 3)}. Multi-label data is not supported. "
            "Keep one label per image, or join the parts with '_' if each combination is a class."
        )
