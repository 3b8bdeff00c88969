from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from kdtool.deploy.exporters.onnx import write_onnx
from kdtool.models.loading import load_network
from kdtool.models.source import resolve_model
from kdtool.runtimes.onnx_stats import compute_graph_stats


@pytest.mark.parametrize("family", ["cnn", "vit"])
def test_macs_and_parameter_count_match_pytorch(models, family):
    network = load_network(resolve_model(str(models[family])))
    write_onnx(network, Path("model.onnx"))
    shape = [1, 3, *network.size]
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        network.model(torch.zeros(shape))
    stats = compute_graph_stats(Path("model.onnx"), {"images": shape})
    assert stats.macs == counter.get_total_flops() // 2
    assert stats.params == pytest.approx(network.parameter_count, rel=0.02)  # BatchNorm is folded
