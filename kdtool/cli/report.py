from pathlib import Path
from typing import Annotated

import typer

from kdtool.cli.options import Json, Markdown, create_flag, create_option
from kdtool.cli.runner import run_command


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Finished run directories.")],
    out: Annotated[
        Path | None, create_option("FILE.html", "Default: the run's report.html, or comparison.html.")
    ] = None,
    no_thumbnails: Annotated[bool, create_flag("--no-thumbnails", "Omit the validation images.")] = False,
    markdown: Markdown = None,
    as_json: Json = False,
) -> None:
    """Regenerate a run's HTML report, or compare several runs."""
    from kdtool.report.tables import format_report
    from kdtool.results import Report

    def write_report() -> Report:
        from kdtool.api.report import report

        return report(runs, out, thumbnails=not no_thumbnails)

    run_command(write_report, format_report, as_json, markdown)
