"""Models that the user's code builds: `module:function` and `module:function@WEIGHTS`."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import nn

from kdtool.data.image_size import ImageSize
from kdtool.models.adapters.base import ModelAdapter
from kdtool.models.adapters.timm import infer_classes, load_metadata
from kdtool.models.config_file import create_config, read_metadata
from kdtool.models.errors import handle_load_errors
from kdtool.models.metadata import ModelMetadata
from kdtool.models.network import Network
from kdtool.models.source import CONFIG_FILE, WEIGHTS_FILE, ModelSource
from kdtool.models.weights import read_weights
from kdtool.utils.errors import InputError
from kdtool.utils.plugins import import_attribute


def _call_factory(import_path: str) -> nn.Module:
    factory = import_attribute(import_path)
    try:
        model = factory()
    except Exception as error:
        raise InputError(f"Calling '{import_path}' with no arguments failed: {error!r}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"'{import_path}' must return a torch.nn.Module, not {type(model).__name__}.")
    return model


def _restore_head(network: Network, state: dict[str, Any]) -> None:
    """Resize the classifier to the saved classes, with the layers that `state` was saved from."""
    classes = network.metadata.classes
    if (
        classes
        and len(network.adapter.find_heads()) > 1
        and state.keys() == network.model.state_dict().keys()
    ):
        # `reset_classifier` may drop the second head (RepViT).
        weight, bias = network.get_linear_head()
        network.set_linear_head(
            classes, weight.new_zeros(len(classes), weight.shape[1]), bias.new_zeros(len(classes))
        )
    else:
        network.reset_head(classes)


class FactoryAdapter(ModelAdapter):
    name = "factory"

    def __init__(self, model: nn.Module, factory: str) -> None:
        super().__init__(model)
        self.factory = factory

    @classmethod
    def matches(cls, source: ModelSource) -> bool:
        return source.kind == "code"

    @classmethod
    def load(
        cls, source: ModelSource, input_size: ImageSize | None, pretrained: bool, options: dict[str, Any]
    ) -> Network:
        model = _call_factory(source.target)
        network = Network(model, load_metadata(source, model), cls(model, source.target))
        network.pretrained = pretrained
        if source.weights and pretrained:
            with handle_load_errors(source):
                state = read_weights(source.weights, model.state_dict())
                if read_metadata(source):
                    _restore_head(network, state)
                model.load_state_dict(state)
        return network

    def describe_outputs(self, network: Network, source: ModelSource) -> ModelMetadata:
        return infer_classes(network, source)

    def save(self, directory: Path, metadata: ModelMetadata) -> None:
        state = {name: tensor.contiguous().clone() for name, tensor in self.model.state_dict().items()}
        save_file(state, directory / WEIGHTS_FILE)
        config = {"factory": self.factory, **create_config(metadata)}
        (directory / CONFIG_FILE).write_text(json.dumps(config, indent=2))

    @property
    def architecture(self) -> str | None:
        return self.factory
