"""Render each command's result for the terminal. Cells are `Text`, so users' names are never parsed as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from kdtool.report.formatting import (
    format_megabytes,
    format_millions,
    format_milliseconds,
    format_number,
    format_percent,
)
from kdtool.results import (
    Aliases,
    Bench,
    Evaluation,
    Export,
    Fp32Baseline,
    Latency,
    ModelMetrics,
    Predictions,
    Report,
    RunEstimate,
    Summary,
)
from kdtool.tasks import get_summary_task, get_task
from kdtool.utils.console import escape_control_characters

MAX_CLASS_ROWS = 20
MAX_OPERATOR_ROWS = 10
_PROBE_LABELS = {"knn": "k-NN accuracy", "linear": "Linear-probe accuracy"}


def create_text(text: str) -> Text:
    return Text(escape_control_characters(text))


def create_table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1) -> Table:
    """Left-align the first `text_column_count` columns, and right-align the others."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < text_column_count else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(create_text, row))
    return table


def _format_model_row(role: str, model: ModelMetrics) -> list[str]:
    return [
        role,
        model.model,
        f"{model.size} px",
        format_percent(model.accuracy),
        format_millions(model.params),
        format_megabytes(model.bytes),
        format_milliseconds(model.latency_ms),
    ]


def _create_candidate_table(summary: Summary) -> Table:
    rows = (
        [
            "chosen" if candidate.chosen else "",
            candidate.model,
            f"{candidate.size} px",
            format_milliseconds(candidate.latency_ms),
            format_percent(candidate.accuracy),
        ]
        for candidate in summary.candidates
    )
    return create_table(["", "candidate", "input", "latency", "probe accuracy"], rows, text_column_count=2)


def _render_summary(summary: Summary) -> list[RenderableType]:
    student = summary.student
    is_fp32, is_evaluated = student.precision == "fp32", student.accuracy is not None
    rows = [_format_model_row("teacher", summary.teacher)] if summary.teacher else []
    rows.append(_format_model_row("student" if is_fp32 else f"student, {student.precision}", student))
    if summary.control:
        unmeasured = {} if is_fp32 else {"bytes": None, "latency_ms": None}
        control = student.model_copy(update={"accuracy": summary.control.accuracy, **unmeasured})
        rows.append(_format_model_row("control", control))
    conditions = []
    if is_evaluated:
        conditions.append(f"Evaluated on {summary.images.val} validation images.")
    if student.latency_ms is not None:
        conditions.append(
            f"Median latency on {summary.threads} thread(s) of {summary.host or 'this machine'}."
        )
    headers = ["", "model", "input", get_summary_task(summary).metric_name, "params", "ONNX file", "latency"]
    report_hint = " (see report.html)" if is_evaluated else ""
    return [
        *([_create_candidate_table(summary)] if summary.candidates else []),
        create_table(headers, rows, text_column_count=2),
        create_text(" ".join(conditions)),
        create_text(f"Took {summary.seconds:.0f} s. Run directory: {summary.out}{report_hint}"),
    ]


def _render_estimate(estimate: RunEstimate) -> list[RenderableType]:
    outline, counts = estimate.outline, estimate.outline.images
    model_rows = [
        [role, model.model, f"{model.size} px", format_millions(model.params)]
        for role, model in (("teacher", outline.teacher), ("student", outline.student))
        if model
    ]
    plan = {
        "data": f"{outline.task}, {counts.classes} classes; {counts.train} training, {counts.val} validation "
        f"and {counts.unlabelled} unlabelled images",
        "methods": ", ".join(estimate.recipe["methods"]) or "labels only",
        "schedule": f"{estimate.recipe['train']['epochs']} epochs, {estimate.steps} steps, on {outline.device}",
    }
    if outline.teacher:
        frequency = "" if estimate.teacher_cached else ", at every step"
        plan["teacher"] = f"{estimate.teacher_views} views to compute{frequency}"
    plan["time"] = f"about {estimate.seconds / 60:.1f} min, plus the export"
    plan["disk"] = (
        f"{format_megabytes(estimate.run_bytes)} in {outline.out}, "
        f"{format_megabytes(estimate.cache_bytes)} in the cache"
    )
    return [
        create_table(["", "model", "input", "params"], model_rows, text_column_count=2),
        create_table(["plan", ""], plan.items(), text_column_count=2),
        create_text("Nothing was trained or written. --json shows every setting."),
    ]


def format_run(result: Summary | RunEstimate) -> list[RenderableType]:
    return _render_estimate(result) if isinstance(result, RunEstimate) else _render_summary(result)


def format_report(result: Report) -> list[RenderableType]:
    rows = (
        [*_format_model_row(run.out, run.student), f"{run.control.gain:+.1f}" if run.control else "-"]
        for run in result.runs
    )
    metric_name = get_summary_task(result.runs[0]).metric_name
    headers = ["run", "student", "input", metric_name, "params", "ONNX file", "latency", "over control"]
    return [create_table(headers, rows, text_column_count=2), create_text(f"Wrote {result.path}")]


