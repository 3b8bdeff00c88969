"""CPU optimizations that do not change the computed values."""

import ctypes
import platform
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from kdtool.hardware.overrides import override_forward


def retain_freed_memory() -> None:
    """Stop glibc from unmapping each large tensor, which the next step would page-fault in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD


def _convolve_with_explicit_padding(conv: Any, x: Tensor) -> Tensor:
    if not (x.is_cpu and x.requires_grad and x.shape[2] < conv.kernel_size[0]):
        return nn.Conv2d.forward(conv, x)
    rows, columns = conv.padding
    padded = F.pad(x, (columns, columns, rows, rows))
    return F.conv2d(padded, conv.weight, conv.bias, conv.stride, 0, conv.dilation, conv.groups)


def use_fast_depthwise(module: nn.Module) -> AbstractContextManager[None]:
    """Pad explicitly where a depthwise kernel is larger than its input, as in late MobileNet stages.

    oneDNN has no fast weight gradient for that case, and the one it falls back to is several times slower.
    """
    convs = [m for m in module.modules() if type(m) is nn.Conv2d and 1 < m.groups == m.in_channels]
    convs = [conv for conv in convs if conv.padding_mode == "zeros" and isinstance(conv.padding, tuple)]
    return override_forward({conv: partial(_convolve_with_explicit_padding, conv) for conv in convs})
