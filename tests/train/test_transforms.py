"""View parameters, the image store, and the tensor operations that render them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kdtool.config import AugmentConfig, DataConfig, ViewsConfig
from kdtool.data.dataset import load_dataset
from kdtool.data.image_size import ImageSize
from kdtool.data.preprocess import Preprocess
from kdtool.data.views import ViewGenerator, jitter_views, sample_boxes
from kdtool.hardware.device import select_device
from kdtool.train import image_store
from kdtool.train.image_store import ImageStore
from kdtool.train.view_batch import ViewBatch
from tests.support import CLASS_COLORS

INPUT = Preprocess(height=32, width=32)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Textured images of several shapes, some smaller than the input."""
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for index, size in enumerate([(90, 60), (60, 90), (20, 24), (200, 70), (64, 64), (33, 150)]):
        image = Image.fromarray(rng.integers(60, 200, (12, 12, 3), np.uint8))
        image.resize(size, Image.Resampling.BILINEAR).save(root / f"{index}.png")
    return load_dataset(DataConfig(unlabelled=root), needs_labels=False).unlabelled


def create_views(
    samples, numbers=(0, 1, 2), resize="crop", size=INPUT.size, side=256, augment=None, **settings
):
    store = ImageStore(samples, side, select_device())
    config = ViewsConfig(**{"flip": True, **settings})
    generator = ViewGenerator(samples, config, AugmentConfig(**augment or {}), resize, size)
    indices = np.arange(len(samples)).repeat(len(numbers))
    return ViewBatch(store, generator.generate_views(indices, np.tile(numbers, len(samples))))


def render_arrays(views, preprocess=INPUT):
    return views.render_pixels(preprocess).permute(0, 2, 3, 1).cpu().numpy()


@given(st.floats(0.01, 100), st.floats(0.01, 0.99), st.integers(0, 99))
def test_sampled_boxes_lie_in_frame_with_bounded_aspect_ratio(frame_ratio, min_area, seed):
    boxes = sample_boxes(frame_ratio, (min_area, 1), np.random.default_rng(seed).random((20, 4)))
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    assert boxes.min() >= 0 and boxes.max() <= 1 + 1e-12 and min(widths.min(), heights.min()) > 0
    assert np.abs(np.log(frame_ratio * widths / heights)).max() <= np.log(4 / 3) + 1e-9


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
@pytest.mark.parametrize("size", [ImageSize(32, 32), ImageSize(16, 40)])
def test_rendered_views_match_pillow(photos, interpolation, size):
    preprocess = Preprocess(**size._asdict(), interpolation=interpolation)
    views = create_views(photos, range(1, 7), size=size)
    assert 0 < views.views["crop"]["flip"].mean() < 1
    for crop, actual in zip(views.views["crop"], render_arrays(views, preprocess), strict=True):
        image = photos[crop["image"]].load_image()
        box = tuple((crop["box"] * (image.size * 2)).tolist())
        expected = np.asarray(image.resize(size[::-1], preprocess.resampling, box))[
            :, :: -1 if crop["flip"] else 1
        ]
        # With nearest, an output pixel may lie exactly between two source pixels.
        assert np.quantile(np.abs(actual - expected), 0.8 if interpolation == "nearest" else 1) < 1.5


@pytest.mark.parametrize(
    ("resize", "crop_mode"), [("crop", "center"), ("squash", "squash"), ("pad", "border")]
)
def test_center_view_matches_exported_preprocessing(photos, resize, crop_mode):
    preprocess = Preprocess(height=128, width=128, crop_pct=1.0, crop_mode=crop_mode)
    for sample, actual in zip(
        photos, render_arrays(create_views(photos, [0], resize), preprocess), strict=True
    ):
        assert np.abs(actual - preprocess.crop(sample.load_image())).mean() < 2  # offsets of under a pixel


def test_rotation_and_shift_match_pillow(photos):
    plain = create_views(photos, range(1, 5))
    moved = create_views(photos, range(1, 5), rotation=30, shift=0.2)
    for crop, source, actual in zip(
        moved.views["crop"], render_arrays(plain), render_arrays(moved), strict=True
    ):
        shift = tuple((crop["shift"] * 32).round().tolist())
        image = Image.fromarray(source.round().astype(np.uint8))
        expected = image.rotate(float(crop["angle"]), Image.Resampling.BILINEAR, translate=shift)
        assert np.median(np.abs(actual - np.asarray(expected))) < 1


def test_view_and_its_key_depend_only_on_image_number_and_seed(photos):
    views, subset = (create_views(samples, rotation=10, shift=0.1) for samples in (photos, photos[2:4]))
    np.testing.assert_allclose(render_arrays(views[6:12]), render_arrays(subset), atol=1e-2)
    assert views[6:12].compute_keys() == subset.compute_keys()
    assert len(set(views.compute_keys())) == len(views)
    reseeded = create_views(photos, rotation=10, shift=0.1, seed=1)
    assert set(reseeded.compute_keys()) & set(views.compute_keys()) == set(views.compute_keys()[::3])
    reduced = create_views(photos, side=40, rotation=10, shift=0.1)
    is_reduced = np.repeat([min(sample.size) > 40 or max(sample.size) > 120 for sample in photos], 3)
    assert (np.array(reduced.compute_keys()) != views.compute_keys()).tolist() == is_reduced.tolist()


