"""Padded batches that hold no id twice, and that vary where sorting alone would always give the same groups.

Copies of an id have one length, so sorting puts them side by side. Here a batch takes one of them, and leaves the
others to the next batches.

A window that holds most of its pool would be sorted into the same groups each time. So each of its batches chooses
its samples among a few more than it needs, which costs a little padding.
"""

from dataclasses import dataclass

import numpy as np

from curriculum_sampler.batching.budget.packing import Batches, Packer, TrimmingPacker
from curriculum_sampler.order.shuffle.permutation import derive
from curriculum_sampler.support.files import Array

_SAMPLES_PER_SPARE = 8
_TINY_WINDOW = 64  # which has few ways to be grouped


def packer_for(packer: Packer, ids: Array, key: int | None = None) -> Packer:
    """For a window of these ids. With a key, its padded groups vary."""
    if not packer.is_padded:
        return packer
    return DistinctPacker(**vars(packer), ids=ids.tolist(), key=key)


@dataclass(frozen=True)
class DistinctPacker(TrimmingPacker):
    ids: list[int]  # the id at each place of the window
    key: int | None  # of the lots that vary the groups; None leaves them as sorted

    def _pack(self, costs: Array, mixes: bool = True) -> Batches:
        has_copies = len(set(self.ids[: len(costs)])) < len(costs)
        if has_copies:
            return self._pack_copies(costs.tolist())
        batches = super()._pack(costs, mixes)
        if self.key is None or not mixes:
            return batches
        return self._regrouped(batches, costs.tolist())

    def _lots(self, count: int) -> list[int]:
        """`count` random numbers, which the key decides."""
        lots: list[int] = derive(np.array([self.key or 0], np.uint64), np.arange(count)).tolist()
        return lots

    def _spare(self, size: int) -> int:
        """How many more candidates than it needs a batch of this size chooses among."""
        if self.key is None:
            return 0
        least = 2 if len(self.ids) < _TINY_WINDOW else 1
        return max(least, 1 + size // _SAMPLES_PER_SPARE)

    def _regrouped(self, batches: Batches, costs: list[int]) -> Batches:
        """Batches of the same sizes. That of the shortest samples chooses first, so what it leaves fits later ones."""
        lots = iter(self._lots(3 * len(costs)))  # no batch passes over more than two candidates per sample
        unplaced = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)  # the cheapest last
        regrouped = []
        for size in sorted(map(len, batches), reverse=True):
            highest_cost = self.budget // size
            cheapest = unplaced[-(size + self._spare(size)) :]
            candidates = [place for place in cheapest if costs[place] <= highest_cost]
            del unplaced[-len(candidates) :]
            while len(candidates) > size:
                passed_over = candidates.pop(next(lots) % len(candidates))
                unplaced.append(passed_over)
            regrouped.append(candidates)
        return regrouped[::-1]

    def _pack_copies(self, costs: list[int]) -> Batches:
        """Each batch takes the top place of the costliest stack, and of others that lots choose among the next."""
        stacks = self._stacks(costs)
        lots = self._lots(len(costs))
        batches = []
        while stacks:
            costliest = stacks[-1]
            leader = costliest[-1]
            size = min(self.most, self.budget // costs[leader])
            first = max(0, len(stacks) - size - self._spare(size))
            # The leader's lot goes into each of the others, so that every batch draws them anew.
            leader_lot = lots[leader]
            others = sorted(stacks[first:-1], key=lambda stack: lots[stack[-1]] ^ leader_lot)
            chosen = [costliest, *others[: size - 1]]
            batches.append([stack.pop() for stack in chosen])
            stacks[first:] = [stack for stack in stacks[first:] if stack]
        return batches

    def _stacks(self, costs: list[int]) -> list[list[int]]:
        """For each id, a stack of its places with the first drawn on top. The costliest stack is last.

        Among equal costs the tallest is last, and so is taken from first. Its copies would otherwise end up alone.
        """
        places_of_id: dict[int, list[int]] = {}
        for place in reversed(range(len(costs))):
            places_of_id.setdefault(self.ids[place], []).append(place)
        return sorted(places_of_id.values(), key=lambda stack: (costs[stack[0]], len(stack)))

    def _with_fewest(self, batches: Batches) -> tuple[Batches, list[int]]:
        """A small batch takes other ids from those that have some to spare. If it finds too few, it is left over."""
        if self.fewest == 1 or len(set(self.ids)) == len(self.ids):
            return super()._with_fewest(batches)
        left_over: list[int] = []
        for batch in sorted(batches, key=len, reverse=True):
            if len(batch) >= self.fewest:
                continue
            self._borrow(batch, left_over, kept=0)
            for lender in batches:
                self._borrow(batch, lender, kept=self.fewest)
            if len(batch) < self.fewest:
                left_over += batch
                batch.clear()
        return [batch for batch in batches if batch], sorted(left_over)

    def _borrow(self, batch: list[int], lender: list[int], kept: int) -> None:
        """Moves places whose ids `batch` lacks into it, until it has enough or `lender` is down to `kept`."""
        for place in lender[::-1]:
            if len(batch) >= self.fewest or len(lender) <= kept:
                return
            if all(self.ids[place] != self.ids[own] for own in batch):
                lender.remove(place)
                batch.append(place)
