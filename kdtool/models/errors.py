"""Errors that occur while a model is loaded, and their messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import shorten

from kdtool.data.image_size import ImageSize
from kdtool.models.source import ModelSource
from kdtool.utils.errors import InputError, get_first_line

_ACCESS_DENIED_CODES = (401, 403)


class SizeError(InputError):
    """The model cannot be built for, or run at, the requested input size."""

    def __init__(self, message: str, suggested_size: ImageSize) -> None:
        super().__init__(message)
        self.suggested_size = suggested_size


def _describe_access_error(error: BaseException | None) -> str | None:
    """Return the hub's reason if `error`, or an exception that caused it, is an HTTP 401 or 403."""
    from huggingface_hub.errors import HfHubHTTPError

    while error is not None:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in _ACCESS_DENIED_CODES:
            reason = error.server_message or error.response.reason_phrase
            return f"HTTP {error.response.status_code}: {shorten(reason, 600)}"
        error = error.__cause__
    return None


def create_load_error(source: ModelSource, error: Exception) -> InputError:
    """Convert a library's exception to an InputError with the cause and the fix."""
    from huggingface_hub.constants import HF_HUB_CACHE

    # `load_state_dict` lists the mismatched keys on the lines after the first.
    lines = str(error).splitlines()[:3] if "state_dict" in get_first_line(error) else [get_first_line(error)]
    cause = " ".join(shorten(line, 300) for line in lines)
    if source.location:
        fix = "Check that the file is complete, belongs to this architecture and contains a state dict."
    elif access_error := _describe_access_error(error):
        cause = access_error
        fix = (
            "Check the name. For a gated or private repository, request access on its page, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    else:
        fix = (
            "Check the name and the connection to huggingface.co, or give a local model directory. "
            f"If a download is corrupt, delete the model's directory in '{HF_HUB_CACHE}'."
        )
    return InputError(f"Cannot load '{source.name}': {cause}\n{fix}")


@contextmanager
def handle_load_errors(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each download and file format library has its own exception types
        raise create_load_error(source, error) from error
