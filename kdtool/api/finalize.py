"""The last stage of `distill`: save and export the student, benchmark it and its teacher, and compare the metrics."""

from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from kdtool.api.run_writer import write_entry, write_student, write_text_entry
from kdtool.data.dataset import Dataset
from kdtool.data.samples import select_stratified_subset
from kdtool.deploy.exporters.onnx import prepare_for_export, write_for_timing, write_onnx
from kdtool.deploy.exporters.onnx_graph import InputSpec
from kdtool.deploy.latency import LatencyBenchmark
from kdtool.deploy.quantization.schemes import CALIBRATION_IMAGE_COUNT, calibrate_quantizer
from kdtool.evaluation.evaluator import evaluate_predictor
from kdtool.evaluation.torch_predictor import TorchPredictor
from kdtool.models.network import Network
from kdtool.models.onnx_model import OnnxModel
from kdtool.models.saving import save_network
from kdtool.report.error_analysis import analyze_errors
from kdtool.report.recommendations import get_recommendations
from kdtool.results import Control, Latency, Summary
from kdtool.run_directory import RunDirectory
from kdtool.tasks.metrics import Metric
from kdtool.train.pipeline import Pipeline
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError

MetricsByRole = dict[str, Metric]  # "teacher", "student" and "control"


def _write_student_onnx(student: Network, dataset: Dataset, file: Path) -> Path:
    write_onnx(student, file)
    if student.metadata.precision == "int8":
        samples = select_stratified_subset(dataset.train + dataset.unlabelled, CALIBRATION_IMAGE_COUNT)
        quantizer = calibrate_quantizer(onnx.load(file), student.metadata, samples)
        InputSpec().write_model(quantizer.quantize_static(), student.metadata, file)
    return file


def measure_untrained_latency(benchmark: LatencyBenchmark, student: Network, dataset: Dataset) -> Latency:
    """Latency does not depend on the weights, so the budget can be checked before training."""
    with TemporaryDirectory() as directory:
        file = _write_student_onnx(student, dataset, Path(directory, "student.onnx"))
        return benchmark.measure_files({"The student": file})[0]


def _export_student(student: Network, dataset: Dataset, run: RunDirectory) -> None:
    logger.info("Exporting to ONNX, and measuring latency.")
    try:
        with write_entry(run, run.onnx) as temporary_path:
            _write_student_onnx(student, dataset, temporary_path)
    except InputError as error:
        raise InputError(
            f"{error}\nThe trained student is in '{run.student}'. To finish the run, add: --resume --no-export"
        ) from error


def _measure_latencies(
    benchmark: LatencyBenchmark, teacher: Network | Path | None, run: RunDirectory, summary: Summary
) -> Latency:
    """Store both models' latency and file size in `summary`, and return the student's measurement."""
    student_files = {"The student": run.onnx}
    if teacher and benchmark.remote:
        summary.notes.append(
            "The teacher was not sent to the device. To time it there: bench --with-teacher --ssh"
        )
        teacher = None
    try:
        with TemporaryDirectory() as directory:
            if isinstance(teacher, Network):
                teacher = write_for_timing(teacher, Path(directory, "teacher.onnx"))
            latencies = benchmark.measure_files(student_files | ({"The teacher": teacher} if teacher else {}))
    except InputError as error:
        latencies = benchmark.measure_files(student_files)
        summary.notes.append(f"The teacher was not timed. {error}")
    for model, latency in zip((summary.student, summary.teacher), latencies, strict=False):
        if model:
            model.latency_ms, model.bytes = latency.p50_ms, latency.bytes
    summary.threads = latencies[0].threads or summary.threads
    return latencies[0]


def finalize_run(
    pipeline: Pipeline,
    student: Network,
    metrics: MetricsByRole,
    run: RunDirectory,
    summary: Summary,
    benchmark: LatencyBenchmark | None,
) -> Latency | None:
    """Save, export and benchmark the student, and complete `summary`. Without `benchmark`, nothing is exported."""
    with write_student(run) as directory:
        save_network(student.cpu(), directory)
    summary.student.params = prepare_for_export(student).parameter_count
    teacher = latency = None
    if pipeline.teacher and summary.teacher:
        teacher = pipeline.teacher.merge_head(pipeline.dataset.classes)
        summary.teacher.params = teacher.parameter_count
    if benchmark:
        _export_student(student, pipeline.dataset, run)
        teacher_model = teacher and (teacher.adapter.file or teacher)
        latency = _measure_latencies(benchmark, teacher_model, run, summary)
        summary.student.precision = student.metadata.precision
    if "control" in metrics:  # both in fp32, so that the gain excludes quantization error
        gain, margin = metrics["student"].compare_with(metrics["control"])
        summary.control = Control(accuracy=metrics["control"].accuracy, gain=gain, margin=margin)
    if summary.student.precision == "int8":  # report the accuracy of the exported file
        summary.student.float_accuracy = metrics["student"].accuracy
        metrics["student"] = evaluate_predictor(OnnxModel(run.onnx), pipeline.dataset.val)
    if "student" in metrics:
        summary.student.accuracy = metrics["student"].accuracy
        analysis = analyze_errors(metrics, pipeline.dataset, TorchPredictor(student))
        write_text_entry(run, run.details, analysis.model_dump_json())
    summary.notes += get_recommendations(summary, pipeline.recipe)
    return latency
