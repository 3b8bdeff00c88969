"""`kdtool eval`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import validate_call

from kdtool.config import DataConfig
from kdtool.data.class_names import read_classes
from kdtool.data.dataset import Dataset, list_images, load_dataset
from kdtool.data.evaluation_split import EvaluationSplit, load_evaluation_split
from kdtool.data.samples import rescale_samples, validate_images
from kdtool.deploy import gates
from kdtool.evaluation.assumed_preprocess import (
    get_fixed_keys,
    get_stated_keys,
    split_overrides,
    verify_preprocess,
    warn_if_assumed,
)
from kdtool.evaluation.evaluator import (
    Predictor,
    evaluate_dataset,
    evaluate_linear_probe,
    resolve_class_names,
)
from kdtool.evaluation.predictor import apply_class_names, merge_overrides, open_predictor
from kdtool.evaluation.visualization import write_attention_maps, write_overlays
from kdtool.models.source import ModelSource, resolve_model
from kdtool.report.predictions import check_predictions_path, write_predictions
from kdtool.results import Evaluation
from kdtool.run_directory import read_training_digests
from kdtool.tasks import get_model_task, get_task
from kdtool.utils.console import collect_notes, logger
from kdtool.utils.errors import InputError, require_path
from kdtool.utils.files import check_writable


@dataclass(frozen=True)
class _OpenModel:
    source: ModelSource
    predictor: Predictor
    fixed_keys: set[str]  # the `Preprocess` fields that are not assumptions


def _open_models(
    sources: Sequence[ModelSource], device: str, embedding: bool, overrides: Mapping[str, Any]
) -> list[_OpenModel]:
    """Open MODEL and, if there is one, the --against model."""
    stated_keys = [get_stated_keys(source) for source in sources]
    model_overrides = split_overrides(overrides, *stated_keys) if len(sources) > 1 else [overrides]
    models: list[_OpenModel] = []
    for source, stated, applied in zip(sources, stated_keys, model_overrides, strict=True):
        if ignored := sorted(set(overrides) - set(applied)):
            logger.warning(f"'{source.name}' keeps its own {', '.join(ignored)}, which it states.")
        # An override may be meant for MODEL alone, so for the --against model it is checked like an assumption.
        fixed_keys = get_fixed_keys(stated, set() if models else set(applied))
        models.append(_OpenModel(source, open_predictor(source, device, embedding, applied), fixed_keys))
    return models


def _apply_class_names(class_names: list[str], model: Predictor, baseline: Predictor | None = None) -> None:
    """Apply --classes to MODEL, and to an --against model that has no names or the same names as MODEL."""
    metadata = model.metadata
    if baseline and (
        not baseline.metadata.named or (metadata.named and baseline.metadata.classes == metadata.classes)
    ):
        baseline.metadata = apply_class_names(baseline.metadata, class_names)
        if metadata.named and len(metadata.classes) != len(class_names):  # the names are for `baseline` alone
            return
    model.metadata = apply_class_names(metadata, class_names)


def _load_datasets(
    models: Sequence[_OpenModel], data_path: Path, embedding: bool
) -> tuple[EvaluationSplit, list[Dataset]]:
    """Return the images that no model trained on, and for each model a dataset with its order of classes."""
    metadatas = [model.predictor.metadata for model in models]
    histories = [
        metadata.get_training_history(read_training_digests(model.source.location))
        for metadata, model in zip(metadatas, models, strict=True)
    ]
    if not embedding:
        split = load_evaluation_split(data_path, *histories)
        return split, [
            Dataset(
                resolve_class_names(metadata, split.samples),
                [],
                rescale_samples(split.samples, metadata.preprocess.white_level),
            )
            for metadata in metadatas
        ]

    holdout = next((history.holdout for history in histories if history.holdout), None)
    split_settings = {"holdout": holdout.share, "seed": holdout.seed} if holdout else {}
    dataset = load_dataset(
        DataConfig.model_validate({"path": data_path, **split_settings}),
        seen={digest for history in histories for digest in history.digests},
        records=[history.record for history in histories],
        white_level=histories[0].white_level,
    )
    if "predictions" not in get_task(dataset.task).artifacts:
        raise InputError(
            f"--knn and --linear need one label per image, but '{data_path}' is {dataset.task} data."
        )
    return EvaluationSplit(dataset.val, dataset.skipped_count), [
        replace(dataset, train=rescale_samples(dataset.train, level), val=rescale_samples(dataset.val, level))
        for level in (history.white_level for history in histories)
    ]


def _check_outputs(data_path: Path, predictions: Path | None, *directories: Path | None) -> None:
    if predictions:
        if predictions.resolve() == data_path.resolve():
            raise InputError(f"--predictions would overwrite the data '{data_path}'. Give it another name.")
        check_predictions_path(predictions)
    for directory in filter(None, directories):
        if directory.resolve().is_relative_to(data_path.resolve()):
            raise InputError(
                f"Images written to '{directory}' would become part of the data. Give a directory outside it."
            )
        check_writable(directory / "image.png")


@validate_call
def evaluate(
    model: str | Path,
    data: Path,
    *,
    min_accuracy: float | None = None,
    against: str | Path | None = None,
    max_drop: float | None = None,
    predictions: Path | None = None,
    knn: bool = False,
    linear: bool = False,
    attention: Path | None = None,
    overlays: Path | None = None,
    classes: Path | None = None,
    preprocess: Mapping[str, Any] | None = None,
    size: int | None = None,
    device: str = "auto",
) -> Evaluation:
    """Score `model`, and optionally `against`, on the validation images of `data`. Accuracy is in percent."""
    gates.validate_thresholds(min_accuracy=min_accuracy, max_drop=max_drop)
    if max_drop is not None and not against:
        raise InputError("--max-drop needs a model to compare with: add --against MODEL.")
    if knn and linear:
        raise InputError("Give --knn or --linear, not both.")
    data, overrides = require_path(data, "The data"), merge_overrides(size, preprocess)
    _check_outputs(data, predictions, attention, overlays)
    embedding, is_gated = knn or linear, min_accuracy is not None or max_drop is not None
    class_names = read_classes(classes) if classes else None
    sources = [resolve_model(str(name)) for name in ([model, against] if against else [model])]

    with collect_notes() as notes:
        models = _open_models(sources, device, embedding, overrides)
        if class_names is not None and not embedding:
            _apply_class_names(class_names, *(entry.predictor for entry in models))
        predictor = models[0].predictor
        task = get_model_task(predictor.metadata)
        if predictions and "predictions" not in task.artifacts:
            raise InputError("--predictions lists one class for each image. For masks, use kdtool predict.")
        if overlays and "overlays" not in task.artifacts:
            raise InputError(f"--overlays needs a segmentation model, but '{model}' is for {task.name}.")

        if attention and not (embedding or against or predictions or is_gated):
            # Attention maps need no labels, so they are written even if nothing can be scored.
            records = list_images(data)
            if not predictor.metadata.find_class_names({str(record.label) for record in records}):
                warn_if_assumed(str(model), predictor.metadata, models[0].fixed_keys)
                samples = validate_images(records, white_level=predictor.metadata.preprocess.white_level)
                write_attention_maps(predictor, samples, attention)
                return Evaluation(
                    model=str(model), classifier="none", accuracy=None, images=0, per_class={}, notes=notes
                )

        split, datasets = _load_datasets(models, data, embedding)
        for entry, dataset in zip(models, datasets, strict=True):
            verify_preprocess(entry.source.name, entry.predictor, dataset, data, entry.fixed_keys)
            warn_if_assumed(entry.source.name, entry.predictor.metadata, entry.fixed_keys)
        if attention:
            write_attention_maps(predictor, split.samples, attention)
        if overlays:
            write_overlays(predictor, split.samples, datasets[0].classes, overlays)
        compute_metric = evaluate_linear_probe if linear else evaluate_dataset
        metrics = [
            compute_metric(entry.predictor, dataset) for entry, dataset in zip(models, datasets, strict=True)
        ]
    if predictions:
        write_predictions(metrics[0], split.samples, datasets[0].classes, predictions)

    result = Evaluation(
        model=str(model),
        task=predictor.metadata.task,
        classifier="linear" if linear else task.classifier_name,
        accuracy=metrics[0].accuracy,
        images=len(split.samples),
        per_class=metrics[0].compute_class_scores(datasets[0].classes),
        notes=notes,
        missed=gates.check_accuracy(metrics[0].accuracy, min_accuracy),
    ).model_copy(update=metrics[0].compute_secondary_scores())
    if against:
        result.against, result.against_accuracy = str(against), metrics[1].accuracy
        result.drop = metrics[1].accuracy - metrics[0].accuracy
        result.missed += gates.check_drop(result.drop, max_drop)
    if is_gated:
        result.missed += gates.check_split(split)
    return result
