"""Packing a window of samples into micro-batches. A batch is a list of places in the window.

A sample's cost is its padded length, at least 1 and at most the budget, so one that is too long gets a batch to itself.
Only integers and stable sorts decide anything here.

Padded batches are runs of the samples sorted by cost, which gives the fewest. A packed batch begins with the longest
sample that is left, goes on in the order of the draw while any sample would fit, and closes with the longest that do.
Then it trades samples for longer ones to use up its gap. So its lengths are mixed like the data's. Where samples are
over half the budget, this is first-fit decreasing.
"""

import heapq
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from curriculum_sampler.plans.schedules import first_step_where
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.numbers import divided_up

Batches: TypeAlias = list[list[int]]

_SPREAD_TRIES = 4


@dataclass(frozen=True)
class Packer:
    budget: int
    is_padded: bool
    fewest: int  # samples in a batch; this many always fit
    most: int  # samples in a batch
    multiple: int  # that each sample is padded to; the budget is a multiple of it too

    def costs(self, lengths: Array) -> Array:
        """Of samples that have these lengths."""
        padded = np.maximum(lengths.astype(np.int64), 1)
        if self.multiple > 1:
            padded += -padded % self.multiple
        costs: Array = np.minimum(padded, self.budget)
        return costs

    def pack_most(self, costs: Array, overdue: int) -> tuple[Batches, list[int]]:
        """Batches, and the places that should wait for the next window. The first `overdue` have waited already.

        Only a packed batch waits. The unfilled padded one has the shortest samples, which would then always come late.
        """
        batches = self._pack(costs)
        if batches and not self.is_padded and min(batches[-1]) >= overdue:
            return batches[:-1], sorted(batches[-1])
        return self._with_fewest(batches)

    def pack_all(self, costs: Array, count: int) -> tuple[Batches, list[int]]:
        """`count` batches of like cost, or as near to that number as can be. Only `fewest` can leave places over."""
        count = min(count, len(costs) // self.fewest)
        batches = self._pack(costs)
        if len(batches) > count:
            unmixed = self._pack(costs, mixes=False)
            if len(unmixed) < len(batches):
                batches = unmixed
        if len(batches) < count:
            batches = self._spread(batches, costs, count)
        return self._with_fewest(_split(batches, count))

    def fewest_batches(self, costs: Array) -> int:
        """The number of batches that `pack_all` can always reach, however these samples are shuffled."""
        return len(self._pack(costs, mixes=False))

    def _spread(self, batches: Batches, costs: Array, count: int) -> Batches:
        """Up to `count` batches in place of too few, by packing under a lower budget. If no try works, `batches`."""
        lower_budget = self.budget * len(batches) // count
        for _ in range(_SPREAD_TRIES):
            packer = replace(self, budget=max(1, lower_budget))
            spread = packer._pack(np.minimum(costs, packer.budget))
            if len(spread) <= count:
                return spread
            lower_budget = divided_up(lower_budget + self.budget, 2)
        return batches

    def _pack(self, costs: Array, mixes: bool = True) -> Batches:
        """Without `mixes`, the batches' costs do not depend on which samples were drawn first."""
        # Batches take from the costly end. So of equal costs, the one that was drawn first is sorted last.
        narrow_costs = costs.astype(np.min_scalar_type(self.budget))
        by_cost = len(costs) - 1 - np.argsort(narrow_costs[::-1], kind="stable")
        ascending = costs.take(by_cost).tolist()
        places = by_cost.tolist()
        if self.is_padded:
            return self._padded_runs(ascending, places)
        in_turn = []
        if mixes:
            rung_of_place = np.empty_like(by_cost)
            rung_of_place[by_cost] = np.arange(len(by_cost))
            in_turn = rung_of_place[::-1].tolist()
        return [[places[rung] for rung in batch] for batch in self._fill(ascending, in_turn)]

    def _padded_runs(self, ascending: list[int], places: list[int]) -> Batches:
        """`places` are sorted by cost, and `ascending` are their costs."""
        batches = []
        end = len(places)
        while end:
            size = min(self.most, self.budget // ascending[end - 1])
            start = max(0, end - size)
            batches.append(places[start:end])
            end = start
        if len(batches) > 1 and len(batches[-1]) < len(batches[-2]):  # even out the last two, to leave no scrap
            both = batches[-1] + batches[-2]
            middle = len(both) // 2
            batches[-2:] = [both[middle:], both[:middle]]
        return batches

    def _fill(self, ascending: list[int], in_turn: list[int]) -> Batches:
        """Packed batches of rungs, which are positions in the sorted costs, `ascending`.

        `in_turn` is a stack of the rungs with the first drawn on top, or empty if lengths need not be mixed.
        """
        is_free = bytearray([True]) * len(ascending)  # `rfind` on it finds the highest free rung in a range
        mixes = bool(in_turn)
        most = self.most
        batches = []
        top = len(ascending) - 1
        while top >= 0:
            # Begin with the longest sample that is left.
            is_free[top] = False
            batch = [top]
            longest = ascending[top]
            gap = self.budget - longest
            # Go on as drawn, while any sample would fit.
            while in_turn and gap > longest and len(batch) < most:
                rung = in_turn.pop()
                if is_free[rung]:
                    is_free[rung] = False
                    batch.append(rung)
                    gap -= ascending[rung]
            # Close with the longest that fit.
            while len(batch) < most:
                rung = is_free.rfind(True, 0, bisect_right(ascending, gap, 0, top))
                if rung < 0:
                    break
                is_free[rung] = False
                batch.append(rung)
                gap -= ascending[rung]
            if gap and 1 < len(batch) < most:
                released = _trade_up(batch, gap, ascending, is_free)
                if mixes:  # or they would be left for the last batch
                    in_turn += released
            batches.append(batch)
            top = is_free.rfind(True, 0, top)
        return batches

    def _with_fewest(self, batches: Batches) -> tuple[Batches, list[int]]:
        """Small batches take from those that have some to spare. If those are too few, the smallest is left over."""
        if self.fewest == 1:
            return batches, []
        batches = sorted(batches, key=len)
        left_over: list[int] = []
        while sum(map(len, batches)) < self.fewest * len(batches):
            left_over += batches.pop(0)
        spare_places = self._take_spare_places(batches[::-1])
        for batch in batches:
            while len(batch) < self.fewest:
                batch.append(next(spare_places))
        return batches, sorted(left_over)

    def _take_spare_places(self, lenders: Batches) -> Iterator[int]:
        """Each place leaves its batch only when it is asked for."""
        for lender in lenders:
            while len(lender) > self.fewest:
                yield lender.pop()


class _Runs(NamedTuple):
    """What sorting a window into padded batches would give."""

    batches: int
    last_has_room: bool


@dataclass(frozen=True)
class TrimmingPacker(Packer):
    """For padded batches in short windows, each of which would otherwise waste half a batch."""

    def pack_most(self, costs: Array, overdue: int) -> tuple[Batches, list[int]]:
        """The last that were drawn wait for the next window, if they would only open one more batch."""
        kept = len(costs) - self._count_waiting(costs, overdue)
        batches, left_over = super().pack_most(costs[:kept], overdue)
        return batches, [*left_over, *range(kept, len(costs))]

    def _count_waiting(self, costs: Array, overdue: int) -> int:
        """The fewest samples to hold back from the window's end to save a batch, or 0 if none should be."""
        whole = self._count_runs(costs)
        if whole.batches <= 1 or not whole.last_has_room:
            return 0

        def saves_a_batch(waiting: int) -> bool:
            return self._count_runs(costs[:-waiting]).batches < whole.batches

        most_waiting = len(costs) - overdue
        waiting = first_step_where(saves_a_batch, 1, most_waiting)
        return waiting if waiting <= most_waiting else 0

    def _count_runs(self, costs: Array) -> _Runs:
        ascending = np.sort(costs)
        batches = 0
        end = len(costs)
        while end > 0:
            end -= min(self.most, self.budget // int(ascending[end - 1]))
            batches += 1
        return _Runs(batches, end < 0)


def _trade_up(batch: list[int], gap: int, ascending: list[int], is_free: bytearray) -> list[int]:
    """Swaps rungs of a packed batch for free, costlier ones that fit its gap. Returns those that it set free."""
    top = batch[0]
    longest = ascending[top]
    released = []
    for slot in range(len(batch) - 1, 0, -1):
        held = batch[slot]
        held_cost = ascending[held]
        if held_cost == longest:
            continue
        rung = is_free.rfind(True, held, bisect_right(ascending, held_cost + gap, 0, top))
        if rung >= 0 and ascending[rung] > held_cost:
            is_free[held] = True
            is_free[rung] = False
            batch[slot] = rung
            released.append(held)
            gap -= ascending[rung] - held_cost
            if not gap:
                break
    return released


def _split(batches: Batches, count: int) -> Batches:
    """Halves the batch with the most samples, until there are `count`."""
    if len(batches) >= count:
        return batches
    largest_first = sorted((-len(batch), batch) for batch in batches)  # a sorted list is a heap
    while len(largest_first) < count:
        _, largest = heapq.heappop(largest_first)
        middle = len(largest) // 2
        for half in (largest[:middle], largest[middle:]):
            heapq.heappush(largest_first, (-len(half), half))
    return [batch for _, batch in sorted(largest_first)]
