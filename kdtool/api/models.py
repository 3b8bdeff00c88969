"""`kdtool models`."""

import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

from kdtool.models.configs import get_native_size
from kdtool.models.source import ALIASES, ModelSource
from kdtool.results import Alias, Aliases


def _measure_alias(alias: str) -> Alias:
    """Count parameters and MACs on the meta device, which loads no weights and computes nothing."""
    source = ModelSource(alias, "timm", ALIASES[alias])
    size, model = get_native_size(source), timm.create_model(source.target, device="meta").eval()
    with FlopCounterMode(display=False) as counter:
        model(torch.empty(1, 3, size, size, device="meta"))
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return Alias(
        alias=alias,
        model=source.target,
        size=size,
        params=parameter_count,
        macs=counter.get_total_flops() // 2,
    )


def models() -> Aliases:
    return Aliases(models=sorted(map(_measure_alias, ALIASES), key=lambda alias: -alias.macs))
