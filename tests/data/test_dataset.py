import numpy as np
import pytest
from PIL import Image

from kdtool.data.sample import ARCHIVE
from kdtool.utils.errors import InputError
from tests.support import load_test_dataset


def test_copy_of_validation_image_is_excluded_from_training(writable_data):
    Image.open(writable_data / "val/red/0.png").save(writable_data / "train/red/copy.bmp")
    assert len(load_test_dataset(writable_data).train) == 24


def test_class_only_in_validation_is_rejected(writable_data):
    (writable_data / "val/red").rename(writable_data / "val/reds")
    with pytest.raises(InputError, match=r"'reds'\. Did you mean 'red'"):
        load_test_dataset(writable_data)


def test_packaged_sample_is_balanced_and_small():
    assert ARCHIVE.stat().st_size < 1_000_000
    with np.load(ARCHIVE) as archive:
        assert sorted(len(archive[name]) for name in archive.files) == [50] * 10 + [100] * 10


def test_validation_in_processes_matches_threads(writable_data, monkeypatch, capsys):
    (writable_data / "train/red/corrupt.png").write_bytes(b"not an image")
    expected = load_test_dataset(writable_data), capsys.readouterr().err
    monkeypatch.setattr("kdtool.data.parallel.MIN_ITEMS_FOR_PROCESSES", 1)
    monkeypatch.setattr("kdtool.data.parallel.count_usable_cpus", lambda: 2)
    monkeypatch.setattr("kdtool.data.parallel.map_in_threads", None)
    assert (load_test_dataset(writable_data), capsys.readouterr().err) == expected
