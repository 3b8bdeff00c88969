import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kdtool.methods.functional import pixel_weights


@given(st.integers(0, 999), st.sampled_from([0, 0.5, 1]), st.booleans())
def test_pixel_weights_sum_to_one_over_labelled_pixels(seed, balance, is_all_ignored):
    masks = torch.tensor(
        np.random.default_rng(seed).choice([255] if is_all_ignored else [0, 0, 0, 7, 255], (2, 6, 6))
    )
    weights = pixel_weights(masks, balance)
    assert weights.sum().item() == pytest.approx(0 if is_all_ignored else 1, abs=1e-5)
    assert ((weights == 0) == (masks == 255)).all()
    assert balance or len(weights[masks != 255].unique()) <= 1


def test_pixel_weights_scale_with_inverse_square_root_of_frequency():
    weights = pixel_weights(torch.tensor([1] + [0] * 9 + [255] * 5), 0.5)
    assert (weights[0] / weights[1]).item() == pytest.approx(3, rel=0.01)
