import pytest

from tests.models.support import load_model

PUBLISHED_MILLIONS = {
    "resnet20": 0.28,
    "resnet56": 0.86,
    "resnet8x4": 1.23,
    "resnet32x4": 7.43,
    "wrn_16_1": 0.18,
    "wrn_16_2": 0.70,
    "wrn_40_1": 0.57,
    "wrn_40_2": 2.26,
}


@pytest.mark.parametrize(("name", "expected"), PUBLISHED_MILLIONS.items())
def test_parameter_count_matches_publication(name, expected):
    assert round(load_model(name, pretrained=False).parameter_count / 1e6, 2) == expected
