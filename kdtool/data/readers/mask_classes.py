"""Parse the classes.txt of a segmentation data set."""

import re
from pathlib import Path

from kdtool.data.masks import IGNORE_INDEX, Color, MaskEncoding
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError, format_list

IGNORED_CLASS_NAMES = ("void", "ignore", "ignored", "unlabelled", "unlabeled", "unannotated")
_RGB = r"\(?(\d{1,3})[ ,;\t]+(\d{1,3})[ ,;\t]+(\d{1,3})\)?"
_HEX = r"#([0-9a-fA-F]{2})([0-9a-fA-F]{2})([0-9a-fA-F]{2})"
_SEPARATOR = r"[ ,;:\t]+"


def _parse_line(line: str) -> tuple[str, Color | None]:
    """Return the name, and the color that precedes or follows it."""
    for pattern, base in ((_RGB, 10), (_HEX, 16)):
        if match := re.fullmatch(f"(.+?){_SEPARATOR}{pattern}:*", line):
            return match[1], tuple(int(channel, base) for channel in match.groups()[1:])
        if match := re.fullmatch(f"{pattern}{_SEPARATOR}(.+)", line):
            return match[4], tuple(int(channel, base) for channel in match.groups()[:3])
    return line, None


def _order_by_index(classes: list[tuple[str, Color | None]], file: Path) -> list[tuple[str, Color | None]]:
    """If every name starts with an index, as in `3 road`, remove the indices and sort by them."""
    class_by_index = {}
    for name, color in classes:
        if not (match := re.fullmatch(rf"(\d+){_SEPARATOR}(.+)", name)):
            return classes
        class_by_index[int(match[1])] = match[2], color
    # `255 void` restates the default.
    index_count = len(classes) - bool(class_by_index.pop(IGNORE_INDEX, None))
    if sorted(class_by_index) != list(range(index_count)):
        raise InputError(f"The indices in '{file}' must run from 0 without a gap. Add a line for each.")
    return [class_by_index[index] for index in sorted(class_by_index)]


def parse_encoding(lines: list[str], file: Path) -> MaskEncoding:
    """Parse one class per line, in index order, with an optional color."""
    lines = [line for line in lines if not line.startswith("#") or re.match(_HEX, line)]
    classes = _order_by_index([_parse_line(line) for line in lines], file)
    names, colors = [name for name, _ in classes], [color for _, color in classes if color]
    if colors and len(set(colors)) < len(names):
        raise InputError(f"'{file}' must give every class a distinct color, or give no colors.")
    if len(set(names)) < len(names) or len(names) >= IGNORE_INDEX:
        raise InputError(f"'{file}' must list each class once, and at most {IGNORE_INDEX - 1} classes.")
    scored_names = [name for name in names if name.lower().strip("_") not in IGNORED_CLASS_NAMES]
    # Beside one class, it is the background.
    if not colors and (scored_names == names or len(scored_names) < 2):
        return MaskEncoding(tuple(names))
    if ignored_names := [name for name in names if name not in scored_names]:
        logger.warning(
            f"Pixels of the class {format_list(ignored_names)} are ignored, in training and in every score."
        )
    indices = tuple(scored_names.index(name) if name in scored_names else IGNORE_INDEX for name in names)
    return MaskEncoding(
        tuple(scored_names), index_by_value=indices, colors=tuple(colors), listed_names=tuple(names)
    )
