"""Image classifiers and backbones of Hugging Face `transformers`, with their own preprocessing and labels."""

import inspect
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from timm.layers import to_2tuple
from torch import Tensor, nn

from kdtool.data.class_names import normalize_class_name
from kdtool.data.image_size import ImageSize
from kdtool.data.preprocess import Preprocess
from kdtool.models.adapters.base import ModelAdapter
from kdtool.models.adapters.image_processor import infer_preprocess
from kdtool.models.config_file import METADATA_KEY, read_config, read_metadata, split_revision
from kdtool.models.errors import handle_load_errors
from kdtool.models.imagenet import add_imagenet_classes
from kdtool.models.metadata import ModelMetadata
from kdtool.models.network import Network
from kdtool.models.source import ModelSource
from kdtool.models.stages import get_quarter_indices
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError

SINGLE_LABEL = "single_label_classification"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class TransformersModel(nn.Module):
    """Maps images to logits. Stored digests include this class name and the attribute name `inner`."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner
        can_interpolate = "interpolate_pos_encoding" in inspect.signature(inner.forward).parameters
        height, width = to_2tuple(getattr(inner.config, "image_size", 0))
        # The library's interpolation assumes that the position embeddings form a square grid.
        self.options = {"interpolate_pos_encoding": True} if can_interpolate and height == width else {}

    def forward(self, images: Tensor) -> Tensor:
        # The first output is the logits, under any name: PP-LCNet calls them `last_hidden_state`.
        return self.inner(pixel_values=images, **self.options)[0]


def _create_metadata(config: Any, preprocess: Preprocess) -> ModelMetadata:
    names = [normalize_class_name(str(config.id2label[index])) for index in range(config.num_labels)]
    numbered = ModelMetadata(preprocess=preprocess).with_numbered_classes(len(names))
    if names == [f"LABEL_{index}" for index in numbered.classes]:  # the library's placeholders
        return numbered
    if len(names) == 1000 and names[0].startswith("tench"):
        imagenet = add_imagenet_classes(numbered)
        return imagenet.model_copy(update={"aliases": [*imagenet.aliases, names]})
    return numbered.with_classes(names)


def _is_head_name(name: str) -> bool:
    """Return whether the module or parameter `name` belongs to a classification head."""
    return "classifier" in name or name.partition(".")[0] in ("head", "dist_head")


def _get_problem_type(config: Any) -> str:
    """Return `problem_type`, or the one that the library's loss assumes for integer labels."""
    return getattr(config, "problem_type", None) or ("regression" if config.num_labels == 1 else SINGLE_LABEL)


def _load_processor(source: ModelSource) -> Any:
    from transformers import AutoImageProcessor

    location, revision = split_revision(source)
    try:
        return AutoImageProcessor.from_pretrained(location, revision=revision, trust_remote_code=False)
    except OSError as error:
        if source.kind == "hub" or any(Path(location, name).exists() for name in _PROCESSOR_FILES):
            raise
        raise InputError(
            f"'{source.name}' has no {_PROCESSOR_FILES[0]}, so its preprocessing is unknown. Copy that file from "
            f"the model that it was fine-tuned from, or call image_processor.save_pretrained('{location}')."
        ) from error


class TransformersAdapter(ModelAdapter):
    name = "transformers"
    is_trainable = False

    def __init__(self, model: TransformersModel, processor: Any) -> None:
        super().__init__(model)
        self.processor = processor
        linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
        # DeiT, LeViT and SwiftFormer have two heads.
        names = [name for name in linear if _is_head_name(name.removeprefix("inner."))]
        self._head_widths = {name: linear[name].in_features for name in names or list(linear)[-1:]}

    @classmethod
    def matches(cls, source: ModelSource) -> bool:
        return "model_type" in read_config(source)

    @classmethod
    def load(
        cls, source: ModelSource, input_size: ImageSize | None, pretrained: bool, options: dict[str, Any]
    ) -> Network:
        if not find_spec("transformers"):
            raise InputError(f"'{source.name}' is a transformers model. Install it: pip install transformers")
        from transformers import AutoModelForImageClassification
        from transformers.utils import logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        location, revision = split_revision(source)
        with handle_load_errors(source):
            inner, load_info = AutoModelForImageClassification.from_pretrained(
                location,
                revision=revision,
                trust_remote_code=False,
                dtype="float32",
                output_loading_info=True,
            )
            adapter = cls(TransformersModel(inner), _load_processor(source))
            metadata = read_metadata(source) or _create_metadata(
                inner.config, infer_preprocess(adapter.processor, source.name)
            )
        if missing_keys := [key for key in load_info["missing_keys"] if not _is_head_name(key)]:
            raise InputError(
                f"'{source.name}' lacks weights that its architecture needs, such as {missing_keys[0]}."
            )
        network = Network(adapter.model, metadata, adapter)
        if load_info["missing_keys"]:  # a bare backbone, to which the library has added a random head
            network.reset_head([])
        elif (problem_type := _get_problem_type(inner.config)) != SINGLE_LABEL:
            adapter.head_error = (
                f"'{source.name}' has problem_type='{problem_type}', so it cannot be used as a single-label "
                "classifier: a softmax of its outputs is meaningless. Only its embedding is available."
            )
            logger.warning(adapter.head_error)
            network.reset_head([])
        return network

    def save(self, directory: Path, metadata: ModelMetadata) -> None:
        config = self.model.inner.config
        config.id2label, config.label2id = dict(enumerate(metadata.classes)), None
        config.problem_type = None  # the head that kdtool saves is single-label
        setattr(config, METADATA_KEY, metadata.model_dump(mode="json"))
        self.model.inner.save_pretrained(directory)
        self.processor.save_pretrained(directory)

    @property
    def architecture(self) -> str | None:
        return self.model.inner.config.model_type

    @property
    def patch_size(self) -> ImageSize | None:
        patch_size = getattr(self.model.inner.config, "patch_size", None)
        return ImageSize(patch_size, patch_size) if isinstance(patch_size, int) else None

    def get_declared_stage_names(self) -> list[str]:
        """Return the entries of the encoder's `ModuleList` of blocks or stages."""
        name, blocks = next(
            (
                (name, module)
                for name, module in self.model.named_modules()
                if isinstance(module, nn.ModuleList)
            ),
            ("", nn.ModuleList()),
        )
        if "embed" in name:  # PoolFormer and PVT keep the parts of a stage in separate lists
            return []
        indices = get_quarter_indices(len(blocks)) if len(blocks) > 4 else range(len(blocks))
        return [f"{name}.{index}" for index in indices]

    def find_heads(self) -> list[nn.Module]:
        layers = [self.model.get_submodule(name) for name in self._head_widths]
        return [layer for layer in layers if not isinstance(layer, nn.Identity)]

    def reset_head(self, class_count: int) -> None:
        for name, width in self._head_widths.items():
            self.model.set_submodule(name, nn.Linear(width, class_count) if class_count else nn.Identity())
