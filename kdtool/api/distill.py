"""`kdtool distill`: load the data and the models, adapt the teacher, train, and finalize the run."""

import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pydantic import validate_call

from kdtool.api import run_writer
from kdtool.api.finalize import MetricsByRole, finalize_run, measure_untrained_latency
from kdtool.api.request import Request, make_request
from kdtool.api.search import search_student
from kdtool.config import Recipe, ResizeMode
from kdtool.data.dataset import Dataset, load_dataset
from kdtool.deploy import gates
from kdtool.deploy.latency import LatencyBenchmark
from kdtool.deploy.ssh import SshRunner
from kdtool.hardware.device import handle_out_of_memory, select_device
from kdtool.methods.registry import get_default_settings
from kdtool.models.network import Network
from kdtool.recipe import dump_recipe
from kdtool.report.html import render_report
from kdtool.report.model_card import render_model_card
from kdtool.report.recommendations import is_near_chance
from kdtool.report.run_view import get_run_labels, load_run_view
from kdtool.results import Candidate, DatasetCounts, ModelMetrics, RunEstimate, Summary
from kdtool.run_directory import FORMAT, RunDirectory, read_training_digests
from kdtool.runtimes.benchmark import get_default_thread_count
from kdtool.train.estimate import estimate_run
from kdtool.train.pipeline import Pipeline
from kdtool.train.teacher_adaptation import prepare_teacher
from kdtool.utils.console import collect_notes, logger, suppress_logging
from kdtool.utils.errors import InputError, handle_cpu_out_of_memory

TIMING_SECONDS = 1.5
_OUT_OF_MEMORY_FIX = "Restart with a smaller --size, or a smaller batch, such as --set train.batch_size=4"


