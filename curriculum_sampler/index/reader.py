"""An index in use: sample ids from easy to hard, and where each score begins."""

import bisect
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from curriculum_sampler.config.values import Number
from curriculum_sampler.errors import IndexFileError
from curriculum_sampler.index.binidx import (
    REBUILD,
    SMALL,
    Rows,
    open_rows,
    prefix_of,
    smallest_dtype,
    spot_check,
    watch,
)
from curriculum_sampler.index.scores import checked_scores, run_starts
from curriculum_sampler.support.files import PIECE, Array, PathLike, digest, pieces
from curriculum_sampler.support.remote import is_url
from curriculum_sampler.support.watched import WatchedFile


@dataclass(frozen=True)
class Index:
    origin: str  # how messages name it
    ids: Array
    values: Array | None  # the distinct scores, ascending; None when only the ranking is known
    offsets: Array  # where each value's ids begin, in units of 1 / `offset_scale` of an id
    offset_scale: int = 1
    paths: tuple[str, str | None] | None = None
    files: tuple[WatchedFile, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _spot_ids(self) -> Array:
        return spot_check(self.ids)

    def _known_values(self) -> Array:
        if self.values is None:
            raise IndexFileError(f"{self.origin} was opened without its scores.", "Give index_to_metric_path.")
        return self.values

    @property
    def knows_ties(self) -> bool:
        """Tell whether each row is one score's samples."""
        return not self.origin.endswith("_percentile_merged")

    def count_up_to(self, threshold: Number) -> int:
        """Count the samples that score `threshold` or less."""
        values = self._known_values()
        # Python compares ints and floats exactly; NumPy would cast, differently in 1.x and 2.x.
        return self._row_start(bisect.bisect_right(range(len(values)), threshold, key=values.item))

    def count_below(self, threshold: Number) -> int:
        values = self._known_values()
        return self._row_start(bisect.bisect_left(range(len(values)), threshold, key=values.item))

    def _row_start(self, row: int) -> int:
        start = len(self) if row == len(self.offsets) else int(self.offsets[row]) // self.offset_scale
        if not 0 <= start <= len(self):
            raise IndexFileError(f"{self.origin}.idx is damaged: row {row} starts outside the data.", REBUILD)
        return start

    def _row_at(self, place: int) -> int:
        return bisect.bisect_right(range(len(self.offsets)), place * self.offset_scale, key=self.offsets.item) - 1

    def ties_at(self, place: int) -> tuple[int, int]:
        """The stretch of places that have the same score as this place."""
        row = self._row_at(place)
        return self._row_start(row), self._row_start(row + 1)

    def edges_of_ties(self, first: int, last: int) -> Array:
        """Give where each stretch of equal scores begins, from that of one place to that of another, and where they
        end.
        """
        end_row = self._row_at(last) + 1
        starts = self.offsets[self._row_at(first) : end_row].astype(np.int64) // self.offset_scale
        edges = np.append(starts, self._row_start(end_row))
        if not 0 <= edges[0] <= first <= last < edges[-1] or (np.diff(edges) < 0).any():
            raise IndexFileError(f"{self.origin}.idx is damaged: its rows are out of order.", REBUILD)
        return edges

    def score_at(self, place: int) -> Number:
        """The score of the sample at a place in the ranking."""
        score: Number = self._known_values().item(self._row_at(place))
        return score

    def scores(self) -> Array:
        """Give each sample's score."""
        counts = np.diff(self.offsets // self.offset_scale, append=len(self))
        scores = np.empty(len(self), self._known_values().dtype)
        scores[self.ids] = np.repeat(self._known_values(), counts)
        return scores

    def only(self, kept: Array, renumbered: Array | None = None) -> "Index":
        """Give the index of the flagged samples alone. `renumbered` has each one's id there, if that is another."""
        self.check_range(self.ids)
        is_kept = kept[self.ids]
        ids = self.ids[is_kept]
        row_sizes = np.add.reduceat(is_kept, (self.offsets // self.offset_scale).astype(np.intp), dtype=np.int64)
        has_samples = row_sizes > 0
        values = None if self.values is None else self.values[has_samples]
        starts = (row_sizes.cumsum() - row_sizes)[has_samples]
        return Index(self.origin, ids if renumbered is None else renumbered[ids].astype(ids.dtype), values, starts)

    def fingerprint(self, with_values: bool, with_ties: bool = False) -> str:
        parts = [self._spot_ids.astype("<i8")]
        if with_values:
            parts.append(spot_check(self._known_values()).astype("<f8") + 0.0)  # which turns -0.0 into 0.0
        if with_values or with_ties:
            parts.append((spot_check(self.offsets) // self.offset_scale).astype("<i8"))
        return digest(len(self), *parts)

    def check_range(self, ids: Array) -> None:
        if len(ids) == 0:
            return
        is_too_high = ids.max() >= len(self)
        if is_too_high or (ids.dtype.kind == "i" and ids.min() < 0):
            wrong = ids.max() if is_too_high else ids.min()
            raise IndexFileError(
                f"{self.origin} holds sample id {wrong}, but has only {len(self):,} entries. It is damaged, or it is "
                "not an index_to_sample file.",
                REBUILD,
            )

    def check_all_ids(self) -> None:
        seen = np.zeros(len(self), bool)
        for _, piece in pieces(self.ids):
            self.check_range(piece)
            seen[piece.astype(np.intp)] = True  # NumPy is several times slower on other indices
        distinct = int(np.count_nonzero(seen))
        if distinct != len(self):
            raise IndexFileError(
                f"{self.origin} is corrupt: its {len(self):,} entries hold only {distinct:,} distinct sample ids, so "
                f"ids are doubled and lost (the first lost is {int(seen.argmin())}). DeepSpeed's DataAnalyzer writes "
                "such files for dict and tuple samples.",
                REBUILD,
            )

    def check_some_ids(self) -> None:
        ids = np.sort(self._spot_ids)
        self.check_range(ids)
        doubled = ids[1:] == ids[:-1]
        if doubled.any():
            raise IndexFileError(f"{self.origin} is corrupt: sample id {ids[doubled.argmax()]} is doubled.", REBUILD)


def index_from_scores(scores: Any, metric: str) -> Index:
    array = checked_scores(scores, metric)
    ids = np.argsort(array, kind="stable")
    ascending = array[ids]
    starts = run_starts(ascending)
    return Index(f"scores[{metric!r}]", ids.astype(smallest_dtype(0, len(ids) - 1)), ascending[starts], starts)


def open_index(sample_path: PathLike, metric_path: PathLike | None = None, whole: bool = False) -> Index:
    """Map an index and check it: all of a small one, or with `whole`; else its structure and samples."""
    rows = open_rows(sample_path)
    if rows.data.dtype.kind == "f" or len(rows.data) == 0:
        raise IndexFileError(f"{rows.prefix} holds no sample ids.", "Give the path of an index_to_sample file.")
    if whole:
        rows.check_table(whole=True)
    values = None
    files = rows.files
    absolute_metric_path = None
    if metric_path is not None:
        values, value_files = _open_values(prefix_of(metric_path), rows, whole)
        files += value_files
        absolute_metric_path = _absolute(metric_path)
    index = Index(
        origin=rows.prefix,
        ids=rows.data,
        values=values,
        offsets=rows.byte_offsets,
        offset_scale=rows.data.itemsize,
        paths=(_absolute(sample_path if is_url(sample_path) else rows.prefix), absolute_metric_path),
        files=files,
    )
    if whole or len(index) <= SMALL:
        index.check_all_ids()
    else:
        index.check_some_ids()
    return index


def open_with_siblings(sample_path: PathLike, whole: bool = False) -> Index:
    """The index with its scores where they lie beside it under their usual name, else without."""
    prefix = prefix_of(sample_path)
    plain = prefix.removesuffix("_percentile_merged")
    metric_path = plain.removesuffix("_index_to_sample") + "_index_to_metric"
    has_values = any(Path(metric_path + suffix).exists() for suffix in (".idx", ".npy"))
    if not (has_values and Path(f"{plain}.idx").exists()):
        return open_index(prefix, whole=whole)
    if plain != prefix:
        open_index(prefix, whole=whole)
    return open_index(plain, metric_path, whole)


def _absolute(path: PathLike) -> str:
    return str(path if is_url(path) else Path(path).absolute())


def _open_values(prefix: str, samples: Rows, whole: bool) -> tuple[Array, tuple[WatchedFile, ...]]:
    if samples.prefix.endswith("_percentile_merged"):
        raise IndexFileError(
            f'{samples.prefix} is a percentile_merged file, whose rows mix scores, so it cannot serve "value".',
            f'Use {samples.prefix.removesuffix("_percentile_merged")}, or difficulty_type "percentile".',
        )
    values, files = open_scores(prefix, whole)
    if len(values) != len(samples):
        raise IndexFileError(
            f"{prefix} has {len(values):,} scores, but {samples.prefix} has {len(samples):,} rows.",
            "Give two files of one index, and not the percentile_merged one.",
        )
    overlapping_pieces = (values[start : start + PIECE + 1] for start, _ in pieces(values))
    parts = overlapping_pieces if whole else [spot_check(values)]
    ascend = all((part[1:] > part[:-1]).all() for part in parts)
    if np.isnan(values[0]) or not ascend:
        raise IndexFileError(
            f"The scores in {prefix} do not ascend: it is damaged or no index_to_metric file.", REBUILD
        )
    return values, files


def open_scores(prefix: str, whole: bool = False) -> tuple[Array, tuple[WatchedFile, ...]]:
    """A file with one score per row: an `.npy` of floats, or a pair of DeepSpeed's."""
    if Path(f"{prefix}.npy").exists() and not Path(f"{prefix}.idx").exists():
        return _open_floats(f"{prefix}.npy"), (watch(f"{prefix}.npy"),)
    rows = open_rows(prefix, may_hold_floats=True)
    if whole:
        rows.check_table(whole=True)
    if len(rows.data) != len(rows):
        raise IndexFileError(f"{prefix} does not hold one score per row.", "Give the path of an index_to_metric file.")
    return rows.data, rows.files


def _open_floats(path: str) -> Array:
    try:
        values = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # NumPy's header parser raises many kinds
        raise IndexFileError(f"{path} is truncated or damaged ({error}).", REBUILD) from None
    fills_file = values.offset + values.nbytes == Path(path).stat().st_size
    if values.ndim != 1 or values.dtype != np.dtype("<f8") or not fills_file:
        raise IndexFileError(f"{path} is damaged: it does not hold just a list of float64 scores.", REBUILD)
    return np.asarray(values)
