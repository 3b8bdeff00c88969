from pathlib import Path

import imagehash
import numpy as np
import pytest
from PIL import Image, ImageDraw

from kdtool.data import duplicates
from kdtool.data.duplicates import group_duplicates
from kdtool.data.evaluation_split import TrainingHistory, load_calibration_split, load_evaluation_split
from kdtool.data.records import ImageRecord
from kdtool.data.samples import validate_images
from kdtool.data.signature import compute_signature, find_similar_pairs, stack_signatures
from tests.data.images import create_inspection_frame, create_photo, save_images, write_photos
from tests.support import load_test_dataset


def find_groups(paths, label=None):
    samples = group_duplicates(validate_images([ImageRecord(path, label) for path in paths]))
    group_by_path = {sample.path: sample.group for sample in samples}
    return [group_by_path[path] for path in paths]


def get_photo_ids(samples):
    return {(sample.path.parent.name, sample.path.stem) for sample in samples}


@pytest.fixture
def photos_with_copies():
    write_photos("d", range(20))
    return write_photos("d", range(20), "jpg")


@pytest.mark.parametrize("max_exhaustive_count", [0, 1500], ids=["hash_search", "exhaustive"])
@pytest.mark.parametrize(("size", "quality"), [((96, 80), 50), ((48, 40), 85), ((150, 150), 75)])
def test_copies_are_grouped_with_their_originals(size, quality, max_exhaustive_count, monkeypatch):
    monkeypatch.setattr("kdtool.data.signature.MAX_EXHAUSTIVE_COUNT", max_exhaustive_count)
    photos = [create_photo(seed) for seed in range(60)]
    copies = save_images([photo.resize(size) for photo in photos], "copies", "jpg", quality=quality)
    groups = find_groups(save_images(photos, "originals") + copies)
    assert groups[:60] == groups[60:] and len(set(groups)) == 60


@pytest.mark.parametrize("count", [10, 60])
@pytest.mark.parametrize(("has_defect", "noise"), [(True, 0), (True, 3), (False, 3)])
def test_inspection_frames_are_not_grouped(has_defect, noise, count):
    frames = [create_inspection_frame(seed, has_defect, noise) for seed in range(count)]
    assert len(set(find_groups(save_images(frames, "frames")))) == count


def test_copies_of_inspection_frames_are_grouped():
    frames = [create_inspection_frame(seed) for seed in range(10)]
    groups = find_groups(save_images(frames, "frames") + save_images(frames, "copies", "jpg", quality=90))
    assert groups[:10] == groups[10:] and len(set(groups)) == 10


def test_text_that_differs_in_one_digit_is_not_grouped():
    images = [Image.new("RGB", (160, 90), "white") for _ in range(10)]
    for digit, image in enumerate(images):
        ImageDraw.Draw(image).text((20, 30), f"LOT 004{digit}", fill="black", font_size=16)
    assert len(set(find_groups(save_images(images, "text")))) == 10


def test_class_of_one_fixed_scene_is_not_grouped():
    scene = np.asarray(create_photo(0))
    frames = [np.random.default_rng(seed).normal(scene, 1).clip(0, 255).astype(np.uint8) for seed in range(6)]
    assert len(set(find_groups(save_images(map(Image.fromarray, frames), "ok"), "ok"))) == 6


def test_equal_signatures_give_linear_pair_count():
    pairs, _ = find_similar_pairs(stack_signatures([compute_signature(create_photo(0))] * 4000), 0)
    assert 4000 <= len(pairs) <= 4000 * 108


def test_holdout_keeps_copies_on_one_side(photos_with_copies):
    dataset = load_test_dataset(photos_with_copies)
    assert (len(dataset.train), len(dataset.val)) == (64, 16)
    assert not get_photo_ids(dataset.train) & get_photo_ids(dataset.val)
    assert load_evaluation_split(photos_with_copies, TrainingHistory(dataset.holdout)).samples == dataset.val


def test_ungrouped_holdout_of_earlier_release_excludes_copies_of_training_images(
    photos_with_copies, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("kdtool.data.duplicates.group_duplicates", list)
        dataset = load_test_dataset(photos_with_copies, holdout=0.5)
    samples = load_evaluation_split(photos_with_copies, TrainingHistory(dataset.holdout)).samples
    assert get_photo_ids(samples) == get_photo_ids(dataset.val) - get_photo_ids(dataset.train)


def test_copies_of_validation_images_are_excluded_from_training():
    write_photos("d/train", range(8))
    write_photos("d/val", range(2), "jpg")
    write_photos("extra", [0, 20])
    dataset = load_test_dataset(Path("d"), unlabelled=Path("extra"))
    assert (len(dataset.train), len(dataset.val), len(dataset.unlabelled)) == (12, 4, 2)
    split = load_calibration_split(Path("d"), TrainingHistory(), 100)
    assert set(split.calibration) == set(dataset.train) and split.samples == dataset.val


def test_calibration_without_splits_keeps_copies_on_one_side(photos_with_copies):
    split = load_calibration_split(photos_with_copies, TrainingHistory(), 100)
    assert len(split.calibration) == 16
    assert not get_photo_ids(split.calibration) & get_photo_ids(split.samples)


def test_batched_hashes_equal_hashes_of_single_images():
    thumbnails = np.random.default_rng(0).integers(0, 256, (1200, 16, 16), np.uint8)
    expected = [str(imagehash.dhash(Image.fromarray(pixels).reduce((1, 2)))) for pixels in thumbnails]
    signatures = stack_signatures([pixels.tobytes() for pixels in thumbnails])
    assert [signature[:8].tobytes().hex() for signature in signatures] == expected


def test_only_close_pairs_of_a_large_sparse_cluster_are_compared():
    """A chain of 100 similar images, in which each has two neighbors; and one separate pair."""
    pairs = np.array([*((index, index + 1) for index in range(99)), (200, 201)])
    differences = np.full(100, 10)
    differences[5] = 1
    assert pairs[duplicates._filter_large_components(pairs, differences)].tolist() == [[5, 6], [200, 201]]
