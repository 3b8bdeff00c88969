"""The teacher's signals for every repeated view, in one tensor each, so that a step does not query the cache."""

from collections import deque
from collections.abc import Set

import numpy as np
import torch

from kdtool.models.network import ModelOutputs
from kdtool.train.teacher.inference import Teacher
from kdtool.train.view_batch import ViewBatch

MAX_DEVICE_FRACTION = 0.3  # of the free GPU memory
MAX_HOST_BYTES = 1 << 30
TITLE = "Teacher on each view"


class SignalTable:
    def __init__(self, teacher: Teacher, views: ViewBatch, names: Set[str]) -> None:
        """Fill the cache for `views`. If the signals fit in no memory, each read goes to the cache."""
        self.teacher, self.views, self.names = teacher, views, names
        device, byte_count = teacher.device, len(views) * teacher.count_view_bytes(names)
        fits_gpu = byte_count <= MAX_DEVICE_FRACTION * device.get_free_gpu_bytes()
        fits_memory = fits_gpu or byte_count <= MAX_HOST_BYTES
        teacher.reserve_cache(views, names)
        if device.world_size > 1 or not fits_memory:
            device.gather(None)
            deque(teacher.iterate_signals(TITLE, views[device.get_rank_slice(len(views))], names), maxlen=0)
            device.gather(None)

        self.tensors: ModelOutputs = {}
        if fits_memory:
            location, offset = device.torch_device if fits_gpu else "cpu", 0
            for name in sorted(names):
                self.tensors[name] = torch.empty(
                    len(views), *teacher.shapes[name], dtype=torch.half, device=location
                )
            for chunk in teacher.iterate_signals(TITLE, views, names):
                for name, signal in chunk.items():
                    self.tensors[name][offset : offset + len(signal)] = signal
                offset += len(signal)

    def read_signals(self, view_indices: np.ndarray) -> ModelOutputs:
        if not self.tensors:
            return self.teacher.load_signals(self.views[view_indices.tolist()], self.names)
        indices = torch.from_numpy(view_indices)
        if not next(iter(self.tensors.values())).is_cpu:
            indices = self.teacher.device.send(indices)
        return {name: tensor.index_select(0, indices) for name, tensor in self.tensors.items()}