def format_aliases(result: Aliases) -> list[RenderableType]:
    rows = (
        [
            alias.alias,
            alias.model,
            f"{alias.size} px",
            format_millions(alias.params),
            format_megabytes(4 * alias.params),
            format_number(alias.macs, " G", 1e9),
        ]
        for alias in result.models
    )
    headers = ["alias", "timm name", "input", "params", "in fp32", "MACs"]
    return [create_table(headers, rows, text_column_count=2)]


def format_evaluation(result: Evaluation) -> list[RenderableType]:
    if result.accuracy is None:
        return [create_text("Nothing was scored: the model has no head for these images' labels. See --knn.")]
    class_scores, class_header = list(result.per_class.items()), "class"
    if len(class_scores) > MAX_CLASS_ROWS:
        class_header = f"lowest of {len(class_scores)} classes"
        class_scores = sorted(class_scores, key=lambda item: item[1])[:MAX_CLASS_ROWS]
    task = get_task(result.task)
    label = _PROBE_LABELS.get(result.classifier, task.metric_name[0].upper() + task.metric_name[1:])
    lines = [] if result.pixel_accuracy is None else [f"Pixel accuracy: {result.pixel_accuracy:.2f}%."]
    if result.against:
        lines.append(f"{result.against}: {result.against_accuracy:.2f}%. Drop: {result.drop:.2f} points.")
    return [
        create_table(
            [class_header, task.class_metric_name],
            ([name, format_percent(score)] for name, score in class_scores),
        ),
        create_text(f"{label}: {result.accuracy:.2f}% on {result.images} images."),
        *map(create_text, lines),
    ]


def _render_quantization(result: Export, baseline: Fp32Baseline) -> list[RenderableType]:
    rows = [
        [
            name,
            format_percent(model.accuracy),
            format_percent(agreement),
            format_megabytes(model.bytes),
            format_milliseconds(model.latency_ms),
        ]
        for name, model, agreement in (
            ("fp32", baseline, None),
            (f"{result.precision}, {result.scheme}", result, result.agreement),
        )
    ]
    drop = "" if result.drop is None else f" Drop: {result.drop:.2f} points."
    return [
        create_table(["", "accuracy", "agreement", "file", "latency"], rows),
        create_text(f"Measured on {result.images} images that were not used for calibration.{drop}"),
    ]


def format_export(result: Export) -> list[RenderableType]:
    outcome = f"Wrote {result.path}" if result.path else "No file was written"
    lines = [f"{outcome}: {result.precision}, opset {result.opset}, {format_megabytes(result.bytes)}."]
    if result.fp32:
        return [*_render_quantization(result, result.fp32), create_text(lines[0])]
    lines.append(f"ONNX Runtime and PyTorch differ by at most {result.max_difference:.1e}.")
    if result.accuracy is not None:
        lines.append(f"Accuracy: {result.accuracy:.2f}%. Drop from PyTorch: {result.drop:.2f} points.")
    return [create_text(line) for line in lines]


def _create_operator_table(latency: Latency) -> Table:
    total_ms = sum(operator.ms for operator in latency.operators) or 1
    rows = (
        [
            operator.operator,
            operator.slowest,
            str(operator.nodes),
            format_milliseconds(operator.ms),
            format_percent(100 * operator.ms / total_ms),
        ]
        for operator in latency.operators[:MAX_OPERATOR_ROWS]
    )
    return create_table(["operator", "slowest node", "nodes", "time", "fraction"], rows, text_column_count=2)


def format_bench(result: Bench) -> list[RenderableType]:
    rows = [
        [
            latency.path,
            *map(format_milliseconds, (latency.p50_ms, latency.p90_ms, latency.p99_ms)),
            format_number(latency.images_per_second, ""),
            format_milliseconds(latency.load_ms),
            format_megabytes(latency.peak_bytes),
            format_megabytes(latency.bytes),
            format_millions(latency.params),
            format_millions(latency.macs),
            "×".join(map(str, latency.input_shape or ())),
        ]
        for latency in result.models
    ]
    headers = ["model", "p50", "p90", "p99", "images/s", "load", "memory", "file", "params", "MACs", "input"]
    renderables: list[RenderableType] = [create_table(headers, rows)]
    for latency in result.models:
        if latency.operators:
            renderables += [create_text(latency.path), _create_operator_table(latency)]
    first = result.models[0]
    host = f", on {first.host}" if first.host else ""
    return [*renderables, create_text(f"{first.provider}, {first.threads} thread(s), {first.cpu}{host}.")]


def format_predictions(result: Predictions) -> list[RenderableType]:
    """Return tab-separated lines. A table is slow for thousands of rows, and would wrap the paths."""
    lines = (
        "\t".join(
            escape_control_characters(cell).replace("\n", "\\n")
            for cell in (image.path, score.prediction, f"{score.confidence:.4f}", *filter(None, [image.mask]))
        )
        for image in result.predictions
        for score in image.top
    )
    return ["\n".join(lines)]
