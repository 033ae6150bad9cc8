"""Checking an index's files against each other. A flipped bit in a score leaves each file sound by itself."""

from pathlib import Path

import numpy as np

from curriculum_sampler.errors import IndexFileError
from curriculum_sampler.index.binidx import REBUILD, open_rows
from curriculum_sampler.index.digests import DIGESTS_SUFFIX, IndexDigests, recorded_digests
from curriculum_sampler.index.reader import Index, open_scores
from curriculum_sampler.support.files import pieces


def check_against_siblings(index: Index) -> list[str]:
    """Compare with the files beside it that repeat its content, and return the names of those that are there."""
    stem = index.origin.removesuffix("_percentile_merged").removesuffix("_index_to_sample")
    checks = {f"{stem}_sample_to_metric": _check_scores, f"{stem}_index_to_sample_percentile_merged": _check_ids}
    compared = []
    for prefix, check in checks.items():
        exists = any(Path(prefix + suffix).exists() for suffix in (".idx", ".bin", ".npy"))
        if exists and prefix != index.origin:
            check(index, prefix)
            compared.append(Path(prefix).name)
    recorded = recorded_digests(index)
    if recorded is not None and index.values is not None:
        if recorded != IndexDigests.of(index):
            raise _disagreement(index, stem + DIGESTS_SUFFIX, "the index has changed since it was written")
        compared.append(Path(stem + DIGESTS_SUFFIX).name)
    return compared


def _disagreement(index: Index, prefix: str, detail: str) -> IndexFileError:
    return IndexFileError(
        f"{index.origin} and {prefix} disagree, so one of the index's files is damaged: {detail}.", REBUILD
    )


def _check_scores(index: Index, prefix: str) -> None:
    scores, _ = open_scores(prefix, whole=True)
    if len(scores) != len(index):
        raise _disagreement(index, prefix, f"they cover {len(index):,} and {len(scores):,} samples")
    offsets = np.ascontiguousarray(index.offsets)
    for start, ids in pieces(index.ids):
        found = scores[ids]
        if index.values is None:  # all that is known is that no score is below the one before it
            before_the_piece = scores[index.ids[max(0, start - 1)]]
            previous = np.append(before_the_piece, found[:-1])
            expected = np.maximum(found, previous)
        else:
            places = np.arange(start, start + len(ids)) * index.offset_scale
            rows = np.searchsorted(offsets, places, side="right") - 1
            expected = index.values[rows]
        wrong = np.flatnonzero(found != expected)
        if len(wrong):
            at = wrong[0]
            raise _disagreement(index, prefix, f"sample {ids[at]} stands at score {expected[at]}, but has {found[at]}")


def _check_ids(index: Index, prefix: str) -> None:
    merged = open_rows(prefix).data
    same = (np.array_equal(ids, merged[start : start + len(ids)]) for start, ids in pieces(index.ids))
    if len(merged) != len(index) or not all(same):
        raise _disagreement(index, prefix, "they do not hold the same ids in the same order")
