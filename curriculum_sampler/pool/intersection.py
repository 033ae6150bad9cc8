"""Clusters under several filtering metrics, where a sample must be within every cut. Ids ascend in each cluster.

`_split` defines the result, at the cost of a scan of the dataset per change. When every schedule is fixed and none
falls, the cuts of the whole run are known, so the same layout is built once, for all of them, and cached.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from curriculum_sampler.index.binidx import SMALL, smallest_dtype
from curriculum_sampler.index.reader import Index
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters, Cuts
from curriculum_sampler.support.cache import Cache
from curriculum_sampler.support.files import Array, digest, pieces


def is_rising(course: Sequence[Cuts]) -> bool:
    return all(early <= late for pair in pairwise(course) for early, late in zip(*pair, strict=True))


def within_cuts(orders: Sequence[Array], cuts: Sequence[int]) -> Array:
    """A flag per sample: whether it stands before the cut in every order."""
    within = np.ones(len(orders[0]), bool)
    for order, cut in zip(orders, cuts, strict=True):
        for _, ids in pieces(order[cut:]):
            within[ids] = False
    return within


class _Staged:
    """The layout for rising cuts: samples sorted by the first stage that admits them."""

    def __init__(self, course: Sequence[Cuts], layout: Array, counts: Array) -> None:
        self._layout = layout
        admits_some = counts[:-1] > 0
        self._history = tuple(cuts for cuts, grows in zip(course, admits_some, strict=True) if grows)
        self._edges = np.append(0, np.cumsum(counts[:-1][admits_some]))
        self._count_at: dict[Cuts, int] = dict(zip(course, np.cumsum(admits_some).tolist(), strict=True))

    def at(self, cuts: Cuts) -> Clusters | None:
        count = self._count_at.get(cuts)
        if count is None:
            return None
        return Clusters(self._history[:count], cuts, self._edges[: count + 1], np.ones(count, bool), self._layout)


@dataclass(frozen=True)
class Intersection:
    indexes: list[Index]
    course: list[Cuts]  # the run's cuts in order, if they are known and rising; else empty
    cache: Cache

    @cached_property
    def _planned(self) -> _Staged:
        # Named by all of the content: a fingerprint's spot check could let two indexes share a file.
        name = digest("stages", self.course, *(index.ids for index in self.indexes))
        return _Staged(self.course, *self.cache.fetch(name, lambda: self._sort_by_stage(self.course)))

    def _on_course(self, cuts: Cuts) -> Clusters | None:
        return self._planned.at(cuts) if self.course else None

    def refine(self, clusters: Clusters, cuts: Cuts) -> Clusters:
        planned = self._on_course(cuts)
        if planned is not None and planned.history in (clusters.history, (*clusters.history, cuts)):
            return planned
        return self._split(clusters, cuts)

    def rebuild(self, history: Sequence[Cuts]) -> Clusters:
        if not history:
            return NO_CLUSTERS
        planned = self._on_course(history[-1])
        if planned is not None and planned.history == tuple(history):
            return planned
        rising = 1
        while rising < len(history) and is_rising(history[rising - 1 : rising + 1]):
            rising += 1
        start = history[:rising]
        clusters = _Staged(start, *self._sort_by_stage(start)).at(start[-1]) or NO_CLUSTERS
        for cuts in history[rising:]:
            clusters = self._split(clusters, cuts)
        return clusters

    def restart(self, cuts: Cuts) -> Clusters:
        return self._on_course(cuts) or self.refine(NO_CLUSTERS, cuts)

    def check(self, ids: Array) -> None:
        """Nothing to do: the indexes were checked whole before the layout was built."""

    @cached_property
    def _orders(self) -> list[Array]:
        for index in self.indexes:
            if len(index) > SMALL:
                index.check_all_ids()
        return [index.ids for index in self.indexes]

    def _sort_by_stage(self, course: Sequence[Cuts]) -> list[Array]:
        """The layout, and how many samples each stage admits; the last count is of those never admitted."""
        size, never = len(self.indexes[0]), len(course)
        stages = np.zeros(size, np.min_scalar_type(never))
        own_stages = np.empty_like(stages)
        for order, cuts in zip(self._orders, zip(*course, strict=True), strict=True):
            for stage, (start, end) in enumerate(pairwise((0, *cuts, size))):
                for _, ids in pieces(order[start:end]):
                    own_stages[ids] = stage
            np.maximum(stages, own_stages, out=stages)
        piece_counts = [np.bincount(piece, minlength=never + 1) for _, piece in pieces(stages)]
        counts: Array = np.array(piece_counts).sum(axis=0)
        layout = np.empty(size, smallest_dtype(0, size - 1))
        filled = np.cumsum(counts) - counts
        for (start, piece), here in zip(pieces(stages), piece_counts, strict=True):
            places = np.repeat(filled - (np.cumsum(here) - here), here) + np.arange(len(piece))
            layout[places] = np.argsort(piece, kind="stable") + start
            filled += here
        return [layout, counts]

    def _split(self, clusters: Clusters, cuts: Cuts) -> Clusters:
        size = len(self.indexes[0])
        layout = np.arange(size, dtype=smallest_dtype(0, size - 1)) if clusters.layout is None else clusters.layout
        inside = within_cuts(self._orders, cuts)[layout]
        new_layout, edges, admitted = layout, [0], []
        frontier = int(clusters.edges[-1])
        for start, end in pairwise([*clusters.edges.tolist(), size]):
            flags = inside[start:end]
            count = int(np.count_nonzero(flags))
            if 0 < count < end - start:
                new_layout = layout.copy() if new_layout is layout else new_layout
                new_layout[start:end] = np.concatenate([layout[start:end][flags], layout[start:end][~flags]])
            if count:
                edges.append(start + count)
                admitted.append(True)
            if count < end - start and start < frontier:
                edges.append(end)
                admitted.append(False)
        history = clusters.history if len(admitted) == len(clusters) else (*clusters.history, cuts)
        return Clusters(history, cuts, np.array(edges, np.int64), np.array(admitted, bool), new_layout)
