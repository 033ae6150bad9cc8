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
        paths = _spill_paths(scratch, bucket)
        ids, values = map_bytes(paths[0]).view(np.int64), map_bytes(paths[1]).view(scores.dtype)
        if bucket % 2:
            yield from ((piece, values[start : start + len(piece)]) for start, piece in pieces(ids))
        else:
            order = np.argsort(values, kind="stable")
            yield ids[order], values[order]
        for path in paths:
            path.unlink()


def _spill_paths(scratch: Path, bucket: int) -> tuple[Path, Path]:
    return scratch / f"{bucket}.ids", scratch / f"{bucket}.scores"


def _spill(scores: Array, scratch: Path, bucket_size: int) -> set[int]:
    count = (len(scores) // bucket_size + 1) * _SAMPLES_PER_BUCKET
    # A random sample, since a strided one fails on periodic scores. The result does not depend on it.
    sample = np.sort(scores[np.sort(np.random.default_rng(0).integers(len(scores), size=count))])
    splitters = np.unique(sample[_SAMPLES_PER_BUCKET // 2 :: _SAMPLES_PER_BUCKET])
    used = set()
    for start, piece in pieces(scores):
        below = np.searchsorted(splitters, piece)
        buckets = 2 * below + (splitters.take(below, mode="clip") == piece)
        order = np.argsort(buckets.astype(np.min_scalar_type(2 * len(splitters))), kind="stable")
        for bucket, members in enumerate(np.split(order, np.cumsum(np.bincount(buckets))[:-1])):
            if len(members):
                used.add(bucket)
                for path, array in zip(_spill_paths(scratch, bucket), (members + start, piece[members]), strict=True):
                    with path.open("ab") as file:
                        file.write(array.data)
    return used
