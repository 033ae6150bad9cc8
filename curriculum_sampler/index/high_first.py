"""An index read from its highest score down, as the index of the negated scores would be, with no copy of it.

Rows come in reverse, but the ids within a row still ascend. So a place is mirrored twice: in the whole, and in its row.
"""

from dataclasses import dataclass

import numpy as np

from curriculum_sampler.errors import IndexFileError
from curriculum_sampler.index.binidx import REBUILD
from curriculum_sampler.index.reader import Index
from curriculum_sampler.support.files import Array, pieces


@dataclass(frozen=True)
class HighFirst:
    index: Index

    def take(self, places: Array) -> Array:
        index = self.index
        size = len(index)
        row_count = len(index.offsets)
        mirrored = size - 1 - places
        if row_count == size:
            return index.ids.take(mirrored)
        rows = self._rows_at(mirrored * index.offset_scale)
        starts = index.offsets[rows] // index.offset_scale
        next_starts = index.offsets[(rows + 1) % row_count] // index.offset_scale
        ends = np.where(rows + 1 < row_count, next_starts, size)
        is_in_its_row = (starts >= 0) & (starts <= mirrored) & (mirrored < ends) & (ends <= size)
        if not is_in_its_row.all():
            raise IndexFileError(f"{index.origin}.idx is damaged: its rows are out of order.", REBUILD)
        ids: Array = index.ids.take(starts + ends - 1 - mirrored)
        return ids

    def _rows_at(self, offsets: Array) -> Array:
        """A binary search for all at once. `searchsorted` would first copy the table, which a file does not align."""
        table = self.index.offsets
        rows = np.zeros(len(offsets), np.int64)
        span = len(table)
        while span > 1:
            half = span // 2
            is_in_upper_half = table[half:][rows] <= offsets
            rows += half * is_in_upper_half
            span -= half
        return rows

    def __getitem__(self, stretch: slice) -> Array:
        start, end, _ = stretch.indices(len(self.index))
        ids = np.empty(end - start, self.index.ids.dtype)
        for first, piece in pieces(ids):
            piece[:] = self.take(np.arange(start + first, start + first + len(piece)))
        return ids
