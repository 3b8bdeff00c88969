"""Compare a reduced-precision model with its fp32 reference, on images that it was not calibrated on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kdtool.data.samples import Sample
from kdtool.deploy import gates
from kdtool.evaluation.evaluator import Predictor, iterate_batches
from kdtool.results import QuantizationMetrics
from kdtool.tasks import get_model_task
from kdtool.tasks.metrics import Metric, compute_percentage, softmax

# Percent of predictions that may change per point of `max_drop`. Most changes are between near ties.
DISAGREEMENT_PER_POINT = 4
EARLY_STOP_FACTOR = 4  # a multiple of the allowed disagreement
EARLY_STOP_IMAGES = 64
MAX_POSITIONS = 512  # per image, of an output with spatial axes


@dataclass(frozen=True)
class _Predictions:
    outputs: np.ndarray  # (images, channels, positions)
    metric: Metric | None  # None without labels

    @classmethod
    def concatenate(cls, batches: Sequence["_Predictions"]) -> "_Predictions":
        metrics = [batch.metric for batch in batches if batch.metric]
        outputs = np.concatenate([batch.outputs for batch in batches])
        return cls(outputs, Metric.concatenate(metrics) if metrics else None)


class QuantizationValidator:
    def __init__(
        self, reference: Predictor, samples: Sequence[Sample], class_names: list[str] | None
    ) -> None:
        """`class_names` names the outputs as the labels spell them, and is None for unlabelled `samples`."""
        self.samples = samples
        self.class_names = class_names
        self.task = get_model_task(reference.metadata)
        self.reference = _Predictions.concatenate(list(self._predict_batches(reference, check_finite=True)))
        self.reference_probabilities = softmax(self._compute_logits(self.reference))

    @property
    def reference_accuracy(self) -> float | None:
        return self.reference.metric.accuracy if self.reference.metric else None

    def _predict_batches(self, model: Predictor, check_finite: bool) -> Iterator[_Predictions]:
        for outputs, batch in iterate_batches(model, self.samples, check_finite=check_finite):
            metric = self.task.compute_metric(outputs, batch, self.class_names) if self.class_names else None
            flattened = outputs.reshape(*outputs.shape[:2], -1)
            positions = np.random.default_rng(0).permutation(flattened.shape[2])[:MAX_POSITIONS]
            yield _Predictions(flattened[..., positions], metric)

    def _compute_logits(self, predictions: _Predictions) -> np.ndarray:
        return self.task.compute_agreement_logits(predictions.outputs, self.reference.outputs)

    def _compute_metrics(self, predictions: _Predictions) -> QuantizationMetrics:
        """Compare `predictions` for a prefix of `samples` with the reference."""
        image_count = len(predictions.outputs)
        indices = self._compute_logits(predictions).argmax(1)
        probabilities = self.reference_probabilities[:image_count]
        # The accuracy that each image loses if the reference's probabilities are calibrated. On a few
        # hundred images this has far less variance than accuracy, which a degraded model can match by chance.
        losses = 100 * (probabilities.max(1) - np.take_along_axis(probabilities, indices[:, None], 1)[:, 0])
        losses = losses.mean(1)
        accuracy = drop = None
        if predictions.metric and self.reference.metric:
            accuracy = predictions.metric.accuracy
            drop = self.reference.metric.select(slice(image_count)).accuracy - accuracy
        return QuantizationMetrics(
            images=image_count,
            accuracy=accuracy,
            drop=drop,
            agreement=compute_percentage((indices == probabilities.argmax(1)).ravel()),
            expected_drop=float(losses.mean() + 2 * losses.std() / math.sqrt(image_count)),
        )

    def compare_model(self, model: Predictor, max_drop: float) -> QuantizationMetrics:
        """Compare `model` with fp32; stop after `EARLY_STOP_IMAGES` if agreement is far below the threshold."""
        min_agreement = 100 - EARLY_STOP_FACTOR * DISAGREEMENT_PER_POINT * max(1, max_drop)
        batches: list[_Predictions] = []
        for batch in self._predict_batches(model, check_finite=False):
            batches.append(batch)
            if sum(len(previous.outputs) for previous in batches) == EARLY_STOP_IMAGES:
                metrics = self._compute_metrics(_Predictions.concatenate(batches))
                if metrics.agreement < min_agreement:
                    return metrics
        return self._compute_metrics(_Predictions.concatenate(batches))


def get_threshold_violations(
    metrics: QuantizationMetrics, max_drop: float, is_last_scheme: bool = False, is_qat: bool = False
) -> list[str]:
    """Check the accuracy drop, the expected drop and the top-1 agreement against `max_drop`.

    With labels, agreement is not checked for the last scheme, and only the accuracy drop is checked for a
    model from quantization-aware training, whose float predictions are not the target.
    """
    has_labels = metrics.drop is not None
    if metrics.drop is not None and ((violations := gates.check_drop(metrics.drop, max_drop)) or is_qat):
        return violations
    disagreement = 100 - metrics.agreement
    has_low_agreement = disagreement > DISAGREEMENT_PER_POINT * max_drop and not (
        has_labels and is_last_scheme
    )
    if has_low_agreement or metrics.expected_drop > max_drop:
        return [
            f"Top-1 agreement with fp32 is {metrics.agreement:.1f}% and the expected drop is "
            f"{metrics.expected_drop:.2f} points, so the drop on other images may exceed --max-drop {max_drop:g}."
        ]
    return []
