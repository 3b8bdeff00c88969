"""The NumPy half of a task: label matching, postprocessing and the metric."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from kdtool.data.dataset import Dataset
from kdtool.data.samples import Sample
from kdtool.models.metadata import ModelMetadata
from kdtool.tasks.metrics import Metric

Classifier = Callable[[np.ndarray], np.ndarray]  # a batch of model outputs to a batch of class scores


@dataclass(frozen=True)
class ImagePrediction:
    scores: np.ndarray  # (classes,): probabilities, or each class's fraction of the pixels
    mask: np.ndarray | None = None  # uint8 (height, width) class indices, at the size of the image


class Task(ABC):
    """Stateless. `class_names` always names the model's outputs, in order, as the labels spell them."""

    name: ClassVar[str]
    metric_name: ClassVar[str]  # what `Metric.accuracy` measures
    class_metric_name: ClassVar[str]  # what `Metric.compute_class_scores` measures
    pipeline_tag: ClassVar[str]  # on the Hugging Face Hub
    classifier_name: ClassVar[str] = "head"  # the `classifier` field of a result
    artifacts: ClassVar[frozenset[str]]  # the files that exist for it: "predictions", "overlays", "masks"
    required_preprocess: ClassVar[Mapping[str, Any]] = {}  # `Preprocess` values that the metric depends on

    @abstractmethod
    def match_class_names(self, metadata: ModelMetadata, samples: Sequence[Sample]) -> list[str]:
        """Return `class_names` for the labels of `samples`. Raises InputError if the model cannot predict them."""

    @abstractmethod
    def has_known_labels(self, metadata: ModelMetadata, samples: Sequence[Sample]) -> bool:
        """Whether the labels are meant for this model. If not, `samples` can only serve as unlabelled images."""

    def matches_by_index(self, metadata: ModelMetadata, samples: Sequence[Sample]) -> bool:
        """Whether `match_class_names` reads numeric labels as output indices."""
        indices = metadata.with_numbered_classes(len(metadata.classes)).classes
        return metadata.has_ambiguous_names and self.match_class_names(metadata, samples) == indices

    def create_classifier(
        self, dataset: Dataset, compute_outputs: Callable[[Sequence[Sample]], np.ndarray]
    ) -> Classifier:
        """Return the function from model outputs to the `outputs` of `compute_metric` for `dataset.classes`."""
        return lambda outputs: outputs

    @abstractmethod
    def compute_metric(
        self, outputs: np.ndarray, samples: Sequence[Sample], class_names: list[str]
    ) -> Metric:
        """Score one batch. `outputs` has shape (B, classes, ...), with one row per sample."""

    @abstractmethod
    def postprocess(self, outputs: np.ndarray, samples: Sequence[Sample]) -> Iterator[ImagePrediction]:
        """Yield the prediction for each row of one batch."""

    def compute_agreement_logits(self, outputs: np.ndarray, reference_outputs: np.ndarray) -> np.ndarray:
        """Return logits (N, choices, positions) whose argmax is compared between two models without labels.

        `outputs` is (N, channels, positions) for the first N of the images of `reference_outputs`.
        """
        return outputs

    @abstractmethod
    def render_predictions(
        self, outputs: Iterable[np.ndarray], samples: Sequence[Sample], class_names: list[str]
    ) -> Iterator[Image.Image]:
        """Yield one image per sample for inspection. `outputs` yields one row per sample, and may stay unread."""
