"""Select the fastest precision in which a frozen teacher still reproduces its float32 outputs.

The choice follows from the hardware's instructions and the model, never from a timing, so that a resumed
run makes the same one.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kdtool.hardware.device import Device
from kdtool.hardware.overrides import override_forward
from kdtool.models.network import Network

MIN_INT8_WIDTH = 256  # a narrower layer spends more on quantizing its input than it saves
MIN_INT8_FRACTION = 0.7  # of the network's weights
MIN_COSINE = 0.95
WEIGHT_LEVELS = 63  # 7 bits: without VNNI, x86 adds pairs of products in 16 bits, and 8 would saturate


@dataclass(frozen=True)
class PrecisionPolicy:
    name: str
    context: Callable[[], AbstractContextManager[Any]]


FLOAT32 = PrecisionPolicy("float32", nullcontext)


class Int8Linear:
    """A linear layer in oneDNN's integer kernels. Each token has its own scale, so the batch has no effect."""

    def __init__(self, layer: nn.Linear) -> None:
        weight = layer.weight.detach()
        self.scales = weight.abs().amax(1).clamp(min=1e-12) / WEIGHT_LEVELS
        quantized = (weight / self.scales[:, None]).round_().to(torch.int8)
        self.packed = torch.ops.onednn.qlinear_prepack(quantized, None)
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        scale = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-9) / 127
        codes = torch.addcdiv(torch.tensor(128.5), rows, scale).to(torch.uint8)
        y = torch.ops.onednn.qlinear_pointwise(
            codes,
            1.0,
            128,
            self.packed,
            self.scales,
            self.zero_points,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )
        return torch.addcmul(self.bias, y, scale, out=y).view(*x.shape[:-1], -1)


def _create_int8_policy(network: Network) -> PrecisionPolicy | None:
    classifiers = network.adapter.find_heads()
    layers = [
        module for module in network.modules() if type(module) is nn.Linear and module not in classifiers
    ]
    layers = [layer for layer in layers if min(layer.weight.shape) >= MIN_INT8_WIDTH]
    is_x86 = (
        torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    )
    if (
        not is_x86
        or sum(layer.weight.numel() for layer in layers) < MIN_INT8_FRACTION * network.parameter_count
    ):
        return None
    functions: dict[nn.Module, Callable[[Tensor], Tensor]] = {layer: Int8Linear(layer) for layer in layers}
    return PrecisionPolicy("int8", lambda: override_forward(functions))


@torch.no_grad()
def _matches_float32(network: Network, policy: PrecisionPolicy, pixels: Tensor) -> bool:
    """Compare the centered outputs, since the part that all images share would dominate the cosine."""
    expected = network(pixels)
    with policy.context():
        actual = network(pixels)
    name = "embedding" if "embedding" in expected else "logits"
    center = expected[name].mean(0)
    return bool(
        torch.cosine_similarity(actual[name].float() - center, expected[name] - center).mean() >= MIN_COSINE
    )


def select_precision(network: Network, device: Device, pixels: Tensor) -> PrecisionPolicy:
    policy = None
    if device.autocast_dtype:
        policy = PrecisionPolicy(str(device.autocast_dtype).removeprefix("torch."), device.autocast)
    elif device.mixed_precision and device.is_cpu:
        policy = _create_int8_policy(network)
    return policy if policy and _matches_float32(network, policy, pixels) else FLOAT32
