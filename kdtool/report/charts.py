"""Compute the coordinates of the HTML report's SVG charts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from statistics import fmean

PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, PLOT_BOTTOM = 44, 388, 12, 208  # in a view box of 400×250
MAX_POINTS = PLOT_RIGHT - PLOT_LEFT  # per series

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    name: str
    points: list[Point]
    color_index: int  # index among the requested series, empty ones included, so that charts agree


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]


def _compute_ticks(values: Sequence[float], logarithmic: bool, min_step: float) -> list[float]:
    """Return round tick values whose range contains `values`."""
    low, high = min(values), max(values)
    if logarithmic:
        return [10.0**power for power in range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 2)]
    target_step = max((high - low) / 5, min_step)
    magnitude = 10.0 ** math.floor(math.log10(target_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= target_step)
    first_index, last_index = math.floor(low / step), math.ceil(high / step)
    if first_index == last_index:
        first_index -= 1
    return [step * index for index in range(first_index, last_index + 1)]


def _downsample_points(points: list[Point]) -> list[Point]:
    """Average consecutive points down to `MAX_POINTS`. The first and the last point are kept exactly."""
    if len(points) <= MAX_POINTS:
        return points
    first, *interior, last = points
    windows = batched(interior, math.ceil(len(interior) / (MAX_POINTS - 2)))
    return [first, *((fmean(x for x, _ in window), fmean(y for _, y in window)) for window in windows), last]


def create_chart(
    title: str, x_label: str, named_points: Sequence[tuple[str, list[Point]]], log_x: bool = False
) -> Chart | None:
    """Return the chart in view box coordinates, or None if there are no points."""
    all_series = [
        Series(name, _downsample_points(points), index)
        for index, (name, points) in enumerate(named_points)
        if points
    ]
    if not all_series:
        return None
    x_values, y_values = zip(*(point for series in all_series for point in series.points), strict=True)
    x_ticks, y_ticks = _compute_ticks(x_values, log_x, 1), _compute_ticks(y_values, False, 0.01)
    scale = math.log10 if log_x else float

    def project_x(value: float) -> float:
        fraction = (scale(value) - scale(x_ticks[0])) / (scale(x_ticks[-1]) - scale(x_ticks[0]))
        return round(PLOT_LEFT + fraction * (PLOT_RIGHT - PLOT_LEFT), 1)

    def project_y(value: float) -> float:
        fraction = (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(PLOT_BOTTOM - fraction * (PLOT_BOTTOM - PLOT_TOP), 1)

    return Chart(
        title,
        x_label,
        [(project_x(tick), f"{tick:g}") for tick in x_ticks],
        [(project_y(tick), f"{tick:g}") for tick in y_ticks],
        [
            Series(series.name, [(project_x(x), project_y(y)) for x, y in series.points], series.color_index)
            for series in all_series
        ],
    )
