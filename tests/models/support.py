"""Helper functions for the model tests."""

import numpy as np
import torch
from PIL import Image

from kdtool.models.loading import load_network
from kdtool.models.source import resolve_model


def load_model(name, *arguments, **options):
    return load_network(resolve_model(str(name)), *arguments, **options)


def create_pixels(network):
    return 255 * torch.rand(2, 3, *network.size, generator=torch.Generator().manual_seed(0))


def create_smooth_image(width, height):
    cells = np.random.default_rng(1).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.BICUBIC)


@torch.no_grad()
def randomize_batch_norms(model):
    """Give each BatchNorm1d the statistics and parameters of a trained one, not those of the identity."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.weight.uniform_(0.5, 2)
            module.running_var.uniform_(0.5, 2)
            module.bias.normal_(std=0.3)
            module.running_mean.normal_(std=0.3)


@torch.no_grad()
def assert_head_is_linear(network):
    outputs = network(create_pixels(network))
    weight, bias = network.get_linear_head()
    torch.testing.assert_close(
        outputs["embedding"] @ weight.T + bias, outputs["logits"], atol=1e-4, rtol=1e-4
    )


@torch.no_grad()
def assert_head_is_replaceable(network):
    """Give `network` a random head for three classes, and check the logits and the embedding."""
    pixels = create_pixels(network)
    embedding = network(pixels)["embedding"]
    weight, bias = torch.randn(3, embedding.shape[1]), torch.randn(3)
    network.set_linear_head(["a", "b", "c"], weight, bias)
    outputs = network.eval()(pixels)
    torch.testing.assert_close(outputs["embedding"], embedding)
    torch.testing.assert_close(outputs["logits"], embedding @ weight.T + bias, atol=1e-4, rtol=1e-4)
    assert network.metadata.classes == ["a", "b", "c"]
