"""Read a CSV file with `path` and `label` columns, in the dialects that spreadsheets write."""

import csv
import io
from collections import defaultdict
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from kdtool.data.class_names import normalize_class_name, validate_label_spellings, validate_single_labels
from kdtool.data.image_files import is_image_name
from kdtool.data.records import SPLIT_BY_NAME, ImageRecord
from kdtool.utils.errors import InputError, format_list
from kdtool.utils.files import read_text

MAX_TABLE_BYTES = 1 << 30
MAX_HEADER_ROW, MAX_HEADER_OFFSET = 50, 100_000
MAX_MULTILABEL_FRACTION = 0.1  # fewer images with rows in several classes are labelling errors
MISSING_VALUES = ("", "NaN", "#N/A", "#REF!", "#VALUE!", "#NAME?")  # as spreadsheets and pandas write them


class _Header(NamedTuple):
    delimiter: str
    row_number: int
    columns: list[str]


def _parse_columns(row: list[str]) -> list[str]:
    columns = [cell.strip().lower() for cell in row]
    # Hugging Face's metadata.csv calls the path column `file_name`.
    return columns if "path" in columns else ["path" if name == "file_name" else name for name in columns]


def _find_header(text: str) -> _Header | None:
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text[:MAX_HEADER_OFFSET]), delimiter=delimiter, skipinitialspace=True)
        for row_number, row in enumerate(islice(rows, MAX_HEADER_ROW), 1):
            columns = _parse_columns(row)
            if "path" in columns and "label" in columns:
                return _Header(delimiter, row_number, columns)
    return None


def _resolve_path(cell: str, directory: Path) -> Path | None:
    cleaned = cell.strip().replace("\\", "/")
    spellings = (
        cell,
        cleaned,
        normalize("NFC", cleaned),
        normalize("NFD", cleaned),
    )  # macOS decomposes accents
    return next((path for name in spellings if (path := directory / name).is_file()), None)


def _has_unclosed_quote(row: list[str], header: _Header, directory: Path) -> bool:
    """Return whether a continuation line of a multi-line cell is itself a row that names an image."""
    path_index = header.columns.index("path")
    lines = (line.split(header.delimiter) for cell in row for line in cell.split("\n")[1:])
    names = (line[path_index].strip(' "') for line in lines if len(line) > max(1, path_index))
    return any(is_image_name(name) and _resolve_path(name, directory) for name in names)


def _parse_row(row: list[str], header: _Header, directory: Path, location: str) -> ImageRecord:
    if _has_unclosed_quote(row, header, directory):
        raise InputError(f"{location} has an unclosed quote, so the following rows are read as one cell.")
    if "".join(row[len(header.columns) :]).strip():
        raise InputError(
            f"{location} has more cells than the header. Quote text that contains '{header.delimiter}'."
        )
    cells = dict(zip(header.columns, row, strict=False))
    path_cell, label = cells.get("path", ""), cells.get("label", "").strip()
    if (path := _resolve_path(path_cell, directory)) is None:
        raise InputError(
            f"{location}: there is no file '{path_cell}'. Relative paths start at the CSV's directory."
        )
    if label in MISSING_VALUES or "\n" in label:
        raise InputError(f"{location} needs a one-line label. Pass images without a label as --unlabelled.")
    split_name = cells.get("split", "").strip().lower()
    if "split" in header.columns and split_name not in SPLIT_BY_NAME:
        raise InputError(f"{location}: the split is '{split_name}', but must be train, val or test.")
    return ImageRecord(path, normalize_class_name(label), SPLIT_BY_NAME.get(split_name))


def _read_table_text(file: Path) -> str:
    if not file.is_file():
        raise InputError(f"'{file}' is not a regular file. Give a directory, a CSV file or a tar shard.")
    if (size := file.stat().st_size) > MAX_TABLE_BYTES:
        raise InputError(
            f"'{file}' has {size / 2**30:.1f} GiB, and the limit for a CSV file is {MAX_TABLE_BYTES >> 30} GiB. "
            "If it is an archive, extract it and give the directory."
        )
    return read_text(file)


def is_label_table(file: Path) -> bool:
    """Return whether `file` exists and has a path column and a label column."""
    return file.is_file() and _find_header(_read_table_text(file)) is not None


def _validate_one_row_per_image(records: list[ImageRecord], file: Path) -> None:
    labels_by_path = defaultdict(set)
    for record in records:
        labels_by_path[record.path].add(record.label)
    repeated = [path for path, labels in labels_by_path.items() if len(labels) > 1]
    if len(repeated) > max(1, MAX_MULTILABEL_FRACTION * len(labels_by_path)):
        raise InputError(
            f"'{file}' has rows with different labels for {len(repeated)} images: {format_list(repeated, 3)}. "
            "Multi-label data is not supported. Keep one row per image."
        )


def _parse_table(file: Path) -> list[ImageRecord]:
    text, directory = _read_table_text(file), file.parent
    header = _find_header(text)
    if header is None:
        raise InputError(f"'{file}' needs a header row with the columns path (or file_name) and label.")
    if repeated := [name for name in ("path", "label", "split") if header.columns.count(name) > 1]:
        raise InputError(f"'{file}' has two columns called {format_list(repeated)}. Remove one.")
    rows = csv.reader(io.StringIO(text), delimiter=header.delimiter, skipinitialspace=True)
    return [
        _parse_row(row, header, directory, f"'{file}', row {row_number}")
        for row_number, row in islice(enumerate(rows, 1), header.row_number, None)
        if "".join(row).strip() and _parse_columns(row) != header.columns
    ]


def read_csv(file: Path) -> list[ImageRecord]:
    try:
        records = _parse_table(file)
    except csv.Error as error:
        raise InputError(f"'{file}' is not a readable CSV: {error}. Look for an unclosed quote.") from error
    validate_label_spellings((record.label for record in records), file)
    validate_single_labels((record.label for record in records), file)
    _validate_one_row_per_image(records, file)
    return records
