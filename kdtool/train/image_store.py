"""Decoded training images in one flat uint8 tensor, on the training device if they fit."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import batched
from tempfile import TemporaryFile

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from kdtool.data.image_size import ImageSize
from kdtool.data.masks import IGNORE_INDEX
from kdtool.data.parallel import map_in_processes, map_in_threads
from kdtool.data.samples import Sample
from kdtool.hardware.device import Device
from kdtool.utils.console import logger, track_progress
from kdtool.utils.files import get_cache_directory

MIN_SIDE, SIDE_MULTIPLE = 256, 64  # few distinct sides, so that similar input sizes share cached signals
CROP_HEADROOM = 1.25  # a stored image is this much larger than the input, so that crops keep their detail
MAX_ASPECT_RATIO = 3  # a longer side is stored at a lower resolution
MAX_HOST_BYTES = 1 << 30  # a larger store is a memory-mapped file
MAX_DEVICE_FRACTION = 0.4  # of the free GPU memory
MAX_DISK_FRACTION = 0.5  # of the free disk space
COPY_CHUNK_SIZE = 256


def select_store_side(input_side: int) -> int:
    """Return the short side to which larger images are reduced, for inputs of up to `input_side` pixels."""
    return max(MIN_SIDE, SIDE_MULTIPLE * int(np.ceil(CROP_HEADROOM * input_side / SIDE_MULTIPLE)))


def _get_stored_size(size: ImageSize, side: int) -> ImageSize:
    scale = min(1.0, side / min(size))
    return ImageSize(*(min(round(scale * length), MAX_ASPECT_RATIO * side) for length in size))


def _decode_sample(side: int, with_mask: bool, sample: Sample) -> np.ndarray:
    """Return the flattened (height, width, channels) pixels. A mask is the fourth channel."""
    size = _get_stored_size(sample.size, side)
    if sample.pixels and size == sample.size and not with_mask:
        return np.frombuffer(sample.pixels, np.uint8)
    image = sample.load_image(min_side=side).resize(size[::-1], Image.Resampling.BICUBIC, reducing_gap=3)
    if not with_mask:
        return np.asarray(image).ravel()
    mask: np.ndarray = np.full(size, IGNORE_INDEX, np.uint8)
    if sample.mask:
        mask = np.asarray(
            Image.fromarray(sample.mask.load_indices()).resize(size[::-1], Image.Resampling.NEAREST)
        )
    return np.dstack([np.asarray(image), mask]).ravel()


class ImageStore:
    """Until `decode_images` is called, and if there is no room for the images, each read decodes its own images."""

    def __init__(self, samples: Sequence[Sample], side: int, device: Device) -> None:
        self.samples, self.device = samples, device
        self.sizes = np.array([_get_stored_size(sample.size, side) for sample in samples])
        with_masks = any(sample.mask for sample in samples)
        self.channel_count = 3 + with_masks
        self._decode = partial(_decode_sample, side, with_masks)
        self._byte_counts = self.sizes.prod(1) * self.channel_count
        # A window that is wider than its image reads past the image's end.
        self._padding = int(self.sizes[:, 1].max()) * self.channel_count
        self._offsets = self._byte_counts.cumsum() - self._byte_counts
        self._pixels: Tensor | None = None

    def _allocate_buffer(self, byte_count: int) -> Tensor | None:
        if byte_count <= MAX_DEVICE_FRACTION * self.device.get_free_gpu_bytes():
            return torch.zeros(byte_count, dtype=torch.uint8, device=self.device.torch_device)
        if byte_count <= MAX_HOST_BYTES:
            return torch.zeros(byte_count, dtype=torch.uint8)
        directory = get_cache_directory()
        directory.mkdir(parents=True, exist_ok=True)
        if byte_count * self.device.world_size > MAX_DISK_FRACTION * shutil.disk_usage(directory).free:
            logger.info(
                f"The decoded images need {byte_count / 1e9:.1f} GB, which '{directory}' lacks, so each batch "
                "is decoded when it is used. Set KDTOOL_CACHE to a larger disk for faster training."
            )
            return None
        with TemporaryFile(dir=directory) as file:  # the mapping outlives the descriptor
            return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=byte_count))

    def _iterate_chunks(self) -> Iterator[np.ndarray]:
        is_decoded = all(sample.pixels for sample in self.samples)
        images = (
            (self._decode(sample) for sample in self.samples)
            if is_decoded
            else map_in_processes(self._decode, self.samples)
        )
        with closing(images), track_progress("Decoding images", len(self.samples)) as advance:
            for chunk in batched(images, COPY_CHUNK_SIZE):
                yield np.concatenate(chunk)
                advance(len(chunk))

    def decode_images(self) -> None:
        """Decode every image, on all cores. A second call does nothing."""
        if self._pixels is not None:
            return
        pixels, offset = self._allocate_buffer(int(self._byte_counts.sum()) + self._padding), 0
        if pixels is not None:
            for chunk in self._iterate_chunks():
                pixels[offset : offset + len(chunk)] = torch.from_numpy(chunk)
                offset += len(chunk)
        self._pixels = pixels

    def read_windows(self, indices: np.ndarray, origins: np.ndarray, size: ImageSize) -> Tensor:
        """Return uint8 (N, height, width, channels) on the device, starting at each (row, column) of `origins`.

        Positions beyond an image's edge hold arbitrary values.
        """
        pixels, offsets = self._pixels, self._offsets[indices]
        if pixels is None:
            images = map_in_threads(self._decode, [self.samples[index] for index in indices])
            pixels = torch.from_numpy(np.concatenate([*images, np.zeros(self._padding, np.uint8)]))
            offsets = self._byte_counts[indices].cumsum() - self._byte_counts[indices]
        heights, widths = self.sizes[indices].T[:, :, None]
        rows = np.minimum(origins[:, :1] + np.arange(size.height), heights - 1)
        starts = torch.from_numpy(
            (offsets[:, None] + (rows * widths + origins[:, 1:]) * self.channel_count).ravel()
        )
        all_rows = pixels.unfold(0, size.width * self.channel_count, 1)  # a view: one row for each start
        windows = all_rows.index_select(0, starts if pixels.is_cpu else self.device.send(starts))
        return self.device.send(windows).view(len(indices), *size, self.channel_count)
