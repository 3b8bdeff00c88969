"""The CSV file of `eval --predictions`."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kdtool.data.samples import Sample
from kdtool.tasks.metrics import Metric
from kdtool.utils.errors import InputError
from kdtool.utils.files import check_output, write_atomically

HEADER = ["path", "label", "prediction", "confidence"]


def _is_predictions_file(path: Path) -> bool:
    """Whether `path` is empty, or every row has the format that `write_predictions` writes."""
    with suppress(UnicodeDecodeError, csv.Error), path.open(newline="", encoding="utf-8") as file:
        rows = csv.reader(file)
        return next(rows, HEADER) == HEADER and all(
            len(row) == len(HEADER) and re.fullmatch(r"[01]\.\d{4}", row[-1]) for row in rows
        )
    return False


def check_predictions_path(path: Path) -> None:
    """Raise InputError unless `path` is writable, and either new or an earlier output of --predictions."""
    check_output(path, ".csv")
    if path.exists(follow_symlinks=False) and not (path.is_file() and _is_predictions_file(path)):
        raise InputError(f"'{path}' exists, and kdtool did not write it. Give --predictions another name.")


def _escape_formula(cell: str) -> str:
    """Prefix a quote to a cell that a spreadsheet would evaluate as a formula."""
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(r"[+-][\d.]*", cell)
    return f"'{cell}" if is_formula else cell


def write_predictions(metric: Metric, samples: Sequence[Sample], class_names: list[str], path: Path) -> None:
    rows = zip(samples, metric.list_predictions(class_names), strict=True)
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(HEADER)
        for sample, (prediction, confidence) in sorted(rows, key=lambda row: row[0].path):
            cells = (_escape_formula(str(cell)) for cell in (sample.path, sample.label, prediction))
            writer.writerow([*cells, f"{confidence:.4f}"])
