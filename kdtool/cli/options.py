"""The options that several commands share."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer


def validate_finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"expected a finite number, got {value}.")
    return value


def create_option(metavar: str, help_text: str, *names: str, **kwargs: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help_text, **kwargs)


def create_flag(name: str, help_text: str) -> Any:
    return typer.Option(name, help=help_text)


MODEL_HELP = "A run or model directory, an alias, a timm name, hf-hub:ID, NAME@WEIGHTS or module:function."
Json = Annotated[bool, create_flag("--json", "Print one JSON object on stdout.")]
Markdown = Annotated[
    Path | None, create_option("FILE", "Also append the result to this file, as Markdown.", "--markdown")
]
DeviceName = Annotated[str, create_option("D", "auto, cpu, cuda, cuda:N or mps.", "--device")]
Size = Annotated[
    int | None, create_option("PX", "Input size, if not the model's own.", "--size", min=8, max=2048)
]
Classes = Annotated[
    Path | None, create_option("FILE", "Names of the model's outputs, one per line.", "--classes")
]
Preprocessing = Annotated[
    list[str] | None,
    create_option(
        "KEY=VALUE", "Override the preprocessing, for example of a third-party model.", "--preprocess"
    ),
]
Threads = Annotated[
    int | None,
    create_option(
        "N",
        "Threads for the latency benchmark. Default: the usable CPUs, up to 4.",
        "--threads",
        min=1,
        max=1024,
    ),
]
Provider = Annotated[
    str, create_option("P", "The ONNX Runtime execution provider for the benchmark.", "--provider")
]
Ssh = Annotated[str | None, create_option("HOST", "Measure latency on this host, over SSH.", "--ssh")]
SshPython = Annotated[str, create_option("PATH", "The host's Python, with onnxruntime.", "--ssh-python")]
MaxDrop = Annotated[
    float | None,
    create_option("PTS", "Exit 3 if accuracy drops by more.", "--max-drop", callback=validate_finite),
]
MaxLatency = Annotated[
    float | None,
    create_option(
        "MS", "Exit 3 if the median latency is higher.", "--max-latency-ms", min=0, callback=validate_finite
    ),
]
