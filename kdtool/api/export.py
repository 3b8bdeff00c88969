"""`kdtool export`."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from pydantic import validate_call

from kdtool import recipe
from kdtool.data.class_names import read_classes
from kdtool.data.evaluation_split import TrainingHistory, load_calibration_split, load_evaluation_split
from kdtool.data.image_size import to_image_size
from kdtool.data.sample import unpack_sample
from kdtool.data.training_record import encode_training_record
from kdtool.deploy import gates
from kdtool.deploy.exporters.checksum import check_replaceable
from kdtool.deploy.exporters.onnx import DEFAULT_OPSET, check_opset, write_onnx
from kdtool.deploy.exporters.onnx_graph import InputSpec
from kdtool.deploy.latency import LatencyBenchmark
from kdtool.deploy.quantization.quantizer import MIN_INT8_OPSET
from kdtool.deploy.quantization.schemes import CALIBRATION_IMAGE_COUNT, WEIGHTS_ONLY_SCHEME
from kdtool.deploy.quantization.selection import select_scheme
from kdtool.evaluation.evaluator import evaluate_predictor
from kdtool.evaluation.predictor import apply_class_names
from kdtool.evaluation.torch_predictor import TorchPredictor
from kdtool.models.loading import load_network
from kdtool.models.metadata import ModelMetadata
from kdtool.models.network import Network
from kdtool.models.onnx_model import OnnxModel
from kdtool.models.source import ModelSource, resolve_model
from kdtool.results import Export, Fp32Baseline
from kdtool.run_directory import RunDirectory, read_training_digests
from kdtool.runtimes.inputs import check_input_shape
from kdtool.utils.console import collect_notes, logger
from kdtool.utils.errors import InputError, require_path
from kdtool.utils.files import check_output, write_atomically

PRECISIONS = ("fp32", "fp16", "int8")
DEFAULT_MAX_DROP = 1.0
TIMING_SECONDS = 1.5
SLOWDOWN_NOTE_RATIO = 1.1
MIN_RELIABLE_IMAGES = 200


class _GateMissedError(Exception):
    """Aborts `write_atomically`, so that the temporary file is discarded."""


@dataclass(frozen=True)
class _ExportJob:
    source: ModelSource
    network: Network
    precision: str
    opset: int
    input_spec: InputSpec
    max_drop: float | None

    def export_with_data(self, path: Path, data: Path | None) -> Export:
        """Write `path`. A precision below fp32 is validated on `data`, or else on the data of the model's run."""
        if self.precision != "fp32" and (data := data or _find_run_data(self.source)):
            return self._export_quantized(path, data)
        if self.precision == "int8":
            raise InputError("--precision int8 needs calibration and validation images: add --data PATH.")
        if data:
            return self._export_and_evaluate(path, data)
        if self.max_drop is not None:
            raise InputError("--max-drop needs validation images: add --data PATH.")
        return self._export_float(path)

    def _read_training_history(self) -> TrainingHistory:
        return self.network.metadata.get_training_history(read_training_digests(self.source.location))

    def _export_float(self, path: Path) -> Export:
        difference = write_onnx(self.network, path, self.opset, self.input_spec, self.precision == "fp16")
        return self._create_result(path, difference)

    def _create_result(self, path: Path, max_difference: float) -> Export:
        return Export(
            path=None,
            bytes=path.stat().st_size,
            precision=self.precision,
            opset=self.opset,
            max_difference=max_difference,
        )

    def _export_and_evaluate(self, path: Path, data: Path) -> Export:
        split = load_evaluation_split(data, self._read_training_history())
        samples = split.samples
        reference_accuracy = evaluate_predictor(TorchPredictor(self.network), samples).accuracy
        result = self._export_float(path)
        result.images = len(samples)
        result.accuracy = evaluate_predictor(OnnxModel(path), samples).accuracy
        result.drop = reference_accuracy - result.accuracy
        result.missed = gates.check_drop(result.drop, self.max_drop)
        if self.max_drop is not None:
            result.missed += gates.check_split(split)
        return result

    def _export_quantized(self, path: Path, data: Path) -> Export:
        calibration_count = CALIBRATION_IMAGE_COUNT if self.precision == "int8" else 0
        split = load_calibration_split(data, self._read_training_history(), calibration_count)
        max_drop = DEFAULT_MAX_DROP if self.max_drop is None else self.max_drop
        with TemporaryDirectory() as directory:
            fp32_path = Path(directory, "fp32.onnx")
            difference = write_onnx(self.network, fp32_path, self.opset)
            selection = select_scheme(fp32_path, path, self.precision, self.input_spec, split, max_drop)
            # Both files are timed with the same input.
            self.input_spec.write_model(onnx.load(fp32_path), self.network.metadata, fp32_path)
            benchmark = LatencyBenchmark(seconds=TIMING_SECONDS)
            fp32, quantized = benchmark.measure_files({"fp32": fp32_path, self.precision: path})
        result = self._create_result(path, difference).model_copy(
            update=selection.results[-1].model_dump(exclude={"passed"})
        )
        result.tried = selection.results
        result.missed = selection.violations + gates.check_split(split)
        result.latency_ms = quantized.p50_ms
        result.fp32 = Fp32Baseline(accuracy=selection.fp32_accuracy, bytes=fp32.bytes, latency_ms=fp32.p50_ms)
        if quantized.p50_ms > SLOWDOWN_NOTE_RATIO * fp32.p50_ms:
            logger.warning(
                f"fp32 is faster on this machine: {fp32.p50_ms:.2f} ms against {quantized.p50_ms:.2f} ms for "
                f"{self.precision}. Time both on the device with bench --ssh."
            )
        if result.scheme == WEIGHTS_ONLY_SCHEME:
            logger.warning(
                "Only the weights are INT8: the file is smaller, but no faster than fp32. "
                "For INT8 arithmetic, train with --recipe qat."
            )
        if len(split.samples) < MIN_RELIABLE_IMAGES:
            logger.warning(f"The drop was measured on only {len(split.samples)} images, so it is imprecise.")
        return result


