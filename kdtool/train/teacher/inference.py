"""The teacher as a source of signals. They are the same whether computed live or read from the cache."""

import hashlib
import math
from collections.abc import Callable, Iterator, Set
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn

from kdtool.config import CacheConfig
from kdtool.hardware.device import Device
from kdtool.models.digest import compute_digest
from kdtool.models.metadata import ModelMetadata
from kdtool.models.network import ModelOutputs, Network
from kdtool.train.teacher.cache import SignalCache, delete_cache_file
from kdtool.train.teacher.precision import select_precision
from kdtool.train.view_batch import ViewBatch
from kdtool.utils.console import logger, track_progress

HALF_MAX = torch.finfo(torch.float16).max
MAX_CACHED_OUTPUT_VALUES = 1 << 15  # larger validation outputs, such as masks, are not worth their disk space


class Teacher:
    """Raw signals are the network's own. `convert_signals` derives the logits for the data's classes from them."""

    def __init__(self, network: Network, device: Device, config: CacheConfig, probe_views: ViewBatch) -> None:
        """A reduced precision must reproduce the float32 outputs on `probe_views`."""
        self.digest = compute_digest(network)  # before a GPU's rounding can affect it
        self.network = network.to(device.torch_device).eval().requires_grad_(False)
        self.device, self.config, self.shapes = device, config, network.get_shapes()
        self.head: nn.Linear | None = None  # a linear probe on the embedding
        self.class_indices: Tensor | None = None  # without a probe: the network's output for each class
        self.precision = select_precision(
            network, device, probe_views.render_pixels(network.metadata.preprocess)
        )
        self.cache = None
        if config.enabled:
            layer_types = [type(module).__name__ for module in network.modules()]  # such as the activations
            self.cache = SignalCache(
                f"{self.digest} {layer_types} {network.metadata.preprocess.fill} {device.torch_device.type}",
                config.max_gb * 1e9,
            )

    def get_raw_names(self, needs: Set[str]) -> set[str]:
        """Return the raw signals from which `needs` are derived."""
        return {"embedding" if name == "logits" and self.head is not None else name for name in needs}

    def get_linear_head(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias that map the embedding to logits for the data's classes."""
        if self.head is not None:
            return self.head.weight, self.head.bias
        weight, bias = self.network.get_linear_head()
        return (
            (weight, bias)
            if self.class_indices is None
            else (weight[self.class_indices], bias[self.class_indices])
        )

    def count_view_bytes(self, names: Set[str]) -> int:
        return 2 * sum(math.prod(self.shapes[name]) for name in names)

    def fits_cache(self, view_count: int, names: Set[str]) -> bool:
        return (
            self.cache is not None
            and view_count * self.count_view_bytes(names) < 0.9 * self.config.max_gb * 1e9
        )

    @torch.no_grad()
    def compute_signals(self, pixels: Tensor, names: Set[str], exact: bool = False) -> ModelOutputs:
        """Run the network. Unless `exact`, the precision is reduced, and the result is rounded as the cache stores it."""
        if exact:
            return self.network(pixels, names)
        with self.precision.context():
            signals = self.network(pixels, names)
        return {name: signals[name].float().clamp(-HALF_MAX, HALF_MAX).half() for name in sorted(names)}

    def _read_cache(
        self, view_keys: list[str], names: Set[str], exact: bool = False
    ) -> tuple[dict[str, list[str]], dict[str, bytes], list[int]]:
        """Return the cache keys by signal, the cached values by key, and the indices of incomplete views."""
        precision = "exact" if exact else self.precision.name
        keys = {name: [f"{key} {name} {precision}" for key in view_keys] for name in sorted(names)}
        values = self.cache.read_values([key for name in keys for key in keys[name]]) if self.cache else {}
        missing = [
            index for index in range(len(view_keys)) if any(keys[name][index] not in values for name in keys)
        ]
        return keys, values, missing

    def _load_or_compute(
        self,
        view_keys: list[str],
        render: Callable[[list[int]], Tensor],
        names: Set[str],
        exact: bool = False,
    ) -> ModelOutputs:
        keys, values, missing = self._read_cache(view_keys, names, exact)
        if missing:
            signals = self.compute_signals(render(missing), names, exact)
            new_values = {
                keys[name][index]: row.tobytes()
                for name in names
                for index, row in zip(missing, signals[name].cpu().numpy(), strict=True)
                if keys[name][index] not in values
            }
            values |= new_values
            if self.cache:
                self.cache.write_values(new_values.items())
        dtype = torch.float32 if exact else torch.float16
        buffers = {name: bytearray().join(values[key] for key in keys[name]) for name in keys}
        return {
            name: torch.frombuffer(buffers[name], dtype=dtype).view(-1, *self.shapes[name]) for name in keys
        }

    def load_signals(self, views: ViewBatch, names: Set[str]) -> ModelOutputs:
        """Return raw signals on the host. Those that the cache lacks are computed and stored."""
        preprocess = self.network.metadata.preprocess
        return self._load_or_compute(
            views.compute_keys(), lambda missing: views[missing].render_pixels(preprocess), names
        )

    def count_uncached(self, views: ViewBatch, names: Set[str]) -> int:
        return sum(len(self._read_cache(list(keys), names)[2]) for keys in batched(views.compute_keys(), 64))

    def reserve_cache(self, views: ViewBatch, names: Set[str]) -> None:
        """Empty this teacher's cache file if other images have filled it, since eviction spares that file."""
        cache, view_bytes = self.cache, self.count_view_bytes(names)
        if not cache or cache.has_room(len(views) * view_bytes):
            return
        if not cache.has_room(self.count_uncached(views, names) * view_bytes):
            logger.info("This teacher's cache is full, and is emptied.")
            cache.close()
            delete_cache_file(cache.file)

    def iterate_signals(self, title: str, views: ViewBatch, names: Set[str]) -> Iterator[ModelOutputs]:
        with track_progress(title, len(views)) as advance:
            for chunk in views.iterate_chunks(self.device.get_inference_batch_size(self.network.size.area)):
                yield self.load_signals(chunk, names)
                advance(len(chunk))

    def collect_signals(
        self, title: str, views: ViewBatch, names: Set[str], also_cache: Set[str] = frozenset()
    ) -> ModelOutputs:
        """Return raw signals for all `views`, on the host. The processes share the work, and each gets the whole."""
        own_views = views[self.device.get_rank_slice(len(views))]
        chunks = self.iterate_signals(title, own_views, {*names, *also_cache})
        parts = [{name: chunk[name] for name in names} for chunk in chunks]
        parts = [part for rank_parts in self.device.gather(parts) for part in rank_parts]
        return {name: torch.cat([part[name] for part in parts]) for name in names}

    @torch.no_grad()
    def convert_signals(self, raw_signals: ModelOutputs) -> ModelOutputs:
        """Return float32 signals on the device, with logits for the data's classes."""
        signals = {name: self.device.send(signal).float() for name, signal in raw_signals.items()}
        if self.head is not None and "embedding" in signals:
            signals["logits"] = self.head(signals["embedding"])
        elif self.class_indices is not None and "logits" in signals:
            signals["logits"] = signals["logits"].index_select(1, self.class_indices)
        return signals

    def predict_logits(self, crops: np.ndarray) -> np.ndarray:
        """Return logits for uint8 (B, H, W, 3) crops, in float32: a rounded teacher would flatter its student."""
        names = self.get_raw_names({"logits"})
        if self.count_view_bytes(names) > 2 * MAX_CACHED_OUTPUT_VALUES:
            signals = self.compute_signals(self.device.convert_crops(crops), names, exact=True)
        else:
            keys = [hashlib.sha256(crop.tobytes()).hexdigest()[:32] for crop in crops]
            signals = self._load_or_compute(
                keys, lambda missing: self.device.convert_crops(crops[missing]), names, exact=True
            )
        return self.convert_signals(signals)["logits"].cpu().numpy()

    def merge_head(self, classes: list[str]) -> Network:
        """Put the linear probe into the network, and return that. This teacher gives no valid signals afterwards."""
        if self.head is not None:
            self.network.set_linear_head(classes, self.head.weight, self.head.bias)
        return self.network.eval()


class TeacherPredictor:
    """A teacher behind the `Predictor` interface of the evaluation loop."""

    def __init__(self, teacher: Teacher, metadata: ModelMetadata) -> None:
        self.teacher, self.metadata = teacher, metadata

    def __call__(self, crops: np.ndarray) -> np.ndarray:
        return self.teacher.predict_logits(crops)
