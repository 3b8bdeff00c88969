import pytest
import timm
import torch

from kdtool.hardware.device import Device
from kdtool.models.metadata import ModelMetadata
from kdtool.models.network import Network
from kdtool.train.teacher import precision

CPU = torch.device("cpu")
requires_x86 = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="x86 kernels"
)


@pytest.fixture
def wide_network_and_pixels():
    torch.manual_seed(0)
    model = timm.create_model("test_vit", img_size=32, depth=2, embed_dim=256, num_classes=3)
    network = Network(model, ModelMetadata()).eval().requires_grad_(False)
    network.set_preprocess(height=32, width=32)
    return network, 255 * torch.rand(6, 3, 32, 32)


@requires_x86
def test_int8_linear_is_accurate_unsaturated_and_batch_independent():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 300), torch.randn(3, 5, 256)
    layer.weight.data[0], x[0, 0] = 0.1, 7  # adjacent maximal products, whose sum could overflow int16
    expected, int8_layer = layer(x).detach(), precision.Int8Linear(layer)
    assert (int8_layer(x) - expected).norm() < 0.02 * expected.norm()
    assert int8_layer(x)[0, 0, 0].item() == pytest.approx(expected[0, 0, 0].item(), rel=1e-4)
    assert torch.equal(int8_layer(x[1:2]), int8_layer(x)[1:2])


@requires_x86
def test_int8_is_selected_only_if_enabled_and_accurate(wide_network_and_pixels, monkeypatch):
    network, pixels = wide_network_and_pixels
    fp32_embedding = network(pixels)["embedding"]
    selected = precision.select_precision(network, Device(CPU, mixed_precision=True), pixels)
    with selected.context():
        assert selected.name == "int8" and not torch.equal(network(pixels)["embedding"], fp32_embedding)
    assert torch.equal(network(pixels)["embedding"], fp32_embedding)
    assert precision.select_precision(network, Device(CPU), pixels).name == "float32"
    monkeypatch.setattr(precision, "WEIGHT_LEVELS", 1)
    assert precision.select_precision(network, Device(CPU, mixed_precision=True), pixels).name == "float32"


def test_bfloat16_cpu_autocasts_teachers_and_transformer_students(distill, models, monkeypatch):
    logit_dtypes, forward = {}, Network.forward

    def record_dtype(self, pixels, needs=()):
        signals = forward(self, pixels, needs)
        if self.training:
            logit_dtypes[self.is_transformer] = signals["logits"].dtype
        return signals

    monkeypatch.setattr(Network, "forward", record_dtype)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    for student in ("vit", "small_cnn"):
        summary = distill("--student", models[student], "--no-export", "--out", student).json
        assert summary["teacher"]["taught_in"] == "bfloat16"
    assert logit_dtypes == {True: torch.bfloat16, False: torch.float32}
