"""Single-label classification: logits (B, classes), scored by top-1 accuracy."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image, ImageOps

from kdtool.data.samples import Sample, index_classes
from kdtool.models.metadata import ModelMetadata
from kdtool.tasks.base import ImagePrediction, Task
from kdtool.tasks.classification.metric import ClassificationMetric
from kdtool.tasks.metrics import softmax
from kdtool.utils.errors import InputError

THUMBNAIL_SIZE = 144


class ClassificationTask(Task):
    name = "classification"
    metric_name = "accuracy"
    class_metric_name = "recall"
    pipeline_tag = "image-classification"
    artifacts = frozenset({"predictions"})

    def compute_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Apply softmax to `outputs` (B, classes), unless its rows are already probability distributions."""
        is_normalized = outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, atol=1e-2)
        return outputs if is_normalized else softmax(outputs)

    def match_class_names(self, metadata: ModelMetadata, samples: Sequence[Sample]) -> list[str]:
        if samples[0].mask:
            raise InputError("The data has masks, but the model is not a segmentation model.")
        return metadata.require_class_names({str(sample.label) for sample in samples})

    def has_known_labels(self, metadata: ModelMetadata, samples: Sequence[Sample]) -> bool:
        labels = {sample.label for sample in samples}
        # One label in common with ImageNet's classes is a coincidence; with a model's own classes it is not.
        if metadata.has_ambiguous_names:
            return bool(metadata.find_class_names(set(map(str, labels))))
        return bool(labels & set(metadata.classes))

    def compute_metric(
        self, outputs: np.ndarray, samples: Sequence[Sample], class_names: list[str]
    ) -> ClassificationMetric:
        class_indices = index_classes(class_names)  # outputs that share a name are one class
        return ClassificationMetric(
            predictions=np.array([class_indices[class_names[index]] for index in outputs.argmax(1)]),
            targets=np.array([class_indices[sample.label] for sample in samples]),
            confidences=self.compute_probabilities(outputs).max(1),
        )

    def postprocess(self, outputs: np.ndarray, samples: Sequence[Sample]) -> Iterator[ImagePrediction]:
        return map(ImagePrediction, self.compute_probabilities(outputs))

    def render_predictions(
        self, outputs: Iterable[np.ndarray], samples: Sequence[Sample], class_names: list[str]
    ) -> Iterator[Image.Image]:
        return (ImageOps.fit(sample.load_image(), (THUMBNAIL_SIZE, THUMBNAIL_SIZE)) for sample in samples)


class SigmoidClassificationTask(ClassificationTask):
    """For a model that scores each class independently, so that its probabilities do not sum to 1."""

    def compute_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -outputs.astype(np.float64)))
