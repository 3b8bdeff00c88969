"""`kdtool predict`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import validate_call

from kdtool.data.class_names import read_classes
from kdtool.data.image_files import find_images
from kdtool.data.records import ImageRecord
from kdtool.data.samples import Sample, validate_images
from kdtool.evaluation.assumed_preprocess import get_fixed_keys, get_stated_keys, warn_if_assumed
from kdtool.evaluation.evaluator import iterate_batches
from kdtool.evaluation.predictor import apply_class_names, merge_overrides, open_predictor
from kdtool.evaluation.visualization import check_replaceable, get_unique_file_name, write_png
from kdtool.models.source import resolve_model
from kdtool.results import ClassScore, Prediction, Predictions
from kdtool.tasks import get_model_task
from kdtool.tasks.segmentation.overlays import colorize_mask
from kdtool.utils.console import collect_notes
from kdtool.utils.errors import InputError, format_list, require_path
from kdtool.utils.files import check_writable


def _list_records(paths: Sequence[Path]) -> list[ImageRecord]:
    image_paths = []
    for path in (require_path(path, "The image") for path in paths):
        if not (matches := find_images(path) if path.is_dir() else [path]):
            raise InputError(f"No images found in '{path}'.")
        image_paths += matches
    return [ImageRecord(path, None) for path in image_paths]


def _load_samples(
    records: Sequence[ImageRecord], arguments: Sequence[Path], white_level: float | None
) -> list[Sample]:
    """Return the readable images in the order of `records`. An unreadable file in `arguments` is an error."""
    readable = {sample.path: sample for sample in validate_images(records, white_level=white_level)}
    if unreadable := [path for path in arguments if path.is_file() and path not in readable]:
        raise InputError(f"Cannot read {format_list(unreadable)}.")
    if not readable:
        raise InputError(
            f"None of the {len(records)} file(s) in {format_list(arguments)} is a readable image."
        )
    return [readable[record.path] for record in records if record.path in readable]


def _assign_mask_paths(samples: Sequence[Sample], directory: Path) -> dict[Path, Path]:
    """Map each image path to its mask path: the image's stem, plus its digest if the stem is not unique."""
    stem_counts = Counter(path.stem.lower() for path in {sample.path for sample in samples})
    mask_paths = {}
    for sample in samples:
        is_unique = stem_counts[sample.path.stem.lower()] == 1
        name = f"{sample.path.stem}.png" if is_unique else get_unique_file_name(sample)
        mask_paths[sample.path] = directory / name
    input_paths = {path.resolve() for path in mask_paths}
    for mask_path in mask_paths.values():
        check_replaceable(mask_path, "--out")
        check_writable(mask_path)
        if mask_path.resolve() in input_paths:
            raise InputError(f"A mask would replace the input '{mask_path}'. Give --out another directory.")
    return mask_paths


@validate_call
def predict(
    model: str | Path,
    *images: Path,
    top: int = 1,
    out: Path = Path("predictions"),
    classes: Path | None = None,
    preprocess: Mapping[str, Any] | None = None,
    size: int | None = None,
    device: str = "auto",
) -> Predictions:
    """Predict `images`, which are files or directories, in the given order. Masks are written to `out`."""
    if top < 1:
        raise InputError(f"--top must be at least 1, got {top}.")
    records, overrides = _list_records(images), merge_overrides(size, preprocess)
    source, class_names = resolve_model(model := str(model)), read_classes(classes) if classes else None
    with collect_notes() as notes:
        predictor = open_predictor(source, device, False, overrides)
        if not predictor.metadata.classes:
            raise InputError(f"'{model}' outputs embeddings, not classes, so it has no predictions.")
        class_names = apply_class_names(predictor.metadata, class_names).classes
        warn_if_assumed(model, predictor.metadata, get_fixed_keys(get_stated_keys(source), set(overrides)))
        samples = _load_samples(records, images, predictor.metadata.preprocess.white_level)
    task = get_model_task(predictor.metadata)
    mask_paths = _assign_mask_paths(samples, out) if "masks" in task.artifacts else {}

    predictions = []
    for outputs, batch in iterate_batches(predictor, samples):
        for sample, result in zip(batch, task.postprocess(outputs, batch), strict=True):
            top_scores = [
                ClassScore(prediction=class_names[index], confidence=round(float(result.scores[index]), 4))
                for index in (-result.scores).argsort(stable=True)[:top]
            ]
            prediction = Prediction(path=str(sample.path), **top_scores[0].model_dump(), top=top_scores)
            if result.mask is not None:
                write_png(colorize_mask(result.mask), mask_paths[sample.path])
                prediction.mask = str(mask_paths[sample.path])
            predictions.append(prediction)
    return Predictions(model=model, predictions=predictions, notes=notes)
