"""Many keyed sources of a mixture, read some steps ahead, so that a step costs no call for each of them.

A keyed source gives the same ids however many are taken at a time. So while the thresholds stand still, each can give
a long run at once. Its true place is worked out only when it is asked for. The result never depends on what was read.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from curriculum_sampler.order.keyed import KeyedOrder
from curriculum_sampler.order.protocol import Order
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.support.files import Array

FEWEST_SOURCES = 16
# What the thresholds must have lasted before it pays to guess that they go on.
_FEWEST_TAKES = 4
_FEWEST_IDS_PER_SOURCE = 4
_MOST_IDS = 2**18
_SPARE_IDS = 4  # for each source, since its count is a little uneven


def own_targets(targets: Targets, order: Order) -> Targets:
    """Give the targets without the metrics of other sources."""
    if len(targets.difficulties) == len(order.difficulties):
        return targets
    return targets._replace(difficulties=order.curriculum.plan.as_listed(targets.difficulties))


class Streak(NamedTuple):
    """The latest takes, all under the same thresholds."""

    values: Difficulties
    counts: Array  # by source, in all of them
    takes: int = 1

    def after(self, values: Difficulties, counts: Array) -> "Streak":
        return Streak(values, self.counts + counts, self.takes + 1) if values == self.values else Streak(values, counts)

    @property
    def is_long(self) -> bool:
        return self.takes >= _FEWEST_TAKES and self.counts.sum() >= _FEWEST_IDS_PER_SOURCE * len(self.counts)

    def forecast(self) -> Array:
        """The counts of a longer streak. A source that gave nothing gets none, since its pool may be empty."""
        total = int(self.counts.sum())
        scaled = self.counts * min(3 * total, _MOST_IDS) // total
        return np.where(self.counts > 0, scaled + _SPARE_IDS, 0)


@dataclass(frozen=True, eq=False)
class ReadAhead(Mapping[int, Order]):
    """The sources by their numbers, each at its true place."""

    difficulties: Difficulties
    before: dict[int, Order]
    beyond: dict[int, KeyedOrder]  # after all that was read
    local_ids: Array  # each source's in turn
    read: Array  # counts by source
    taken: Array  # of those

    @classmethod
    def of(cls, sources: Mapping[int, Order], targets: Targets, wanted: Array) -> "ReadAhead":
        before = dict(sources)
        beyond = {}
        runs = []
        for number in np.flatnonzero(wanted).tolist():
            source = cast(KeyedOrder, before[number])
            ids, beyond[number] = source.take(own_targets(targets, source), int(wanted[number]))
            runs.append(ids)
        return cls(targets.difficulties, before, beyond, np.concatenate(runs), wanted, np.zeros_like(wanted))

    def covers(self, targets: Targets, counts: Array) -> bool:
        return targets.difficulties == self.difficulties and bool((self.taken + counts <= self.read).all())

    def take(self, counts: Array) -> tuple[Array, "ReadAhead"]:
        """Give each source's ids in turn."""
        next_places = self.read.cumsum() - self.read + self.taken
        first_slots = counts.cumsum() - counts
        places = np.arange(counts.sum()) + (next_places - first_slots).repeat(counts)
        return self.local_ids.take(places), replace(self, taken=self.taken + counts)

    def __getitem__(self, number: int) -> Order:
        if not self.taken[number]:
            return self.before[number]
        return self.beyond[number].given_back(int(self.read[number] - self.taken[number]))

    def __iter__(self) -> Iterator[int]:
        return iter(self.before)

    def __len__(self) -> int:
        return len(self.before)
