import pytest
import torch

from kdtool.data.image_size import ImageSize
from kdtool.models.features import STAGES, infer_token_grid
from tests.models.support import create_pixels, load_model


@pytest.mark.parametrize("family", ["cnn", "vit", "swin"])
@pytest.mark.parametrize("size", [None, ImageSize(64, 128)], ids=["square", "wide"])
def test_signals_match_timm_intermediates(models, family, size):
    network = load_model(models[family], size)
    pixels = create_pixels(network)
    images = (pixels - network.mean) / network.std
    signals = network(pixels, {"stage3", "stage4", "features"})
    final_map, maps = network.model.forward_intermediates(images)
    torch.testing.assert_close([signals["stage3"], signals["stage4"]], maps[-2:])
    torch.testing.assert_close(signals["embedding"], network.model.forward_head(final_map, pre_logits=True))
    torch.testing.assert_close(signals["logits"], network.model(images))
    assert signals["features"].shape == maps[-1].shape


@pytest.mark.parametrize(
    ("name", "side"),
    [("cait_xxs24_224", 14), ("xcit_nano_12_p16_224", 14), ("pit_ti_224", 7), ("efficientvit_m0", 4)],
)
def test_transformer_variants_provide_grid_and_embedding(name, side):
    network = load_model(name, pretrained=False)
    shapes = network.get_shapes()
    assert shapes["stage4"][1:] == shapes["features"][1:] == (side, side)
    assert set(STAGES) <= set(shapes)
    network.reset_head([])
    assert network.dry_run()["embedding"].shape[1:] == shapes["embedding"]


@pytest.mark.parametrize(
    ("token_count", "input_size", "prefix_count", "patch_size", "expected"),
    [
        (197, None, 1, None, (14, 14)),
        (196, None, 1, None, (14, 14)),
        (261, ImageSize(224, 224), 0, None, (16, 16)),
        (1, None, 1, None, None),
        (77, None, 0, None, None),
        (301, ImageSize(240, 320), 0, None, (15, 20)),
        (13, ImageSize(56, 42), 1, ImageSize(14, 14), (4, 3)),
    ],
)
def test_infer_token_grid(token_count, input_size, prefix_count, patch_size, expected):
    assert infer_token_grid(token_count, input_size, prefix_count, patch_size) == expected
