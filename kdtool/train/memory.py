"""Refuse a CPU run whose activations cannot fit in memory: the kernel would kill it without a message."""

import os
from pathlib import Path

import torch
from torch import Tensor

from kdtool.hardware.device import Device
from kdtool.models.network import Network
from kdtool.utils.errors import InputError

CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_memory_limit() -> int:
    """Return the physical memory in bytes, or the container's limit if that is lower."""
    limits = [path.read_text().strip() for path in map(Path, CGROUP_LIMIT_FILES) if path.exists()]
    return min(
        [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *map(int, filter(str.isdigit, limits))]
    )


def measure_activation_bytes(network: Network) -> int:
    """Return the bytes that one image's forward pass saves for the backward pass, without keeping them."""
    parameter_addresses = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}
    byte_counts: dict[object, int] = {}

    def count_bytes(tensor: Tensor) -> None:
        if tensor.untyped_storage().data_ptr() not in parameter_addresses:
            byte_counts[tensor.grad_fn or id(tensor)] = tensor.nbytes  # several operators may save one tensor

    with torch.autograd.graph.saved_tensors_hooks(count_bytes, lambda packed: packed):
        network.eval()(network.mean.new_zeros(1, *network.size, 3).permute(0, 3, 1, 2))
    return sum(byte_counts.values())


def validate_memory(student: Network, batch_size: int, device: Device) -> None:
    if not device.is_cpu or not hasattr(os, "sysconf"):
        return
    image_bytes, limit = measure_activation_bytes(student), get_memory_limit()
    if image_bytes * batch_size / device.world_size > limit:
        raise InputError(
            f"Training at {student.size} px with `train.batch_size={batch_size}` needs about "
            f"{image_bytes * batch_size / 2**30:.0f} GiB, and this machine has {limit / 2**30:.0f} GiB of memory. "
            f"Give a smaller --size, or --set train.batch_size={max(2, limit // (2 * image_bytes))}"
        )
