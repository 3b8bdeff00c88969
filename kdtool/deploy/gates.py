"""Release gates. Each `check_` function returns one message per violation; any message makes the exit code 3."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from pydantic import BaseModel, ValidationError

from kdtool.data.evaluation_split import EvaluationSplit
from kdtool.results import Latency, Timing
from kdtool.utils.errors import InputError, format_list, require_path
from kdtool.utils.files import read_text

FLOAT_TOLERANCE = 1e-9
# The slowdown from a baseline that is allowed: the spread of the baseline's rounds, clamped to this range.
MIN_ALLOWED_SLOWDOWN, MAX_ALLOWED_SLOWDOWN = 0.10, 0.20


def validate_thresholds(
    *, min_accuracy: float | None = None, max_drop: float | None = None, max_latency_ms: float | None = None
) -> None:
    """Raise InputError for a threshold that is out of range or ambiguous. Call it before any long work.

    A negative `max_drop` is valid: it requires an improvement.
    """
    thresholds = {"--min-accuracy": min_accuracy, "--max-drop": max_drop, "--max-latency-ms": max_latency_ms}
    for flag, value in thresholds.items():
        if value is not None and not math.isfinite(value):
            raise InputError(f"{flag} must be a finite number, got {value}.")
    if min_accuracy is not None and not 0 <= min_accuracy <= 100:
        raise InputError(f"--min-accuracy must be a percentage from 0 to 100, got {min_accuracy:g}.")
    if min_accuracy is not None and 0 < min_accuracy <= 1:
        raise InputError(
            f"--min-accuracy is a percentage, so {min_accuracy:g} would pass nearly any model. "
            f"For {100 * min_accuracy:g}%, give --min-accuracy {100 * min_accuracy:g}."
        )
    if max_latency_ms is not None and max_latency_ms < 0:
        raise InputError(f"--max-latency-ms must not be negative, got {max_latency_ms:g}.")


def check_coverage(skipped_count: int) -> list[str]:
    """Check that every image of a split was scored."""
    if not skipped_count:
        return []
    return [f"{skipped_count} image(s) are unreadable and were not scored. Repair or remove them."]


def check_split(split: EvaluationSplit) -> list[str]:
    """Check that a score describes the whole split and unseen images. Apply it with every accuracy gate."""
    violations = check_coverage(split.skipped_count)
    if split.may_be_trained_on:
        violations.append(
            "The model is from release 0.4 or earlier and does not list its training images, so some may have been "
            "scored. Export it again from its run, or put held-out images in a directory named val or test."
        )
    elif split.all_trained_on:
        violations.append("The model trained on all of the scored images. Give --data held-out images.")
    return violations


def check_accuracy(accuracy: float, min_accuracy: float | None) -> list[str]:
    if min_accuracy is None or accuracy >= min_accuracy - FLOAT_TOLERANCE:
        return []
    return [f"Accuracy is {accuracy:.2f}%, below --min-accuracy {min_accuracy:g}."]


def check_drop(drop: float, max_drop: float | None) -> list[str]:
    if max_drop is None or drop <= max_drop + FLOAT_TOLERANCE:
        return []
    return [f"Accuracy drops by {drop:.2f} points, more than --max-drop {max_drop:g}."]


def check_latency(latencies: Sequence[Latency], max_latency_ms: float | None) -> list[str]:
    return [
        f"{latency.path} takes {latency.p50_ms:.2f} ms, more than --max-latency-ms {max_latency_ms:g}."
        for latency in latencies
        if max_latency_ms is not None and not latency.p50_ms <= max_latency_ms
    ]


class _BaselineFile(BaseModel):
    models: list[Timing]


def read_baseline(path: Path, model_names: Sequence[str]) -> dict[str, Timing]:
    """Return each model's baseline timing, matched by path, else by file name, else as the only entry."""
    try:
        timings = _BaselineFile.model_validate_json(read_text(require_path(path, "The baseline"))).models
    except ValidationError as error:
        raise InputError(
            f"'{path}' is not a baseline. Create one: kdtool bench MODEL --json > FILE"
        ) from error
    baselines = {}
    for name in model_names:
        matches = [timing for timing in timings if Path(timing.path) == Path(name)][:1]
        matches = matches or [timing for timing in timings if Path(timing.path).name == Path(name).name]
        matches = matches or (timings if len(model_names) == 1 else [])
        if len(matches) != 1:
            raise InputError(
                f"'{path}' has {len(matches)} timings for '{name}', expected 1. "
                f"It lists {format_list(timing.path for timing in timings)}."
            )
        baselines[name] = matches[0]
    return baselines


def list_baseline_differences(latency: Latency, baseline: Timing) -> list[str]:
    """Return a note for each measurement condition that differs from the baseline's."""
    return [
        f"The baseline for {latency.path} had {key} {getattr(baseline, key)}; "
        f"this run has {getattr(latency, key)}."
        for key in ("cpu", "provider", "threads", "input_shape")
        if getattr(baseline, key) not in (None, getattr(latency, key))
    ]


def check_baseline(latency: Latency, baseline: Timing) -> list[str]:
    """Compare the fastest round of each measurement, because noise only increases latency."""
    rounds = baseline.round_p50_ms or [1.0]
    allowed_slowdown = min(max(MIN_ALLOWED_SLOWDOWN, max(rounds) / min(rounds) - 1), MAX_ALLOWED_SLOWDOWN)
    fastest_baseline_ms = baseline.p50_ms * min(rounds) / median(rounds)
    if min(latency.round_p50_ms) <= fastest_baseline_ms * (1 + allowed_slowdown):
        return []
    return [
        f"{latency.path} takes {latency.p50_ms:.2f} ms, over {allowed_slowdown:.0%} more than "
        f"its baseline's {baseline.p50_ms:.2f}."
    ]
