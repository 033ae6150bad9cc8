"""Clusters under several filtering metrics, where a sample must be within every cut. Ids ascend in each cluster.

`_split` defines the result, at the cost of a scan of the dataset per change. When every schedule is fixed and none
falls, the cuts of the whole run are known, so the same lineup is built once, for all of them, and cached.

A split puts the admitted part first. So after any history, the lineup is the samples sorted by their verdicts, the
earliest verdict first, and a cluster is a run of equal verdicts. That is how a load rebuilds it, 16 verdicts at a time.

A window is one more cut, of the metric's order read from its hard end.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from curriculum_sampler.index.binidx import SMALL, smallest_dtype
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters, Cuts, doubled
from curriculum_sampler.pool.filters import Filter
from curriculum_sampler.support.cache import Cache
from curriculum_sampler.support.files import Array, digest, pieces

_VERDICTS_PER_SORT = 16  # NumPy sorts integers of this many bits by radix


def is_rising(course: Sequence[Cuts]) -> bool:
    return all(early <= late for pair in pairwise(course) for early, late in zip(*pair, strict=True))


def within_cuts(orders: Sequence[Array], cuts: Sequence[int]) -> Array:
    """A flag per sample: whether it stands before the cut in every order."""
    within = np.ones(len(orders[0]), bool)
    for order, cut in zip(orders, cuts, strict=True):
        for _, ids in pieces(order[cut:]):
            within[ids.astype(np.intp)] = False  # NumPy is several times slower on other indices
    return within


def _gather(values: Array, ids: Array) -> Array:
    """`values[ids]` by `take`, which is quicker, and in pieces, since it widens the ids."""
    gathered = np.empty(len(ids), values.dtype)
    for start, piece in pieces(ids):
        values.take(piece, out=gathered[start : start + len(piece)], mode="clip")  # "raise" would work on a copy
    return gathered


def _mixed_stretches(flags: Array, edges: Array) -> Array:
    """The stretches whose flags are not all alike: those with a change between two neighbours."""
    changes = np.append(False, flags[1:] != flags[:-1])
    changes[edges[:-1]] = False
    if np.count_nonzero(changes) > len(edges):  # then a look per stretch is cheaper than a search per change
        return np.flatnonzero(np.logical_or.reduceat(changes, edges[:-1]))
    return np.unique(np.searchsorted(edges, np.flatnonzero(changes)) - 1)


def _sorted_by(keys: Array, kinds: int) -> list[Array]:
    """The stable order of small keys, and the count of each: a counting sort, with little memory beside its result."""
    piece_counts = [np.bincount(piece, minlength=kinds) for _, piece in pieces(keys)]
    counts: Array = np.array(piece_counts).sum(axis=0)
    order = np.empty(len(keys), smallest_dtype(0, len(keys) - 1))
    filled = np.cumsum(counts) - counts
    for (start, piece), here in zip(pieces(keys), piece_counts, strict=True):
        places = np.repeat(filled - (np.cumsum(here) - here), here) + np.arange(len(piece))
        order[places] = np.argsort(piece, kind="stable") + start
        filled += here
    return [order, counts]


def _refusals(cuts: Sequence[int], place: int) -> int:
    """A bit per cut that refuses this place in an order, the first cut's highest."""
    return sum((place >= cut) << bit for bit, cut in enumerate(reversed(cuts)))


class _Staged:
    """The lineup for rising cuts: samples sorted by the first stage that admits them."""

    def __init__(self, course: Sequence[Cuts], lineup: Array, counts: Array) -> None:
        self._lineup = lineup
        admits_some = counts[:-1] > 0
        self._history = tuple(cuts for cuts, grows in zip(course, admits_some, strict=True) if grows)
        self._edges = np.append(0, np.cumsum(counts[:-1][admits_some]))
        self._count_at: dict[Cuts, int] = dict(zip(course, np.cumsum(admits_some).tolist(), strict=True))

    def at(self, cuts: Cuts) -> Clusters | None:
        count = self._count_at.get(cuts)
        if count is None:
            return None
        return Clusters(self._history[:count], cuts, self._edges[: count + 1], np.ones(count, bool), self._lineup)


