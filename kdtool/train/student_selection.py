"""Compare frozen embeddings: which student suits a teacher, and how far the teacher is ahead of a student.

Only training images are used, so neither choice inflates the validation score.
"""

import numpy as np
import torch
import torch.nn.functional as F

from kdtool.data.samples import Sample, select_stratified_subset, select_subset
from kdtool.models.network import Network
from kdtool.train.ridge_probe import compute_embeddings, compute_loo_accuracy
from kdtool.train.teacher.inference import Teacher
from kdtool.train.training_data import TrainingData
from kdtool.utils.console import logger

MIN_IMAGES, MAX_IMAGES, MIN_IMAGES_PER_CLASS = 200, 2000, 3
ERROR_RATIOS = (0.6, 0.9)  # of the teacher to the student, at which the weight is 1 and `MIN_TEACHER_WEIGHT`
MIN_TEACHER_WEIGHT = 0.1


class StudentProbe:
    """Scores a candidate student by how well its frozen embedding predicts the teacher's classes."""

    def __init__(self, teacher: Teacher, data: TrainingData) -> None:
        self.views = data.get_center_views(select_subset(data.samples, MAX_IMAGES))
        signals = teacher.collect_signals(
            "Teacher's predictions", self.views, teacher.get_raw_names({"logits"})
        )
        self.targets = teacher.convert_signals(signals)["logits"].softmax(1).cpu()

    def score_student(self, student: Network) -> float:
        return compute_loo_accuracy(compute_embeddings(student, self.views), self.targets)


def estimate_teacher_weight(
    teacher: Teacher, student: Network, data: TrainingData, samples: list[Sample]
) -> float:
    """Return a factor for the teacher's losses, since a teacher that is no better than its student holds it back.

    `samples` must be new to the student: on its own training images it would seem better than any teacher.
    The factor is 1 if the estimate would be noisy, if there is no embedding of a whole image, or if there are
    unlabelled images, for which the teacher is the only source of targets.
    """
    dataset, has_image_embedding = data.dataset, len(teacher.shapes.get("embedding", ())) == 1
    samples = select_stratified_subset(samples, MAX_IMAGES)
    min_count = max(MIN_IMAGES, MIN_IMAGES_PER_CLASS * len(dataset.classes))
    if dataset.unlabelled or len(samples) < min_count or not has_image_embedding:
        return 1.0
    views, labels = (
        data.get_center_views(samples),
        F.one_hot(torch.tensor(dataset.get_label_indices(samples))),
    )
    teacher_embeddings = teacher.collect_signals("Teacher's embeddings", views, {"embedding"})["embedding"]
    teacher_error = 100 - compute_loo_accuracy(teacher_embeddings.float(), labels)
    student_error = 100 - compute_loo_accuracy(compute_embeddings(student, views), labels)
    # The added point keeps a single image from separating two nearly perfect models.
    weight = float(np.interp(teacher_error / (student_error + 1), ERROR_RATIOS, (1.0, MIN_TEACHER_WEIGHT)))
    if weight < 1:
        logger.info(
            f"Frozen, the teacher gets {teacher_error:.0f}% of the training images wrong and the student "
            f"{student_error:.0f}%, so its losses get {weight:.0%} of their weight."
        )
    return weight
