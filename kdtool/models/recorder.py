"""Forward hooks that record a model's intermediate outputs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from kdtool.data.image_size import ImageSize
from kdtool.models import features
from kdtool.models.adapters.base import ModelAdapter


def get_hooked_signals(needs: Collection[str]) -> set[str]:
    """Return the signals whose hooks `needs` requires. `stage4` replaces a `features` map that is pooled."""
    names = {name for name in needs if name in features.STAGES or name == "qkv"}
    return names | {"stage4"} if "features" in needs else names


@dataclass
class Recording:
    """The tensors of one forward pass."""

    requested: set[str]
    input_size: ImageSize
    signals: dict[str, Tensor] = field(default_factory=dict)
    head_inputs: list[Tensor] = field(default_factory=list)
    head_outputs: list[Tensor] = field(default_factory=list)

    def add_feature_map(self, name: str, output: Any, adapter: ModelAdapter) -> None:
        feature_map = adapter.to_feature_map(output, self.input_size)
        if feature_map is not None:
            self.signals[name] = feature_map.clone()  # a later layer may modify its input in place


class SignalRecorder:
    """Hooks that write to `recording`, and do nothing while it is None."""

    def __init__(self, adapter: ModelAdapter, needs: Collection[str]) -> None:
        self.adapter = adapter
        self.signal_names = get_hooked_signals(needs)
        self.recording: Recording | None = None
        self._handles: list[RemovableHandle] = []

    def attach_hooks(self, layer_names: list[str], input_size: ImageSize) -> None:
        """Register the hooks on the adapter's model. `layer_names` override its stages."""
        hooks: list[tuple[nn.Module, Callable[..., None]]] = [
            (head, self._record_head) for head in self.adapter.find_heads()
        ]
        if not self.signal_names.isdisjoint(features.STAGES):
            for name, module in self.adapter.find_stages(layer_names, input_size).items():
                if name in self.signal_names:
                    hooks.append((module, partial(self._record_stage, name)))
        if "qkv" in self.signal_names and (attention := self.adapter.find_last_attention()):
            hooks.append((attention.qkv, partial(self._record_qkv, attention)))
        self._handles = [module.register_forward_hook(hook) for module, hook in hooks]

    def detach_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _record_head(self, _module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if self.recording is not None:
            self.recording.head_inputs.append(inputs[0])
            self.recording.head_outputs.append(output)

    def _record_stage(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if self.recording is not None and name in self.recording.requested:
            self.recording.add_feature_map(name, output, self.adapter)

    def _record_qkv(self, attention: nn.Module, _module: nn.Module, _inputs: Any, output: Tensor) -> None:
        if self.recording is not None and "qkv" in self.recording.requested:
            self.recording.signals["qkv"] = features.split_qkv(output, attention)
