"""The samples that were never seen: one pass in the "once" order, less those that were excluded beforehand."""

from typing import NamedTuple

import numpy as np

from curriculum_sampler.order.protocol import Order
from curriculum_sampler.order.results.id_queue import NO_IDS
from curriculum_sampler.plans.clock import END
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.support.files import Array


class FirstVisits(NamedTuple):
    order: Order
    excluded: Array = NO_IDS  # ascending; the pass is yet to come by them

    @property
    def admitted(self) -> int:
        """Under the thresholds in force."""
        return (self.order.left_before_repeats or 0) - self._excluded_within(self.order.difficulties)

    @property
    def ever_admitted(self) -> int:
        if not len(self.excluded):
            return self.order.left_in_pass
        return self.order.left_in_pass - self._excluded_within(self.order.curriculum.plan.fixed_difficulties(END))

    def _excluded_within(self, difficulties: Difficulties) -> int:
        if not len(self.excluded):
            return 0
        return int(np.count_nonzero(self.order.curriculum.pool.admits(self.excluded, difficulties)))

    def at(self, targets: Targets) -> "FirstVisits":
        return self._replace(order=self.order.at(targets))

    def take(self, targets: Targets, count: int) -> tuple[Array, Array, "FirstVisits"]:
        """Also the excluded ids that it has passed on the way."""
        order = self.order
        kept = NO_IDS
        passed = NO_IDS
        while len(kept) < count:
            ids, order = order.take(targets, count - len(kept))
            is_excluded = is_among(ids, self.excluded)
            kept = np.concatenate([kept, ids[~is_excluded]], dtype=np.int64)
            passed = np.concatenate([passed, ids[is_excluded]], dtype=np.int64)
        excluded = np.delete(self.excluded, self.excluded.searchsorted(passed)) if len(passed) else self.excluded
        return kept, passed, FirstVisits(order, excluded)


def is_among(ids: Array, ascending: Array) -> Array:
    if not len(ascending):
        return np.zeros(len(ids), bool)
    places = ascending.searchsorted(ids).clip(max=len(ascending) - 1)
    return np.asarray(ascending[places] == ids)


def merged(ascending: Array, others: Array) -> Array:
    if not len(others):
        return ascending
    others = np.sort(others)
    return np.insert(ascending, ascending.searchsorted(others), others)
