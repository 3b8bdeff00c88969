import numpy as np
import pytest
import timm.data
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydantic import ValidationError

from kdtool.data.preprocess import Preprocess


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@given(st.integers(9, 90), st.integers(9, 90), st.sampled_from([0.875, 0.9, 1.0]))
def test_preprocess_matches_timm(crop_mode, width, height, crop_pct):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    preprocess = Preprocess(height=32, width=32, crop_pct=crop_pct, crop_mode=crop_mode)
    transform = timm.data.create_transform(
        32, crop_pct=crop_pct, crop_mode=crop_mode, interpolation="bicubic"
    )
    actual = preprocess.normalize(preprocess.crop(image)[None])[0]
    np.testing.assert_allclose(actual, transform(image), atol=1e-5)


def test_unscaled_copy_keeps_border_color():
    preprocess, image = Preprocess(crop_mode="border"), Image.new("RGB", (40, 10))
    restored = Preprocess.model_validate_json(preprocess.remove_normalization().model_dump_json())
    assert restored.crop(image)[0, 0].tolist() == [124, 116, 104]
    assert "fill" not in preprocess.model_dump()


@pytest.mark.parametrize("values", [{"crop_pct": 87.5}, {"crop_pct": 0.001}, {"height": 100_000}])
def test_preprocess_rejects_out_of_range_values(values):
    with pytest.raises(ValidationError, match=next(iter(values))):
        Preprocess(**values)
