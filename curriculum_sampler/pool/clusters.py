"""Clusters: groups of samples that every set of thresholds so far has admitted or refused together.

All ids stand in one array, the layout, and each cluster is a stretch of it; what was never admitted comes last.
A split happens in place, the admitted part first. A cluster that a falling schedule shuts out keeps its stretch, and
so its place in its pass. The clusters follow from `history`, the cuts that made a difference, which a state stores.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Protocol, TypeAlias

import numpy as np

from curriculum_sampler.index.reader import Index
from curriculum_sampler.support.files import Array

# One cut per filtering metric, by name; with no such metric, just the dataset's size.
Cuts: TypeAlias = tuple[int, ...]

_NONE = np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Clusters:
    history: tuple[Cuts, ...]
    cuts: Cuts | None  # those in force
    edges: Array  # cluster c is layout[edges[c]:edges[c + 1]]
    admitted: Array  # a flag per cluster
    layout: Array | None  # None when ids stand in ascending order
    split: Array = field(default_factory=lambda: _NONE)  # the earlier clusters that `refine` has just cut in two

    def __len__(self) -> int:
        return len(self.admitted)

    @cached_property
    def sizes(self) -> Array:
        return self.edges[1:] - self.edges[:-1]

    @cached_property
    def pool_sizes(self) -> Array:
        """What each cluster adds to the pool."""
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
        return np.arange(start, end) if self.layout is None else self.layout[start:end]

    def inherit(self, earlier: Array, fill: float = 0) -> Array:
        """From a value per cluster before `refine` to one per cluster now. Those that had no cluster get `fill`."""
        new = np.full(len(self) - len(earlier) - len(self.split), fill, earlier.dtype)
        return np.concatenate([*doubled(earlier, self.split), new])

    def fresh(self, before: "Clusters") -> Array:
        """The clusters that `before` did not have, in order: both halves of each split, then those that are new."""
        first_halves = self.split + np.arange(len(self.split))
        return np.concatenate(
            [np.add.outer(first_halves, (0, 1)).ravel(), np.arange(len(before) + len(self.split), len(self))]
        )


def doubled(values: Array, places: Array) -> list[Array]:
    """Parts that, joined, have the values at `places` twice. For few places this is far quicker than `np.insert`."""
    return [values[first : last + 1] for first, last in pairwise([0, *places.tolist(), len(values)])]


NO_CLUSTERS = Clusters((), None, np.zeros(1, np.int64), np.zeros(0, bool), None)


class Grouping(Protocol):
    def refine(self, clusters: Clusters, cuts: Cuts) -> Clusters:
        """The clusters once `cuts` are in force."""

    def rebuild(self, history: Sequence[Cuts]) -> Clusters:
        """What refining by each of `history` in turn gives."""

    def restart(self, cuts: Cuts) -> Clusters:
        """Clusters for a run that joins the schedule at `cuts`."""

    def check(self, ids: Array) -> None:
        """Refuse ids that no sound layout holds."""


@dataclass(frozen=True)
class OneMetric:
    """With one filtering metric or none, the index is the layout, and a cut is an edge."""

    index: Index | None

    def refine(self, clusters: Clusters, cuts: Cuts) -> Clusters:
        history, edges, split = clusters.history, clusters.edges, _NONE
        place = int(np.searchsorted(edges, cuts[0]))
        if place == len(edges) or edges[place] != cuts[0]:
            split = np.array([place - 1]) if place < len(edges) else _NONE
            history += (cuts,)
            edges = np.concatenate([edges[:place], cuts, edges[place:]])
        return self._clusters(history, cuts, edges, split)

    def rebuild(self, history: Sequence[Cuts]) -> Clusters:
        if not history:
            return NO_CLUSTERS
        return self._clusters(
            tuple(history), history[-1], np.array(sorted({0, *(cut for (cut,) in history)}), np.int64)
        )

    def restart(self, cuts: Cuts) -> Clusters:
        return self.refine(NO_CLUSTERS, cuts)

    def check(self, ids: Array) -> None:
        if self.index is not None:  # a large index was checked only in spots
            self.index.check_range(ids)

    def _clusters(self, history: tuple[Cuts, ...], cuts: Cuts, edges: Array, split: Array = _NONE) -> Clusters:
        return Clusters(
            history, cuts, edges, edges[1:] <= cuts[0], None if self.index is None else self.index.ids, split
        )
