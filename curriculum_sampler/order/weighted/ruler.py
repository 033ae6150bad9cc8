"""Samples laid end to end, each as long as its weight. Evenly spaced points on that line are the draws of a pass.

So a sample is hit by its expected number of points, rounded down or up, and a random first point leaves no bias. Only
the sums of blocks of samples are kept. A key shuffles each block, since a pattern in the data could fall in with the
spacing: with equal weights, every other point would otherwise hit every other class.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from curriculum_sampler.data.weights import in_units, slices
from curriculum_sampler.order.shuffle.permutation import derive
from curriculum_sampler.support.files import Array

BLOCK = 8
_SHUFFLE_COUNT = 1024
_MOST_GUIDE_BITS = 16
_AT_ONCE = 2**12  # blocks, which fit the processor's cache


def _make_shuffles() -> Array:
    lots = derive(np.zeros(1, np.uint64), np.arange(BLOCK * _SHUFFLE_COUNT))
    return lots.reshape(BLOCK, _SHUFFLE_COUNT).argsort(axis=0)


_SHUFFLES = _make_shuffles()  # one in each column
_IN_TURN = np.arange(BLOCK)[:, None]


class Spacing(NamedTuple):
    """Point `j` lies at `(j * length + offset) // draws`. That is worked out in parts that fit into 64 bits.

    Each field has one entry, or one for each point.
    """

    draws: Array
    distance: Array  # `length // draws`
    distance_rest: Array
    first: Array  # `offset // draws`
    first_rest: Array

    @classmethod
    def of(cls, draws: Array, length: Array, keys: Array) -> "Spacing":
        """The keys choose the offsets, which are below the length."""
        fraction = (keys >> np.uint64(11)) * 2.0**-53
        offset = np.minimum((fraction * length).astype(np.int64), length - 1)
        draws = np.maximum(draws, 1)
        return cls(draws, *np.divmod(length, draws), *np.divmod(offset, draws))

    def repeated(self, runs: Array) -> "Spacing":
        return Spacing(*(field.repeat(runs) for field in self))

    def points(self, numbers: Array) -> Array:
        carried = (numbers * self.distance_rest + self.first_rest) // self.draws
        return np.asarray(numbers * self.distance + self.first + carried)

    def count_below(self, marks: Array) -> Array:
        """Floats come within one of the answer, and whole numbers settle it."""
        first = self.first + self.first_rest / self.draws
        guess = np.rint((marks - first) / (self.distance + self.distance_rest / self.draws)).astype(np.int64)
        return np.asarray(guess - 1 + sum(self.points(guess + step) < marks for step in (-1, 0, 1)))


class Stretches(NamedTuple):
    starts: Array
    ends: Array


class _Blocks(NamedTuple):
    """Holds arrays with a column for each block, and a row for each sample in it."""

    places: Array
    ends: Array  # the running sums of the units


def block_starts(values: Array, units_per_value: float) -> Array:
    """Give where each block begins on the line, and where the last one ends."""
    starts = np.zeros(2 + (len(values) - 1) // BLOCK, np.int64)
    for piece in slices(len(values)):
        units = in_units(values[piece], units_per_value)
        sums = starts[1 + piece.start // BLOCK : 2 + (piece.stop - 1) // BLOCK]
        for row in range(BLOCK):
            sums[: len(units[row::BLOCK])] += units[row::BLOCK]
    return np.asarray(starts.cumsum(out=starts))


class _Guide(NamedTuple):
    """Narrows the search for a point's block, by the point's leading bits."""

    shift: int
    first_blocks: Array
    span: int  # the most blocks that are left to search


@dataclass(frozen=True, eq=False)
class Ruler:
    """A sample's place is its number on the line."""

    values: Array  # by place
    units_per_value: float
    starts: Array  # of the blocks

    @property
    def length(self) -> int:
        return int(self.starts[-1])

    def marks_before(self, places: Array) -> Array:
        """Give the units of all samples before each place."""
        blocks = places // BLOCK
        within = self._read(blocks, None, Stretches(np.zeros_like(places), places))
        return np.asarray(self.starts[blocks] + within.ends[-1])

    def places_at(
        self, points: Array, keys: Array | None = None, stretches: Stretches | None = None, marks: Array | int = 0
    ) -> Array:
        """Give the sample that each point hits, in blocks that the keys shuffle.

        A shuffle keeps within the stretch of places of its point. `marks` are where those begin on the line.
        """
        blocks = self._blocks_at(points)
        offsets = points - np.maximum(self.starts.take(blocks), marks)
        shuffles = None if keys is None else _shuffles_of(keys, blocks)
        places = np.empty(len(points), np.int64)
        for first in range(0, len(points), _AT_ONCE):
            part = slice(first, first + _AT_ONCE)
            own = None if stretches is None else Stretches(stretches.starts[part], stretches.ends[part])
            read = self._read(blocks[part], None if shuffles is None else shuffles[part], own)
            rows = (read.ends <= offsets[part]).sum(axis=0, dtype=np.uint8).astype(np.intp)
            places[part] = read.places.take(rows * len(rows) + np.arange(len(rows)))
        return places

    @cached_property
    def _guide(self) -> _Guide:
        bits = min(_MOST_GUIDE_BITS, len(self.starts).bit_length())
        shift = max(0, self.length.bit_length() - bits)
        points = np.minimum(np.arange(2**bits + 1) << shift, self.length - 1)
        blocks = self.starts.searchsorted(points, "right") - 1
        return _Guide(shift, blocks, int(np.diff(blocks).max()) + 1)

    def _blocks_at(self, points: Array) -> Array:
        """Search for all at once. `searchsorted` would wait for each read of memory before it asks for the next."""
        shift, first_blocks, span = self._guide
        blocks: Array = first_blocks.take(points >> shift)
        while span > 1:
            half = span // 2
            blocks += half * (self.starts[half:].take(blocks, mode="clip") <= points)
            span -= half
        return blocks

    def stretches_of(self, places: Array, key: Array | None) -> Stretches:
        """Give where these samples lie on the line. It is quickest where neighbours stand together."""
        found = Stretches(np.empty(len(places), np.int64), np.empty(len(places), np.int64))
        for part in slices(len(places)):
            own_blocks, own_rows = np.divmod(places[part], BLOCK)
            is_new = np.diff(own_blocks, prepend=-1) != 0
            blocks = own_blocks[is_new]
            read = self._read(blocks, None if key is None else _shuffles_of(key, blocks), None)
            ends_by_place = np.empty_like(read.ends)
            np.put_along_axis(ends_by_place, read.places % BLOCK, read.ends, axis=0)
            found.ends[part] = self.starts[own_blocks] + ends_by_place[own_rows, is_new.cumsum() - 1]
            found.starts[part] = found.ends[part] - in_units(self.values[places[part]], self.units_per_value)
        return found

    def _read(self, blocks: Array, shuffles: Array | None, stretches: Stretches | None) -> _Blocks:
        """Samples outside the stretches count nothing."""
        first_places = blocks * BLOCK
        places = first_places + (_IN_TURN if shuffles is None else _SHUFFLES.take(shuffles, axis=1))
        ends = in_units(self.values.take(places, mode="clip"), self.units_per_value)
        lowest, end = (0, len(self.values)) if stretches is None else stretches
        if np.any((first_places < lowest) | (first_places + BLOCK > end)):
            ends *= (lowest <= places) & (places < end)
        for row in range(1, BLOCK):  # several times quicker than `cumsum` down the columns
            ends[row] += ends[row - 1]
        return _Blocks(places, ends)


def _shuffles_of(keys: Array, blocks: Array) -> Array:
    return (derive(keys, blocks) & np.uint64(_SHUFFLE_COUNT - 1)).astype(np.intp)
