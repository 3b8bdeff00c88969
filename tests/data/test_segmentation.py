import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kdtool.config import DataConfig
from kdtool.data.dataset import load_dataset
from kdtool.utils.errors import InputError
from tests.support import CLASS_COLORS, copy_with_transformed_masks


def load_masks(path):
    dataset = load_dataset(DataConfig(path=Path(path)))
    return dataset.classes, [
        [sample.mask.load_indices().tolist() for sample in split] for split in (dataset.train, dataset.val)
    ]


def create_color_mask(mask):
    return Image.fromarray(np.vstack([CLASS_COLORS, np.zeros((253, 3), np.uint8)])[mask])


def create_palette_mask(mask):
    image = Image.fromarray(mask)
    image.putpalette(bytes(range(255, -1, -1)) * 3)
    return image


def load_pairs(images, masks, create_mask, suffix=""):
    for index in range(6):
        for directory in (images, masks):
            Path("d", directory).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 1), (index, 0, 0)).save(f"d/{images}/{index}.png")
        create_mask(index).save(f"d/{masks}/{index}{suffix}.png")
    return load_dataset(DataConfig(path=Path("d")))


def create_two_pixel_mask(value, palette=None):
    mask = Image.fromarray(np.uint8([[0, value]]))
    if palette:
        mask.putpalette(palette)
    return mask


@pytest.mark.parametrize(
    ("convert", "classes"),
    [
        (create_palette_mask, None),
        (lambda mask: Image.fromarray(mask).convert("RGB"), None),
        (lambda mask: Image.fromarray(mask.astype(np.uint16)), None),
        (Image.fromarray, "#classes\n1 green\n0 blue\n2: red\n3 never"),
        (
            lambda mask: Image.fromarray(mask + 1),
            "void 0 0 0\nblue 0 0 9\ngreen 0 9 0\nred 9 0 0\nnever 9 9 0",
        ),
        (
            lambda mask: Image.fromarray(mask * 9),
            "blue 0 0 0\ngreen 9 9 9\nred 18 18 18\nnever 1 1 1\nvoid #f7f7f7",
        ),
        (
            create_color_mask,
            "void 0 0 0\r\nblue 40 60 200\r\n\r\ngreen, 40, 190, 70\r\n210 50 40\tred\r\nnever #ffffff",
        ),
    ],
)
def test_mask_encodings_give_same_indices(segmentation_data, convert, classes):
    assert load_masks(copy_with_transformed_masks(segmentation_data, convert, classes)) == load_masks(
        segmentation_data
    )


def test_read_voc_layout(segmentation_data):
    root = Path("VOCdevkit/VOC2012")
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    for split in ("train", "val"):
        shutil.copytree(segmentation_data / "images" / split, root / "JPEGImages", dirs_exist_ok=True)
        shutil.copytree(segmentation_data / "masks" / split, root / "SegmentationClass", dirs_exist_ok=True)
        names = [file.stem for file in (segmentation_data / "masks" / split).iterdir()]
        (root / f"ImageSets/Segmentation/{split}.txt").write_text("\n".join(names))
    Image.new("RGB", (9, 9)).save(root / "JPEGImages/only-for-detection.jpg")
    classes, masks = load_masks("VOCdevkit")
    assert (classes[:2], len(classes), masks) == (
        ["background", "aeroplane"],
        21,
        load_masks(segmentation_data)[1],
    )


def test_binary_masks_use_255_as_foreground(segmentation_data):
    classes, (train, _) = load_masks(
        copy_with_transformed_masks(
            segmentation_data, lambda mask: Image.fromarray(np.uint8(255) * (mask == 1)), "leaf"
        )
    )
    assert classes == ["background", "leaf"] and set(np.unique(train)) == {0, 1}


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (create_color_mask, "is a color mask"),
        (lambda mask: Image.fromarray(mask // 2), "holds the class index 127"),
        (lambda mask: Image.fromarray(mask[:40]), r"has \(80, 48\) pixels"),
    ],
)
def test_read_masks_reports_cause_of_error(segmentation_data, convert, message):
    with pytest.raises(InputError, match=message):
        load_masks(copy_with_transformed_masks(segmentation_data, convert))


def test_read_masks_skips_unreadable_files(segmentation_data, capsys):
    root = copy_with_transformed_masks(segmentation_data, Image.fromarray)
    shutil.copytree(root / "images/val", root / "images/test")
    (root / "masks").rename(root / "Annotations")
    (root / "Annotations/val/val3.png").write_text("cut")
    assert len(load_masks(root)[1][1]) == 4 and "val3.png" in capsys.readouterr().err


