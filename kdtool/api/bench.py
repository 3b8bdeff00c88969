"""`kdtool bench`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import validate_call

from kdtool import recipe
from kdtool.data.image_size import to_image_size
from kdtool.deploy import gates
from kdtool.deploy.latency import LatencyBenchmark
from kdtool.deploy.ssh import SshRunner
from kdtool.models.source import WEIGHTS_FILE, ModelSource, is_factory_name, resolve_model
from kdtool.results import Bench, Latency, Timing
from kdtool.run_directory import RunDirectory
from kdtool.utils.console import collect_notes, logger
from kdtool.utils.errors import InputError

MAX_RETRIES = 3


@dataclass(frozen=True)
class _BenchModel:
    source: ModelSource
    size: int | None  # as `--size`; None for the model's own


def _find_teacher(source: ModelSource) -> tuple[str, _BenchModel]:
    """Return the display name and the teacher of the run that contains `source`."""
    run = RunDirectory.find_containing(source.location)
    config = recipe.load_recipe(str(run.recipe)).teacher if run else None
    if not (run and config and config.model):
        raise InputError(f"--with-teacher needs a run that had a teacher, and '{source.name}' is not in one.")
    if is_factory_name(config.model):
        raise InputError(
            f"The teacher of '{run.path}' is the Python factory {config.model}. If you trust it, pass it as a MODEL."
        )
    # A teacher that the run fine-tuned or trained a decoder for stores its input size.
    if run.manifest.is_unedited(run.teacher / WEIGHTS_FILE):
        return f"{run.teacher} (teacher, {config.size} px)", _BenchModel(
            resolve_model(str(run.teacher)), None
        )
    teacher = resolve_model(config.model)
    return f"{teacher.name} (teacher, {config.size} px)", _BenchModel(teacher, config.size)


def _resolve_onnx_file(model: _BenchModel, temporary_path: Path) -> Path:
    """Return an existing ONNX file of `model`, or export one to `temporary_path`."""
    source = model.source
    if source.kind == "onnx":
        return Path(source.target)
    run = RunDirectory.find_by_student(source.location)
    if run and run.onnx.exists() and not model.size:
        return run.onnx

    from kdtool.deploy.exporters.onnx import write_for_timing
    from kdtool.models.configs import has_weights
    from kdtool.models.loading import load_network

    logger.info(f"Exporting {source.name} for timing.")
    network = load_network(source, to_image_size(model.size), has_weights(source))
    return write_for_timing(network, temporary_path)


def _measure_models(
    benchmark: LatencyBenchmark, models: Mapping[str, _BenchModel], baselines: Mapping[str, Timing]
) -> list[Latency]:
    """Time `models`. One that is slower than its baseline is timed again, up to `MAX_RETRIES` times."""
    sizes = {name: model.size for name, model in models.items()}
    with TemporaryDirectory() as directory:
        files = {
            name: _resolve_onnx_file(model, Path(directory, f"{index}.onnx"))
            for index, (name, model) in enumerate(models.items())
        }
        latencies = {latency.path: latency for latency in benchmark.measure_files(files, sizes)}
        for _ in range(MAX_RETRIES):
            slow_files = {
                name: files[name]
                for name, baseline in baselines.items()
                if gates.check_baseline(latencies[name], baseline)
            }
            if not slow_files:
                break
            logger.info("Slower than the baseline. Timing again to rule out background load.")
            latencies |= {latency.path: latency for latency in benchmark.measure_files(slow_files, sizes)}
    return list(latencies.values())


@validate_call
def bench(
    *models: str | Path,
    threads: int | None = None,
    provider: str = "cpu",
    max_latency_ms: float | None = None,
    baseline: Path | None = None,
    with_teacher: bool = False,
    size: int | None = None,
    seconds: float = 3.0,
    profile: bool = False,
    ssh: str | None = None,
    ssh_python: str = "python3",
) -> Bench:
    """Measure the latency of each model. The gates apply to `models`, and not to their teachers."""
    gates.validate_thresholds(max_latency_ms=max_latency_ms)
    remote = SshRunner(ssh, ssh_python) if ssh else None
    benchmark = LatencyBenchmark(threads, provider, seconds, remote, memory=True, profile=profile)
    benchmark.check_availability()
    with collect_notes() as notes:
        gated_models = {name: _BenchModel(resolve_model(name), size) for name in map(str, models)}
        baselines = gates.read_baseline(baseline, list(gated_models)) if baseline else {}
        teachers = dict(_find_teacher(model.source) for model in gated_models.values() if with_teacher)
        latencies = _measure_models(benchmark, gated_models | teachers, baselines)
        missed = gates.check_latency(latencies[: len(gated_models)], max_latency_ms)
        for latency in latencies:
            if latency.nodes_on_cpu:
                logger.warning(
                    f"{latency.nodes_on_cpu} node(s) of {latency.path} fall back from {latency.provider} to the CPU."
                )
            if baseline_timing := baselines.get(latency.path):
                for difference in gates.list_baseline_differences(latency, baseline_timing):
                    logger.warning(difference)
                missed += gates.check_baseline(latency, baseline_timing)
    return Bench(models=latencies, missed=missed, notes=notes)
