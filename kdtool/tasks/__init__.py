"""Everything that differs between tasks. Only the `training` module of each task's package imports torch."""

from kdtool.models.metadata import ModelMetadata
from kdtool.results import Summary
from kdtool.tasks.base import Task
from kdtool.tasks.classification import ClassificationTask, SigmoidClassificationTask
from kdtool.tasks.embedding import EmbeddingTask
from kdtool.tasks.segmentation import SegmentationTask

TASKS: dict[str, Task] = {
    task.name: task for task in (ClassificationTask(), SegmentationTask(), EmbeddingTask())
}


def get_task(name: str) -> Task:
    """Return the task with this name, such as `Dataset.task`."""
    return TASKS[name]


def get_model_task(metadata: ModelMetadata) -> Task:
    """Return the task that interprets the outputs of a model."""
    if metadata.output == "embedding":
        return get_task("embedding")
    return SigmoidClassificationTask() if metadata.has_sigmoid else get_task(metadata.task)


def get_summary_task(summary: Summary) -> Task:
    """Return the task of a run's student."""
    return get_task("embedding" if summary.classifier == EmbeddingTask.classifier_name else summary.task)
