"""`--student auto`: the pretrained student, and its input size, that does best within a latency budget."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from kdtool.api.request import Request
from kdtool.data.dataset import Dataset
from kdtool.data.image_size import to_image_size
from kdtool.deploy.exporters.onnx import prepare_for_export, trace_network
from kdtool.deploy.exporters.onnx_graph import InputSpec, make_size_dynamic
from kdtool.deploy.latency import LatencyBenchmark
from kdtool.hardware.device import Device
from kdtool.models.loading import load_network
from kdtool.models.source import resolve_model
from kdtool.results import Candidate
from kdtool.tasks.training import get_training_task
from kdtool.train.pipeline import Pipeline
from kdtool.train.sizes import select_student_size, select_teacher_size
from kdtool.train.student_selection import StudentProbe
from kdtool.train.teacher.head_adaptation import adapt_head
from kdtool.utils.console import logger, track_progress

# Plain CNNs, which every runtime supports and which take any size.
STUDENTS = (
    "mobilenetv3_small",
    "mobilenetv4_small",
    "mobilenetv3",
    "mobilenetv2",
    "efficientnet_b0",
    "resnet18",
)
SIZES = (64, 96, 128, 160, 192, 224)
HEADROOM = 0.95  # of the budget: the trained student is timed again, and timings vary


def time_candidates(
    sizes: Sequence[int], classes: list[str], budget_ms: float, benchmark: LatencyBenchmark
) -> list[Candidate]:
    """Time each student at the largest size that fits, or else at the smallest. Nothing is downloaded for this."""
    candidates = []
    with TemporaryDirectory() as directory, track_progress("Timing students", len(STUDENTS)) as advance:
        for name in STUDENTS:
            network = load_network(resolve_model(name), to_image_size(min(sizes)), pretrained=False)
            network.reset_head(classes)
            model = trace_network(prepare_for_export(network)).model_proto
            make_size_dynamic(model)
            file = InputSpec().write_model(model, network.metadata, Path(directory, "candidate.onnx"))
            for size in sorted(sizes):
                (latency,) = replace(benchmark, seconds=benchmark.seconds / 3).measure_files(
                    {name: file}, {name: size}
                )
                if latency.p50_ms <= HEADROOM * budget_ms or size == min(sizes):
                    best = Candidate(model=name, size=size, latency_ms=latency.p50_ms)
                if latency.p50_ms > HEADROOM * budget_ms:
                    break
            candidates.append(best)
            advance(1)
    return candidates


def _probe_candidates(
    request: Request, data: Dataset, device: Device, candidates: Sequence[Candidate]
) -> None:
    pipeline = Pipeline(request.create_builder(data), device)
    assert pipeline.teacher
    pipeline.store.decode_images()
    adapt_head(pipeline.teacher, pipeline.data, request.recipe.data.seed)
    probe = StudentProbe(pipeline.teacher, pipeline.data)
    for candidate in candidates:
        candidate.accuracy = probe.score_student(
            load_network(resolve_model(candidate.model), to_image_size(candidate.size))
        )
        logger.info(
            f"{candidate.model} at {candidate.size} px: {candidate.latency_ms:.2f} ms, "
            f"{candidate.accuracy:.1f}% with a linear probe."
        )
    max(candidates, key=lambda candidate: (candidate.accuracy, -candidate.latency_ms)).chosen = True


def search_student(
    request: Request,
    data: Dataset,
    device: Device,
    budget_ms: float,
    benchmark: LatencyBenchmark,
    stored_candidates: list[Candidate],
    only_time: bool,
) -> tuple[Request, list[Candidate]]:
    """Return the request for the best student that fits, or else for the fastest. A resumed run has `stored_candidates`."""
    assert request.teacher
    get_training_task(data.task).validate_student_search()
    largest = select_student_size(request.student, data) or SIZES[-1]
    sizes = (
        [request.recipe.student.size] if request.recipe.student.size else [s for s in SIZES if s <= largest]
    )
    candidates = stored_candidates
    if not stored_candidates:
        timed = [] if device.rank else time_candidates(sizes or [largest], data.classes, budget_ms, benchmark)
        candidates = device.gather(timed)[0]
    fitting = [candidate for candidate in candidates if candidate.latency_ms <= budget_ms]
    fitting = fitting or [min(candidates, key=lambda candidate: candidate.latency_ms)]
    largest_candidate = max(fitting, key=lambda candidate: candidate.size)
    teacher_size = request.recipe.teacher.size or select_teacher_size(request.teacher, largest_candidate.size)
    if not (stored_candidates or only_time) and largest_candidate.latency_ms <= budget_ms:
        _probe_candidates(
            request.with_student(largest_candidate.model, largest_candidate.size, teacher_size),
            data,
            device,
            fitting,
        )
        candidates = device.gather(candidates)[0]
    best = next((candidate for candidate in candidates if candidate.chosen), largest_candidate)
    return request.with_student(best.model, best.size, teacher_size), candidates
