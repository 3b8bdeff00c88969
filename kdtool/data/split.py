"""Hold out a seeded, stratified validation split."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from pydantic import Field

from kdtool.config import BaseConfig
from kdtool.data.samples import Sample


class Holdout(BaseConfig):
    """The parameters that reproduce a held-out split. They are stored in the model's metadata."""

    fingerprint: str
    share: float
    seed: int
    # Whether copies were grouped. Omitted from JSON when there were none, as in earlier releases.
    grouped: bool = Field(False, exclude_if=lambda grouped: not grouped)


def hold_out(samples: Sequence[Sample], fraction: float, seed: int) -> tuple[list[Sample], list[Sample]]:
    """Return (train, validation). A group of copies stays on one side, and each class keeps a training image."""

    def get_shuffle_key(group: bytes) -> bytes:
        return hashlib.sha256(b"%d" % seed + group).digest()

    groups_by_class: dict[str | None, set[bytes]] = defaultdict(set)
    for sample in samples:
        groups_by_class[sample.label].add(sample.group)
    held_out: set[bytes] = set()
    for groups in groups_by_class.values():
        count = min(max(1, round(fraction * len(groups))), len(groups) - 1)
        held_out.update(sorted(groups, key=get_shuffle_key)[:count])
    train = [sample for sample in samples if sample.group not in held_out]
    return train, [sample for sample in samples if sample.group in held_out]
