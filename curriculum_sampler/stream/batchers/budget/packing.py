"""Packing a window of samples into micro-batches. A batch is a list of places in the window.

A sample's weight is its padded length, at least 1 and at most the budget, so one that is too long shares with nobody.
Only integers and stable sorts decide anything here.

Padded batches are runs of the samples sorted by weight, which gives the fewest. A packed batch begins with the longest
sample that is left, goes on in the order of the draw while any sample would fit, and closes with the longest that do.
Then it trades samples for longer ones to use up its gap. So its lengths are mixed like the data's. Where samples are
over half the budget, this is first-fit decreasing.
"""

import heapq
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from curriculum_sampler.pool.schedules import first_step_where
from curriculum_sampler.support.files import Array

Batches: TypeAlias = list[list[int]]

_SPREAD_TRIES = 4


@dataclass(frozen=True)
class Packer:
    budget: int
    is_padded: bool
    fewest: int  # samples in a batch; this many always fit
    most: int
    multiple: int  # that each sample is padded to; the budget is one too

    def weights(self, lengths: Array) -> Array:
        padded = np.maximum(lengths.astype(np.int64), 1)
        if self.multiple > 1:
            padded += -padded % self.multiple
        weights: Array = np.minimum(padded, self.budget)
        return weights

    def pack_most(self, weights: Array, overdue: int) -> tuple[Batches, list[int]]:
        """Batches, and the places that had better wait for the next window, as the first `overdue` have done.

        Only a packed batch waits. The unfilled padded one has the shortest samples, which would then always come late.
        """
        batches = self._pack(weights)
        if batches and not self.is_padded and min(batches[-1]) >= overdue:
            return batches[:-1], sorted(batches[-1])
        return self._with_fewest(batches)

    def pack_all(self, weights: Array, count: int) -> tuple[Batches, list[int]]:
        """`count` batches of like cost, or as near to that number as can be. Only `fewest` can leave places over."""
        count = min(count, len(weights) // self.fewest)
        batches = self._pack(weights)
        if len(batches) > count:
            batches = min(batches, self._pack(weights, mixes=False), key=len)
        thinner = self.budget * len(batches) // max(1, count)
        for _ in range(_SPREAD_TRIES * (len(batches) < count)):
            if (
                len(spread := replace(self, budget=max(1, thinner))._pack(np.minimum(weights, max(1, thinner))))
                <= count
            ):
                batches = spread
                break
            thinner = (thinner + self.budget + 1) // 2
        return self._with_fewest(_split(batches, count))

    def fewest_batches(self, weights: Array) -> int:
        """What `pack_all` can always reach, in whatever order these come."""
        return len(self._pack(weights, mixes=False))

    def _pack(self, weights: Array, mixes: bool = True) -> Batches:
        # Lightest first, and of equals the one that was drawn first last, since all is taken from the heavy end.
        narrow = weights.astype(np.min_scalar_type(self.budget))
        order = len(weights) - 1 - np.argsort(narrow[::-1], kind="stable")
        ascending, places = weights.take(order).tolist(), order.tolist()
        if not self.is_padded:
            drawn = np.empty_like(order)
            drawn[order] = np.arange(len(order))
            batches = self._fill(ascending, drawn[::-1].tolist() if mixes else [])
            return [[places[rank] for rank in batch] for batch in batches]
        batches, end = [], len(places)
        while end:
            start = max(0, end - min(self.most, self.budget // ascending[end - 1]))
            batches.append(places[start:end])
            end = start
        if len(batches) > 1 and len(both := batches[-1] + batches[-2]) > 2 * len(batches[-1]):  # leave no scrap
            batches[-2:] = both[len(both) // 2 :], both[: len(both) // 2]
        return batches

    def _fill(self, weights: list[int], in_turn: list[int]) -> Batches:
        """Packed batches, of ranks in `weights`, which ascend. `in_turn` has the ranks, the first drawn last."""
        free, batches, most, mixes = bytearray(b"\1") * len(weights), [], self.most, bool(in_turn)
        top = len(weights) - 1
        while top >= 0:
            free[top], batch, gap = 0, [top], self.budget - weights[top]
            longest = weights[top]
            while in_turn and gap > longest and len(batch) < most:
                if free[rank := in_turn.pop()]:
                    free[rank] = 0
                    batch.append(rank)
                    gap -= weights[rank]
            while len(batch) < most and (rank := free.rfind(1, 0, min(top, bisect_right(weights, gap)))) >= 0:
                free[rank] = 0
                batch.append(rank)
                gap -= weights[rank]
            for at in range(len(batch) - 1, 0, -1) if len(batch) < most else ():
                if not gap:
                    break
                own = batch[at]
                if (limit := weights[own]) < longest:
                    rank = free.rfind(1, own, min(top, bisect_right(weights, limit + gap)))
                    if rank >= 0 and weights[rank] > limit:
                        free[own], free[rank], batch[at], gap = 1, 0, rank, gap - weights[rank] + limit
                        in_turn += [own] * mixes  # or it would be left for the last batch
            batches.append(batch)
            top = free.rfind(1, 0, top)
        return batches

    def _with_fewest(self, batches: Batches) -> tuple[Batches, list[int]]:
        """Small batches take from those that have some to spare. If those are too few, the smallest is left over."""
        if self.fewest == 1:
            return batches, []
        batches, left_over = sorted(batches, key=len), list[int]()
        while sum(map(len, batches)) < self.fewest * len(batches):
            left_over += batches.pop(0)
        spare = (batch.pop() for batch in reversed(batches) for _ in range(len(batch) - self.fewest))
        for batch in batches:
            batch += [next(spare) for _ in range(self.fewest - len(batch))]
        return batches, sorted(left_over)


@dataclass(frozen=True)
class TrimmingPacker(Packer):
    """For padded batches, where windows may be short. Half a batch would else be lost with each."""

    def pack_most(self, weights: Array, overdue: int) -> tuple[Batches, list[int]]:
        """The last that were drawn wait for the next window, if they would only open one more batch."""
        count, has_room = self._sorted_batches(weights)
        kept = len(weights)
        if has_room and count > 1:
            most_waiting = len(weights) - overdue
            waiting = first_step_where(lambda n: self._sorted_batches(weights[:-n])[0] < count, 1, most_waiting)
            kept -= waiting if waiting <= most_waiting else 0
        batches, left_over = super().pack_most(weights[:kept], overdue)
        return batches, [*left_over, *range(kept, len(weights))]

    def _sorted_batches(self, weights: Array) -> tuple[int, bool]:
        """How many batches sorting gives, and whether the lightest has room left."""
        ascending = np.sort(weights)
        count, end = 0, len(weights)
        while end > 0:
            end -= min(self.most, self.budget // int(ascending[end - 1]))
            count += 1
        return count, end < 0


def _split(batches: Batches, count: int) -> Batches:
    """Halves the batch with the most samples, until there are `count`."""
    if len(batches) >= count:
        return batches
    heap = sorted((-len(batch), batch) for batch in batches)
    while len(heap) < count:
        batch = heapq.heappop(heap)[1]
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            heapq.heappush(heap, (-len(half), half))
    return [batch for _, batch in sorted(heap)]
