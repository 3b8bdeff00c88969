"""Group resized and recompressed copies of an image, in time near-linear in the number of images."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from kdtool.data.image_comparison import are_copies
from kdtool.data.parallel import map_in_processes
from kdtool.data.samples import Sample
from kdtool.data.signature import HASH_BYTES, find_similar_pairs, stack_signatures

MAX_THUMBNAIL_DIFFERENCE = 12
MAX_GROUP_SIZE = 32  # more similar images than this are frames of a fixed scene, not copies
MAX_CLUSTER_DIFFERENCE_RATIO = 0.4
MAX_FAILED_COMPARISONS = 3  # per image
MIN_FIXED_SCENE_CLASS_SIZE = 4

Pair = tuple[int, int]


class _DisjointSets:
    """Union-find. The root of a set is its smallest element."""

    def __init__(self, pairs: Iterable[Pair] = ()) -> None:
        self.parents: dict[int, int] = {}
        for pair in pairs:
            self.merge_sets(*pair)

    def find_root(self, element: int) -> int:
        while (parent := self.parents.setdefault(element, element)) != element:
            self.parents[element] = self.parents[parent]
            element = parent
        return element

    def merge_sets(self, first: int, second: int) -> None:
        low, high = sorted((self.find_root(first), self.find_root(second)))
        self.parents[high] = low


def _filter_large_components(pairs: np.ndarray, differences: np.ndarray) -> np.ndarray:
    """Return a mask of `pairs` under the rule for large clusters, for clusters in which no image has many neighbors."""
    components = _DisjointSets(pairs.tolist())
    sizes = Counter(map(components.find_root, components.parents))
    roots = np.array([components.find_root(first) for first in pairs[:, 0].tolist()], np.int64)
    mean_differences = np.bincount(roots, differences)[roots] / np.bincount(roots)[roots]
    is_small = np.array([sizes[root] <= MAX_GROUP_SIZE for root in roots.tolist()], bool)
    return is_small | (differences < MAX_CLUSTER_DIFFERENCE_RATIO * mean_differences)


def _find_candidates(samples: Sequence[Sample]) -> list[Pair]:
    """Return the index pairs whose signatures may belong to copies, most similar first."""
    signatures = stack_signatures([sample.signature for sample in samples])
    pairs, differences = find_similar_pairs(signatures, MAX_THUMBNAIL_DIFFERENCE)
    # Thumbnails of low contrast are all similar, so the difference must also be small relative to the contrast.
    contrasts = np.ptp(signatures[:, HASH_BYTES:], axis=1)
    is_candidate = differences <= 1 + contrasts[pairs].min(axis=1) // 4
    # In a large cluster of similar images, a copy must be much closer than the other members are.
    degrees = np.bincount(pairs.ravel(), minlength=len(samples))
    mean_differences = np.bincount(pairs.ravel(), differences.repeat(2), len(samples)) / np.maximum(
        degrees, 1
    )
    limits = np.where(degrees >= MAX_GROUP_SIZE, MAX_CLUSTER_DIFFERENCE_RATIO * mean_differences, np.inf)
    is_candidate &= differences < limits[pairs].min(axis=1)
    pairs, differences = pairs[is_candidate], differences[is_candidate]
    is_candidate = _filter_large_components(pairs, differences)
    return [
        (first, second)
        for first, second in pairs[is_candidate][differences[is_candidate].argsort(stable=True)].tolist()
        if samples[first].label == samples[second].label
        or None in (samples[first].label, samples[second].label)
    ]


def _verify_candidates(samples: Sequence[Sample], candidates: Sequence[Pair]) -> list[Pair]:
    """Decode the images again, and return a spanning subset of the pairs that are copies."""
    load_image = lru_cache(maxsize=4)(lambda index: samples[index].load_image())
    groups, failure_counts, verified = _DisjointSets(), Counter[int](), []
    for first, second in candidates:
        if max(failure_counts[first], failure_counts[second]) >= MAX_FAILED_COMPARISONS:
            continue
        if groups.find_root(first) == groups.find_root(second):
            continue
        if are_copies(load_image(first), load_image(second)):
            groups.merge_sets(first, second)
            verified.append((first, second))
        else:
            failure_counts.update((first, second))
    return verified


def _find_groups(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Return each group of two or more copies. `samples` have distinct digests."""
    candidates = _find_candidates(samples)
    components, candidates_by_component = _DisjointSets(candidates), defaultdict(list)
    for pair in candidates:
        candidates_by_component[components.find_root(pair[0])].append(pair)
    results = map_in_processes(partial(_verify_candidates, samples), list(candidates_by_component.values()))
    copies, groups = _DisjointSets(pair for pairs in results for pair in pairs), defaultdict(list)
    for index in sorted(copies.parents):
        groups[copies.find_root(index)].append(samples[index])
    return list(groups.values())


def group_duplicates(samples: Sequence[Sample]) -> list[Sample]:
    """Return `samples`, in order, with one `group` for all copies of an image: the smallest of their digests.

    Images with different labels are never copies, and neither are the images of a fixed scene.
    """
    by_digest = {sample.digest: sample for sample in reversed(samples)}
    distinct = [by_digest[digest] for digest in sorted(by_digest)]
    class_sizes = Counter(sample.label for sample in distinct)
    originals: dict[bytes, bytes] = {}
    for group in _find_groups(distinct):
        label, label_count = Counter(sample.label for sample in group).most_common(1)[0]
        is_whole_class = label is not None and label_count == class_sizes[label] >= MIN_FIXED_SCENE_CLASS_SIZE
        if len(group) <= MAX_GROUP_SIZE and not is_whole_class:
            originals |= {sample.digest: group[0].digest for sample in group[1:]}
    return [
        sample
        if sample.copy_of == originals.get(sample.digest)
        else replace(sample, copy_of=originals.get(sample.digest))
        for sample in samples
    ]


def group_jointly(first: list[Sample], second: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Like `group_duplicates`, with groups that span both lists."""
    grouped = group_duplicates(first + second)
    return grouped[: len(first)], grouped[len(first) :]


def get_groups(samples: Iterable[Sample]) -> set[bytes]:
    return {sample.group for sample in samples}
