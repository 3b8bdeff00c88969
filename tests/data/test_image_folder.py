from pathlib import Path

import pytest
from PIL import Image

from kdtool.config import DataConfig
from kdtool.data.dataset import load_dataset
from kdtool.utils.console import collect_notes
from kdtool.utils.errors import InputError
from tests.support import COLORS, load_test_dataset, write_images


def write_directories(*names, root="d"):
    """Write three distinct images into each named directory under `root`."""
    for index, name in enumerate(names):
        write_images(Path(root, name), (40 * index % 256, 90, 0), 3, index)
    return Path(root)


def summarize_dataset(dataset):
    return dataset.classes, len(dataset.train), len(dataset.val)


def test_hidden_files_are_ignored_and_corrupt_files_are_reported(writable_data, capsys):
    (writable_data / "train").rename(writable_data / "Train")
    for name in (".thumbnails", "__MACOSX"):
        write_images(writable_data / "Train" / name, (1, 2, 3), 1, 0)
    red = writable_data / "Train/red"
    (red / "notes.txt").write_text("x")
    (red / "._0.png").write_text("x")
    (red / "loop").symlink_to(red)
    (red / "1.png").rename(red / "1.JPG")
    (red / "truncated.png").write_bytes((red / "0.png").read_bytes()[:500])
    assert summarize_dataset(load_test_dataset(writable_data)) == (list(COLORS), 24, 12)
    assert "truncated.png" in capsys.readouterr().err


def test_ignored_files_and_empty_classes_are_reported(writable_data, capsys):
    (writable_data / "train/scraped").mkdir()
    (writable_data / "train/red/0.png").rename(writable_data / "train/scraped/x.png.bak")
    assert load_test_dataset(writable_data).classes == list(COLORS)
    stderr = capsys.readouterr().err
    assert "x.png.bak" in stderr and "1 class directories without images" in stderr


@pytest.mark.parametrize("name", ["1234", "x.png?w=640"])
def test_image_without_extension_is_read(writable_data, name):
    (writable_data / "val/red/0.png").rename(writable_data / "val/red" / name)
    (writable_data / "val/red/LICENSE").write_text("text")
    dataset = load_test_dataset(writable_data)
    assert (len(dataset.val), dataset.skipped_count) == (12, 0)


@pytest.mark.parametrize("link", ["test", "val/yellow", "val/red/batch2"])
def test_dangling_directory_symlink_is_rejected(writable_data, link):
    (writable_data / link).symlink_to("unmounted")
    with pytest.raises(InputError, match=f"{link}' links to 'unmounted'"):
        load_test_dataset(writable_data)


def test_classes_sort_naturally_and_may_include_train():
    assert load_test_dataset(write_directories("train", "10", "2")).classes == ["2", "10", "train"]


def test_split_names_may_have_affixes(writable_data):
    (writable_data / "train").rename(writable_data / "seg_train")
    (writable_data / "val").rename(writable_data / "seg_test")
    assert summarize_dataset(load_test_dataset(writable_data)) == (list(COLORS), 24, 12)


def test_splits_may_be_nested_in_own_name_beside_other_directories(writable_data):
    for old_name, new_name in (("train", "training_set"), ("val", "test_set")):
        (writable_data / new_name).mkdir()
        (writable_data / old_name).rename(writable_data / new_name / new_name)
    write_images(writable_data / "single_prediction", (1, 2, 3), 1, 0)
    assert summarize_dataset(load_test_dataset(writable_data)) == (list(COLORS), 24, 12)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("train_images", "test_images"), "no readable labelled images"),
        (("train", "test", "extra"), "no readable labelled images"),
        (("Cat", "cat", "dog"), "'Cat' and 'cat'"),
        (("cat", "cat ", "dog"), "'cat' and 'cat '"),
    ],
)
def test_directories_that_are_not_classes_are_rejected(names, message):
    with pytest.raises(InputError, match=message):
        load_test_dataset(write_directories(*names))


@pytest.mark.parametrize("names", [("toy_train", "crash_test_dummy", "ball"), ("image", "label", "table")])
def test_class_names_may_contain_split_or_mask_words(names):
    for class_index, name in enumerate(names):
        Path("d", name).mkdir(parents=True)
        for index in range(3):
            Image.new("RGB", (4, 4), (80 * class_index, 80 * index, 0)).save(f"d/{name}/{name}{index}.jpg")
    assert load_test_dataset(Path("d")).classes == sorted(names)


def test_splits_without_classes_are_all_unlabelled():
    root = write_directories("train2017", "val2017", "unlabeled2017")
    assert len(load_dataset(DataConfig(path=root), needs_labels=False).unlabelled) == 9


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("images", "thumbnails"), "do not look like classes"),
        (("images_001", "images_002"), "do not look like classes"),
        (("VOC2007/JPEGImages", "VOC2012/JPEGImages"), "a data set of its own"),
        (("pets/train/cat", "pets/val/cat", "cars/train/van", "cars/val/van"), "a data set of its own"),
        (("labeled/cat", "labeled/dog", "unlabeled"), "has one class"),
        (("train", "test1"), "no readable labelled images"),
    ],
)
def test_structural_directories_are_not_classes(names, message):
    with pytest.raises(InputError, match=message):
        load_test_dataset(write_directories(*names))


