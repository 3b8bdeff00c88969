"""Write masks, overlays and attention maps as PNG files."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image, PngImagePlugin

from kdtool.data.decode import open_image
from kdtool.data.samples import Sample, select_subset
from kdtool.evaluation.evaluator import Predictor, iterate_batches
from kdtool.tasks import get_model_task
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError
from kdtool.utils.files import write_atomically

MAX_VISUALIZED_IMAGES = 32
_MARKER_KEY, _MARKER_VALUE = "Software", "kdtool"


def render_predictions(
    predictor: Predictor, samples: Sequence[Sample], class_names: list[str]
) -> Iterator[Image.Image]:
    """Yield `Task.render_predictions` for `samples`. The predictor runs only if the task reads its outputs."""
    outputs = (row for batch_outputs, _ in iterate_batches(predictor, samples) for row in batch_outputs)
    return get_model_task(predictor.metadata).render_predictions(outputs, samples, class_names)


def _has_marker(path: Path) -> bool:
    with suppress(InputError), open_image(path) as image:
        return image.info.get(_MARKER_KEY) == _MARKER_VALUE
    return False


def check_replaceable(path: Path, flag: str) -> None:
    """Raise InputError if `path` exists and `write_png` did not write it, as with a ground-truth mask."""
    if path.exists(follow_symlinks=False) and not (path.is_file() and _has_marker(path)):
        raise InputError(f"'{path}' exists, and kdtool did not write it. Give {flag} another directory.")


def write_png(image: Image.Image, path: Path) -> None:
    info = PngImagePlugin.PngInfo()
    info.add_text(_MARKER_KEY, _MARKER_VALUE)
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, pnginfo=info)


def get_unique_file_name(sample: Sample) -> str:
    return f"{sample.path.stem[:60]}-{sample.digest.hex()[:8]}.png"


def _assign_paths(samples: Sequence[Sample], directory: Path, flag: str) -> dict[Path, Sample]:
    subset = select_subset(samples, MAX_VISUALIZED_IMAGES)
    samples_by_path = {directory / get_unique_file_name(sample): sample for sample in subset}
    for path in samples_by_path:
        check_replaceable(path, flag)
    return samples_by_path


def write_overlays(
    predictor: Predictor, samples: Sequence[Sample], class_names: list[str], directory: Path
) -> None:
    samples_by_path = _assign_paths(samples, directory, "--overlays")
    images = render_predictions(predictor, list(samples_by_path.values()), class_names)
    for path, image in zip(samples_by_path, images, strict=True):
        write_png(image, path)
    logger.info(f"Wrote each image with its target mask and its predicted mask to '{directory}'.")


def write_attention_maps(predictor: Predictor, samples: Sequence[Sample], directory: Path) -> None:
    from kdtool.evaluation.attention import render_attention
    from kdtool.evaluation.torch_predictor import TorchPredictor

    if not isinstance(predictor, TorchPredictor):
        raise InputError(
            "--attention does not support ONNX files. Give the run directory or the model's name."
        )
    for path, sample in _assign_paths(samples, directory, "--attention").items():
        write_png(render_attention(predictor, sample), path)
    logger.info(f"Wrote the attention maps to '{directory}'.")
