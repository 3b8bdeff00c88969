from typing import Annotated

from kdtool.cli.options import create_flag
from kdtool.cli.runner import handle_errors, print_renderables


def command(
    clear: Annotated[bool, create_flag("--clear", "Delete them. Later runs recompute them.")] = False,
) -> None:
    """Show, or clear, the cached teacher signals."""
    from kdtool.report.formatting import format_megabytes
    from kdtool.report.tables import create_text
    from kdtool.train.teacher.cache import delete_cache_file, get_file_size, list_cache_files
    from kdtool.utils.files import get_cache_directory

    with handle_errors():
        files = list_cache_files()
        total_size = format_megabytes(sum(map(get_file_size, files)))
        message = f"{total_size} from {len(files)} teacher(s) in {get_cache_directory()}"
        if clear:
            for file in files:
                delete_cache_file(file)
            message = f"Cleared {message}"
        print_renderables([create_text(message)])
