"""Semantic segmentation: logits (B, classes, h, w), scored by mean IoU at the size of each mask."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from kdtool.data.samples import Sample
from kdtool.models.metadata import ModelMetadata
from kdtool.tasks.base import ImagePrediction, Task
from kdtool.tasks.segmentation.metric import SegmentationMetric, compute_segmentation_metric, predict_mask
from kdtool.tasks.segmentation.overlays import render_overlays
from kdtool.utils.errors import InputError


def load_target_masks(samples: Sequence[Sample], class_names: list[str]) -> Iterator[np.ndarray]:
    """Yield each sample's mask, with values that index `class_names`."""
    for mask in (sample.mask for sample in samples if sample.mask):
        lookup_table = np.arange(256, dtype=np.uint8)
        if mask.encoding.named:
            names = mask.encoding.names
            lookup_table[: len(names)] = [class_names.index(name) for name in names]
        yield lookup_table[mask.load_indices()]


class SegmentationTask(Task):
    name = "segmentation"
    metric_name = "mean IoU"
    class_metric_name = "IoU"
    pipeline_tag = "image-segmentation"
    artifacts = frozenset({"overlays", "masks"})
    # A mask covers the whole image.
    required_preprocess: ClassVar[Mapping[str, Any]] = {"crop_mode": "squash", "crop_pct": 1.0}

    def match_class_names(self, metadata: ModelMetadata, samples: Sequence[Sample]) -> list[str]:
        if not (mask := samples[0].mask):
            raise InputError(
                "The model is a segmentation model, but the data has no masks. "
                "Give --data a directory with images/ and masks/."
            )
        mask_names = mask.encoding.names
        if mask.encoding.named and metadata.named:
            return metadata.require_class_names(mask_names)
        # One side has no names, so classes are matched by index.
        if not metadata.named and len(mask.encoding.listed_names) == len(metadata.classes):
            return list(mask.encoding.listed_names)  # the model also has outputs for the ignored classes
        if len(mask_names) > len(metadata.classes):
            raise InputError(
                f"The masks have {len(mask_names)} classes, but the model has {len(metadata.classes)}."
            )
        return metadata.classes if metadata.named else [*mask_names, *metadata.classes[len(mask_names) :]]

    def has_known_labels(self, metadata: ModelMetadata, samples: Sequence[Sample]) -> bool:
        return samples[0].mask is not None

    def compute_metric(
        self, outputs: np.ndarray, samples: Sequence[Sample], class_names: list[str]
    ) -> SegmentationMetric:
        return compute_segmentation_metric(outputs, load_target_masks(samples, class_names), len(class_names))

    def postprocess(self, outputs: np.ndarray, samples: Sequence[Sample]) -> Iterator[ImagePrediction]:
        for logits, sample in zip(outputs, samples, strict=True):
            mask = predict_mask(logits, (sample.size.width, sample.size.height))
            yield ImagePrediction(np.bincount(mask.ravel(), minlength=len(logits)) / mask.size, mask)

    def render_predictions(
        self, outputs: Iterable[np.ndarray], samples: Sequence[Sample], class_names: list[str]
    ) -> Iterator[Image.Image]:
        """Each image is followed by overlays of its target mask and of the predicted mask."""
        targets = load_target_masks(samples, class_names)
        for sample, target, logits in zip(samples, targets, outputs, strict=True):
            yield render_overlays(sample.load_image(), target, predict_mask(logits, target.shape[::-1]))
