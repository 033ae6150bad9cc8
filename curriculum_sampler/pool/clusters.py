"""Clusters: groups of samples that every set of thresholds so far has admitted or refused together.

All ids stand in one array, the ordering, and each cluster is a stretch of it; what was never admitted comes last.
A split happens in place, the admitted part first. A cluster that a falling schedule shuts out keeps its stretch, and
so its place in its pass. The clusters follow from `history`, the cuts that made a difference, which a state stores.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, repeat
from typing import Protocol, TypeAlias

import numpy as np

from curriculum_sampler.data.filters import Filter
from curriculum_sampler.index.high_first import HighFirst
from curriculum_sampler.support.files import Array

# One cut per filtering metric, by name; with no such metric, just the dataset's size. In a run that has or had a
# window, as many numbers follow: for each metric, how many samples from its hard end are not retired.
Cuts: TypeAlias = tuple[int, ...]

_NONE = np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Clusters:
    history: tuple[Cuts, ...]
    cuts: Cuts | None  # those in force
    edges: Array  # cluster c is ordering[edges[c]:edges[c + 1]]
    admitted: Array  # a flag per cluster
    ordering: Array | HighFirst | None  # None when ids stand in ascending order
    split: Array = field(default_factory=lambda: _NONE)  # the earlier clusters that `refine` has just cut, once per cut

    def __len__(self) -> int:
        return len(self.admitted)

    @cached_property
    def sizes(self) -> Array:
        return self.edges[1:] - self.edges[:-1]

    @cached_property
    def pool_sizes(self) -> Array:
        """Give what each cluster adds to the pool."""
        return self.sizes if self.admitted.all() else self.sizes * self.admitted

    @cached_property
    def pool_size(self) -> int:
        return int(self.pool_sizes.sum())

    @cached_property
    def flat_history(self) -> Array:
        return np.array(self.history, np.int64).ravel()

    @cached_property
    def _as_lists(self) -> tuple[list[int], list[int]]:
        return self.flat_history.tolist(), self.sizes.tolist()

    def encode(self) -> dict[str, list[int]]:
        cuts, sizes = self._as_lists
        return {"cluster_cuts": cuts.copy(), "cluster_sizes": sizes.copy()}

    def members(self, cluster: int) -> Array:
        start, end = self.edges[cluster : cluster + 2]
        return np.arange(start, end) if self.ordering is None else self.ordering[start:end]

    def pool(self) -> Array:
        admitted = np.flatnonzero(self.admitted).tolist()
        return np.concatenate([self.members(cluster) for cluster in admitted])

    def inherit(self, earlier: Array, fill: float = 0) -> Array:
        """Carry a value per cluster from before `refine` to the clusters now. A cluster with no parent gets `fill`."""
        new_count = len(self) - len(earlier) - len(self.split)
        return np.concatenate([*doubled(earlier, self.split), np.full(new_count, fill, earlier.dtype)])

    def fresh(self, before: "Clusters") -> Array:
        """The clusters that `before` did not have, in order: both halves of each split, then those that are new."""
        first_halves = self.split + np.arange(len(self.split))
        halves = np.add.outer(first_halves, (0, 1)).ravel()
        if len(self.split) > 1:  # the middle part of a cluster that was cut twice is there twice
            halves = halves[np.append(True, halves[1:] != halves[:-1])]
        new = np.arange(len(before) + len(self.split), len(self))
        return np.concatenate([halves, new])

    def padded(self, width: int, size: int) -> "Clusters":
        """Widen the cuts to `width` numbers, for a run that gains a window.

        None of its `size` samples is retired yet.
        """
        if self.cuts is None or len(self.cuts) >= width:
            return self
        padding = tuple(repeat(size, width - len(self.cuts)))
        history = tuple(cuts + padding for cuts in self.history)
        return replace(self, history=history, cuts=self.cuts + padding)


def unflattened(flat: Sequence[int], width: int) -> list[Cuts]:
    """A history, from what `encode` gave."""
    return [tuple(flat[start : start + width]) for start in range(0, len(flat), width)]


def doubled(values: Array, places: Array) -> list[Array]:
    """Parts that, joined, have the values at `places` twice. For few places this is far quicker than `np.insert`."""
    return [values[first : last + 1] for first, last in pairwise([0, *places.tolist(), len(values)])]


NO_CLUSTERS = Clusters(history=(), cuts=None, edges=np.zeros(1, np.int64), admitted=np.zeros(0, bool), ordering=None)


class Grouping(Protocol):
    def refine(self, clusters: Clusters, cuts: Cuts) -> Clusters:
        """The clusters once `cuts` are in force."""

    def rebuild(self, history: Sequence[Cuts]) -> Clusters:
        """Refine by each of `history` in turn."""

    def widen(self, clusters: Clusters, cuts: Cuts) -> Clusters:
        """Do as `refine`, for a run that jumps ahead to `cuts`. What it has jumped over may become several clusters."""

    def count(self, cuts: Cuts) -> int:
        """The size of the pool."""

    def admitted(self, clusters: Clusters, cuts: Cuts) -> Array:
        """A flag per cluster, under cuts that split none of them."""

    def places_of(self, clusters: Clusters, ids: Array) -> Array:
        """Give where these ids stand in the ordering. The first call reads all of it."""

    def check(self, ids: Array) -> None:
        """Refuse ids that no sound ordering holds."""


@dataclass(frozen=True)
class OneMetric:
    """Serves one filtering metric or none, where the index is the ordering, and a cut is an edge."""

    metric: Filter | None

    def _bounds(self, cuts: Cuts) -> tuple[int, int]:
        """The start and end of the pool in the ordering."""
        if self.metric is None or len(cuts) == 1:
            return 0, cuts[0]
        end, not_retired = cuts
        return len(self.metric.index) - not_retired, end

    def refine(self, clusters: Clusters, cuts: Cuts) -> Clusters:
        edges = clusters.edges
        split: list[int] = []
        for bound in self._bounds(cuts):
            if bound == 0:  # always an edge
                continue
            place = int(edges.searchsorted(bound))
            if place < len(edges):
                if edges[place] == bound:
                    continue
                split.append(place - 1 - len(split))  # the cluster's number before any split
            edges = np.concatenate([edges[:place], [bound], edges[place:]])
        history = clusters.history if edges is clusters.edges else (*clusters.history, cuts)
        return self._clusters(history, cuts, edges, np.array(split) if split else _NONE)

    widen = refine

    def rebuild(self, history: Sequence[Cuts]) -> Clusters:
        if not history:
            return NO_CLUSTERS
        edges = {0}
        for cuts in history:
            edges.update(self._bounds(cuts))
        return self._clusters(tuple(history), history[-1], np.array(sorted(edges), np.int64))

    def count(self, cuts: Cuts) -> int:
        start, end = self._bounds(cuts)
        return end - start

    def admitted(self, clusters: Clusters, cuts: Cuts) -> Array:
        return self._clusters((), cuts, clusters.edges).admitted

    def places_of(self, clusters: Clusters, ids: Array) -> Array:
        return ids if self.metric is None else self.metric.places_of(ids).astype(np.int64)

    def check(self, ids: Array) -> None:
        if self.metric is not None:  # a large index was checked only in spots
            self.metric.index.check_range(ids)

    def _clusters(self, history: tuple[Cuts, ...], cuts: Cuts, edges: Array, split: Array = _NONE) -> Clusters:
        start, end = self._bounds(cuts)
        admitted = edges[1:] <= end
        if start:
            admitted &= edges[:-1] >= start
        ordering = None if self.metric is None else self.metric.easy_first
        return Clusters(history, cuts, edges, admitted, ordering, split)
