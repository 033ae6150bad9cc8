"""Padded batches that hold no id twice, and that vary where sorting alone would always give the same groups.

Copies of an id have one length, so sorting puts them side by side. Here a batch takes one of them, and leaves the
others to the next batches.

A window that holds most of its pool would be sorted into the same groups each time. So each of its batches chooses
its samples among a few more than it needs, which costs a little padding.
"""

from dataclasses import dataclass

import numpy as np

from curriculum_sampler.stream.batchers.budget.packing import Batches, Packer, TrimmingPacker
from curriculum_sampler.stream.shuffle.permutation import derive
from curriculum_sampler.support.files import Array

_SAMPLES_PER_SPARE = 8
_TINY_WINDOW = 64  # which has few ways to be grouped


def packer_for(packer: Packer, ids: Array, key: int | None = None) -> Packer:
    """For a window of these ids. With a key, its padded groups vary."""
    return DistinctPacker(**vars(packer), ids=ids.tolist(), key=key) if packer.is_padded else packer


@dataclass(frozen=True)
class DistinctPacker(TrimmingPacker):
    ids: list[int]  # of the window's places
    key: int | None

    def _pack(self, weights: Array, mixes: bool = True) -> Batches:
        if len(set(self.ids[: len(weights)])) < len(weights):
            return self._pack_copies(weights.tolist())
        batches = super()._pack(weights, mixes)
        return self._regrouped(batches, weights.tolist()) if self.key is not None and mixes else batches

    def _lots(self, count: int) -> list[int]:
        """A random number for each place."""
        return list(derive(np.array([self.key or 0], np.uint64), np.arange(count)).tolist())

    def _spare(self, size: int) -> int:
        least = 2 if len(self.ids) < _TINY_WINDOW else 1
        return 0 if self.key is None else max(least, 1 + size // _SAMPLES_PER_SPARE)

    def _regrouped(self, batches: Batches, weights: list[int]) -> Batches:
        """Batches of the same sizes. The lightest chooses first, so whatever it leaves fits all later ones."""
        lots = iter(self._lots(3 * len(weights)))
        rest = sorted(range(len(weights)), key=weights.__getitem__, reverse=True)
        regrouped = []
        for size in sorted(map(len, batches), reverse=True):
            widest = self.budget // size
            candidates = [place for place in rest[-size - self._spare(size) :] if weights[place] <= widest]
            del rest[-len(candidates) :]
            for _ in range(len(candidates) - size):
                rest.append(candidates.pop(next(lots) % len(candidates)))
            regrouped.append(candidates)
        return regrouped[::-1]

    def _pack_copies(self, weights: list[int]) -> Batches:
        copies: dict[int, list[int]] = {}
        for place in reversed(range(len(weights))):
            copies.setdefault(self.ids[place], []).append(place)
        # A stack of places per id, the heaviest last. Of equals, most copies go first, so that none end up alone.
        stacks = sorted(copies.values(), key=lambda places: (weights[places[0]], len(places)))
        lots = self._lots(len(weights))
        batches = []
        while stacks:
            size = min(self.most, self.budget // weights[stacks[-1][0]])
            first = max(0, len(stacks) - size - self._spare(size))
            *others, heaviest = stacks[first:]
            chosen = sorted(others, key=lambda places: lots[places[-1]] ^ lots[heaviest[-1]])[: size - 1]
            batches.append([places.pop() for places in (heaviest, *chosen)])
            stacks[first:] = [places for places in stacks[first:] if places]
        return batches

    def _with_fewest(self, batches: Batches) -> tuple[Batches, list[int]]:
        """A small batch takes other ids from those that have some to spare. If it finds too few, it is left over."""
        if self.fewest == 1 or len(set(self.ids)) == len(self.ids):
            return super()._with_fewest(batches)
        left_over: list[int] = []
        for batch in sorted(batches, key=len, reverse=True):
            if len(batch) >= self.fewest:
                continue
            self._borrow(batch, left_over, 0)
            for lender in batches:
                self._borrow(batch, lender, self.fewest)
            if len(batch) < self.fewest:
                left_over += batch
                batch.clear()
        return [batch for batch in batches if batch], sorted(left_over)

    def _borrow(self, batch: list[int], lender: list[int], kept: int) -> None:
        for place in lender[::-1]:
            if len(batch) >= self.fewest or len(lender) <= kept:
                return
            if all(self.ids[place] != self.ids[own] for own in batch):
                lender.remove(place)
                batch.append(place)
