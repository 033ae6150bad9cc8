"""Packing samples into the micro-batches of one step. A batch is a list of places among the candidates.

A sample's cost is its padded length, at least 1 and at most the budget, so one that is too long gets a batch to itself.

Padded batches are runs of the samples sorted by cost. That gives the fewest, and taking one away leaves the others as
they were. A packed batch takes samples in turn, closes with the longest that fit, and trades some for longer ones to
use up its gap.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from curriculum_sampler.order.shuffle.permutation import derive
from curriculum_sampler.support.files import Array

Batch: TypeAlias = list[int]
# From the batches on offer, best first, and the most samples allowed: the number of one, and what is kept of it.
Choice: TypeAlias = Callable[[list[Batch], int], tuple[int, Batch]]

_SAMPLES_PER_SPARE = 8


class Candidates(NamedTuple):
    """The samples that a step may have, the most overdue first."""

    ids: Array
    costs: Array
    is_urgent: Array  # flags for those whose batches go first, each at the turn of its first sample
    key: int | None = None  # of the lots that vary padded batches, where sorting would always give the same ones

    def only(self, places: Array) -> "Candidates":
        return Candidates(self.ids[places], self.costs[places], self.is_urgent[places], self.key)


def first_offered(offers: list[Batch], most: int) -> tuple[int, Batch]:
    return 0, offers[0][:most]


@dataclass(frozen=True)
class Packer:
    budget: int
    is_padded: bool
    fewest: int  # samples in a batch; this many always fit
    most: int  # samples in a batch
    multiple: int  # that each sample is padded to

    def with_budget(self, budget: int) -> "Packer":
        return replace(self, budget=max(1, budget))

    def costs(self, lengths: Array) -> Array:
        padded = np.maximum(lengths.astype(np.int64), 1)
        if self.multiple > 1:
            padded += -padded % self.multiple
        costs: Array = np.minimum(padded, self.budget)
        return costs

    def parts_of_a_batch(self, costs: Array) -> Array:
        """Give the part of a batch that each sample takes up among its like."""
        parts: Array = 1 / np.minimum(self.budget // costs, self.most)
        return parts

    def step(
        self,
        candidates: Candidates,
        count: int,
        most_samples: int,
        choose: Choice = first_offered,
        is_tight: bool = False,
    ) -> list[Batch] | None:
        """Give `count` batches, or None if the candidates are too few. Tight ones leave the rest needing fewest."""
        is_free = np.ones(len(candidates.ids), bool)
        spare_samples = min(most_samples, len(is_free)) - count * self.fewest
        batches: list[Batch] = []
        offers: list[Batch] = []
        while len(batches) < count:
            offers = offers or self._offers(candidates, is_free.nonzero()[0], count - len(batches), is_tight)
            if not offers or spare_samples < 0:
                return None
            number, batch = choose(offers, self.fewest + spare_samples)
            del offers[number]
            is_free[batch] = False
            spare_samples -= len(batch) - self.fewest
            batches.append(batch)
        return batches

    def _offers(self, candidates: Candidates, free: Array, wanted: int, is_tight: bool) -> list[Batch]:
        """Group some of the free places. No padded batch may hold a sample twice, so copies wait for a later call."""
        places = free[_first_copies(candidates.ids[free])] if self.is_padded else free
        if len(places) < self.fewest:
            return []
        own = candidates.only(places) if len(places) < len(candidates.ids) else candidates
        if self.is_padded or is_tight:
            offers = self._by_turn(self.tightest(own.costs), own)
        else:
            offers = list(islice(self.in_turn(own.costs), wanted))
        self._mend_smallest(offers)
        if len(offers) < wanted and len(places) == len(free):
            self._split(offers, wanted)
        return offers if own is candidates else [places[batch].tolist() for batch in offers]

    def _by_turn(self, batches: list[Batch], candidates: Candidates) -> list[Batch]:
        """A batch has the turn of its longest sample. That of its first would favour the batches of many."""
        turns = [batch[0] for batch in batches]
        if candidates.key is not None and self.is_padded:
            batches = self._regrouped(batches, candidates.costs.tolist(), candidates.key)
        if candidates.is_urgent.any():
            for number, batch in enumerate(batches):
                if candidates.is_urgent[batch].any():
                    turns[number] = min(batch) - len(candidates.ids)
        return [batches[number] for number in sorted(range(len(batches)), key=turns.__getitem__)]

    def _mend_smallest(self, batches: list[Batch]) -> None:
        """A batch of too few takes from those that have some to spare. If they have too few, it is left out."""
        if self.fewest == 1:
            return
        smallest = min(batches, key=len)
        for lender in sorted(batches, key=len, reverse=True):
            while len(smallest) < self.fewest < len(lender):
                smallest.append(lender.pop())
        if len(smallest) < self.fewest:
            batches.remove(smallest)

    def _split(self, batches: list[Batch], wanted: int) -> None:
        """Halve the largest batches, until there are enough."""
        while len(batches) < wanted:
            halvable = [batch for batch in batches if len(batch) >= 2 * self.fewest]
            if not halvable:
                return
            for batch in sorted(halvable, key=len, reverse=True)[: wanted - len(batches)]:
                middle = len(batch) // 2
                batches.append(batch[middle:])
                del batch[middle:]

    def tightest(self, costs: Array) -> list[Batch]:
        """Pack all samples, the longest first. Taking a batch away leaves the others as they were."""
        if not self.is_padded:
            return list(_Filler(self, costs).longest_first())
        descending = _by_cost(costs)[::-1]
        places = descending.tolist()
        sizes = np.clip(self.budget // costs[descending], self.fewest, self.most)
        batches = []
        start = 0
        while start < len(places):
            end = start + sizes.item(start)
            batches.append(places[start:end])
            start = end
        return batches

    def in_turn(self, costs: Array) -> Iterator[Batch]:
        """Give packed batches, each of which begins with the first sample that is left."""
        return _Filler(self, costs).in_turn()

    def _regrouped(self, batches: list[Batch], costs: list[int], key: int) -> list[Batch]:
        """Keep their sizes. Each chooses among a few more samples than it needs, that of the shortest ones first."""
        lots = iter(derive(np.array([key], np.uint64), np.arange(3 * len(costs))).tolist())
        unplaced = [place for batch in batches for place in batch]  # the shortest last
        regrouped = []
        for size in map(len, reversed(batches)):
            shortest = unplaced[-(size + 2 + size // _SAMPLES_PER_SPARE) :]
            chosen = [place for place in shortest[:-size] if costs[place] * size <= self.budget] + shortest[-size:]
            del unplaced[-len(chosen) :]
            passed_over = [chosen.pop(next(lots) % len(chosen)) for _ in range(len(chosen) - size)]
            unplaced += sorted(passed_over, key=costs.__getitem__, reverse=True)
            regrouped.append(chosen)
        return regrouped[::-1]


def _by_cost(costs: Array) -> Array:
    """Batches take from the costly end. So of equal costs, the first in turn is sorted last."""
    narrow = costs[::-1].astype(np.min_scalar_type(costs.max(initial=0)))  # which NumPy sorts by radix
    return len(costs) - 1 - np.argsort(narrow, kind="stable")


def _first_copies(ids: Array) -> Array | slice:
    ascending = np.sort(ids)
    if (ascending[1:] != ascending[:-1]).all():
        return slice(None)
    _, places = np.unique(ids, return_index=True)
    return np.sort(places)


class _Filler:
    """Fills packed batches. A rank is a sample's position among the sorted costs."""

    def __init__(self, packer: Packer, costs: Array) -> None:
        self._packer = packer
        self._by_cost = _by_cost(costs)
        self._places = self._by_cost.tolist()
        self._costs = costs[self._by_cost].tolist()
        self._is_free = bytearray([True]) * len(costs)  # `rfind` on it finds the highest free rank in a range

    def longest_first(self) -> Iterator[Batch]:
        while (longest := self._is_free.rfind(True)) >= 0:
            self._is_free[longest] = False
            batch = [longest]
            self._close(batch, self._packer.budget - self._costs[longest])
            yield [self._places[rank] for rank in batch]

    def in_turn(self) -> Iterator[Batch]:
        packer = self._packer
        costs = self._costs
        is_free = self._is_free
        ranks = self._by_cost.argsort()[::-1].tolist()  # a stack, with the first in turn on top
        while True:
            batch: list[int] = []
            gap = packer.budget
            while ranks and len(batch) < packer.most:
                rank = ranks[-1]
                if is_free[rank]:
                    if costs[rank] > gap and len(batch) >= packer.fewest:
                        break
                    is_free[rank] = False
                    batch.append(rank)
                    gap -= costs[rank]
                ranks.pop()
            if not batch:
                return
            ranks += self._trade_up(batch, self._close(batch, gap))
            yield [self._places[rank] for rank in batch]

    def _longest_free(self, most_cost: int, lowest_rank: int = 0) -> int:
        return self._is_free.rfind(True, lowest_rank, bisect_right(self._costs, most_cost))

    def _close(self, batch: list[int], gap: int) -> int:
        """Add the longest samples that fit. Give the gap that is left."""
        while len(batch) < self._packer.most:
            rank = self._longest_free(gap)
            if rank < 0 and len(batch) < self._packer.fewest:
                rank = self._is_free.find(True)
            if rank < 0:
                break
            self._is_free[rank] = False
            batch.append(rank)
            gap -= self._costs[rank]
        return gap

    def _trade_up(self, batch: list[int], gap: int) -> list[int]:
        """Swap samples for longer ones that fit the gap, but never the first. Give those that are free again."""
        released: list[int] = []
        if len(batch) == self._packer.most:  # then the number of samples has filled it
            return released
        for slot in range(len(batch) - 1, 0, -1):
            if gap <= 0:
                break
            held = batch[slot]
            longer = self._longest_free(self._costs[held] + gap, held)
            if longer >= 0 and self._costs[longer] > self._costs[held]:
                self._is_free[held] = True
                self._is_free[longer] = False
                batch[slot] = longer
                released.append(held)
                gap -= self._costs[longer] - self._costs[held]
        return released
