"""Render a self-contained HTML report for one run, or for a comparison of runs."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from kdtool.report import formatting
from kdtool.report.charts import PLOT_LEFT, PLOT_RIGHT, Chart, Point, create_chart
from kdtool.report.recommendations import get_headlines
from kdtool.report.run_view import RunView
from kdtool.results import ModelMetrics
from kdtool.run_directory.signatures import add_report_checksum
from kdtool.tasks import get_summary_task


def _get_latency_points(model: ModelMetrics | None) -> list[Point]:
    return (
        [(model.latency_ms, model.accuracy)]
        if model and model.latency_ms and model.accuracy is not None
        else []
    )


def _create_charts(runs: Sequence[RunView]) -> list[Chart]:
    summary = runs[0].summary
    if len(runs) > 1:
        latency_series = [(run.summary.out, _get_latency_points(run.summary.student)) for run in runs]
        curves = [(run.summary.out, run, "student") for run in runs]
    else:
        latency_series = [("student", _get_latency_points(summary.student))]
        if summary.control:
            # The control is an fp32 model, so only an fp32 student has its latency.
            control = summary.student.model_copy(update={"accuracy": summary.control.accuracy})
            latency_series.append(
                ("control", _get_latency_points(control) if control.precision == "fp32" else [])
            )
        latency_series.append(("teacher", _get_latency_points(summary.teacher)))
        curves = [(role, runs[0], role) for role in runs[0].histories]
    accuracy_series = [(name, run.get_curve(role, "accuracy")) for name, run, role in curves]
    loss_series = [(name, run.get_curve(role, "loss")) for name, run, role in curves]
    metric_name = get_summary_task(summary).metric_name
    charts = [
        create_chart(f"{metric_name} (%) against latency", "milliseconds", latency_series, log_x=True),
        create_chart(f"{metric_name} (%) during training", "epoch", accuracy_series),
        create_chart("training loss", "epoch", loss_series),
    ]
    return [chart for chart in charts if chart]


def get_report_notes(runs: Sequence[RunView]) -> list[str]:
    """Return the notes of each run, preceded by the reasons why the runs' results are not comparable."""
    if len(runs) == 1:
        return runs[0].summary.notes
    summaries = [run.summary for run in runs]
    fingerprints = {run.error_analysis.validation for run in runs if run.error_analysis}
    protocols = {(summary.images.val, summary.task, summary.classifier) for summary in summaries}
    notes = []
    if len(fingerprints) > 1 or len(protocols) > 1:
        notes.append("These runs were not evaluated on the same images with the same protocol.")
    if len({(summary.threads, summary.host) for summary in summaries}) > 1:
        notes.append("These runs were not timed on the same device with the same thread count.")
    return notes + [f"{summary.out}: {note}" for summary in summaries for note in summary.notes]


def render_report(runs: Sequence[RunView], thumbnails: bool = True) -> str:
    """Return the HTML of the report. Without `thumbnails`, it has no validation images and no image names."""
    environment = Environment(
        loader=PackageLoader("kdtool.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    html = environment.get_template("report.html.jinja").render(
        runs=runs,
        task=get_summary_task(runs[0].summary),
        headlines=get_headlines(runs[0].summary),
        notes=get_report_notes(runs),
        charts=_create_charts(runs),
        plot_left=PLOT_LEFT,
        plot_right=PLOT_RIGHT,
        show_thumbnails=thumbnails,
        formatting=formatting,
    )
    return add_report_checksum(html.encode(errors="backslashreplace").decode())
