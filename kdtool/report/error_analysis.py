"""A student's errors: per-class scores, confusions and example images."""

import base64
import io
from collections.abc import Mapping

from PIL import Image

from kdtool.data.dataset import Dataset
from kdtool.data.samples import Sample, compute_fingerprint
from kdtool.evaluation.evaluator import Predictor
from kdtool.evaluation.visualization import render_predictions
from kdtool.results import Confusion, ErrorAnalysis, Thumbnail
from kdtool.tasks.metrics import Metric

MAX_CONFUSIONS = 15
MAX_THUMBNAIL_SIZE = 720


def _create_thumbnail(sample: Sample, image: Image.Image, caption: str) -> Thumbnail:
    image.thumbnail((MAX_THUMBNAIL_SIZE, MAX_THUMBNAIL_SIZE))
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    name = sample.path.name.encode(errors="backslashreplace").decode()
    return Thumbnail(name=name, caption=caption, jpeg=base64.b64encode(buffer.getvalue()).decode())


def analyze_errors(metrics: Mapping[str, Metric], dataset: Dataset, student: Predictor) -> ErrorAnalysis:
    """`metrics` holds the results on `dataset.val` by role: "student", and optionally "teacher" and "control"."""
    class_names, student_metric, teacher_metric = dataset.classes, metrics["student"], metrics.get("teacher")
    captions = student_metric.select_errors(class_names, teacher_metric)
    samples = [dataset.val[index] for index in captions]
    images = render_predictions(student, samples, class_names)
    return ErrorAnalysis(
        validation=compute_fingerprint(dataset.val),
        per_class={role: metric.compute_class_scores(class_names) for role, metric in metrics.items()},
        confusions=[
            Confusion(label=class_names[target], prediction=class_names[prediction], count=count)
            for (target, prediction), count in student_metric.count_confusions().most_common(MAX_CONFUSIONS)
        ],
        teacher_only=student_metric.count_exclusive_errors(teacher_metric) if teacher_metric else None,
        pictures=list(map(_create_thumbnail, samples, images, captions.values())),
    )
