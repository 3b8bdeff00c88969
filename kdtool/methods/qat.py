"""Quantization-aware training (Jacob et al., 2018): the student learns under the rounding of INT8.

The simulation has no state. It takes the ranges that the exporter's calibration will find, so the student
stays an ordinary model. A scale for each channel does not change when BatchNorm is folded into the weights,
so they are rounded as they are.
"""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kdtool.config import Fraction
from kdtool.methods.base import Losses, Method, MethodConfig, Step
from kdtool.models.network import Network

WEIGHT_LEVELS = 64  # ONNX Runtime's reduced range
_WEIGHTED_OPERATORS = {F.conv2d, F.linear}
# BatchNorm and ReLU are missing because a runtime fuses them into the convolution before them.
_QUANTIZED_OPERATORS = {
    F.hardswish,
    F.hardsigmoid,
    F.silu,
    F.adaptive_avg_pool2d,
    Tensor.mean,
    Tensor.sigmoid,
}
_QUANTIZED_OPERATORS |= {Tensor.add, Tensor.mul}


class _FakeQuantize(torch.autograd.Function):
    """Rounds to 256 steps. The gradient is the straight-through estimator."""

    @staticmethod
    def forward(_: Any, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        scale = (high - low).clamp(min=1e-8) / 255
        min_code = (low / scale).round()
        return (x / scale).round_().clamp_(min_code, min_code + 255).mul_(scale)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


def fake_quantize_activation(x: Tensor, floor: float | None = None) -> Tensor:
    if x.ndim < 2 or not x.is_floating_point():
        return x
    axes, values = tuple(range(1, x.ndim)), x.detach()
    low, high = values.amin(axes).mean().clamp(floor, 0), values.amax(axes).mean().clamp(min=0)
    return _FakeQuantize.apply(x, low, high)


def fake_quantize_weight(weight: Tensor) -> Tensor:
    largest = weight.detach().abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
    scale = largest.clamp(min=1e-12) / WEIGHT_LEVELS
    return weight + ((weight / scale).round() * scale - weight).detach()


class SimulatedInt8(TorchFunctionMode):
    """Rounds what each operator reads, as the QDQ graph will."""

    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.add_:  # as ResNet adds its shortcuts
            return args[0].copy_(self.__torch_function__(Tensor.add, _, args, kwargs))
        if func is F.batch_norm and args[1] is not None:
            # A batch's own statistics would hide the shifts that rounding causes, and the file has none.
            kwargs = {**kwargs, "training": False}
        elif func in _WEIGHTED_OPERATORS:
            args = (fake_quantize_activation(args[0]), fake_quantize_weight(args[1]), *args[2:])
        elif func in _QUANTIZED_OPERATORS:
            floor = -3 if func is F.hardswish else None  # it is 0 from there down
            args = tuple(fake_quantize_activation(x, floor) if isinstance(x, Tensor) else x for x in args)
        return func(*args, **(kwargs or {}))


class QAT(Method):
    class Config(MethodConfig):
        start: Fraction = 0.6  # of the run; the steps before it train in float, which is faster

    capturable = True
    needs_teacher = False
    segments = True
    precision = "int8"
    needs = frozenset()
    is_simulating = False

    def select_phase(self, progress: float, epoch: int) -> bool:
        self.is_simulating = progress >= self.config.start
        return self.is_simulating

    def around_student(self, progress: Tensor) -> AbstractContextManager[Any]:
        return SimulatedInt8() if self.is_simulating else nullcontext()

    @torch.no_grad()
    def product(self, student: Network) -> Network:
        """The network has learnt with its weights rounded, so these are the ones to keep."""
        student = copy.deepcopy(student)
        for layer in student.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.weight.copy_(fake_quantize_weight(layer.weight))
        return student

    def forward(self, step: Step) -> Losses:
        return {}
