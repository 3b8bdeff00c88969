"""Read and write a model's classifier layers as one affine map from the embedding to the logits.

The logits are the mean of the layers' outputs. The embedding is the mean of their inputs, or the concatenation
if the input widths differ (CrossViT).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def _is_concatenated(widths: Sequence[int]) -> bool:
    return len(set(widths)) > 1


def _pool_head_input(x: Tensor) -> Tensor:
    return x.mean((2, 3)) if x.ndim == 4 else x.mean(1) if x.ndim == 3 else x


def compute_embedding(head_inputs: Sequence[Tensor]) -> Tensor:
    """Return the (batch, width) embedding from the inputs of the classifier layers."""
    vectors = [_pool_head_input(x) for x in head_inputs]
    if _is_concatenated([vector.shape[1] for vector in vectors]):
        return torch.cat(vectors, dim=1)
    return torch.stack(vectors).mean(0)


def _get_input_affine(model: nn.Module, head: Any) -> tuple[Tensor, Tensor]:
    """Return the scale and shift of the BatchNorm that is grouped with `head`, in eval mode; else 1 and 0."""
    parent = next(module for module in model.modules() if head in module.children())
    norm: Any = next((child for child in parent.children() if isinstance(child, nn.BatchNorm1d)), None)
    if norm is None or parent is model:
        return head.weight.new_ones(head.weight.shape[1]), head.weight.new_zeros(head.weight.shape[1])
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    return scale, norm.bias - scale * norm.running_mean


@torch.no_grad()
def merge_heads(model: nn.Module, heads: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Return the (classes, width) weight and the (classes,) bias that map the embedding to the logits."""
    weights = [head.weight.flatten(1) for head in heads]
    biases = [head.weight.new_zeros(len(head.weight)) if head.bias is None else head.bias for head in heads]
    bias = torch.stack(biases).mean(0)
    if len(heads) == 1 or _is_concatenated([weight.shape[1] for weight in weights]):
        return torch.cat(weights, dim=1) / len(heads), bias
    # Each head may normalize the shared features with a BatchNorm of its own (LeViT, RepViT). Its input is
    # then an affine function of the embedding: ratio * embedding + offset.
    scales, shifts = map(torch.stack, zip(*(_get_input_affine(model, head) for head in heads), strict=True))
    ratios = torch.where(scales.mean(0) == 0, 1.0, scales / scales.mean(0))
    offsets, stacked = shifts - ratios * shifts.mean(0), torch.stack(weights)
    return (stacked * ratios[:, None]).mean(0), bias + (stacked * offsets[:, None]).sum(2).mean(0)


def split_weight(heads: Sequence[Any], weight: Tensor) -> list[Tensor]:
    """Return one weight for each of `heads`, such that together they multiply the embedding by `weight`."""
    widths = [head.weight.shape[1] for head in heads]
    if _is_concatenated(widths):
        return list((len(heads) * weight).split(widths, dim=1))
    return [weight] * len(heads)


def assign_parameters(head: Any, weight: Tensor, bias: Tensor) -> None:
    """Give a Linear or 1x1 Conv2d layer copies of `weight` and `bias`, with any number of outputs."""
    previous = head.weight
    weight = weight.detach().reshape(len(weight), *previous.shape[1:])
    head.weight = nn.Parameter(weight.to(previous, copy=True).contiguous(), previous.requires_grad)
    head.bias = nn.Parameter(bias.detach().to(previous, copy=True), previous.requires_grad)
    setattr(head, "out_channels" if isinstance(head, nn.Conv2d) else "out_features", len(weight))
