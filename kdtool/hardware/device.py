"""The training device, its precision, and the other processes of a `torchrun`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from kdtool.hardware.cpu_kernels import retain_freed_memory
from kdtool.hardware.system import count_usable_cpus
from kdtool.utils.errors import InputError


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    mixed_precision: bool = False
    autocast_dtype: torch.dtype | None = None  # the half-precision type that this hardware accelerates
    rank: int = 0
    world_size: int = 1

    @property
    def is_cpu(self) -> bool:
        return self.torch_device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.torch_device.type == "cuda"

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.torch_device.type, self.autocast_dtype)

    def send(self, tensor: Tensor) -> Tensor:
        """Copy `tensor` to the device. On CUDA, the host does not wait for the copy."""
        if self.is_cuda and tensor.is_cpu:
            return tensor.pin_memory().to(self.torch_device, non_blocking=True)
        return tensor.to(self.torch_device)

    def convert_crops(self, crops: np.ndarray) -> Tensor:
        """Convert uint8 (B, H, W, 3) to float32 (B, 3, H, W) on the device, in `channels_last` layout."""
        return self.send(torch.from_numpy(crops)).permute(0, 3, 1, 2).float()

    def get_free_gpu_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.torch_device)[0] if self.is_cuda else 0

    def get_inference_batch_size(self, area: int) -> int:
        """Return a batch size for inputs of `area` pixels. On a CPU it keeps the activations small."""
        return max(1, min(256, (2**19 if self.is_cpu else 2**22) // area))

    def set_seed(self, *keys: int) -> None:
        """Seed torch's generators from `keys` and the rank, so that a checkpoint needs no random state."""
        seed = int(np.random.SeedSequence([*keys, self.rank]).generate_state(1)[0])
        # `torch.manual_seed` also records a stack trace for each accelerator that is not in use.
        torch.default_generator.manual_seed(seed)
        if self.torch_device.type in ("cuda", "mps"):
            torch.get_device_module(self.torch_device).manual_seed(seed)

    def gather[T](self, value: T) -> list[T]:
        """Return every process's `value`, by rank. This is also a barrier."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def average_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Replace each floating-point tensor by its mean over the processes."""
        for tensor in tensors if self.world_size > 1 else ():
            if tensor.is_floating_point():
                dist.all_reduce(tensor)
                tensor.div_(self.world_size)

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor by that of rank 0."""
        for tensor in tensors if self.world_size > 1 else ():
            dist.broadcast(tensor, 0)

    def get_rank_slice(self, count: int) -> slice:
        """Return this process's part of `count` items. The parts are consecutive and cover each item once."""
        return slice(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)


@contextmanager
def handle_out_of_memory(fix: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(f"The GPU is out of memory. {fix}") from error


@contextmanager
def configure_cudnn(benchmark: bool, allow_tf32: bool) -> Iterator[None]:
    """Timing cuDNN's algorithms repays only for the fixed shapes of a training step, and TF32 suits no score."""
    cudnn = torch.backends.cudnn
    previous = cudnn.benchmark, cudnn.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32 = benchmark, allow_tf32
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = previous


def _parse_device(name: str) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    device_type, _, index = name.lower().partition(":")
    if device_type == "auto":
        device_type = next(device_type for device_type, count in counts.items() if count)
    if device_type == "cuda":
        index = index or os.environ.get("LOCAL_RANK", "0")
    if not (index or "0").isdecimal() or int(index or 0) >= counts.get(device_type, 0):
        available = [f"cuda:{index}" for index in range(counts["cuda"])] + ["mps"] * counts["mps"] + ["cpu"]
        fix = "Start one process for each GPU" if "LOCAL_RANK" in os.environ else "Use auto"
        requested = f"{device_type}:{index}" if index else name
        raise InputError(f"There is no device '{requested}' here. {fix}. Available: {', '.join(available)}.")
    return torch.device(device_type, int(index)) if device_type == "cuda" else torch.device(device_type)


def _select_autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    # On other CPUs bfloat16 is emulated, and many times slower than float32.
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else None


def select_device(name: str = "auto", mixed_precision: bool = False) -> Device:
    device = _parse_device(name)
    autocast_dtype = _select_autocast_dtype(device) if mixed_precision else None
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # a score must be that of the exported float32 file
    retain_freed_memory()
    torch.set_num_threads(min(torch.get_num_threads(), count_usable_cpus()))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        return Device(device, mixed_precision, autocast_dtype)
    if not dist.is_initialized():  # the timeout covers rank 0 timing candidate students while the others wait
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    return Device(device, mixed_precision, autocast_dtype, dist.get_rank(), dist.get_world_size())
