"""View parameters bound to an image store: the source of pixels, targets and cache keys."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured
from torch import Tensor

from kdtool.data.image_size import ImageSize
from kdtool.data.preprocess import Preprocess
from kdtool.data.views import get_partner_fractions
from kdtool.train.image_store import ImageStore
from kdtool.train.transforms import mix_pixels, render_crops, render_masks

RENDER_VERSION = b"2"  # part of each cache key: increment it when the same parameters give other pixels


@dataclass(frozen=True)
class ViewBatch:
    store: ImageStore
    views: np.ndarray  # of `VIEW_DTYPE`

    def __len__(self) -> int:
        return len(self.views)

    def __getitem__(self, selection: slice | list[int]) -> "ViewBatch":
        return replace(self, views=self.views[selection])

    def iterate_chunks(self, chunk_size: int) -> Iterator["ViewBatch"]:
        return (self[start : start + chunk_size] for start in range(0, len(self), chunk_size))

    @property
    def image_indices(self) -> np.ndarray:
        """(N, 2): the store index of each view's image and of its partner."""
        return np.stack([self.views["crop"]["image"], self.views["partner"]["image"]], 1)

    @property
    def partner_fractions(self) -> np.ndarray:
        return get_partner_fractions(self.views)

    def compute_keys(self) -> list[str]:
        """Hash all that determines each view's pixels, apart from the model's preprocessing."""
        views, indices, samples = self.views.copy(), self.image_indices, self.store.samples
        views["crop"]["image"] = views["partner"]["image"] = 0  # an index depends on the other images
        stored_sizes = self.store.sizes[indices].reshape(-1, 4)
        rows = np.hstack([structured_to_unstructured(views, np.float32), stored_sizes], dtype=np.float32)
        return [
            hashlib.sha256(
                RENDER_VERSION + samples[image].digest + samples[partner].digest + row.tobytes()
            ).hexdigest()[:32]
            for (image, partner), row in zip(indices.tolist(), rows, strict=True)
        ]

    def render_pixels(
        self, preprocess: Preprocess, distort: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Return float32 (N, 3, height, width) from 0 to 255. `distort` is applied before mixing."""
        is_mixed = self.partner_fractions.any()
        crops = (
            np.concatenate([self.views["crop"], self.views["partner"]]) if is_mixed else self.views["crop"]
        )
        pixels = render_crops(self.store, crops, preprocess)
        pixels = distort(pixels) if distort else pixels
        if not is_mixed:
            return pixels
        mixed = mix_pixels(pixels[: len(self)], pixels[len(self) :], self.views, self.store)
        return mixed.contiguous(memory_format=torch.channels_last)

    def render_masks(self, size: ImageSize) -> Tensor:
        return render_masks(self.store, self.views["crop"], size)