@validate_call
def distill(
    teacher: str | Path | None = None,
    student: str | Path | None = None,
    data: Path | None = None,
    *,
    unlabelled: Path | None = None,
    recipe: str | Path = "default",
    out: Path | None = None,
    epochs: int | None = None,
    size: int | None = None,
    teacher_size: int | None = None,
    resize: ResizeMode | None = None,
    seed: int | None = None,
    device: str = "auto",
    settings: Mapping[str, Any] | None = None,
    methods: Sequence[str] = (),
    control: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    export: bool = True,
    min_accuracy: float | None = None,
    max_drop: float | None = None,
    max_latency_ms: float | None = None,
    threads: int | None = None,
    provider: str = "cpu",
    ssh: str | None = None,
    ssh_python: str = "python3",
    dry_run: bool = False,
) -> Summary | RunEstimate | None:
    """Train a student. `settings` maps dotted recipe keys to values.

    Returns a `RunEstimate` with `dry_run`, and None in the secondary processes of `torchrun`.
    """
    start_time = time.monotonic()
    gates.validate_thresholds(min_accuracy=min_accuracy, max_drop=max_drop, max_latency_ms=max_latency_ms)
    arguments = {
        "teacher.model": teacher and str(teacher),
        "student.model": student and str(student),
        "data.path": data,
        "data.unlabelled": unlabelled,
        "train.epochs": epochs,
        "student.size": size,
        "teacher.size": teacher_size,
        "views.resize": resize,
        "seed": seed,
    }
    overrides = {**(settings or {}), **{key: value for key, value in arguments.items() if value is not None}}
    with (
        collect_notes() as notes,
        handle_out_of_memory(_OUT_OF_MEMORY_FIX),
        handle_cpu_out_of_memory(_OUT_OF_MEMORY_FIX),
        ExitStack() as stack,
    ):
        request = make_request(str(recipe), overrides, methods, control)
        if max_latency_ms is not None and not export:
            raise InputError(
                "--max-latency-ms applies to the exported student, so it conflicts with --no-export."
            )
        if request.auto and max_latency_ms is None:
            raise InputError(
                "--student auto selects the best student within a budget: add --max-latency-ms MS."
            )
        benchmark = LatencyBenchmark(
            threads, provider, TIMING_SECONDS, SshRunner(ssh, ssh_python) if ssh else None
        )
        benchmark.check_availability()
        hardware = select_device(device, request.recipe.train.mixed_precision)
        is_main_process = hardware.rank == 0
        stack.enter_context(suppress_logging(not is_main_process))
        run = RunDirectory(out.expanduser()) if out else RunDirectory.select_default(request.name, resume)
        run_writer.check_run_directory(run, resume, overwrite, request.reads)
        stored_inputs = run_writer.get_active_run(run).read_inputs() if resume else {}
        hardware.gather(None)  # barrier: every process reads the directory before the main process writes
        if resume and not stored_inputs:
            logger.info(f"There is nothing to resume in '{run.path}', so the run starts from the beginning.")

        training_digests = read_training_digests(
            request.student.location, request.teacher.location if request.teacher else None
        )
        dataset = load_dataset(
            request.recipe.data,
            request.labelled,
            training_digests,
            records=request.read_training_records(),
            legacy_splits=bool(stored_inputs) and "resize" not in stored_inputs.get("views", {}),
        )
        _validate_accuracy_gates(request, dataset, min_accuracy, max_drop)
        candidates = [Candidate(**fields) for fields in stored_inputs.get("candidates", [])]
        if request.auto and max_latency_ms is not None:
            request, candidates = search_student(
                request, dataset, hardware, max_latency_ms, benchmark, candidates, dry_run
            )
        pipeline = Pipeline(request.create_builder(dataset), hardware, stored_inputs)
        summary = _create_summary(request, pipeline, run, candidates, ssh)
        if max_latency_ms is not None:
            _check_latency_budget(pipeline, benchmark, summary, max_latency_ms)
        if dry_run:
            estimate = RunEstimate(
                outline=summary,
                recipe=pipeline.recipe.model_dump(mode="json"),
                missed=summary.missed,
                **estimate_run(pipeline, control),
            )
            estimate.notes = notes
            return estimate if is_main_process else None
        if summary.missed:
            _complete_summary(summary, notes, start_time)
            return summary if is_main_process else None

        stack.enter_context(_explain_resume(run))
        if is_main_process:
            stack.enter_context(run_writer.lock_run_directory(run))
            run_writer.check_run_directory(run, resume, overwrite, request.reads)  # again, now under the lock
            inputs = pipeline.get_resume_inputs()
            if candidates:
                inputs |= {"candidates": [candidate.model_dump() for candidate in candidates]}
            if request.labelled:
                training_digests = training_digests | {sample.digest for sample in dataset.train}
            defaults = get_default_settings(request.methods)
            run_writer.start_run(
                run, inputs, defaults, dump_recipe(pipeline.recipe), training_digests, overwrite
            )
        hardware.gather(None)
        active_run = run_writer.get_active_run(run)
        start_time -= active_run.get_training_seconds()
        control = control or active_run.get_checkpoint_path("control").exists()
        network, metrics = _train_models(pipeline, active_run, summary, control)
        if not is_main_process:
            return None
        if latency := finalize_run(
            pipeline, network, metrics, active_run, summary, benchmark if export else None
        ):
            summary.missed = gates.check_latency([latency], max_latency_ms)
        summary.missed += _check_accuracy_gates(summary, min_accuracy, max_drop)
        _complete_summary(summary, notes, start_time)
        _write_results(run, summary, network, pipeline.recipe)
    return summary


@contextmanager
def _explain_resume(run: RunDirectory) -> Iterator[None]:
    instruction = (
        f"run the same command, without --overwrite, and with: --resume --out {shlex.quote(str(run.path))}"
    )
    try:
        yield
    except KeyboardInterrupt:
        logger.info(f"Interrupted. To continue, {instruction}")
        raise
    except OSError as error:
        raise InputError(
            f"{error}\nThe last checkpoint is intact. After fixing the cause, {instruction}"
        ) from error


def _validate_accuracy_gates(
    request: Request, dataset: Dataset, min_accuracy: float | None, max_drop: float | None
) -> None:
    """Raise InputError for a gate that the run could not evaluate."""
    if max_drop is not None and not request.teacher:
        raise InputError(
            "--max-drop compares the student with its teacher, and this recipe has none. Use --min-accuracy."
        )
    if (min_accuracy, max_drop) == (None, None):
        return
    if not dataset.val:
        raise InputError(
            "--min-accuracy and --max-drop need labelled validation images, and the data has none."
        )
    if violations := gates.check_coverage(dataset.skipped_count):
        raise InputError(f"An accuracy gate needs the whole validation split. {violations[0]}")


def _check_accuracy_gates(summary: Summary, min_accuracy: float | None, max_drop: float | None) -> list[str]:
    accuracy, teacher_accuracy = (
        summary.student.accuracy,
        summary.teacher.accuracy if summary.teacher else None,
    )
    if accuracy is None:
        return []
    violations = gates.check_accuracy(accuracy, min_accuracy)
    return violations + (
        [] if teacher_accuracy is None else gates.check_drop(teacher_accuracy - accuracy, max_drop)
    )


