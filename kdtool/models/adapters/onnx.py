"""An ONNX classifier as a teacher. It provides only logits, which are also its embedding."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kdtool.data.image_size import ImageSize
from kdtool.models.adapters.base import ModelAdapter
from kdtool.models.network import Network
from kdtool.models.onnx_model import OnnxModel, load_onnx_model
from kdtool.models.source import ModelSource
from kdtool.runtimes.onnx_stats import compute_graph_stats, list_weight_files
from kdtool.utils.errors import InputError


class _OnnxModule(nn.Module):
    def __init__(self, model: OnnxModel) -> None:
        super().__init__()
        self.model = model
        digest = hashlib.sha256()
        for name in (model.path.name, *list_weight_files(model.path)):
            with (model.path.parent / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        # The network's digest hashes its state dict, which must therefore depend on the file.
        self.register_buffer("digest", torch.tensor(list(digest.digest())))

    def forward(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self.model.compute_logits(images.float().cpu().numpy())).to(images.device)


class OnnxAdapter(ModelAdapter):
    name = "onnx"
    is_trainable = False
    file: Path

    def __init__(self, model: nn.Module, file: Path) -> None:
        super().__init__(model)
        self.file = file

    @classmethod
    def matches(cls, source: ModelSource) -> bool:
        return source.kind == "onnx"

    @classmethod
    def load(
        cls, source: ModelSource, input_size: ImageSize | None, pretrained: bool, options: dict[str, Any]
    ) -> Network:
        onnx_model = load_onnx_model(Path(source.target), input_size)
        metadata = onnx_model.metadata
        output_shape = onnx_model(np.zeros((1, *metadata.preprocess.size, 3), np.uint8)).shape
        if len(output_shape) != 2:
            raise InputError(
                f"To teach, '{source.name}' must output class scores or an embedding, but it outputs masks."
            )
        if not metadata.classes:  # an embedding, on which a head is fitted
            metadata = metadata.with_numbered_classes(output_shape[1])
        # An identity head, which a head for other classes can replace.
        head = nn.Linear(len(metadata.classes), len(metadata.classes))
        nn.init.eye_(head.weight)
        nn.init.zeros_(head.bias)
        model = nn.Sequential(_OnnxModule(onnx_model), head)
        return Network(model, metadata, cls(model, onnx_model.path))

    def count_parameters(self) -> int:
        return compute_graph_stats(self.file, {}).params

    def find_stages(self, layer_names: list[str], input_size: ImageSize) -> dict[str, nn.Module]:
        return {}
