from pathlib import Path
from typing import Annotated

import typer

import kdtool
from kdtool.cli.options import (
    MODEL_HELP,
    Json,
    Markdown,
    MaxLatency,
    Provider,
    Size,
    Ssh,
    SshPython,
    Threads,
    create_flag,
    create_option,
    validate_finite,
)
from kdtool.cli.runner import run_command


def command(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help=f"{MODEL_HELP} Or an .onnx file.")],
    threads: Threads = None,
    provider: Provider = "cpu",
    max_latency_ms: MaxLatency = None,
    baseline: Annotated[
        Path | None, create_option("FILE.json", "Exit 3 if slower than this saved --json output.")
    ] = None,
    with_teacher: Annotated[
        bool, create_flag("--with-teacher", "Also time the teacher of each run.")
    ] = False,
    size: Size = None,
    seconds: Annotated[
        float, create_option("S", "Timing duration per model.", min=0, max=3600, callback=validate_finite)
    ] = 3,
    profile: Annotated[bool, create_flag("--profile", "Also list the slowest operators.")] = False,
    ssh: Ssh = None,
    ssh_python: SshPython = "python3",
    markdown: Markdown = None,
    as_json: Json = False,
) -> None:
    """Measure latency in ONNX Runtime."""
    from kdtool.report.tables import format_bench

    run_command(
        lambda: kdtool.bench(
            *models,
            threads=threads,
            provider=provider,
            max_latency_ms=max_latency_ms,
            baseline=baseline,
            with_teacher=with_teacher,
            size=size,
            seconds=seconds,
            profile=profile,
            ssh=ssh,
            ssh_python=ssh_python,
        ),
        format_bench,
        as_json,
        markdown,
    )