@pytest.mark.parametrize("names", [("mask", "no_mask"), ("labelled", "plain"), ("part1", "part2")])
def test_classes_with_equal_file_names_are_not_masks(names):
    root = write_directories(*names)
    for path in root.glob("mask/*"):
        Image.open(path).save(path.with_suffix(".jpg"))
        path.rename(root / "no_mask" / f"other{path.name}")
    assert load_test_dataset(root).classes == sorted(names)


def test_labels_are_read_from_kaggle_file_names(capsys):
    root = write_directories("cat", "dog", "test1")
    (root / "train").mkdir()
    for path in sorted(root.glob("[cd]*/*")):
        path.rename(root / "train" / f"{path.parent.name}.{path.name}")
    with collect_notes() as notes:
        assert summarize_dataset(load_test_dataset(root)) == (["cat", "dog"], 4, 2)
    assert "'d/test1'" in notes[0]
    assert "Found 2 class(es) in 'd': 'cat', 'dog'" in capsys.readouterr().err


@pytest.mark.parametrize("per_split", [True, False])
def test_labels_are_read_from_metadata_csv(writable_data, per_split):
    expected = load_test_dataset(writable_data).compute_fingerprint()
    for directory in sorted(writable_data.iterdir()) if per_split else [writable_data]:
        rows = ["file_name,label"]
        for path in sorted(directory.rglob("*.png")):
            moved = path.rename(path.parent.parent / f"{path.parent.name}{path.name}")
            rows.append(f"{moved.relative_to(directory)},{path.parent.name}")
        (directory / "metadata.csv").write_text("\n".join(rows))
    assert load_test_dataset(writable_data).compute_fingerprint() == expected


def test_unused_image_directories_are_named(writable_data):
    write_directories("test/red", "more/2026/red", root=writable_data)
    with collect_notes() as notes:
        load_test_dataset(writable_data)
    assert notes == [
        f"Ignoring 6 image(s) outside the training and validation splits, in '{writable_data}/more', '{writable_data}/test'."
    ]


def test_masks_inside_class_directories_are_not_samples(writable_data):
    Image.new("L", (52, 40)).save(writable_data / "train/red/0_mask.png")
    assert len(load_test_dataset(writable_data).train) == 24


@pytest.mark.parametrize("link", ["train/red/link", "train/link", "link"])
@pytest.mark.parametrize("target", [".", "..", "../.."])
def test_symlink_to_ancestor_adds_nothing(writable_data, link, target):
    (writable_data / link).symlink_to(target)
    assert summarize_dataset(load_test_dataset(writable_data)) == (list(COLORS), 24, 12)


def test_symlinked_class_directory_is_read(writable_data):
    (writable_data / "train/red").symlink_to(
        (writable_data / "train/red").rename(writable_data.parent / "elsewhere")
    )
    assert summarize_dataset(load_test_dataset(writable_data)) == (list(COLORS), 24, 12)


def test_deep_nesting_is_rejected(writable_data):
    (writable_data / "train/red").joinpath(*"x" * 100).mkdir(parents=True)
    with pytest.raises(InputError, match="more than 64 levels"):
        load_test_dataset(writable_data)


@pytest.mark.parametrize(
    "names",
    [
        ("2019/cat", "2019/dog", "2020/cat", "2020/dog"),
        ("north/ok", "north/dent", "north/crack", "south/ok", "south/dent", "west/ok"),
        ("10253/0", "10253/1", "10254/0", "10254/1"),
        ("train/a/raw/cat", "train/a/raw/dog", "train/b/raw/cat", "train/b/raw/dog"),
    ],
)
def test_directories_with_the_same_subdirectories_are_rejected(names):
    with pytest.raises(InputError, match="either level could name the classes"):
        load_test_dataset(write_directories(*names))


@pytest.mark.parametrize("name", ["unlabelled", "Unlabeled", "test"])
def test_directory_of_unlabeled_images_is_not_a_class(name):
    with collect_notes() as notes:
        dataset = load_test_dataset(write_directories("cat", "dog", name), unlabelled=Path("d", name))
    assert (dataset.classes, len(dataset.unlabelled)) == (["cat", "dog"], 3)
    assert f"'d/{name}'" in notes[0]


def test_nested_copy_of_the_classes_is_rejected():
    with pytest.raises(InputError, match="'d/pets' holds the classes 'cat', 'dog' again"):
        load_test_dataset(write_directories("cat", "dog", "pets/cat", "pets/dog"))


@pytest.mark.parametrize(
    "names",
    [
        ("cat/2019", "cat/2020", "dog/2019", "dog/2020"),
        ("cat/batch_1", "cat/batch_2", "dog/batch_1", "dog/batch_2"),
        ("cat/persian", "cat/other", "dog/poodle", "dog/other"),
        ("cat/images", "dog/images"),
    ],
)
def test_classes_may_have_subdirectories(names):
    dataset = load_test_dataset(write_directories(*names))
    assert (dataset.classes, len(dataset.train + dataset.val)) == (["cat", "dog"], 3 * len(names))


@pytest.mark.parametrize("pattern", ["{label}/{split}", "{split}Images/{label}"])
def test_splits_are_read_inside_classes_and_with_joined_suffixes(pattern):
    names = [
        pattern.format(label=label, split=split) for label in ("cat", "dog") for split in ("Train", "Test")
    ]
    dataset = load_test_dataset(write_directories(*names))
    assert summarize_dataset(dataset) == (["cat", "dog"], 6, 6)
    assert all("Test" in str(sample.path) for sample in dataset.val)
