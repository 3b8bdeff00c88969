"""timm models: built-in names, hub repositories, saved directories and `ARCHITECTURE@WEIGHTS`."""

from pathlib import Path
from typing import Any

import timm
from timm.models import load_model_config_from_hf, save_for_hf
from torch import Tensor, nn

import kdtool.models.cifar  # noqa: F401  (registers its architectures with timm)
from kdtool.config import validate_settings
from kdtool.data.class_names import normalize_class_name
from kdtool.data.image_size import ImageSize
from kdtool.data.preprocess import Preprocess
from kdtool.models.adapters.base import ModelAdapter
from kdtool.models.config_file import create_config, read_config, read_metadata
from kdtool.models.errors import SizeError, create_load_error, handle_load_errors
from kdtool.models.imagenet import add_imagenet_classes
from kdtool.models.metadata import ModelMetadata
from kdtool.models.network import Network
from kdtool.models.source import ModelSource
from kdtool.models.weights import read_weights
from kdtool.utils.errors import InputError, get_first_line

_PREPROCESS_KEYS = {"crop_pct", "crop_mode", "interpolation", "mean", "std"}  # the same names as in timm
_DYNAMIC_SIZE_MODULES = ("vision_transformer", "deit", "eva")


def to_size_argument(size: ImageSize) -> int | tuple[int, int]:
    """Convert `size` to the form that timm's constructors take and store."""
    return size.height if size.height == size.width else (size.height, size.width)


def _create_preprocess(pretrained_config: dict[str, Any]) -> Preprocess:
    _, height, width = pretrained_config.get("input_size", (3, 224, 224))
    settings = {key: value for key in _PREPROCESS_KEYS if (value := pretrained_config.get(key)) is not None}
    return validate_settings(Preprocess, {"height": height, "width": width, **settings}, "preprocess.")


def load_metadata(source: ModelSource, model: nn.Module) -> ModelMetadata:
    """Return the saved metadata, else the preprocessing of the model's `pretrained_cfg`, else ImageNet's."""
    return read_metadata(source) or ModelMetadata(
        preprocess=_create_preprocess(getattr(model, "pretrained_cfg", {}))
    )


def infer_classes(network: Network, source: ModelSource) -> ModelMetadata:
    """Return the metadata with the saved class names, else timm's or ImageNet's, else the output indices."""
    metadata = network.metadata
    if getattr(network.model, "num_classes", None) == 0:
        return metadata.with_classes([])
    if read_metadata(source):
        return metadata
    logits = network.dry_run()["logits"]
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        actual = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"'{source.name}' must return one (batch, classes) tensor, got {actual}.")
    numbered = metadata.with_numbered_classes(logits.shape[1])
    names = getattr(network.model, "pretrained_cfg", {}).get("label_names")
    if isinstance(names, dict):
        names = [names.get(index, index) for index in numbered.classes]
    if names and len(names) == logits.shape[1] and not source.weights:
        return metadata.with_classes([normalize_class_name(str(name)) for name in names])
    return add_imagenet_classes(numbered) if source.is_builtin else numbered


def _get_pretrained_config(source: ModelSource) -> dict[str, Any]:
    if source.kind == "timm":
        return timm.get_pretrained_cfg(source.target).to_dict()
    if source.kind == "hub":  # timm converts the older layouts of config.json
        with handle_load_errors(source):
            return load_model_config_from_hf(source.target.partition(":")[2])[0]
    config = read_config(source)
    return config.get("pretrained_cfg", config)


class TimmAdapter(ModelAdapter):
    name = "timm"

    @classmethod
    def matches(cls, source: ModelSource) -> bool:
        return source.kind == "timm" or "architecture" in read_config(source)

    @classmethod
    def has_weights(cls, source: ModelSource) -> bool:
        return not source.is_builtin or timm.get_pretrained_cfg(source.target).has_weights

    @classmethod
    def get_input_size(cls, source: ModelSource) -> ImageSize:
        metadata = read_metadata(source)
        return (metadata.preprocess if metadata else _create_preprocess(_get_pretrained_config(source))).size

    @classmethod
    def has_fixed_size(cls, source: ModelSource) -> bool:
        model_arguments = read_config(source).get("model_args", {})
        return bool(_get_pretrained_config(source).get("fixed_input_size")) or "img_size" in model_arguments

    @classmethod
    def supports_dynamic_size(cls, source: ModelSource) -> bool:
        architecture = read_config(source).get("architecture", source.target)
        return timm.is_model(architecture) and timm.models.is_model_in_modules(
            architecture, _DYNAMIC_SIZE_MODULES
        )

    @classmethod
    def _create_model(
        cls, source: ModelSource, size: ImageSize, pretrained: bool, options: dict[str, Any]
    ) -> nn.Module:
        options = dict(options)
        if cls.has_fixed_size(source):
            options["img_size"] = to_size_argument(size)  # timm interpolates the position embeddings on load
        if source.weights and pretrained:
            with handle_load_errors(source):
                state = read_weights(source.weights)
            head_names = _get_pretrained_config(source).get("classifier") or ""
            head_name = head_names if isinstance(head_names, str) else head_names[0]
            class_count = len(state.get(f"{head_name}.weight", ()))
            overlay = {"state_dict": state, "num_classes": class_count, "label_offset": 0}
            options.update(num_classes=class_count, pretrained_cfg_overlay=overlay)
        name = f"local-dir:{source.target}" if source.kind == "directory" else source.target
        model = timm.create_model(name, pretrained=pretrained, **options)
        model.pretrained_cfg.pop("state_dict", None)
        return model

    @classmethod
    def load(
        cls, source: ModelSource, input_size: ImageSize | None, pretrained: bool, options: dict[str, Any]
    ) -> Network:
        native_size = cls.get_input_size(source)
        size = input_size or native_size
        try:
            model = cls._create_model(source, size, pretrained, options)
        except InputError:
            raise
        except (AssertionError, TypeError) as error:
            arguments = ", ".join(f"{key}={value}" for key, value in {"size": size, **options}.items())
            message = f"'{source.name}' cannot be built with {arguments}: {get_first_line(error)}"
            raise SizeError(message, native_size) from error
        except Exception as error:
            if "size mismatch" in str(error) and size != native_size:
                message = f"The weights of '{source.name}' do not fit at {size} px: try {native_size}."
                raise SizeError(message, native_size) from error
            raise create_load_error(source, error) from error
        network = Network(model, load_metadata(source, model), cls(model))
        network.pretrained = pretrained
        network.set_preprocess(**native_size._asdict())
        return network

    def describe_outputs(self, network: Network, source: ModelSource) -> ModelMetadata:
        return infer_classes(network, source)

    def save(self, directory: Path, metadata: ModelMetadata) -> None:
        data_config = metadata.preprocess.model_dump(include=_PREPROCESS_KEYS)
        data_config["input_size"] = (3, *metadata.preprocess.size)
        save_for_hf(
            self.model,
            directory,
            model_config=create_config(metadata),
            safe_serialization=True,
            data_config=data_config,
        )

    @property
    def architecture(self) -> str | None:
        return self.model.pretrained_cfg.get("architecture")
