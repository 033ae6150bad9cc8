"""Weights in the "sorted" order. The copies stand in the order of their scores, and those that tie are shuffled."""

from typing import NamedTuple

import numpy as np

from curriculum_sampler.data.filters import Filter
from curriculum_sampler.order.shuffle.permutation import derive, permute, unpermute
from curriculum_sampler.order.weighted.ruler import Stretches
from curriculum_sampler.order.weighted.visits import Copies, Visits, flagged_per_sample
from curriculum_sampler.support.files import Array


class SortedCopies(NamedTuple):
    metric: Filter
    copies: Copies
    key: Array

    @classmethod
    def of(cls, visits: Visits, key: int) -> "SortedCopies":
        (metric,) = visits.pool.filters
        return cls(metric, visits.along(metric.easy_first), np.array([key], np.uint64))

    def ids_at(self, slots: Array) -> Array:
        """The slots ascend."""
        starts, ends = self._ties(slots)
        return self.copies.take(starts + permute(slots - starts, ends - starts, derive(self.key, starts)))

    def ties_at(self, slot: int) -> tuple[int, int]:
        starts, ends = self._ties(np.array([slot]))
        return starts.item(), ends.item()

    def times_given(self, ids: Array, slots_taken: int) -> Array:
        def are_given(numbers: Array) -> Array:
            if slots_taken < self.copies.ruler.length:
                start, end = self.ties_at(slots_taken)
                is_tied = (start <= numbers) & (numbers < end)
                starts = np.full(np.count_nonzero(is_tied), start)
                turns = unpermute(numbers[is_tied] - start, np.full_like(starts, end - start), derive(self.key, starts))
                numbers[is_tied] = start + turns
            return numbers < slots_taken

        return flagged_per_sample(self.copies.numbers_of(self.metric.places_of(ids).astype(np.int64)), are_given)

    def _ties(self, slots: Array) -> Stretches:
        """Give the slots that tie with each of these."""
        ruler = self.copies.ruler
        index = self.metric.index
        places = ruler.places_at(slots)
        first, last = int(places[0]), int(places[-1])
        if self.metric.is_high_first:
            edges = len(index) - index.edges_of_ties(len(index) - 1 - last, len(index) - 1 - first)[::-1]
        else:
            edges = index.edges_of_ties(first, last)
        ties = edges.searchsorted(places, "right")
        return Stretches(ruler.marks_before(edges[ties - 1]), ruler.marks_before(edges[ties]))
