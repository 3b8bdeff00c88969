import numpy as np
import pytest
import transformers

from kdtool.models.adapters.image_processor import infer_preprocess
from kdtool.utils.errors import InputError
from tests.models.support import create_smooth_image


@pytest.mark.parametrize(
    ("family", "settings", "size", "crop_pct", "crop_mode"),
    [
        ("ViT", {}, (224, 224), 1, "squash"),
        ("ViT", {"size": {"height": 32, "width": 96}}, (32, 96), 1, "squash"),
        ("DeiT", {}, (224, 224), 0.875, "squash"),
        ("CLIP", {}, (224, 224), 1, "center"),
        ("ConvNext", {"size": {"shortest_edge": 224}}, (224, 224), 0.875, "center"),
        ("ConvNext", {"size": {"shortest_edge": 384}}, (384, 384), 1, "squash"),
        ("Levit", {}, (224, 224), 0.875, "center"),
        ("PoolFormer", {}, (224, 224), 224 / 248, "center"),
        ("PPLCNet", {}, (224, 224), 0.875, "center"),
        ("MobileViT", {"size": {"shortest_edge": 288}}, (256, 256), 256 / 288, "center"),
        ("EfficientNet", {"rescale_offset": True}, (346, 346), 1, "squash"),
    ],
)
def test_preprocess_matches_processor(family, settings, size, crop_pct, crop_mode):
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    preprocess = infer_preprocess(processor, "model")
    assert (preprocess.size, preprocess.crop_pct, preprocess.crop_mode) == (
        size,
        pytest.approx(crop_pct),
        crop_mode,
    )
    image = create_smooth_image(500, 375)
    difference = preprocess.normalize(preprocess.crop(image)[None]) - processor(image).pixel_values[0].numpy()
    assert (abs(difference[0]).mean((1, 2)) * preprocess.scale * np.array(preprocess.std)).max() < 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"do_center_crop": False}, "must return one shape"),
        ({"crop_size": {"height": 128, "width": 224}}, "No supported preprocessing"),
    ],
)
def test_infer_preprocess_rejects_unsupported_geometry(settings, message):
    with pytest.raises(InputError, match=message):
        infer_preprocess(transformers.CLIPImageProcessor(**settings), "model")
