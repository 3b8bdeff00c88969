"""What a reader returns: image files with their labels and splits, not yet decoded."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kdtool.data.file_content import ArchiveMember, ImageDecodeError
from kdtool.data.masks import Mask

Split = Literal["train", "val", "test"]
SPLIT_BY_NAME: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True, slots=True)
class ImageRecord:
    path: Path
    label: str | None
    split: Split | None = None
    archive_member: ArchiveMember | None = None
    mask: Mask | None = None
    mask_error: ImageDecodeError | None = None  # set if the image has a mask that is unreadable


def parse_split(name: str) -> Split | None:
    """Return the split that the first matching word of `name` stands for, as in `flowers-train-003.tar`."""
    words = re.findall(r"[a-z]+", name.lower())
    return next((SPLIT_BY_NAME[word] for word in words if word in SPLIT_BY_NAME), None)
