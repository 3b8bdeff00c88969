"""The input sizes that a run uses when the user gives none."""

import math
from statistics import median

from kdtool.data.dataset import Dataset
from kdtool.models.configs import get_native_size, has_fixed_size
from kdtool.models.source import ModelSource

MIN_TEACHER_SIZE = 128  # pretrained teachers lose much of their accuracy below this


def select_student_size(source: ModelSource, data: Dataset) -> int | None:
    """Return the native size, capped at about three times the images' median side. None keeps a saved model's size."""
    if not source.is_builtin:
        return None
    side = median(min(sample.size) for sample in data.train + data.unlabelled)
    return min(get_native_size(source), 32 * math.ceil(3 * side / 32))


def select_teacher_size(source: ModelSource, student_size: int) -> int | None:
    """Return about the student's size for a built-in transformer, whose passes would otherwise dominate the run.

    A CNN loses more accuracy and saves less time, so it keeps its size, like any model that the user trained.
    """
    if not (source.is_builtin and has_fixed_size(source)):
        return None
    return min(get_native_size(source), max(MIN_TEACHER_SIZE, 32 * math.ceil(student_size / 32)))
