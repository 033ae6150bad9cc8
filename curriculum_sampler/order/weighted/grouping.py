"""Clusters of copies, so that the "once" order deals a weighted pass as it would any other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.order.weighted.ruler import Stretches
from curriculum_sampler.order.weighted.visits import Copies, Visits
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters, Cuts, Grouping
from curriculum_sampler.support.files import Array


class _Ordering(NamedTuple):
    copies: Copies
    of_samples: Clusters

    def take(self, numbers: Array) -> Array:
        return self.copies.take(numbers)


@dataclass(frozen=True)
class CopyGrouping:
    """Offers what that order asks of a `Grouping`. A cluster may be empty."""

    of_samples: Grouping
    visits: Visits

    def rebuild(self, history: Sequence[Cuts]) -> Clusters:
        return self._of_copies(self.of_samples.rebuild(history))

    def widen(self, clusters: Clusters, cuts: Cuts) -> Clusters:
        return self._of_copies(self.of_samples.widen(_of_samples(clusters), cuts))

    def count(self, cuts: Cuts) -> int:
        return self.widen(NO_CLUSTERS, cuts).pool_size

    def check(self, ids: Array) -> None:
        """Nothing to do: the indexes were checked whole before the copies were numbered."""

    def copies_of(self, clusters: Clusters, ids: Array) -> Stretches:
        own = _of_samples(clusters)
        return self.visits.along(own.ordering).numbers_of(self.of_samples.places_of(own, ids))

    def _of_copies(self, clusters: Clusters) -> Clusters:
        if not len(clusters):
            return NO_CLUSTERS
        copies = self.visits.along(clusters.ordering)
        edges = copies.ruler.marks_before(clusters.edges) if self.visits.is_listed else np.array([0, self.visits.size])
        return replace(clusters, edges=edges, ordering=cast(Any, _Ordering(copies, clusters)))


def _of_samples(clusters: Clusters) -> Clusters:
    return cast(_Ordering, clusters.ordering).of_samples if len(clusters) else clusters
