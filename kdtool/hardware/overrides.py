"""Temporarily replace the `forward` of some layers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class _ForwardOverride:
    layer: nn.Module
    function: Callable[..., Tensor]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.function(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> MethodType:
        """Give a copy of the layer its class's `forward`, since `function` may hold the original's weights."""
        return MethodType(type(self.layer).forward, memo[id(self.layer)])


@contextmanager
def override_forward(functions: Mapping[nn.Module, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """Run each function in place of its layer's `forward`. Weights, names and hooks are unchanged."""
    for layer, function in functions.items():
        vars(layer)["forward"] = _ForwardOverride(layer, function)
    try:
        yield
    finally:
        for layer in functions:
            del vars(layer)["forward"]
