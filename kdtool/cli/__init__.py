"""The CLI. Each command parses its arguments, calls `kdtool.api` and prints; slow imports are deferred."""

import io
import sys
from typing import Annotated

import typer

from kdtool.cli import bench, cache, distill, evaluate, export, models, predict, recipes, report

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("distill")(distill.command)
app.command("eval")(evaluate.command)
app.command("export")(export.command)
app.command("bench")(bench.command)
app.command("predict")(predict.command)
app.command("report")(report.command)
app.command("models")(models.command)
app.command("recipes")(recipes.command)
app.command("cache")(cache.command)


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print("kdtool", version("kdtool"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Distil a large vision model into a small, fast one, exported to ONNX and timed.

    Start with: kdtool distill --teacher vit_b --student mobilenetv3
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # class names may not be encodable
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="kdtool")
