"""Execute a command: separate stdout from stderr, print the result, and set the exit code."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from kdtool.utils.errors import InputError, handle_cpu_out_of_memory

if TYPE_CHECKING:
    from kdtool.results import Result

TRAINING_PACKAGES = ("torch", "torchvision", "timm", "safetensors", "onnxscript", "jinja2")
EXIT_INVALID_INPUT, EXIT_GATE_MISSED, EXIT_INTERRUPTED = 2, 3, 130
PIPE_WIDTH = 160  # columns of a table when stdout is not a terminal


@contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Reserve stdout for the result. The file descriptor is redirected too, because C++ libraries write to it."""
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)


@contextmanager
def handle_errors() -> Iterator[None]:
    """Convert the exceptions that users can fix to a message and an exit code."""
    from kdtool.utils.console import logger

    try:
        with handle_cpu_out_of_memory("Use a smaller --size or a smaller model, or free some memory."):
            yield
    except (InputError, OSError) as error:
        logger.error(f"Error: {error}")
        raise typer.Exit(EXIT_INVALID_INPUT) from None
    except ModuleNotFoundError as error:
        if error.name not in TRAINING_PACKAGES:
            raise
        logger.error(
            f"Error: this command needs {error.name}, which is not installed. "
            "Specify an .onnx file, or install kdtool with its dependencies."
        )
        raise typer.Exit(EXIT_INVALID_INPUT) from None
    except KeyboardInterrupt:
        raise typer.Exit(EXIT_INTERRUPTED) from None


def print_renderables(renderables: Sequence[Any]) -> None:
    """Print strings verbatim, and tables at the width of the terminal."""
    from rich.console import Console
    from rich.table import Table

    from kdtool.utils.console import redirect_to_null_device

    console = Console(width=None if sys.stdout.isatty() else PIPE_WIDTH)

    def render_to_string(renderable: Any) -> str:
        if isinstance(renderable, str):
            return f"{renderable}\n"
        with console.capture() as capture:
            console.print(renderable, soft_wrap=not isinstance(renderable, Table))
        return capture.get()

    try:
        print("".join(map(render_to_string, renderables)), end="", flush=True)
    except BrokenPipeError:
        redirect_to_null_device(sys.stdout)


def run_command[R: Result](
    compute_result: Callable[[], R | None],
    render_result: Callable[[R], Sequence[Any]],
    as_json: bool,
    markdown_path: Path | None = None,
) -> None:
    """Print the result of `compute_result`, which is None in the secondary processes of `torchrun`."""
    import json

    from kdtool.report.markdown import append_markdown, check_markdown_path, render_markdown
    from kdtool.utils.console import deduplicate_warnings, escape_control_characters, logger
    from kdtool.utils.interrupts import handle_interrupts

    with deduplicate_warnings():
        with handle_errors(), _redirect_stdout_to_stderr(), handle_interrupts(raise_immediately=True):
            if markdown_path:
                check_markdown_path(markdown_path)
            result = compute_result()
            if result is None:
                return
            if markdown_path:
                append_markdown(markdown_path, render_markdown(render_result(result), result))
        if as_json:
            print_renderables([json.dumps(result.model_dump(), indent=2)])
            for note in result.notes:
                logger.warning(note)
        else:
            print_renderables([*render_result(result), *map(escape_control_characters, result.notes)])
    for message in result.missed:
        logger.error(f"Gate missed: {message}")
    if result.missed:
        raise typer.Exit(EXIT_GATE_MISSED)
