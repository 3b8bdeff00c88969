"""Select the fastest quantization scheme that passes validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from kdtool.data.evaluation_split import CalibrationSplit
from kdtool.data.samples import Sample
from kdtool.deploy.exporters.onnx_graph import InputSpec
from kdtool.deploy.quantization.schemes import (
    FP16_SCHEME,
    STATIC_SCHEME,
    WEIGHTS_ONLY_SCHEME,
    generate_schemes,
)
from kdtool.deploy.quantization.validation import QuantizationValidator, get_threshold_violations
from kdtool.evaluation.evaluator import resolve_class_names
from kdtool.models.metadata import ModelMetadata
from kdtool.models.onnx_model import OnnxModel
from kdtool.results import QuantizationResult
from kdtool.tasks import get_model_task
from kdtool.utils.console import logger


@dataclass(frozen=True)
class SchemeSelection:
    results: list[QuantizationResult]  # in the order tried; the last one is that of the output file
    violations: list[str]  # of the last scheme; empty if it passed
    fp32_accuracy: float | None


def _find_class_names(metadata: ModelMetadata, samples: Sequence[Sample]) -> list[str] | None:
    """Return None if the labels are not for this model, so that `samples` are used as unlabelled images."""
    if get_model_task(metadata).has_known_labels(metadata, samples):
        return resolve_class_names(metadata, samples)
    logger.warning(
        "The images have no labels among the model's classes, so only agreement with fp32 is measured."
    )
    return None


def select_scheme(
    fp32_path: Path,
    output_path: Path,
    precision: str,
    input_spec: InputSpec,
    split: CalibrationSplit,
    max_drop: float,
) -> SchemeSelection:
    """Write each scheme of `precision` to `output_path` in turn, until one has no threshold violation."""
    reference = OnnxModel(fp32_path)
    metadata = reference.metadata
    validator = QuantizationValidator(reference, split.samples, _find_class_names(metadata, split.samples))
    results = []
    for scheme, model in generate_schemes(onnx.load(fp32_path), precision, metadata, split.calibration):
        is_qat = scheme == STATIC_SCHEME and metadata.precision == "int8"
        is_last_scheme = scheme in (WEIGHTS_ONLY_SCHEME, FP16_SCHEME)
        candidate = OnnxModel(input_spec.write_model(model, metadata, output_path))
        # These two can pass or be reported despite low agreement, so they are not stopped early.
        metrics = validator.compare_model(candidate, math.inf if is_qat or is_last_scheme else max_drop)
        violations = get_threshold_violations(metrics, max_drop, is_last_scheme, is_qat)
        results.append(QuantizationResult(scheme=scheme, passed=not violations, **metrics.model_dump()))
        logger.info(f"{precision}, {scheme}: {violations[0] if violations else 'passed.'}")
        if not violations:
            break
    return SchemeSelection(results, violations, validator.reference_accuracy)
