"""Save a network as a model directory, in the format of its library."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from kdtool.models.network import Network
from kdtool.models.source import CONFIG_FILE, WEIGHTS_FILE
from kdtool.utils.files import write_atomically


@contextmanager
def write_weights_atomically(path: Path) -> Iterator[Path]:
    """Like `write_atomically`, but convert a SafetensorError, such as a full disk, to OSError."""
    try:
        with write_atomically(path) as temporary_path:
            yield temporary_path
    except SafetensorError as error:
        raise OSError(f"cannot write '{path}': {error}") from error


def save_network(network: Network, directory: Path) -> None:
    """Write the weights and the configuration into `directory`. Other files in it are kept."""
    with write_weights_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        network.adapter.save(temporary_directory, network.metadata)
        # safetensors ignores the umask and writes mode 0600.
        (temporary_directory / WEIGHTS_FILE).chmod((temporary_directory / CONFIG_FILE).stat().st_mode)
