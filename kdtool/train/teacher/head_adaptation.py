"""Make a classifier teacher predict the data's classes. It never teaches from a random or mismatched head."""

from collections.abc import Set
from functools import cache

import torch
from torch import Tensor, nn

from kdtool.data.split import hold_out
from kdtool.evaluation.linear_probe import fit_linear_probe
from kdtool.models.metadata import ModelMetadata
from kdtool.train.teacher.inference import Teacher
from kdtool.train.training_data import TrainingData
from kdtool.utils.console import logger

MAX_PROBE_IMAGES = 100_000


def list_class_mappings(metadata: ModelMetadata, classes: list[str]) -> list[list[int]]:
    """Return each plausible list of the model's output indices for `classes`."""
    orders = [names] if (names := metadata.find_class_names(classes)) else []
    if not metadata.named and len(metadata.classes) == len(classes):
        orders += [sorted(classes), classes]  # as torchvision and as timm number class directories
    indices_by_order = [{name: index for index, name in enumerate(order)} for order in orders]
    return [[indices[name] for name in classes] for indices in indices_by_order]


def _compute_mean_recall(logits: Tensor, labels: Tensor) -> float:
    """Average over the classes, so that a constant prediction scores chance."""
    return (labels.bincount((logits.argmax(1) == labels).float()) / labels.bincount()).nanmean().item()


def _validate_class_mapping(
    logits: Tensor, labels: Tensor, mapping: list[int], is_named: bool, probe_accuracy: float
) -> bool:
    """Return whether the training images confirm that the outputs `mapping` are the data's classes."""
    chance, recall = 1 / len(mapping), _compute_mean_recall(logits[:, mapping], labels)
    if is_named:
        return recall > chance + min(0.05, chance)
    # A guessed mapping can be right by chance, as when directories 0 and 1 meet ImageNet's tench and goldfish.
    # So it must also win among all outputs, and be about as accurate as a linear probe.
    unrestricted_accuracy = (logits.argmax(1) == torch.tensor(mapping)[labels]).float().mean().item()
    return (
        min(recall, unrestricted_accuracy) > chance + 0.25 * (1 - chance) and recall >= 0.95 * probe_accuracy
    )


def adapt_head(teacher: Teacher, data: TrainingData, seed: int, also_cache: Set[str] = frozenset()) -> None:
    """Select the teacher's matching outputs, or else fit a linear probe. The same pass caches `also_cache`."""
    dataset, metadata, send = data.dataset, teacher.network.metadata, teacher.device.send
    samples = dataset.train
    if len(samples) > MAX_PROBE_IMAGES:
        samples = hold_out(samples, 1 - MAX_PROBE_IMAGES / len(samples), seed)[0]
    labels = torch.tensor(dataset.get_label_indices(samples))
    mappings = list_class_mappings(metadata, dataset.classes)
    names = ({"logits"} if mappings else set()) | ({"embedding"} & set(teacher.shapes))
    if not names:
        teacher.network.get_heads()  # raises an InputError that names what the model lacks
    signals = teacher.collect_signals(
        "Teacher on the training images", data.get_center_views(samples), names, also_cache
    )

    @cache
    def fit_probe() -> tuple[nn.Linear, float]:
        if "embedding" not in signals:
            teacher.network.get_heads()
        return fit_linear_probe(send(signals["embedding"]), send(labels), len(dataset.classes))

    if mappings:
        is_named = not metadata.has_ambiguous_names
        probe_accuracy = fit_probe()[1] if not is_named and "embedding" in signals else 0.0
        mapping = max(
            mappings, key=lambda mapping: _compute_mean_recall(signals["logits"][:, mapping], labels)
        )
        if _validate_class_mapping(signals["logits"], labels, mapping, is_named, probe_accuracy):
            teacher.class_indices = send(torch.tensor(mapping))
            logger.info("The teacher's own head matches these classes, and is used as it is.")
            return
        logger.info(
            "The teacher has outputs that could be these classes, but the training images contradict that."
        )
    logger.info(f"Fitting a head for {len(dataset.classes)} classes on the teacher's frozen embedding.")
    teacher.head = fit_probe()[0]
