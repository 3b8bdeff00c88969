import pytest
import torch
from torchvision.transforms.v2 import functional

from kdtool.data.views import Crop
from kdtool.train import augmentation


def test_a_third_of_a_hue_turn_maps_red_to_green():
    red = torch.tensor([200.0, 10, 10]).view(1, 3, 1, 1)
    assert augmentation._rotate_hues(red, torch.tensor(1 / 3)).flatten().tolist() == pytest.approx(
        [10, 200, 10], abs=1e-3
    )


def test_blur_matches_torchvision_with_a_sigma_for_each_image():
    pixels, sigmas = 255 * torch.rand(2, 3, 24, 30), [0.5, 1.5]
    blurred = augmentation._blur_images(pixels, torch.tensor(sigmas).view(2, 1, 1, 1))
    for image, sigma, actual in zip(pixels, sigmas, blurred, strict=True):
        expected = functional.gaussian_blur(image, [15, 15], [sigma])
        torch.testing.assert_close(actual[:, 7:-7, 7:-7], expected[:, 7:-7, 7:-7], atol=0.01, rtol=0)


def test_crop_distortions_are_drawn_for_each_image_at_their_probabilities():
    torch.manual_seed(0)
    pixels = torch.tensor([200.0, 60, 30]).view(1, 3, 1, 1).expand(2000, 3, 8, 8)
    colors = augmentation.distort_crops(pixels, Crop((1, 1), blur=0.5))[:, :, 0, 0]
    assert (colors.std(1) < 0.01).float().mean() == pytest.approx(0.2, abs=0.03)
    assert ((colors - pixels[:, :, 0, 0]).abs().amax(1) < 0.01).float().mean() == pytest.approx(
        0.2 * 0.8, abs=0.03
    )
    assert augmentation.distort_crops(pixels, Crop((1, 1), blur=0, solarise=1)).max() <= 128
