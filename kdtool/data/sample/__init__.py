"""The packaged data set: a balanced subset of Fashion-MNIST (Zalando Research, MIT)."""

from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from kdtool.utils.console import logger
from kdtool.utils.files import get_cache_directory, write_atomically

ARCHIVE = Path(__file__).with_name("fashion_mnist.npz")


def unpack_sample() -> Path:
    """Extract the sample into class directories in the cache, and return their root."""
    directory = get_cache_directory() / "sample"
    with FileLock(get_cache_directory() / "sample.lock"), np.load(ARCHIVE) as archive:
        for name in archive.files:  # "split/class"
            if not (directory / name).exists():
                with write_atomically(directory / name) as temporary_directory:
                    temporary_directory.mkdir()
                    for index, pixels in enumerate(archive[name]):
                        Image.fromarray(pixels).save(temporary_directory / f"{index:03}.png")
    logger.info(
        f"No --data given: using the packaged sample of Fashion-MNIST (Zalando Research), in '{directory}'."
    )
    return directory
