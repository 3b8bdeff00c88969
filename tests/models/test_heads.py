import pytest
import timm
import torch
from timm.models import save_for_hf

from kdtool.models.distillation_head import add_distillation_head, fuse_heads
from kdtool.models.saving import save_network
from tests.models.support import (
    assert_head_is_linear,
    assert_head_is_replaceable,
    create_pixels,
    load_model,
    randomize_batch_norms,
)

ARCHITECTURES = {
    "repvit_m0_9": {"embed_dim": (8, 16, 16, 32), "depth": (1, 1, 1, 1)},  # two BatchNorm heads in one module
    "levit_128s": {"depth": (1, 1, 1), "img_size": 64},  # two BatchNorm heads
    "efficientvit_m0": {"depth": (1, 1, 1)},  # one BatchNorm head
    "efficientvit_b0": {},  # a hidden layer in the head
    "crossvit_tiny_240": {"depth": [[1, 1, 0]]},  # two heads of different widths
    "dpn48b": {},  # a convolution as the head
    "test_vit": {},
}


@pytest.fixture(params=ARCHITECTURES)
def network(request):
    torch.manual_seed(0)
    model = timm.create_model(request.param, num_classes=5, **ARCHITECTURES[request.param])
    randomize_batch_norms(model)
    save_for_hf(model, "model", safe_serialization=True)
    network = load_model("model").requires_grad_(False)
    for head in network.get_heads():
        head.weight.normal_(std=0.1)
        head.bias.normal_()
    return network


def test_linear_head_is_read_replaced_and_saved(network, tmp_path):
    assert_head_is_linear(network)
    assert_head_is_replaceable(network)
    assert_head_is_linear(network)
    save_network(network, tmp_path / "saved")
    pixels = create_pixels(network)
    torch.testing.assert_close(load_model("saved")(pixels), network(pixels))


def test_add_linear_head_adds_to_logits(network):
    pixels = create_pixels(network)
    before = network(pixels)
    weight, bias = torch.randn(5, before["embedding"].shape[1]), torch.randn(5)
    network.add_linear_head(weight, bias)
    expected = before["logits"] + before["embedding"] @ weight.T + bias
    torch.testing.assert_close(network(pixels)["logits"], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["cnn", "vit"])
def test_set_linear_head_on_embedding_model(models, family):
    network = load_model(models[family])
    network.reset_head([])
    assert_head_is_replaceable(network)


def test_set_linear_head_with_distillation_token(models):
    network = load_model(models["vit"])
    add_distillation_head(network)
    assert_head_is_replaceable(network.eval())


@pytest.mark.parametrize("family", ["cnn", "vit", "swin"])
def test_fuse_heads_averages_logits(models, family):
    network = load_model(models[family])
    add_distillation_head(network)
    torch.nn.init.normal_(network.get_heads()[1].weight)
    pixels = create_pixels(network)
    outputs = network.eval()(pixels, {"distillation_logits"})
    fuse_heads(network)
    expected = (outputs["logits"] + outputs["distillation_logits"]) / 2
    torch.testing.assert_close(network(pixels)["logits"], expected)
    assert len(network.get_heads()) == (2 if family == "vit" else 1)
