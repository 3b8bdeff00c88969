"""A model with its preprocessing, as a function from pixels to named outputs."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from kdtool.config import validate_settings
from kdtool.data.image_size import ImageSize
from kdtool.data.preprocess import Preprocess
from kdtool.models.adapters.base import ModelAdapter
from kdtool.models.features import STAGES
from kdtool.models.heads import assign_parameters, merge_heads, split_weight
from kdtool.models.metadata import ModelMetadata
from kdtool.models.recorder import Recording, SignalRecorder, get_hooked_signals
from kdtool.utils.errors import InputError

ModelOutputs = dict[str, Tensor]
"""Signals by name:

logits               (B, classes)
distillation_logits  (B, classes), from the second head; `logits` is then from the first head only
embedding            (B, width), the input of the classifier layer
stage1 .. stage4     (B, C, H, W), shallow to deep
features             (B, C, H, W), the final feature map, after the last normalization
qkv                  (B, 3, heads, tokens, head_dim), from the last block of a plain ViT

A segmentation model's logits and embedding have two more axes: the grid of its decoder output, `features`.
"""
Shapes = dict[str, tuple[int, ...]]  # the shape of each signal, without the batch axis

FEATURE_MAPS = {*STAGES, "features"}
HEAD_INIT_STD = 0.005  # the gradients of a head with larger random weights degrade pretrained features


class Network(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, model: nn.Module, metadata: ModelMetadata, adapter: ModelAdapter | None = None
    ) -> None:
        """`adapter` wraps `model`; the default treats it as a plain PyTorch module."""
        super().__init__()
        self.model: Any = model
        self.metadata = metadata
        self.adapter = adapter or ModelAdapter(model)
        self.layers: list[str] = []  # module names that override the adapter's stages
        self.pretrained = True
        self.channels_last = True
        self._recorder: SignalRecorder | None = None
        self.register_buffer("mean", torch.empty(0), persistent=False)
        self.register_buffer("std", torch.empty(0), persistent=False)
        self.set_preprocess()

    @property
    def size(self) -> ImageSize:
        return self.metadata.preprocess.size

    @property
    def factory(self) -> str | None:
        """The `module:function` that built the model, if any."""
        return self.adapter.factory

    @property
    def backbone(self) -> nn.Module:
        """The pretrained part: a segmenter's backbone, else the whole model."""
        return self.adapter.backbone

    @property
    def parameter_count(self) -> int:
        return self.adapter.count_parameters()

    @property
    def is_transformer(self) -> bool:
        return any(name.endswith(("attn.qkv", ".q_proj")) for name, _ in self.model.named_modules())

    @property
    def size_multiple(self) -> int:
        """Input sides must be a multiple of this: a patch embedding silently drops the remainder."""
        patch_size = self.adapter.patch_size
        return patch_size.height if patch_size else 1

    def set_preprocess(self, **changes: Any) -> None:
        settings = self.metadata.preprocess.model_dump() | changes
        preprocess = validate_settings(Preprocess, settings, "preprocess.")
        self.metadata = self.metadata.model_copy(update={"preprocess": preprocess})
        self.mean = preprocess.scale * self.mean.new_tensor(preprocess.mean).view(3, 1, 1)
        self.std = preprocess.scale * self.mean.new_tensor(preprocess.std).view(3, 1, 1)

    def use_channels_last(self) -> None:
        """Switch to the faster `channels_last` format, unless the model's code fails in it (`Tensor.view`)."""
        for memory_format in (torch.channels_last, torch.contiguous_format):
            self.channels_last = memory_format == torch.channels_last
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.weight.data = layer.weight.data.to(memory_format=memory_format)
            if self.accepts_size(self.size):
                return

    @contextmanager
    def register_hooks(self, needs: Collection[str] = ()) -> Iterator[None]:
        """Keep the hooks for `needs` registered, so that `forward` can be compiled or captured."""
        with self.suspend_hooks():
            recorder = SignalRecorder(self.adapter, needs)
            recorder.attach_hooks(self.layers, self.size)
            self._recorder = recorder
            try:
                yield
            finally:
                recorder.detach_hooks()
                self._recorder = None

    @contextmanager
    def suspend_hooks(self) -> Iterator[None]:
        """Remove the registered hooks, and register them again on exit, when modules may have changed."""
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder.detach_hooks()
        try:
            yield
        finally:
            if recorder is not None:
                recorder.attach_hooks(self.layers, self.size)
            self._recorder = recorder

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Remove the hooks from a copy: no context manager would remove them later."""
        super().__setstate__(state)
        if self._recorder is not None:
            self._recorder.detach_hooks()
            self._recorder = None

    def forward(self, pixels: Tensor, needs: Collection[str] = ()) -> ModelOutputs:
        """Return the logits, the embedding and the available `needs` for RGB `pixels` (B, 3, H, W) in 0..255."""
        recorder = self._recorder
        recording = Recording(get_hooked_signals(needs), ImageSize(pixels.shape[2], pixels.shape[3]))
        if recorder is None or not recording.requested <= recorder.signal_names:
            with self.register_hooks(needs):
                return self.forward(pixels, needs)

        pixels = pixels.flip(1) if self.metadata.preprocess.channel_order == "BGR" else pixels
        images = (pixels - self.mean) / self.std
        images = images if self.channels_last else images.contiguous()
        recorder.recording = recording
        try:
            if "features" in needs and not self.layers and self.adapter.has_forward_features:
                final_map = self.model.forward_features(images)
                recording.add_feature_map("features", final_map, self.adapter)
                output = self.model.forward_head(final_map)
            else:
                output = self.model(images)
        finally:
            recorder.recording = None
        return self._collect_outputs(output, recording, needs)

    def _collect_outputs(self, output: Tensor, recording: Recording, needs: Collection[str]) -> ModelOutputs:
        signals = recording.signals
        # Some models pool, or keep only their class tokens, inside `forward_features`.
        is_pooled = "features" not in signals or signals["features"].shape[2] == 1
        if "features" in needs and "stage4" in signals and is_pooled:
            signals["features"] = signals["stage4"]
        if self.metadata.output == "embedding":
            return {**signals, "embedding": output}
        signals["logits"] = output
        if recording.head_inputs:
            signals["embedding"] = self.adapter.compute_embedding(recording.head_inputs)
        if "distillation_logits" in needs and len(recording.head_outputs) == 2:
            signals["logits"], signals["distillation_logits"] = (y.flatten(1) for y in recording.head_outputs)
        return signals

    def dry_run(self, needs: Collection[str] = (), size: ImageSize | None = None) -> ModelOutputs:
        """Return the outputs for two black images, in eval mode."""
        was_training = self.training
        try:
            with torch.no_grad():
                return self.eval()(self.mean.new_zeros(2, *(size or self.size), 3).permute(0, 3, 1, 2), needs)
        finally:
            self.train(was_training)

    def get_shapes(self) -> Shapes:
        """Return the shape of every signal that the model provides."""
        signals = self.dry_run({*FEATURE_MAPS, "qkv"})
        return {name: tuple(signal.shape[1:]) for name, signal in signals.items()}

    def get_size_error(self, size: ImageSize) -> Exception | None:
        """Return the exception that a forward pass at `size` raises, if any."""
        try:
            self.dry_run(size=size)
        except InputError:
            raise
        except Exception as error:  # model code rejects a size with any exception type
            return error
        return None

    def accepts_size(self, size: ImageSize) -> bool:
        return self.get_size_error(size) is None

    def get_heads(self) -> list[nn.Module]:
        """Return the classifier layers. Raises InputError if there are none."""
        if heads := self.adapter.find_heads():
            return heads
        raise InputError("The model must end in a Linear layer, so that its classes can be replaced.")

    def require_classifier(self) -> None:
        """Raise InputError if the model's own head was removed on load because it is not single-label."""
        if self.adapter.head_error and self.metadata.output == "embedding":
            raise InputError(self.adapter.head_error)

    def replace_module(self, old: nn.Module, new: nn.Module) -> None:
        with self.suspend_hooks():
            self.adapter.replace_module(old, new)

    def replace_model(self, model: nn.Module) -> None:
        """Use another model of the same library."""
        with self.suspend_hooks():
            self.model = self.adapter.model = model

    def reset_head(self, classes: list[str]) -> None:
        """Replace the classifier by an untrained one. With no `classes`, the model outputs its embedding."""
        with self.suspend_hooks():
            self.adapter.reset_head(len(classes))
        self.metadata = self.metadata.with_classes(classes)
        self.to(self.mean.device)
        head: Any
        for head in self.get_heads() if classes else ():
            nn.init.normal_(head.weight, std=HEAD_INIT_STD)
            if head.bias is not None:
                nn.init.zeros_(head.bias)

    def get_linear_head(self) -> tuple[Tensor, Tensor]:
        """Return `weight` and `bias` such that `logits == embedding @ weight.T + bias` in eval mode.

        Where a second head reads other tokens (distilled DeiT and PiT, VOLO) no such pair exists, and the
        result approximates the logits.
        """
        return merge_heads(self.model, self.get_heads())

    def set_linear_head(self, classes: list[str], weight: Tensor, bias: Tensor) -> None:
        """Make `logits == embedding @ weight.T + bias`. The embedding, and any BatchNorm in it, is unchanged."""
        if not self.adapter.find_heads():
            self.reset_head(classes)
        heads = self.get_heads()
        for head, head_weight in zip(heads, split_weight(heads, weight), strict=True):
            assign_parameters(head, head_weight, bias)
        self.adapter.set_class_count(len(classes))
        self.metadata = self.metadata.with_classes(classes)

    @torch.no_grad()
    def add_linear_head(self, weight: Tensor, bias: Tensor) -> None:
        """Add `embedding @ weight.T + bias` to the logits. Every classifier layer must have a bias."""
        heads: list[Any] = self.get_heads()
        for head, head_weight in zip(heads, split_weight(heads, weight), strict=True):
            head.weight += head_weight.reshape(head.weight.shape)
            head.bias += bias
