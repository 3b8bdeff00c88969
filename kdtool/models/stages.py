"""Determine the stages of a model that declares none, from the output shapes of one forward pass."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from kdtool.data.image_size import ImageSize

_BATCH_SIZE = 2
_MIN_MULTI_STAGE_REDUCTION = 3  # a module that reduces the height this much contains several stages

ToFeatureMap = Callable[[Any, ImageSize], Tensor | None]


def get_quarter_indices(block_count: int) -> list[int]:
    """Return the index of the last block in each quarter of an isotropic model, such as a ViT."""
    return sorted({max(1, block_count * quarter // 4) - 1 for quarter in (1, 2, 3, 4)})


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


class _ShapeTrace:
    """The grid of every module that ran, in the order of their last returns. None: not a feature map."""

    def __init__(self, model: nn.Module, input_size: ImageSize, to_feature_map: ToFeatureMap) -> None:
        self.grids: dict[nn.Module, ImageSize | None] = {}
        self.has_unknown_tokens = False

        def record_grid(module: nn.Module, _inputs: Any, output: Any) -> None:
            feature_map = to_feature_map(output, input_size)
            is_map = feature_map is not None and len(feature_map) == _BATCH_SIZE
            self.grids.pop(module, None)
            self.grids[module] = (
                ImageSize(*feature_map.shape[2:]) if feature_map is not None and is_map else None
            )
            self.has_unknown_tokens |= not is_map and isinstance(output, Tensor) and output.ndim == 3

        with ExitStack() as stack, torch.no_grad():
            for module in model.modules():
                stack.enter_context(module.register_forward_hook(record_grid))
                stack.callback(setattr, module, "training", module.training)
            model.eval()(next(model.parameters()).new_zeros(_BATCH_SIZE, 3, *input_size))
        self._order = {module: index for index, module in enumerate(self.grids)}

    def list_called_children(self, module: nn.Module) -> list[nn.Module]:
        """Return the children in execution order. A container that is never called is replaced by its own."""
        children = []
        for child in module.children():
            children += [child] if child in self.grids else self.list_called_children(child)
        return sorted(children, key=self._order.__getitem__)

    def find_resolution_ends(self, model: nn.Module, input_size: ImageSize) -> list[nn.Module]:
        """Return the last module at each resolution. A block that downsamples once is never split."""
        ends: dict[ImageSize, nn.Module] = {}
        pending, previous = self.list_called_children(model)[::-1], input_size
        while pending:
            module = pending.pop()
            grid, children = self.grids[module], self.list_called_children(module)
            if grid is None or isinstance(module, nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d):
                pending += children[::-1]
                continue
            is_multi_stage = previous.height >= _MIN_MULTI_STAGE_REDUCTION * grid.height
            is_pooled = grid.area == 1 and (is_multi_stage or not _has_parameters(module))
            if is_multi_stage and children:
                pending += children[::-1]
            elif not is_pooled and grid.area <= previous.area:
                ends[grid], previous = module, grid
        return list(ends.values())

    def find_blocks(self, model: nn.Module) -> list[nn.Module]:
        """Return the longest sequence of sibling modules that have parameters and output feature maps."""
        sequences = [
            [
                child
                for child in self.list_called_children(module)
                if self.grids[child] and _has_parameters(child)
            ]
            for module in model.modules()
            if isinstance(module, nn.Sequential | nn.ModuleList)
        ]
        return max(sequences, key=lambda blocks: sum(len(list(b.parameters())) for b in blocks), default=[])


def trace_stage_names(model: nn.Module, input_size: ImageSize, to_feature_map: ToFeatureMap) -> list[str]:
    """Return the names of the stage modules from shallow to deep, or [] if they cannot be determined.

    A stage ends at the last module of each resolution; with one resolution, at each quarter of the blocks.
    """
    if not _has_parameters(model):
        return []
    trace = _ShapeTrace(model, input_size, to_feature_map)
    stages = trace.find_resolution_ends(model, input_size)
    if len(stages) == 1:
        if trace.has_unknown_tokens:  # the only feature map may be the patch embedding
            return []
        if len(blocks := trace.find_blocks(model)) > 1:
            stages = [blocks[index] for index in get_quarter_indices(len(blocks))]
    names = {module: name for name, module in model.named_modules()}
    return [names[module] for module in stages]