def _get_model_metrics(name: str, network: Network) -> ModelMetrics:
    return ModelMetrics(model=name, size=network.size.height, params=network.parameter_count)


def _create_summary(
    request: Request, pipeline: Pipeline, run: RunDirectory, candidates: list[Candidate], host: str | None
) -> Summary:
    """Return and log the part of the summary that is known before training."""
    builder, dataset = pipeline.builder, pipeline.dataset
    student = _get_model_metrics(request.student.name, builder.student)
    teacher = None
    if request.teacher and builder.teacher:
        teacher = _get_model_metrics(request.teacher.name, builder.teacher)
    counts = DatasetCounts(
        classes=len(dataset.classes),
        train=len(dataset.train),
        val=len(dataset.val),
        unlabelled=len(dataset.unlabelled),
    )
    logger.info(
        f"{counts.train} training, {counts.val} validation and {counts.unlabelled} unlabelled images "
        f"in {counts.classes} classes. "
        + (f"Teacher {teacher.model} at {teacher.size} px. " if teacher else "")
        + f"Student {student.model} at {student.size} px, on {pipeline.device.torch_device}."
    )
    return Summary(
        format=FORMAT,
        out=str(run.path),
        teacher=teacher,
        student=student,
        candidates=candidates,
        task=builder.student.metadata.task,
        classifier="head" if request.labelled else "knn",
        images=counts,
        device=str(pipeline.device.torch_device),
        threads=get_default_thread_count(),
        host=host,
        seconds=0,
    )


def _complete_summary(summary: Summary, logged_notes: list[str], start_time: float) -> None:
    summary.notes = list(dict.fromkeys(logged_notes + summary.notes))
    summary.seconds = round(time.monotonic() - start_time, 1)


def _check_latency_budget(
    pipeline: Pipeline, benchmark: LatencyBenchmark, summary: Summary, budget_ms: float
) -> None:
    """Benchmark the untrained student, and store a missed budget in `summary`."""
    student = pipeline.builder.copy_student()
    if any(candidate.chosen for candidate in summary.candidates) and student.metadata.precision == "fp32":
        return  # the search has measured it
    latency = (
        None if pipeline.device.rank else measure_untrained_latency(benchmark, student, pipeline.dataset)
    )
    if latency := pipeline.device.gather(latency)[0]:
        summary.student.latency_ms, summary.threads = latency.p50_ms, latency.threads or summary.threads
        summary.missed = gates.check_latency([latency], budget_ms)
    if summary.missed:
        summary.notes.append("Nothing was trained. Try a smaller --size, or --student auto.")


def _train_models(
    pipeline: Pipeline, run: RunDirectory, summary: Summary, control: bool
) -> tuple[Network, MetricsByRole]:
    """Adapt the teacher, and train the student and the control. Returns the student and all metrics."""
    metrics = {"teacher": prepare_teacher(pipeline, run)}
    if summary.teacher and pipeline.teacher:
        summary.teacher.taught_in = pipeline.teacher.precision.name
    if summary.teacher and metrics["teacher"]:
        summary.teacher.accuracy = metrics["teacher"].accuracy
        logger.info(f"Teacher: {summary.teacher.accuracy:.1f}% on the validation split.")
        if is_near_chance(summary.teacher.accuracy, summary.images.classes):
            logger.warning("The teacher is near chance. Check the labels, or try another teacher.")

    result = pipeline.train_student(run)
    if problem := result.history[-1].get("problem"):
        summary.notes.append(problem)
    metrics |= {"student": result.metric, "control": pipeline.train_control(run).metric if control else None}
    return result.network, {role: metric for role, metric in metrics.items() if metric}


def _write_results(run: RunDirectory, summary: Summary, student: Network, recipe: Recipe) -> None:
    """Write the model card, the report and the summary."""
    active_run = run_writer.get_active_run(run)
    card = render_model_card(active_run.student, summary, student.metadata, recipe, student.factory)
    run_writer.write_model_card(active_run, card)
    view = load_run_view(active_run, summary, *get_run_labels([run.path]))
    run_writer.write_text_entry(active_run, active_run.report, render_report([view]))
    run_writer.finish_run(run, summary.model_dump_json(indent=2) + "\n")
