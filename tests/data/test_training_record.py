from pathlib import Path

import numpy as np
import pytest

from kdtool.config import DataConfig
from kdtool.data.dataset import load_dataset
from kdtool.data.evaluation_split import TrainingHistory, load_calibration_split, load_evaluation_split
from kdtool.data.image_size import ImageSize
from kdtool.data.records import ImageRecord
from kdtool.data.samples import Sample, validate_images
from kdtool.data.training_record import encode_training_record, match_training_records
from kdtool.utils.errors import InputError
from tests.data.images import create_inspection_frame, create_photo, save_images, write_photos
from tests.support import load_test_dataset


def load_samples(images, directory):
    return validate_images([ImageRecord(path, None) for path in save_images(images, directory)])


def create_random_samples(count, seed):
    generator = np.random.default_rng(seed)
    return [
        Sample(Path(), None, generator.bytes(16), ImageSize(1, 1), signature=generator.bytes(256))
        for _ in range(count)
    ]


def test_record_excludes_training_images_from_changed_data():
    dataset = load_test_dataset(write_photos("d", range(10)))
    create_photo(99).save("d/a/new.png")
    split = load_evaluation_split(
        Path("d"), TrainingHistory(dataset.holdout, record=encode_training_record(dataset.train))
    )
    assert {sample.path for sample in split.samples} == {
        Path("d/a/new.png"),
        *(sample.path for sample in dataset.val),
    }
    assert not split.all_trained_on


def test_record_excludes_copies_of_training_images():
    dataset = load_test_dataset(write_photos("d", range(10)))
    records = [encode_training_record(dataset.train)]
    split = load_evaluation_split(
        write_photos("copies", range(10), "jpg"), TrainingHistory(record=records[0])
    )
    assert {(sample.label, sample.path.stem) for sample in split.samples} == {
        (sample.label, sample.path.stem) for sample in dataset.val
    }


def test_record_does_not_match_other_inspection_frames():
    samples = load_samples([create_inspection_frame(seed, noise=2) for seed in range(20)], "frames")
    assert (
        match_training_records(samples, [encode_training_record(samples[:15])]).tolist()
        == [True] * 15 + [False] * 5
    )


def test_split_of_only_training_images_is_flagged():
    dataset = load_test_dataset(write_photos("d", range(5)))
    records = [encode_training_record(dataset.train + dataset.val)]
    assert load_evaluation_split(Path("d"), TrainingHistory(record=records[0])).all_trained_on
    assert load_calibration_split(Path("d"), TrainingHistory(record=records[0]), 4).all_trained_on
    with pytest.raises(InputError, match="all of the validation images"):
        load_dataset(DataConfig(path=Path("d")), records=records)


def test_record_inherits_earlier_records():
    samples = create_random_samples(3, 0)
    record = encode_training_record(samples[:1], ["", encode_training_record(samples[1:2])])
    assert match_training_records(samples, [record]).tolist() == [True, True, False]
    assert encode_training_record([]) == ""


def test_record_is_bounded_and_has_no_false_negatives(monkeypatch):
    monkeypatch.setattr("kdtool.data.training_record.MAX_PAYLOAD_BYTES", 6000)
    first, second, unseen = (create_random_samples(2000, seed) for seed in range(3))
    record = encode_training_record(second, [encode_training_record(first)])
    assert record.isascii() and len(record) < 8020
    assert match_training_records(first + second, [record]).all()
    assert match_training_records(unseen, [record]).mean() < 0.01


@pytest.mark.parametrize("record", ["text", "2:40::", "1:40:AAAA:"])
def test_corrupt_record_raises_input_error(record):
    with pytest.raises(InputError, match="trained_on"):
        match_training_records([], [record])