def _find_run_data(source: ModelSource) -> Path | None:
    """Return the training data of the run that contains `source`, if it still exists."""
    if not (run := RunDirectory.find_containing(source.location)):
        return None
    config = recipe.load_recipe(str(run.recipe)).data
    path = config.path or config.unlabelled or unpack_sample()
    return path if path.exists() else None


def _add_training_record(metadata: ModelMetadata, source: ModelSource) -> ModelMetadata:
    """Fill `trained_on` for a run from release 0.4 or earlier, which stores only its images' digests."""
    if metadata.trained_on or not (digests := read_training_digests(source.location)):
        return metadata
    return metadata.model_copy(update={"trained_on": encode_training_record([], digests=digests)})


def _check_output_path(path: Path) -> None:
    check_output(path, ".onnx")
    check_replaceable(path)


def _get_default_output(job: _ExportJob, embedding: bool, size: int | None) -> Path:
    is_default_precision = job.precision == job.network.metadata.precision == "fp32"
    precision = None if is_default_precision else job.precision
    variant = RunDirectory.format_variant(
        embedding, size, precision, job.input_spec.batch_size, job.input_spec.uint8
    )
    run = RunDirectory.find_by_student(job.source.location)
    return run.get_export_path(variant) if run else Path(f"{job.source.slug}{variant}.onnx")


@validate_call
def export(
    model: str | Path,
    *,
    out: Path | None = None,
    precision: str = "fp32",
    data: Path | None = None,
    max_drop: float | None = None,
    opset: int | None = None,
    embedding: bool = False,
    classes: Path | None = None,
    size: int | None = None,
    batch_size: int | None = None,
    uint8_input: bool = False,
) -> Export:
    """Write `model` as one ONNX file. If a gate is missed, no file is written and `path` is None."""
    gates.validate_thresholds(max_drop=max_drop)
    precision = precision.lower()
    if precision not in PRECISIONS:
        raise InputError(f"--precision must be fp32, fp16 or int8, got '{precision}'.")
    opset = DEFAULT_OPSET if opset is None else opset
    check_opset(opset)
    if precision == "int8" and opset < MIN_INT8_OPSET:
        raise InputError(f"--precision int8 needs --opset {MIN_INT8_OPSET} or later, got {opset}.")
    data = data and require_path(data, "The data")
    class_names = read_classes(classes) if classes else None
    source = resolve_model(str(model))
    if out:
        _check_output_path(out)

    with collect_notes() as notes:
        network = load_network(source, to_image_size(size))
        network.metadata = _add_training_record(apply_class_names(network.metadata, class_names), source)
        check_input_shape((batch_size or 1, 3, *network.size), "The exported input")
        if embedding:
            network.reset_head([])
        else:
            network.require_classifier()
        job = _ExportJob(source, network, precision, opset, InputSpec(batch_size, uint8_input), max_drop)
        if not out:
            out = _get_default_output(job, embedding, size)
            _check_output_path(out)
        with suppress(_GateMissedError), write_atomically(out) as temporary_path:
            result = job.export_with_data(temporary_path, data)
            if result.missed:
                raise _GateMissedError
            check_replaceable(out)  # it may have been created during the export
            result.path = str(out)
    result.notes = notes
    return result
