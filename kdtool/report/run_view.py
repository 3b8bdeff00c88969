"""Load a finished run's results for the HTML report."""

import json
import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from kdtool.config import Recipe
from kdtool.models.source import is_factory_name
from kdtool.recipe import load_recipe
from kdtool.report.charts import Point
from kdtool.report.redaction import redact_text, redact_value, split_path
from kdtool.results import ErrorAnalysis, Summary
from kdtool.run_directory import RunDirectory
from kdtool.utils.errors import InputError, require_path
from kdtool.utils.files import read_text
from kdtool.utils.plugins import is_import_path


@dataclass(frozen=True)
class RunView:
    """The results of one run, with no absolute path in any field."""

    summary: Summary
    error_analysis: ErrorAnalysis | None
    histories: dict[str, list[dict[str, Any]]]  # the rows of the metrics files, by role
    recipe_text: str
    command: str

    def get_curve(self, role: str, key: str) -> list[Point]:
        """Return (epoch, value) for the epochs in which `key` was measured and is finite."""
        rows = self.histories.get(role, [])
        return [
            (row["epoch"], row[key]) for row in rows if row.get(key) is not None and math.isfinite(row[key])
        ]


def read_summary(run: RunDirectory) -> Summary:
    if not (require_path(run.path, "The run").is_dir() and run.summary.exists()):
        raise InputError(f"'{run.path}' is not a finished run: it has no summary.json.")
    try:
        summary = Summary.model_validate_json(read_text(run.summary))
    except ValueError as error:
        raise InputError(f"'{run.summary}' is damaged, or from a newer kdtool.") from error
    return summary.model_copy(update={"out": str(run.path)})


def get_run_labels(paths: Sequence[Path]) -> list[str]:
    """Return a distinct relative path for each run. Absolute paths lose their common parent."""
    absolute_parents = [path.parent for path in paths if path.is_absolute()]
    common_parent = os.path.commonpath(absolute_parents) if absolute_parents else ""
    return [str(path.relative_to(common_parent) if path.is_absolute() else path) for path in paths]


def build_repeat_command(label: str, recipe: Recipe, has_control: bool) -> str:
    """Return the command that reproduces the run. User code must be named again on the command line."""
    arguments = ["kdtool", "distill", "--recipe", str(RunDirectory(Path(label)).recipe)]
    for flag, name in (("--teacher", recipe.teacher.model), ("--student", recipe.student.model)):
        if name and is_factory_name(name):
            arguments += [flag, redact_value(name)]
    for name in filter(is_import_path, recipe.methods):
        arguments += ["--method", name]
    if has_control:
        arguments.append("--control")
    return shlex.join(arguments)


def _redact_settings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redact_settings(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_redact_settings, value))
    return redact_value(value) if isinstance(value, str) else value


def _redact_summary(summary: Summary, recipe: Recipe, label: str) -> Summary:
    values = (
        summary.out,
        recipe.data.path,
        recipe.data.unlabelled,
        recipe.teacher.model,
        recipe.student.model,
    )
    known_paths = [parts[1] for value in values if (parts := split_path(str(value)))]
    redacted = summary.model_copy(update={"out": label}, deep=True)
    redacted.notes = [redact_text(note, known_paths) for note in summary.notes]
    redacted.missed = [redact_text(message, known_paths) for message in summary.missed]
    for model in filter(None, (redacted.teacher, redacted.student)):
        model.model = redact_value(model.model)
    return redacted


def load_run_view(run: RunDirectory, summary: Summary, label: str) -> RunView:
    """Read the files of `run` that accompany `summary`. The report calls the run `label`."""
    metrics_files = {role: run.get_metrics_path(role) for role in ("student", "control")}
    try:
        analysis = ErrorAnalysis.model_validate_json(read_text(run.details)) if run.details.exists() else None
        histories = {
            role: [json.loads(line) for line in read_text(file).splitlines()]
            for role, file in metrics_files.items()
            if file.exists()
        }
    except ValueError as error:
        raise InputError(f"The results in '{run.path}' are damaged, or from a newer kdtool.") from error
    recipe = load_recipe(str(run.recipe))
    settings = _redact_settings(recipe.model_dump(mode="json", exclude_unset=True))
    return RunView(
        _redact_summary(summary, recipe, label),
        analysis,
        histories,
        yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
        build_repeat_command(label, recipe, summary.control is not None),
    )