@dataclass(frozen=True, eq=False)
class Intersection:
    filters: list[Filter]
    course: list[Cuts]  # the run's cuts in order, if they are known and rising; else empty
    cache: Cache
    excluded: Array | None = None  # flags for the samples that no cuts admit; only under rising cuts

    @cached_property
    def _planned(self) -> _Staged:
        if self.excluded is not None:
            return _Staged(self.course, *self._sort_by_stage(self.course))
        # Named by all of the content: a fingerprint's spot check could let two indexes share a file.
        turned = [
            part for at, each in enumerate(self.filters) if each.is_high_first for part in (at, each.index.offsets)
        ]
        name = digest("stages", self.course, *(each.index.ids for each in self.filters), *turned)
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
        if rising == len(history):
            return _Staged(history, *self._sort_by_stage(history)).at(history[-1]) or NO_CLUSTERS
        return self._sort_by_verdicts(history, rising)

    def widen(self, clusters: Clusters, cuts: Cuts) -> Clusters:
        planned = self._on_course(cuts)
        if planned is not None and planned.history[: len(clusters.history)] == clusters.history:
            return planned
        return self._split(clusters, cuts)

    def count(self, cuts: Cuts) -> int:
        planned = self._on_course(cuts)
        return int(np.count_nonzero(self._within(cuts)) if planned is None else planned.edges[-1])

    def admitted(self, clusters: Clusters, cuts: Cuts) -> Array:
        if clusters.lineup is None:
            return clusters.admitted
        first_members = clusters.lineup.take(clusters.edges[:-1])
        return np.asarray(self._within(cuts)[first_members])

    def check(self, ids: Array) -> None:
        """Nothing to do: the indexes were checked whole before the lineup was built."""

    @cached_property
    def _easy_first(self) -> list[Array]:
        for each in self.filters:
            if len(each.index) > SMALL:
                each.index.check_all_ids()
        return [each.easy_first[:] for each in self.filters]

    def _orders(self, cuts: Cuts) -> list[Array]:
        return [*self._easy_first, *(order[::-1] for order in self._easy_first)][: len(cuts)]

    def _within(self, cuts: Cuts) -> Array:
        within = within_cuts(self._orders(cuts), cuts)
        return within if self.excluded is None else within & ~self.excluded

    def _label(self, course: Sequence[Cuts], label: Callable[..., int], combine: np.ufunc, highest: int) -> Array:
        """Per sample, `label(a metric's cuts, the sample's place in its order)`, combined over the metrics."""
        size = len(self.filters[0].index)
        labels = np.zeros(size, np.min_scalar_type(highest))
        own = np.empty_like(labels)
        for order, cuts in zip(self._orders(course[0]), zip(*course, strict=True), strict=True):
            for start, end in pairwise(sorted({0, *cuts, size})):
                for _, ids in pieces(order[start:end]):
                    own[ids.astype(np.intp)] = label(cuts, start)
            combine(labels, own, out=labels)
        return labels

    def _stages(self, course: Sequence[Cuts]) -> Array:
        """Under rising cuts, the first stage that admits each sample, or `len(course)` for none."""
        stages = self._label(course, bisect.bisect_right, np.maximum, len(course))
        if self.excluded is not None:
            stages[self.excluded] = len(course)
        return stages

    def _sort_by_stage(self, course: Sequence[Cuts]) -> list[Array]:
        """The lineup, and how many samples each stage admits; the last count is of those never admitted."""
        return _sorted_by(self._stages(course), len(course) + 1)

    def _sort_by_verdicts(self, history: Sequence[Cuts], rising: int) -> Clusters:
        # Each key is made when it is needed, with its value for a sample that it never admits.
        keys: list[tuple[Callable[[], Array], int]] = [(partial(self._stages, history[:rising]), rising)]
        for first in range(rising, len(history), _VERDICTS_PER_SORT):
            group = history[first : first + _VERDICTS_PER_SORT]
            never = 2 ** len(group) - 1
            keys.append((partial(self._label, group, _refusals, np.bitwise_or, never), never))
        size = len(self.filters[0].index)
        lineup = np.arange(size, dtype=smallest_dtype(0, size - 1))
        for key, never in reversed(keys):
            lineup = _gather(lineup, _sorted_by(_gather(key(), lineup), never + 1)[0])
        ends, last_is_cluster = np.zeros(size, bool), False
        for key, never in keys:
            verdicts = _gather(key(), lineup)
            ends[:-1] |= verdicts[1:] != verdicts[:-1]
            last_is_cluster = last_is_cluster or verdicts[-1] != never
        ends[-1] = last_is_cluster
        edges = np.append(0, np.flatnonzero(ends) + 1)
        return Clusters(tuple(history), history[-1], edges, self._within(history[-1])[lineup[edges[:-1]]], lineup)

    def _split(self, clusters: Clusters, cuts: Cuts) -> Clusters:
        size, count = len(self.filters[0].index), len(clusters)
        lineup = np.arange(size, dtype=smallest_dtype(0, size - 1)) if clusters.lineup is None else clusters.lineup[:]
        rest = lineup[clusters.edges[-1] :]
        if (rest[1:] < rest[:-1]).any():  # it was laid out for a course that the run now leaves
            lineup = np.concatenate([lineup[: clusters.edges[-1]], np.sort(rest)])
        inside = _gather(self._within(cuts), lineup)
        # What was never admitted is one more stretch here. It has no edge of its own, and is no cluster, afterwards.
        has_rest = clusters.edges[-1] < size
        edges = np.append(clusters.edges, size) if has_rest else clusters.edges
        mixed = _mixed_stretches(inside, edges)
        lineup, middles = lineup.copy() if len(mixed) else lineup, []
        for start, end in zip(edges[mixed].tolist(), edges[mixed + 1].tolist(), strict=True):
            ids, flags = lineup[start:end], inside[start:end]
            kept, refused = ids[flags], ids[~flags]
            ids[: len(kept)], ids[len(kept) :] = kept, refused
            middles.append(start + len(kept))
        admitted, edges = (np.concatenate(doubled(each, mixed)) for each in (inside.take(edges[:-1]), edges))
        second_halves = mixed + np.arange(1, len(mixed) + 1)
        edges[second_halves], admitted[second_halves - 1], admitted[second_halves] = middles, True, False
        if has_rest and not admitted[-1]:
            edges, admitted = edges[:-1], admitted[:-1]
        history = clusters.history if len(admitted) == count else (*clusters.history, cuts)
        return Clusters(history, cuts, edges, admitted, lineup, mixed[mixed < count])