def test_read_masks_rejects_antialiasing(segmentation_data):
    root = copy_with_transformed_masks(segmentation_data, Image.fromarray)
    (root / "classes.txt").unlink()
    Image.new("L", (80, 48), 254).save(root / "masks/val/val3.png")
    with pytest.raises(InputError, match="gray levels"):
        load_masks(root)


def test_read_masks_rejects_image_without_mask(segmentation_data):
    root = copy_with_transformed_masks(segmentation_data, Image.fromarray)
    (root / "masks/val/val3.png").unlink()
    with pytest.raises(InputError, match="val3"):
        load_masks(root)


@pytest.mark.parametrize("directories", [("img", "gt"), ("images", "mask")])
def test_image_and_mask_directories_are_not_classes(directories):
    assert load_pairs(*directories, lambda _: create_two_pixel_mask(1)).task == "segmentation"


@pytest.mark.parametrize(
    ("create_mask", "suffix", "message"),
    [
        (lambda _: create_two_pixel_mask(1), "_L", "no mask of the same name"),
        (
            lambda index: create_two_pixel_mask(1, [0, 0, 0, 255 * (index % 2), 99, 0]),
            "",
            "Index 1 has one color",
        ),
        (lambda index: create_two_pixel_mask(255).convert("L" if index else "1"), "", "one foreground value"),
    ],
)
def test_read_masks_rejects_ambiguous_masks(create_mask, suffix, message):
    with pytest.raises(InputError, match=message):
        load_pairs("images", "labels", create_mask, suffix)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_unlabelled_class_of_index_masks_is_ignored(segmentation_data, mode):
    classes = "Unlabelled\nblue\ngreen\nred\nnever"
    assert load_masks(
        copy_with_transformed_masks(
            segmentation_data, lambda mask: Image.fromarray(mask + 1).convert(mode), classes
        )
    ) == load_masks(segmentation_data)


def test_unlabelled_class_beside_one_class_is_background(segmentation_data):
    root = copy_with_transformed_masks(
        segmentation_data, lambda mask: Image.fromarray(np.uint8(mask == 1)), "unlabelled\ndefect"
    )
    classes, (train, _) = load_masks(root)
    assert classes == ["unlabelled", "defect"] and set(np.unique(train)) == {0, 1}


def test_read_cityscapes_layout(segmentation_data):
    for image in segmentation_data.glob("images/*/*"):
        split, label_ids = image.parent.name, np.zeros(256, np.uint8)
        label_ids[:3] = 7, 8, 11
        for name in ("leftImg8bit", "gtFine"):
            Path("d", name, split, "town").mkdir(parents=True, exist_ok=True)
        shutil.copy(image, f"d/leftImg8bit/{split}/town/{image.stem}_leftImg8bit.png")
        mask = np.asarray(Image.open(segmentation_data / "masks" / split / image.name))
        Image.fromarray(label_ids[mask]).save(f"d/gtFine/{split}/town/{image.stem}_gtFine_labelIds.png")
        create_color_mask(mask).save(f"d/gtFine/{split}/town/{image.stem}_gtFine_color.png")
    classes, masks = load_masks("d")
    assert (classes[:3], len(classes), masks) == (
        ["road", "sidewalk", "building"],
        19,
        load_masks(segmentation_data)[1],
    )


def test_voc_releases_are_merged(segmentation_data):
    for year, split in ((2007, "val"), (2012, "train")):
        shutil.copytree(segmentation_data / "images" / split, f"VOCdevkit/VOC{year}/JPEGImages")
        shutil.copytree(segmentation_data / "masks" / split, f"VOCdevkit/VOC{year}/SegmentationClass")
    classes, (train, val) = load_masks("VOCdevkit")
    assert (len(classes), len(train) + len(val)) == (21, 21)


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("{}_images", "{}_masks"),
        ("{}", "{}annot"),
        ("{}/photos", "{}/ground_truth"),
        ("rgb/{}", "segmentation/{}"),
    ],
)
def test_sibling_mask_directories_are_paired(segmentation_data, image_pattern, mask_pattern):
    for split in ("train", "val"):
        shutil.copytree(segmentation_data / "images" / split, Path("d", image_pattern.format(split)))
        shutil.copytree(segmentation_data / "masks" / split, Path("d", mask_pattern.format(split)))
    assert load_masks("d")[1] == load_masks(segmentation_data)[1]


def test_masks_in_directory_without_mask_name_are_rejected(segmentation_data):
    shutil.copytree(segmentation_data / "images/train", "d/inputs")
    shutil.copytree(segmentation_data / "masks/train", "d/outputs")
    with pytest.raises(InputError, match="'d/outputs' seems to hold the masks of 'd/inputs'"):
        load_masks("d")
