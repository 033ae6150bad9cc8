"""A stable sort of any number of scores in bounded memory.

Splitters from a sample of the scores cut their range into buckets, which are spilled to disk and sorted one by one.
A score equal to a splitter gets a bucket of its own, which needs no sort, so a very common score is no problem.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from curriculum_sampler.support.files import Array, map_bytes, pieces

BUCKET_SIZE = 2**22
_SAMPLES_PER_BUCKET = 1024


def sorted_pieces(scores: Array, scratch: Path, bucket_size: int = BUCKET_SIZE) -> Iterator[tuple[Array, Array]]:
    """(ids, their scores), piece after piece, ascending by score and then by id."""
    if len(scores) <= bucket_size:
        ids = np.argsort(scores, kind="stable")
        yield ids, scores[ids]
        return
    for bucket in sorted(_spill(scores, scratch, bucket_size)):
        ids_path, scores_path = _spill_paths(scratch, bucket)
        ids = map_bytes(ids_path).view(np.int64)
        values = map_bytes(scores_path).view(scores.dtype)
        holds_one_score = bucket % 2 == 1
        if holds_one_score:
            for start, piece in pieces(ids):
                yield piece, values[start : start + len(piece)]
        else:
            ascending = np.argsort(values, kind="stable")
            yield ids[ascending], values[ascending]
        ids_path.unlink()
        scores_path.unlink()


def _spill_paths(scratch: Path, bucket: int) -> tuple[Path, Path]:
    return scratch / f"{bucket}.ids", scratch / f"{bucket}.scores"


def _splitters(scores: Array, bucket_size: int) -> Array:
    count = (len(scores) // bucket_size + 1) * _SAMPLES_PER_BUCKET
    # A random sample, since a strided one fails on periodic scores. The result does not depend on it.
    places = np.sort(np.random.default_rng(0).integers(len(scores), size=count))
    sample = np.sort(scores[places])
    return np.unique(sample[_SAMPLES_PER_BUCKET // 2 :: _SAMPLES_PER_BUCKET])


def _spill(scores: Array, scratch: Path, bucket_size: int) -> set[int]:
    """The buckets that got scores. Bucket 2n holds those just below splitter n, and 2n + 1 those equal to it."""
    splitters = _splitters(scores, bucket_size)
    narrowest = np.min_scalar_type(2 * len(splitters))  # which sorts fastest
    used = set()
    for start, piece in pieces(scores):
        splitters_below = np.searchsorted(splitters, piece)
        is_a_splitter = splitters.take(splitters_below, mode="clip") == piece
        buckets = 2 * splitters_below + is_a_splitter
        by_bucket = np.argsort(buckets.astype(narrowest), kind="stable")
        bucket_ends = np.cumsum(np.bincount(buckets))
        for bucket, members in enumerate(np.split(by_bucket, bucket_ends[:-1])):
            if len(members):
                used.add(bucket)
                ids_path, scores_path = _spill_paths(scratch, bucket)
                _append(ids_path, members + start)
                _append(scores_path, piece[members])
    return used


def _append(path: Path, array: Array) -> None:
    with path.open("ab") as file:
        file.write(array.data)
