"""The `predict` command."""

from pathlib import Path
from typing import Annotated

import typer

import kdtool
from kdtool.cli.options import MODEL_HELP, Classes, DeviceName, Json, Preprocessing, Size, create_option
from kdtool.cli.runner import run_command


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} Or an .onnx file.")],
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Image files or directories.")],
    top: Annotated[int, create_option("N", "Show this many classes for each image.", min=1)] = 1,
    out: Annotated[Path, create_option("DIR", "Output directory for a segmentation model's masks.")] = Path(
        "predictions"
    ),
    classes: Classes = None,
    preprocess: Preprocessing = None,
    size: Size = None,
    device: DeviceName = "auto",
    as_json: Json = False,
) -> None:
    """Print each image's class and confidence, or write its mask."""
    from kdtool.recipe import parse_overrides
    from kdtool.report.tables import format_predictions

    run_command(
        lambda: kdtool.predict(
            model,
            *images,
            top=top,
            out=out,
            classes=classes,
            preprocess=parse_overrides(preprocess or []),
            size=size,
            device=device,
        ),
        format_predictions,
        as_json,
    )
