"""Pair images with their masks, in the supported segmentation layouts."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from kdtool.data.class_names import read_classes
from kdtool.data.image_files import find_images, list_subdirectories
from kdtool.data.masks import IGNORE_INDEX, MaskEncoding
from kdtool.data.readers.mask_detection import MASK_AFFIXES, detect_mask_directories
from kdtool.data.records import SPLIT_BY_NAME, Split, parse_split
from kdtool.utils.errors import InputError, format_list

IMAGE_DIRECTORY_NAMES = ("images", "image", "imgs", "img")
MASK_DIRECTORY_NAMES = ("masks", "annotations", "labels", "mask", "annotation", "label", "ann", "gt", "seg")
VOC_CLASSES = (
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
# The 19 classes of the Cityscapes benchmark, by label ID. Its other IDs, up to 33, are ignored.
CITYSCAPES_CLASSES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
    20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car", 27: "truck",
    28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle",
}  # fmt: skip


class MaskPair(NamedTuple):
    image: Path
    mask: Path
    split: Split | None


@dataclass(frozen=True)
class SegmentationLayout:
    root: Path  # the directory of classes.txt
    pairs: list[MaskPair]
    default_encoding: MaskEncoding = field(default_factory=MaskEncoding)  # used if there is no classes.txt


def _index_subdirectories(directory: Path) -> dict[str, Path]:
    return {child.name.lower(): child for child in list_subdirectories(directory)}


def _index_images(directory: Path, affixes: str = "") -> dict[str, Path]:
    """Key each image by its lowercase relative path, without the extension and the pattern `affixes`."""
    images: dict[str, Path] = {}
    for file in find_images(directory):
        key = re.sub(affixes, "", file.relative_to(directory).with_suffix("").as_posix().lower())
        if (other := images.setdefault(key, file)) != file:
            raise InputError(f"'{other}' and '{file}' have the same stem, so their masks are ambiguous.")
    return images


def _pair_directories(image_directory: Path, mask_directory: Path, split: Split | None) -> list[MaskPair]:
    images, masks = _index_images(image_directory, MASK_AFFIXES), _index_images(mask_directory, MASK_AFFIXES)
    has_png_masks = 2 * sum(file.suffix.lower() == ".png" for file in masks.values()) > len(images)
    if mask_directory.name.lower() != "masks" and not (has_png_masks or images.keys() & masks.keys()):
        return []  # for example bounding boxes in text files, or a class called "label"
    splits = {key: split or SPLIT_BY_NAME.get(key.rpartition("/")[0].partition("/")[0]) for key in images}
    images = {key: path for key, path in images.items() if key in masks or splits[key] != "test"}
    if unpaired := [path for key, path in images.items() if key not in masks]:
        raise InputError(
            f"{len(unpaired)} image(s) have no mask of the same name in '{mask_directory}': "
            f"{format_list(unpaired, 3)}. Pass images without a mask as --unlabelled."
        )
    return [MaskPair(path, masks[key], splits[key]) for key, path in images.items()]


def _pair_voc(root: Path) -> list[MaskPair]:
    children = _index_subdirectories(root)
    images, masks = _index_images(children["jpegimages"]), _index_images(children["segmentationclass"])
    stems_by_split: dict[Split, list[str]] = {}
    for file in sorted(root.glob("ImageSets/Segmentation/*.txt")):
        if (split := SPLIT_BY_NAME.get(file.stem.lower())) and split != "test":
            stems_by_split[split] = [stem.lower() for stem in read_classes(file)]
    # Most VOC images have no mask, so without a list the masks define the training split.
    stems_by_split.setdefault("train", sorted(masks.keys() - stems_by_split.get("val", [])))
    pairs: list[MaskPair] = []
    for split, stems in stems_by_split.items():
        if missing := [stem for stem in stems if stem not in images or stem not in masks]:
            raise InputError(f"'{root}' lacks the image or the mask of {format_list(missing, 3)}.")
        pairs += [MaskPair(images[stem], masks[stem], split) for stem in stems]
    return pairs


def _find_cityscapes_layout(root: Path, image_directory: Path, mask_directory: Path) -> SegmentationLayout:
    pairs = []
    for split in ("train", "val"):  # the published test masks are empty
        for image in find_images(image_directory / split) if (image_directory / split).is_dir() else ():
            name = f"{image.stem.removesuffix('_leftImg8bit')}_{mask_directory.name}_labelIds.png"
            mask = mask_directory / image.relative_to(image_directory).with_name(name)
            if not mask.exists():
                raise InputError(
                    f"The Cityscapes image '{image}' has no mask '{mask}'. Restore it, or remove the image."
                )
            pairs.append(MaskPair(image, mask, SPLIT_BY_NAME[split]))
    index_by_id = {label_id: index for index, label_id in enumerate(CITYSCAPES_CLASSES)}
    indices = tuple(index_by_id.get(label_id, IGNORE_INDEX) for label_id in range(max(index_by_id) + 1))
    return SegmentationLayout(
        root, pairs, MaskEncoding(tuple(CITYSCAPES_CLASSES.values()), index_by_value=indices)
    )


def _pair_subdirectories(parent: Path, split: Split | None) -> list[MaskPair]:
    directories = _index_subdirectories(parent)
    image_directories = [directories[name] for name in IMAGE_DIRECTORY_NAMES if name in directories]
    mask_directories = [directories[name] for name in MASK_DIRECTORY_NAMES if name in directories]
    if (
        image_directories
        and mask_directories
        and (pairs := _pair_directories(image_directories[0], mask_directories[0], split))
    ):
        return pairs
    return [
        pair
        for image_directory, mask_directory in detect_mask_directories(list(directories.values()))
        for pair in _pair_directories(
            image_directory, mask_directory, split or parse_split(image_directory.name)
        )
    ]


def find_segmentation_layout(root: Path) -> SegmentationLayout:
    """The result has no pairs if `root` is not a segmentation data set."""
    children = _index_subdirectories(root)
    if {"jpegimages", "segmentationclass"} <= children.keys():
        is_release = re.fullmatch(r"voc20\d\d", root.resolve().name.lower())
        return SegmentationLayout(root, _pair_voc(root), MaskEncoding(VOC_CLASSES if is_release else ()))
    if "leftimg8bit" in children and (masks := children.get("gtfine") or children.get("gtcoarse")):
        return _find_cityscapes_layout(root, children["leftimg8bit"], masks)
    releases = [
        child
        for name, child in children.items()
        if name.startswith("voc") and (len(children) == 1 or re.fullmatch(r"voc20\d\d", name))
    ]
    if layouts := [layout for layout in map(find_segmentation_layout, releases) if layout.pairs]:  # VOCdevkit
        return replace(layouts[-1], pairs=[pair for layout in layouts for pair in layout.pairs])
    pairs = _pair_subdirectories(root, None)
    for name, child in children.items():
        if name in SPLIT_BY_NAME:
            pairs += _pair_subdirectories(child, SPLIT_BY_NAME[name])
    return SegmentationLayout(root, pairs)
