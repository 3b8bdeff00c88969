"""Perceptual signatures of images, and a near-linear search for similar ones."""

from collections.abc import Iterator, Sequence
from itertools import batched

import imagehash
import numpy as np
from PIL import Image

HASH_BYTES = 8
THUMBNAIL_SIDE = 16
MOSAIC_ROWS, MOSAIC_COLUMNS = 36, 32  # of 9x8 tiles, which gives a square
MAX_EXHAUSTIVE_COUNT = 1500  # up to this many images, all pairs are compared
HASH_ORDER_COUNT, PROJECTION_ORDER_COUNT = 16, 2
WINDOW_SIZE = 6  # each image is compared with this many successors in each order
MAX_CANDIDATE_HAMMING_DISTANCE = 12


def compute_signature(image: Image.Image) -> bytes:
    """Return a 16x16 grayscale thumbnail. `stack_signatures` adds the hash, for many images at once."""
    return image.convert("L").resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR).tobytes()


def _hash_thumbnails(thumbnails: Sequence[bytes]) -> np.ndarray:
    """Return uint8 (count, 8): the 64-bit difference hashes of at most `MOSAIC_ROWS * MOSAIC_COLUMNS` thumbnails.

    A difference hash compares horizontal neighbors in a 9x8 image, so the hash of a mosaic of such tiles contains
    the hash of each. One call for the mosaic is far cheaper than one call per image.
    """
    tile_count, side = MOSAIC_ROWS * MOSAIC_COLUMNS, 8 * MOSAIC_ROWS
    pixels = b"".join(thumbnails).ljust(tile_count * THUMBNAIL_SIDE**2, b"\0")
    strip = Image.frombytes("L", (THUMBNAIL_SIDE, tile_count * THUMBNAIL_SIDE), pixels).reduce((1, 2))
    tiles = np.asarray(strip.resize((9, strip.height), Image.Resampling.LANCZOS))
    mosaic = tiles.reshape(MOSAIC_ROWS, MOSAIC_COLUMNS, 8, 9).swapaxes(1, 2).reshape(side, side)
    bits = imagehash.dhash(Image.fromarray(np.pad(mosaic, ((0, 0), (0, 1)))), side).hash
    tile_bits = bits.reshape(MOSAIC_ROWS, 8, MOSAIC_COLUMNS, 9).swapaxes(1, 2)[..., :8]
    return np.packbits(tile_bits.reshape(tile_count, 64), axis=1)[: len(thumbnails)]


def stack_signatures(thumbnails: Sequence[bytes]) -> np.ndarray:
    """Return uint8 (count, 264): each thumbnail's difference hash, followed by its pixels."""
    hashes = map(_hash_thumbnails, batched(thumbnails, MOSAIC_ROWS * MOSAIC_COLUMNS))
    pixels = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, THUMBNAIL_SIDE**2)
    return np.hstack([np.vstack([np.empty((0, HASH_BYTES), np.uint8), *hashes]), pixels])


def _get_hashes(signatures: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(signatures[:, :HASH_BYTES]).view(">u8")[:, 0].astype(np.uint64)


def compute_hamming_distances(signatures: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    hashes = _get_hashes(signatures)
    return np.bitwise_count(hashes[pairs[:, 0]] ^ hashes[pairs[:, 1]])


def _iterate_candidates(signatures: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield index arrays of candidate pairs: neighbors when sorted by random permutations of the hash bits.

    The window is fixed, so images with equal hashes cost no more than others. Random projections of the thumbnails
    break such ties, and also order the flat images whose hash bits are noise.
    """
    count = len(signatures)
    if count <= MAX_EXHAUSTIVE_COUNT:
        yield from ((np.arange(count - offset), np.arange(offset, count)) for offset in range(1, count))
        return
    generator = np.random.RandomState(0)  # unlike `default_rng`, its stream is fixed across NumPy releases
    hashes, bits = _get_hashes(signatures), np.unpackbits(signatures[:, :HASH_BYTES], axis=1)
    thumbnails = signatures[:, HASH_BYTES:]
    for order_index in range(HASH_ORDER_COUNT + PROJECTION_ORDER_COUNT):
        weights = generator.randint(-1, 3, 16, np.int32).repeat(thumbnails.shape[1] // 16)
        projections = np.einsum("ij,j->i", thumbnails, weights)
        by_hash = order_index < HASH_ORDER_COUNT
        keys = _get_hashes(np.packbits(bits.take(generator.permutation(64), axis=1), axis=1))
        order = np.lexsort((projections, keys) if by_hash else (projections,))
        for offset in range(1, WINDOW_SIZE + 1):
            first, second = order[:-offset], order[offset:]
            distances = np.bitwise_count(hashes[first] ^ hashes[second])
            is_candidate = distances <= (MAX_CANDIDATE_HAMMING_DISTANCE if by_hash else 64)
            yield first[is_candidate], second[is_candidate]


def find_similar_pairs(signatures: np.ndarray, max_difference: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (pairs, differences): the distinct index pairs whose thumbnails differ by at most `max_difference`.

    The difference is that of the most different pixel, so a small local change is not averaged away.
    """
    count, thumbnails = len(signatures), np.ascontiguousarray(signatures[:, HASH_BYTES:])
    keys = [np.empty(0, np.int64)]
    for first, second in _iterate_candidates(signatures):
        pixels, other_pixels = thumbnails[first], thumbnails[second]
        differences = (np.maximum(pixels, other_pixels) - np.minimum(pixels, other_pixels)).max(axis=1)
        pair_keys = np.minimum(first, second) * count + np.maximum(first, second)
        keys.append((pair_keys * 256 + differences)[differences <= max_difference])
    sorted_keys = np.sort(np.concatenate(keys))
    pair_keys, differences = np.divmod(sorted_keys[np.diff(sorted_keys, prepend=-1) > 0], 256)
    return np.stack(np.divmod(pair_keys, max(1, count)), axis=1), differences