@pytest.mark.parametrize("mixer", ["mixup", "cutmix"])
def test_label_fractions_of_mixed_views_match_their_pixels(tmp_path, mixer):
    for level in range(0, 250, 50):
        Image.new("RGB", (40, 30), (level, 0, 0)).save(f"{level}.png")
    samples = load_dataset(DataConfig(unlabelled=tmp_path), needs_labels=False).unlabelled
    levels = np.array([sample.load_image().getpixel((0, 0))[0] for sample in samples])
    views = create_views(samples, range(20), augment={mixer: 1.0})
    fractions, (own, partner) = views.partner_fractions, levels[views.image_indices].T
    assert not fractions[::20].any() and fractions.std() > 0.1
    means = render_arrays(views, Preprocess(height=128, width=128))[..., 0].mean((1, 2))
    np.testing.assert_allclose(means, own + fractions * (partner - own), atol=3)
    other_partners = create_views(samples[:2], range(20), augment={mixer: 1.0})
    same_key = np.array(other_partners.compute_keys()) == views[:40].compute_keys()
    assert same_key.tolist() == (other_partners.image_indices == views[:40].image_indices).all(1).tolist()


def test_jitter_stays_inside_view_and_flips_only_if_allowed(photos):
    views = create_views(photos, range(30), flip=False).views
    for flip in (False, True):
        jittered = jitter_views(views, 0.3, flip, np.random.default_rng(0))["crop"]
        outer, inner = views["crop"]["box"], jittered["box"]
        assert (inner[:, :2] >= outer[:, :2] - 1e-6).all() and (inner[:, 2:] <= outer[:, 2:] + 1e-6).all()
        areas = ((inner[:, 2:] - inner[:, :2]) / (outer[:, 2:] - outer[:, :2])).prod(1)
        assert 0.69 < areas.min() < 0.75 and jittered["flip"].any() == flip


def test_masks_follow_their_images_and_are_never_interpolated(segmentation_data):
    views = create_views(
        load_dataset(DataConfig(path=segmentation_data)).train, range(4), "squash", rotation=20, shift=0.1
    )
    preprocess = Preprocess(height=64, width=64)
    images, masks = render_arrays(views, preprocess), views.render_masks(preprocess.size).cpu().numpy()
    assert set(np.unique(masks)) == {0, 1, 2, 255}
    nearest_colors = np.abs(images[..., None, :] - CLASS_COLORS).sum(-1).argmin(-1)
    assert (nearest_colors == masks)[masks != 255].mean() > 0.98


@pytest.mark.parametrize("zero_limits", [[], ["DEVICE_FRACTION"], ["DEVICE_FRACTION", "HOST_BYTES"],
    ["DEVICE_FRACTION", "HOST_BYTES", "DISK_FRACTION"]], ids=["device", "host", "mapped", "no-room"])  # fmt: skip
def test_every_storage_location_renders_the_same_pixels(photos, monkeypatch, zero_limits):
    views = create_views(photos, side=40)
    expected = views.render_pixels(INPUT)
    for limit in zero_limits:
        monkeypatch.setattr(image_store, f"MAX_{limit}", 0)
    views.store.decode_images()
    decoded, load_image = [], type(photos[0]).load_image
    monkeypatch.setattr(
        type(photos[0]),
        "load_image",
        lambda *args, **kwargs: decoded.append(1) or load_image(*args, **kwargs),
    )
    assert torch.equal(views.render_pixels(INPUT), expected)
    assert bool(decoded) == ("DISK_FRACTION" in zero_limits)
    assert not [file for file in Path("cache").rglob("*") if file.is_file()]


def test_large_jpeg_is_decoded_at_reduced_scale(tmp_path):
    for index in range(2):
        Image.linear_gradient("L").rotate(90 * index).resize((1600, 1200)).save(f"{index}.jpg")
    samples = load_dataset(DataConfig(unlabelled=tmp_path), needs_labels=False).unlabelled
    assert samples[0].load_image(min_side=256).size == (400, 300)
    preprocess = Preprocess(height=32, width=32, crop_pct=1.0, crop_mode="squash")
    actual = render_arrays(create_views(samples, [0], "squash"), preprocess)
    assert np.abs(actual - [preprocess.crop(sample.load_image()) for sample in samples]).max() < 2


def test_pixels_kept_at_validation_render_like_decoded_files(data, monkeypatch):
    decoded = load_dataset(DataConfig(path=data)).train
    monkeypatch.setattr("kdtool.data.samples.MIN_KEPT_IMAGES", 0)
    kept = load_dataset(DataConfig(path=data)).train
    assert all(sample.pixels for sample in kept) and not any(sample.pixels for sample in decoded)
    for side in (256, 20):  # at the images' size, and reduced
        views = create_views(kept, side=side)
        views.store.decode_images()
        assert torch.equal(views.render_pixels(INPUT), create_views(decoded, side=side).render_pixels(INPUT))
    monkeypatch.setattr("kdtool.data.samples.MAX_KEPT_BYTES", 24 * 40 * 52 * 3 - 1)
    assert not any(sample.pixels for sample in load_dataset(DataConfig(path=data)).train)
