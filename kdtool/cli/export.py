from pathlib import Path
from typing import Annotated

import typer

import kdtool
from kdtool.cli.options import MODEL_HELP, Classes, Json, Markdown, MaxDrop, Size, create_flag, create_option
from kdtool.cli.runner import run_command


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    out: Annotated[
        Path | None, create_option("FILE.onnx", "Default: in the run directory, or NAME.onnx.")
    ] = None,
    precision: Annotated[str, create_option("P", "fp32, fp16 or int8.")] = "fp32",
    data: Annotated[
        Path | None,
        create_option("PATH", "Validation and INT8 calibration images. Default: the run's data."),
    ] = None,
    max_drop: MaxDrop = None,
    opset: Annotated[int | None, create_option("N", "The ONNX opset. Default: 18.")] = None,
    embedding: Annotated[
        bool, create_flag("--embedding", "Output the embedding instead of the logits.")
    ] = False,
    classes: Classes = None,
    size: Size = None,
    batch_size: Annotated[
        int | None, create_option("N", "Fix the batch size. Default: dynamic.", min=1, max=4096)
    ] = None,
    uint8_input: Annotated[
        bool, create_flag("--uint8-input", "Take uint8 NHWC input, and normalize in the graph.")
    ] = False,
    markdown: Markdown = None,
    as_json: Json = False,
) -> None:
    """Write a model as one ONNX file, verified against PyTorch."""
    from kdtool.report.tables import format_export

    run_command(
        lambda: kdtool.export(
            model,
            out=out,
            precision=precision,
            data=data,
            max_drop=max_drop,
            opset=opset,
            embedding=embedding,
            classes=classes,
            size=size,
            batch_size=batch_size,
            uint8_input=uint8_input,
        ),
        format_export,
        as_json,
        markdown,
    )
