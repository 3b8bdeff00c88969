"""`InputError`, and helpers that format its messages."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

# PyTorch and ONNX Runtime raise general exception types for a failed allocation in main memory.
_ALLOCATION_FAILURE_MARKERS = ("DefaultCPUAllocator", "std::bad_alloc", "Failed to allocate memory")


class InputError(Exception):
    """Invalid input or usage. The message states the cause and the fix; the exit code is 2."""


def suggest_name(name: str, known_names: Iterable[str], format_name: Callable[[str], object] = str) -> str:
    """Return " Did you mean ...?" with the closest match in `known_names`, or "" if none is close."""
    names_by_casefold = {known_name.casefold(): known_name for known_name in known_names}
    matches = get_close_matches(name.casefold(), names_by_casefold, n=1)
    return f" Did you mean '{format_name(names_by_casefold[matches[0]])}'?" if matches else ""


def format_list(names: Iterable[object], max_count: int = 8) -> str:
    """Quote and join the first `max_count` names, followed by the count of the others."""
    quoted_names = [f"'{name}'" for name in names]
    remainder = f" and {len(quoted_names) - max_count} more" if len(quoted_names) > max_count else ""
    return ", ".join(quoted_names[:max_count]) + remainder


def get_first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require_path(path: Path, description: str) -> Path:
    """Return `path` with `~` expanded. If it does not exist, suggest a fix for its first missing component."""
    path = path.expanduser()
    if path.exists():
        return path
    missing_path = next(ancestor for ancestor in (path, *path.parents) if ancestor.parent.exists())
    directory = missing_path.parent
    sibling_names = (sibling.name for sibling in (directory.iterdir() if directory.is_dir() else ()))
    remainder = path.relative_to(missing_path)
    suggestion = suggest_name(missing_path.name, sibling_names, lambda name: directory / name / remainder)
    raise InputError(f"{description} '{path}' does not exist.{suggestion}")


@contextmanager
def handle_cpu_out_of_memory(fix: str) -> Iterator[None]:
    """Convert a failed allocation in main memory to an `InputError` whose message ends with `fix`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or any(
            marker in str(error) for marker in _ALLOCATION_FAILURE_MARKERS
        ):
            raise InputError(f"The CPU is out of memory ({get_first_line(error)}).\n{fix}") from error
        raise
