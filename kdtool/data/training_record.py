"""A bounded-size record of a model's training images, stored in its metadata.

It holds a prefix of each pixel digest and, while space remains, a coarse signature that also matches copies. More
images shorten the prefixes, which can exclude an unseen image from evaluation but never admits a training image.
"""

import base64
import zlib
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

import numpy as np

from kdtool.data.samples import Sample
from kdtool.data.signature import (
    HASH_BYTES,
    THUMBNAIL_SIDE,
    compute_hamming_distances,
    find_similar_pairs,
    stack_signatures,
)
from kdtool.utils.console import logger
from kdtool.utils.errors import InputError

FORMAT_VERSION = "1"
MAX_PAYLOAD_BYTES = 740_000  # under 1 MB in Base64
MAX_PREFIX_BITS = 40
GRID_SIDE = 4  # a coarse signature is the hash and a 4x4 thumbnail, which does not reveal the image
COARSE_SIGNATURE_BYTES = HASH_BYTES + GRID_SIDE**2
MAX_GRID_DIFFERENCE, MAX_HAMMING_DISTANCE = 2, 6
MAX_FLAT_FRACTION = 0.5


class _TrainingRecord(NamedTuple):
    prefix_bits: int
    prefixes: np.ndarray  # uint64, sorted and distinct
    signatures: np.ndarray  # uint8 (count, COARSE_SIGNATURE_BYTES)


def _get_prefixes(digests: Iterable[bytes], prefix_bits: int) -> np.ndarray:
    return np.array([int.from_bytes(digest[:8]) >> (64 - prefix_bits) for digest in digests], np.uint64)


def _compress_prefixes(prefixes: np.ndarray) -> bytes:
    """Compress the differences of sorted values, one byte plane after another."""
    deltas = np.diff(prefixes, prepend=np.uint64(0)).astype("<u8")
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return compressor.compress(deltas.view(np.uint8).reshape(-1, 8).T.tobytes()) + compressor.flush()


def _decode_record(text: str) -> _TrainingRecord:
    try:
        version, prefix_bits, prefixes, signatures = text.split(":")
        if version != FORMAT_VERSION:
            raise ValueError(f"format {version} is not supported")
        planes = np.frombuffer(zlib.decompress(base64.b64decode(prefixes)), np.uint8).reshape(8, -1)
        return _TrainingRecord(
            int(prefix_bits),
            np.frombuffer(planes.T.tobytes(), "<u8").cumsum(),
            np.frombuffer(base64.b64decode(signatures), np.uint8).reshape(-1, COARSE_SIGNATURE_BYTES),
        )
    except (ValueError, zlib.error) as error:
        raise InputError(
            f"The model's `trained_on` metadata cannot be read: {error}. Upgrade kdtool, or export the model again."
        ) from error


def _coarsen_signatures(signatures: np.ndarray) -> np.ndarray:
    cell_side = THUMBNAIL_SIDE // GRID_SIDE
    cells = signatures[:, HASH_BYTES:].reshape(-1, GRID_SIDE, cell_side, GRID_SIDE, cell_side)
    grids = cells.mean(axis=(2, 4), dtype=np.float32).round().astype(np.uint8).reshape(-1, GRID_SIDE**2)
    return np.hstack([signatures[:, :HASH_BYTES], grids])


def _find_matching_pairs(coarse_signatures: np.ndarray, tolerance: int = 1) -> np.ndarray:
    pairs, _ = find_similar_pairs(coarse_signatures, tolerance * MAX_GRID_DIFFERENCE)
    return pairs[compute_hamming_distances(coarse_signatures, pairs) <= tolerance * MAX_HAMMING_DISTANCE]


def _select_distinctive_signatures(samples: Sequence[Sample]) -> np.ndarray:
    """Return the coarse signatures that identify one image.

    A match cannot be verified against the training image. Images that are mostly uniform, or that resemble another
    training image as on an inspection line, would match distinct images, so only their digests are recorded.
    """
    signatures = stack_signatures([sample.signature for sample in samples])
    thumbnails = signatures[:, HASH_BYTES:].reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    is_distinctive = (thumbnails[..., 1:] == thumbnails[..., :-1]).mean(axis=(1, 2)) <= MAX_FLAT_FRACTION
    is_distinctive &= np.ptp(signatures[:, HASH_BYTES:], axis=1) > 16 * MAX_GRID_DIFFERENCE
    coarse_signatures = _coarsen_signatures(signatures)
    pairs = _find_matching_pairs(coarse_signatures, tolerance=2)
    groups = np.array([int.from_bytes(sample.group[:8]) for sample in samples], np.uint64)
    is_distinctive[pairs[groups[pairs[:, 0]] != groups[pairs[:, 1]]]] = False
    return coarse_signatures[is_distinctive]


def encode_training_record(
    samples: Iterable[Sample], inherited: Sequence[str] = (), digests: Iterable[bytes] = ()
) -> str:
    """Return the value of `ModelMetadata.trained_on` for `samples`, the `inherited` records and `digests`."""
    distinct = sorted(
        {sample.digest: sample for sample in samples}.values(), key=lambda sample: sample.digest
    )
    own_prefixes = _get_prefixes([*digests, *(sample.digest for sample in distinct)], MAX_PREFIX_BITS)
    own = _TrainingRecord(MAX_PREFIX_BITS, own_prefixes, _select_distinctive_signatures(distinct))
    records = [own, *map(_decode_record, filter(None, inherited))]
    prefix_bits = min(record.prefix_bits for record in records)
    prefixes = np.unique(
        np.concatenate([record.prefixes >> (record.prefix_bits - prefix_bits) for record in records])
    )
    if not len(prefixes):
        return ""
    while (excess := len(payload := _compress_prefixes(prefixes)) - MAX_PAYLOAD_BYTES) > 0:
        shift = max(1, 4 * excess // len(prefixes))  # each dropped bit saves about one bit per image
        prefix_bits, prefixes = prefix_bits - shift, np.unique(prefixes >> shift)
    rows = dict.fromkeys(row.tobytes() for record in records for row in record.signatures)
    signatures = b"".join(list(rows)[: -excess // COARSE_SIGNATURE_BYTES])
    return ":".join(
        [
            FORMAT_VERSION,
            str(prefix_bits),
            *(base64.b64encode(part).decode() for part in (payload, signatures)),
        ]
    )


def match_training_records(
    samples: Sequence[Sample], records: Sequence[str], digests: Set[bytes] = frozenset()
) -> np.ndarray:
    """Return a boolean for each sample: whether it is in `digests`, or it or a copy of it is in one of `records`."""
    matches = np.array([sample.digest in digests for sample in samples], bool)
    for record in map(_decode_record, dict.fromkeys(filter(None, records))):
        matches |= np.isin(
            _get_prefixes((sample.digest for sample in samples), record.prefix_bits), record.prefixes
        )
        if (false_match_rate := len(record.prefixes) / 2**record.prefix_bits) > 0.001:
            logger.warning(
                f"The model's record of its training images is approximate, and also excludes about "
                f"{false_match_rate:.1%} of other images, at random."
            )
        signatures = _coarsen_signatures(stack_signatures([sample.signature for sample in samples]))
        pairs = _find_matching_pairs(np.vstack([signatures, record.signatures]))
        matches[pairs[(pairs[:, 0] < len(samples)) & (pairs[:, 1] >= len(samples)), 0]] = True
    return matches
