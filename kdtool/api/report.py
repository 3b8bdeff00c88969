"""`kdtool report`."""

from collections.abc import Sequence
from pathlib import Path

from kdtool.report.html import get_report_notes, render_report
from kdtool.report.run_view import get_run_labels, load_run_view, read_summary
from kdtool.results import Report
from kdtool.run_directory import RunDirectory
from kdtool.run_directory.signatures import is_unedited_report
from kdtool.utils.errors import InputError
from kdtool.utils.files import check_output, write_text


def report(runs: Sequence[Path], out: Path | None = None, *, thumbnails: bool = True) -> Report:
    """Write the HTML report of one run, or a comparison of several. `thumbnails=False` omits the images."""
    directories = [RunDirectory(path.expanduser()) for path in runs]
    summaries = [read_summary(directory) for directory in directories]
    default_path = directories[0].report if len(runs) == 1 else Path("comparison.html")
    output_path = (out or default_path).expanduser()
    check_output(output_path, ".html")
    if output_path.exists() and not is_unedited_report(output_path):
        raise InputError(
            f"'{output_path}' exists, and kdtool did not write it, or it was edited. Specify another --out."
        )
    labels = get_run_labels([directory.path for directory in directories])
    views = list(map(load_run_view, directories, summaries, labels))
    write_text(output_path, render_report(views, thumbnails))
    return Report(path=str(output_path), runs=summaries, notes=get_report_notes(views))
