"""The `eval` command."""

from pathlib import Path
from typing import Annotated

import typer

import kdtool
from kdtool.cli.options import (
    MODEL_HELP,
    Classes,
    DeviceName,
    Json,
    Markdown,
    MaxDrop,
    Preprocessing,
    Size,
    create_flag,
    create_option,
)
from kdtool.cli.runner import run_command


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} Or an .onnx file.")],
    data: Annotated[
        Path,
        create_option("PATH", "Class directories or a path,label CSV. Uses its validation split, if any."),
    ],
    min_accuracy: Annotated[
        float | None, create_option("PCT", "Exit 3 if accuracy is below this percentage, such as 88.")
    ] = None,
    against: Annotated[
        str | None, create_option("MODEL", "Also score this model, and report the drop from it.")
    ] = None,
    max_drop: MaxDrop = None,
    predictions: Annotated[
        Path | None, create_option("FILE.csv", "Write the prediction for each image.")
    ] = None,
    knn: Annotated[
        bool, create_flag("--knn", "Score the embedding by k-NN over the training images.")
    ] = False,
    linear: Annotated[bool, create_flag("--linear", "Score the embedding by a linear probe.")] = False,
    attention: Annotated[Path | None, create_option("DIR", "Write a ViT's attention maps.")] = None,
    overlays: Annotated[
        Path | None, create_option("DIR", "Write overlays of a segmentation model's masks.")
    ] = None,
    classes: Classes = None,
    preprocess: Preprocessing = None,
    size: Size = None,
    device: DeviceName = "auto",
    markdown: Markdown = None,
    as_json: Json = False,
) -> None:
    """Measure a model's accuracy."""
    from kdtool.recipe import parse_overrides
    from kdtool.report.tables import format_evaluation

    run_command(
        lambda: kdtool.evaluate(
            model,
            data,
            min_accuracy=min_accuracy,
            against=against,
            max_drop=max_drop,
            predictions=predictions,
            knn=knn,
            linear=linear,
            attention=attention,
            overlays=overlays,
            classes=classes,
            preprocess=parse_overrides(preprocess or []),
            size=size,
            device=device,
        ),
        format_evaluation,
        as_json,
        markdown,
    )
