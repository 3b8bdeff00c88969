"""The interface between `Network` and one model library."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from kdtool.data.image_size import ImageSize
from kdtool.data.preprocess import Preprocess
from kdtool.models import features, heads
from kdtool.models.config_file import read_metadata
from kdtool.models.metadata import ModelMetadata
from kdtool.models.source import ModelSource
from kdtool.models.stages import get_quarter_indices, trace_stage_names
from kdtool.utils.errors import InputError, suggest_name

if TYPE_CHECKING:
    from kdtool.models.network import Network


class ModelAdapter:
    """One library's loading, saving, preprocessing, stages, token grid and head.

    A subclass implements `matches`, `load` and `save`, and is listed in `registry.py`. The other defaults work
    for any `nn.Module`. They use timm's model interface where it exists, since a factory may return a timm model.
    """

    name: ClassVar[str] = "torch"
    is_trainable: ClassVar[bool] = True  # can be built with random weights, as a student or a peer
    factory: str | None = None  # the `module:function` that built the model
    head_error: str | None = None  # why the model's own head was removed on load
    file: Path | None = None  # the ONNX file, if the model is one

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        self._traced_stage_names: list[str] | None = None

    @classmethod
    def matches(cls, source: ModelSource) -> bool:
        """Return whether this adapter loads `source`."""
        raise NotImplementedError

    @classmethod
    def has_weights(cls, source: ModelSource) -> bool:
        return True

    @classmethod
    def get_input_size(cls, source: ModelSource) -> ImageSize:
        """Return the default input size, as far as it is known without building the model."""
        metadata = read_metadata(source)
        return (metadata.preprocess if metadata else Preprocess()).size

    @classmethod
    def has_fixed_size(cls, source: ModelSource) -> bool:
        return False

    @classmethod
    def supports_dynamic_size(cls, source: ModelSource) -> bool:
        return False

    @classmethod
    def load(
        cls, source: ModelSource, input_size: ImageSize | None, pretrained: bool, options: dict[str, Any]
    ) -> "Network":
        """Build the model for `input_size`. The returned metadata still has the model's default size."""
        raise NotImplementedError

    def describe_outputs(self, network: "Network", source: ModelSource) -> ModelMetadata:
        """Return the network's metadata with its class names. Called once the input size is validated."""
        return network.metadata

    def save(self, directory: Path, metadata: ModelMetadata) -> None:
        """Write `model.safetensors` and `config.json` into the empty `directory`."""
        raise NotImplementedError

    @property
    def architecture(self) -> str | None:
        """The library's name for the architecture."""
        return None

    @property
    def backbone(self) -> nn.Module:
        return self.model

    @property
    def has_forward_features(self) -> bool:
        """Whether the model's output is `forward_head(forward_features(images))`."""
        return hasattr(self.model, "forward_head")

    @property
    def patch_size(self) -> ImageSize | None:
        patch_size = getattr(getattr(self.model, "patch_embed", None), "patch_size", None)
        return ImageSize(*patch_size) if isinstance(patch_size, tuple) else None

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def to_feature_map(self, output: Any, input_size: ImageSize) -> Tensor | None:
        """Convert a layer's tokens or map to (batch, channels, height, width); None if it has no grid."""
        return features.to_feature_map(output, self.model, input_size, self.patch_size)

    def get_declared_stage_names(self) -> list[str]:
        """Return the stage modules that the library declares, from shallow to deep."""
        modules = dict(self.model.named_modules())
        info = getattr(self.model, "feature_info", [])
        entries = [entry for entry in getattr(info, "info", info) if entry["module"] in modules]
        if len(entries) > 4 and len({entry.get("reduction") for entry in entries}) == 1:
            entries = [entries[index] for index in get_quarter_indices(len(entries))]
        return [entry["module"] for entry in entries]

    def find_stages(self, layer_names: list[str], input_size: ImageSize) -> dict[str, nn.Module]:
        """Map `stage1` to `stage4` to modules: `layer_names`, else the declared stages, else the traced ones.

        With fewer than four, the first is repeated. The result is empty if no stages can be determined.
        """
        modules = dict(self.model.named_modules())
        for name in layer_names:
            if name not in modules:
                raise InputError(f"The model has no layer '{name}'.{suggest_name(name, modules)}")
        names = layer_names or self.get_declared_stage_names()
        if not names:
            if self._traced_stage_names is None:
                self._traced_stage_names = trace_stage_names(self.model, input_size, self.to_feature_map)
            names = self._traced_stage_names
        names = (names[:1] * 3 + names)[-4:]
        return {stage: modules[name] for stage, name in zip(features.STAGES, names, strict=False)}

    def find_last_attention(self) -> Any:
        """Return the attention module whose `qkv` layer provides the signal `qkv`, or None."""
        return features.find_last_attention(self.model)

    def find_heads(self) -> list[nn.Module]:
        """Return the layers whose outputs are averaged into the logits."""
        return features.find_classifiers(self.model)

    def compute_embedding(self, head_inputs: Sequence[Tensor]) -> Tensor:
        return heads.compute_embedding(head_inputs)

    def replace_module(self, old: nn.Module, new: nn.Module) -> None:
        self.model.set_submodule(next(name for name, m in self.model.named_modules() if m is old), new)

    def reset_head(self, class_count: int) -> None:
        """Replace the classifier by a new one, or by the identity if `class_count` is 0."""
        if hasattr(self.model, "reset_classifier"):
            self.model.reset_classifier(class_count)
            return
        layers: list[Any] = self.find_heads()
        if not layers:
            raise InputError("The model must end in a Linear layer, so that its classes can be replaced.")
        head = nn.Linear(layers[0].in_features, class_count) if class_count else nn.Identity()
        self.replace_module(layers[0], head)

    def set_class_count(self, class_count: int) -> None:
        """Update the rest of the model after the classifier layers received `class_count` outputs."""
        for module in self.model.modules():
            if isinstance(getattr(module, "num_classes", None), int):
                module.num_classes = class_count
        # VOLO adds the maximum of a per-token classifier to its logits.
        if isinstance(token_head := getattr(self.model, "aux_head", None), nn.Linear):
            weight = token_head.weight.new_zeros(class_count, token_head.in_features)
            heads.assign_parameters(token_head, weight, weight[:, 0])
