"""How many batches an epoch needs.

`len` is fixed before any epoch is drawn, so it must do for every shuffle. An epoch that fits into one window is packed
here just as it will be. For a longer one, trial windows give the batches per token, and a margin covers their scatter.
Under "once" the trial is also run from easy to hard, since windows of like lengths pack worse than mixed ones. The
trial knows no seed and no schedule, and uses integers only, so a run has the same `len` wherever it resumes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from curriculum_sampler.batching.budget.packing import TrimmingPacker
from curriculum_sampler.batching.budget.windows import Windows
from curriculum_sampler.order.shuffle.permutation import derive, permute_runs
from curriculum_sampler.pool.pool import Pool
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.numbers import divided_up

_FEWEST_WINDOWS = 16
_FEWEST_SAMPLES = 2**12
# A large epoch is tried on an eighth of its samples, up to this many.
_MOST_SAMPLES = 2**18
_DEVIATIONS = 5


class _Packed(NamedTuple):
    """What came of one window."""

    batches: int
    tokens: int


class _Supply:
    """Gives a sequence of ids away from its front."""

    def __init__(self, ids: Array) -> None:
        self.rest = ids

    def take(self, count: int) -> Array:
        taken = self.rest[:count]
        self.rest = self.rest[count:]
        return taken


@dataclass(frozen=True)
class Trial:
    windows: Windows
    pool: Pool
    is_pass: bool
    held: Array | None  # flags for the samples that an epoch is measured by; None flags all
    samples: int  # their number
    tokens: int  # their cost

    def batches_in_one_window(self) -> int:
        ids = np.arange(self.pool.epoch_size) if self.held is None else np.flatnonzero(self.held)
        return self.windows.packer.fewest_batches(self.windows.costs(ids))

    def batches_in_many_windows(self, per_step: int) -> int:
        windows = self.windows
        size = self.pool.epoch_size
        count = windows.even_count(size, 0) if self.is_pass else windows.lookahead
        per_batch = min(windows.packer.most, windows.max_tokens * self.samples // self.tokens)
        in_two_steps = min(size, 2 * per_step * per_batch)
        window = max(count, in_two_steps)
        length = max(_FEWEST_WINDOWS * window, _FEWEST_SAMPLES, min(size // 8, _MOST_SAMPLES))
        unskipped = max(1, count * self.samples // size)
        outcomes = (self._packed(ids, unskipped, per_step) for ids in self._sequences(length, window))
        return max(map(self._scaled_to_epoch, outcomes))

    def batches_lost_to(self, window: int) -> int:
        """How many more an epoch may need in windows of this many samples. It packs the same samples both ways."""
        whole_window = min(self.samples, self.windows.even_count(self.pool.epoch_size, 0))
        least_length = max(_FEWEST_WINDOWS * window, _FEWEST_SAMPLES)
        length = whole_window * max(2, divided_up(least_length, whole_window))
        lost = max(self._lost_in(ids, whole_window, window) for ids in self._sequences(length, whole_window))
        scatter = math.isqrt(divided_up(self.samples, window))
        return max(0, lost) + 2 + scatter

    def _lost_in(self, ids: Array, whole_window: int, short_window: int) -> int:
        costs = self.windows.costs(ids)
        packer = self.windows.packer
        if packer.is_padded:
            packer = TrimmingPacker(**vars(packer))
        in_whole = sum(map(packer.fewest_batches, _cut_up(costs, whole_window)))
        in_short = 0
        waiting = costs[:0]
        for drawn in _cut_up(costs, short_window):
            window = np.concatenate([waiting, drawn])
            packed, left = packer.pack_most(window, len(waiting))
            in_short += len(packed)
            waiting = window[left]
        return divided_up((in_short + 1 - in_whole) * self.samples, len(costs))

    def _sequences(self, length: int, window: int) -> Iterator[Array]:
        """Of about `length` ids each: one shuffled, and one for each metric along which the pool may run ahead."""
        yield self._shuffled(length)
        if not self.pool.runs_ahead:
            return
        for each in self.pool.filters:
            ids = each.easy_first.take(_spread_places(self.pool.widest_cut(each), length, window))
            if self.held is not None:
                ids = ids[self.held[ids]]
            if len(ids):
                yield np.tile(ids, max(1, length // len(ids)))

    def _shuffled(self, length: int) -> Array:
        passes = np.arange(divided_up(length, self.samples))
        keys = derive(np.zeros(1, np.uint64), passes)
        in_each_pass = np.minimum(self.samples, length - passes * self.samples)
        places = np.arange(length) % self.samples
        shuffled = permute_runs(places, np.full(len(passes), self.samples), keys, in_each_pass)
        return shuffled if self.held is None else np.flatnonzero(self.held).take(shuffled)

    def _packed(self, sequence: Array, count: int, per_step: int) -> list[_Packed]:
        """In windows of `count`. A shorter rest is left out, unless it is all there is."""
        windows = self.windows
        supply = _Supply(sequence)
        waiting = sequence[:0]
        outcome: list[_Packed] = []
        while len(supply.rest) >= count or (len(supply.rest) and not outcome):
            room = max(1, min(count, windows.lookahead - len(waiting)))
            ids, costs = windows.window(waiting, room, supply.take, per_step)
            packed, left = windows.packer.pack_most(costs, len(waiting))
            waiting = ids[left]
            outcome.append(_Packed(batches=len(packed), tokens=int(costs.sum() - costs[left].sum())))
        return outcome

    def _scaled_to_epoch(self, outcome: list[_Packed]) -> int:
        batches = sum(window.batches for window in outcome)
        tokens = sum(window.tokens for window in outcome)
        if not tokens:
            return 1
        mean = divided_up(batches * self.tokens, tokens)
        if not self.is_pass:
            return mean
        # Each window's batches beyond the mean rate, times `tokens` to stay in integers.
        residuals = [window.batches * tokens - batches * window.tokens for window in outcome]
        # Differences between neighbours leave out a trend from easy to hard.
        squared_differences = sum((late - early) ** 2 for early, late in pairwise(residuals))
        scatter = squared_differences // (2 * max(1, len(outcome) - 1))
        # The epoch's own scatter, and the error of the trial's mean over as many windows as an epoch has.
        variance = scatter * len(outcome) * self.tokens * (tokens + self.tokens) // tokens**2
        margin = _DEVIATIONS * math.isqrt(variance) // tokens
        # One more for the epoch's last batch, and one per trial's length for what was too rare to show in it.
        return mean + margin + 1 + self.tokens // tokens


def _cut_up(values: Array, size: int) -> Iterator[Array]:
    return (values[start : start + size] for start in range(0, len(values), size))


def _spread_places(end: int, length: int, window: int) -> Array:
    """Up to `length` of the places below `end`, in runs of one window that are evenly spread."""
    if end <= length:
        return np.arange(end)
    runs = length // window
    starts = np.arange(runs) * (end - window) // (runs - 1)
    return np.add.outer(starts, np.arange(window)).ravel()
