"""Clusters under several filtering metrics, where a sample must be within every cut. Ids ascend in each cluster.

`_split` defines the result, at the cost of a scan of the dataset per change. When every schedule is fixed and none
falls, the cuts of the whole run are known, so the same ordering is built once, for all of them, and cached.

A split puts the admitted part first. So after any history, the ordering is the samples sorted by their decisions, the
earliest decision first, and a cluster is a run of equal decisions. That is how a load rebuilds it, 16 decisions at a
time.

A metric's ranking is its ids from easy to hard. A window is one more cut, of that ranking read from its hard end.
"""

import bisect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.data.filters import Filter
from curriculum_sampler.index.binidx import SMALL, smallest_dtype
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters, Cuts, doubled
from curriculum_sampler.support.cache import Cache
from curriculum_sampler.support.files import Array, digest, pieces

_DECISIONS_PER_SORT = 16  # NumPy sorts integers of this many bits by radix


def is_rising(sequence: Sequence[Cuts]) -> bool:
    """Tell whether no cut ever falls from one entry to the next."""
    return all(all(map(operator.le, early, late)) for early, late in pairwise(sequence))


def within_cuts(rankings: Sequence[Array], cuts: Sequence[int]) -> Array:
    """A flag per sample: whether it stands before the cut in every ranking."""
    within = np.ones(len(rankings[0]), bool)
    for ranking, cut in zip(rankings, cuts, strict=True):
        for _, ids in pieces(ranking[cut:]):
            within[ids.astype(np.intp)] = False  # NumPy is several times slower on other indices
    return within


def _all_ids(size: int) -> Array:
    return np.arange(size, dtype=smallest_dtype(0, size - 1))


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


def _admitted_first(ordering: Array, is_inside: Array, starts: Array, ends: Array) -> list[int]:
    """Moves the flagged ids to the front of each of these stretches, in place. Returns where the others begin."""
    middles = []
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        ids = ordering[start:end]
        flags = is_inside[start:end]
        kept = ids[flags]
        refused = ids[~flags]
        ids[: len(kept)] = kept
        ids[len(kept) :] = refused
        middles.append(start + len(kept))
    return middles


def _sorted_by(keys: Array, kinds: int) -> list[Array]:
    """A stable argsort of keys below `kinds`, and the count of each key. It needs little memory beside its result."""
    piece_counts = [np.bincount(piece, minlength=kinds) for _, piece in pieces(keys)]
    counts: Array = np.array(piece_counts).sum(axis=0)
    by_key = np.empty(len(keys), smallest_dtype(0, len(keys) - 1))
    next_places = np.cumsum(counts) - counts  # where the next of each key goes
    for (start, piece), in_piece in zip(pieces(keys), piece_counts, strict=True):
        starts_in_piece = np.cumsum(in_piece) - in_piece
        places = np.repeat(next_places - starts_in_piece, in_piece) + np.arange(len(piece))
        by_key[places] = np.argsort(piece, kind="stable") + start
        next_places += in_piece
    return [by_key, counts]


def _refusals(cuts: Sequence[int], place: int) -> int:
    """A bit for each cut, set if it refuses this place in a ranking. The first cut has the highest bit."""
    return sum(1 << bit for bit, cut in enumerate(reversed(cuts)) if place >= cut)


class _SortKey(NamedTuple):
    """The decisions of some cuts of a history, as one number per sample."""

    make: Callable[[], Array]  # called at each use, so that only one key is in memory
    never_admitted: int  # the highest value, that of a sample which all of these cuts refuse


class _Staged:
    """The ordering for rising cuts: samples sorted by the first stage that admits them."""

    def __init__(self, sequence: Sequence[Cuts], ordering: Array, counts: Array) -> None:
        self._ordering = ordering
        newly_admitted = counts[:-1]  # the last count is of those that no stage admits
        adds_cluster = newly_admitted > 0
        self._history = tuple(cuts for cuts, adds in zip(sequence, adds_cluster, strict=True) if adds)
        self._edges = np.append(0, np.cumsum(newly_admitted[adds_cluster]))
        cluster_counts = np.cumsum(adds_cluster).tolist()
        self._count_at: dict[Cuts, int] = dict(zip(sequence, cluster_counts, strict=True))

    def at(self, cuts: Cuts) -> Clusters | None:
        count = self._count_at.get(cuts)
        if count is None:
            return None
        return Clusters(self._history[:count], cuts, self._edges[: count + 1], np.ones(count, bool), self._ordering)


@dataclass(frozen=True, eq=False)
class Intersection:
    filters: list[Filter]
    sequence: list[Cuts]  # the run's cuts in order, if they are known and rising; else empty
    cache: Cache
    excluded: Array | None = None  # flags for the samples that no cuts admit; only under rising cuts

    @cached_property
    def _planned(self) -> _Staged:
        if self.excluded is not None:
            return _Staged(self.sequence, *self._sort_by_stage(self.sequence))
        # Named by all of the content: a fingerprint's spot check could let two indexes share a file.
        content: list[object] = [metric.index.ids for metric in self.filters]
        for number, metric in enumerate(self.filters):
            if metric.is_high_first:
                content += [number, metric.index.offsets]
        name = digest("stages", self.sequence, *content)
        return _Staged(self.sequence, *self.cache.fetch(name, lambda: self._sort_by_stage(self.sequence)))

    def _on_sequence(self, cuts: Cuts) -> Clusters | None:
        return self._planned.at(cuts) if self.sequence else None

    def refine(self, clusters: Clusters, cuts: Cuts) -> Clusters:
        planned = self._on_sequence(cuts)
        if planned is not None and planned.history in (clusters.history, (*clusters.history, cuts)):
            return planned
        return self._split(clusters, cuts)

    def rebuild(self, history: Sequence[Cuts]) -> Clusters:
        if not history:
            return NO_CLUSTERS
        planned = self._on_sequence(history[-1])
        if planned is not None and planned.history == tuple(history):
            return planned
        rising = 1  # how many of the first cuts never fall
        while rising < len(history) and is_rising(history[rising - 1 : rising + 1]):
            rising += 1
        if rising == len(history):
            staged = _Staged(history, *self._sort_by_stage(history))
            return staged.at(history[-1]) or NO_CLUSTERS
        return self._sort_by_decisions(history, rising)

    def widen(self, clusters: Clusters, cuts: Cuts) -> Clusters:
        planned = self._on_sequence(cuts)
        if planned is not None and planned.history[: len(clusters.history)] == clusters.history:
            return planned
        return self._split(clusters, cuts)

    def count(self, cuts: Cuts) -> int:
        planned = self._on_sequence(cuts)
        if planned is None:
            return int(np.count_nonzero(self._within(cuts)))
        return int(planned.edges[-1])

    def admitted(self, clusters: Clusters, cuts: Cuts) -> Array:
        if clusters.ordering is None:
            return clusters.admitted
        first_members = clusters.ordering.take(clusters.edges[:-1])
        return np.asarray(self._within(cuts)[first_members])

    def places_of(self, clusters: Clusters, ids: Array) -> Array:
        if clusters.ordering is None:
            return ids
        if self._inverted.get("ordering") is not clusters.ordering:
            places = _all_ids(self._size)
            places[clusters.ordering[:]] = _all_ids(self._size)
            self._inverted.update(ordering=clusters.ordering, places=places)
        return np.asarray(self._inverted["places"][ids], np.int64)

    @cached_property
    def _inverted(self) -> dict[str, Any]:
        """The last ordering that was asked about, and each sample's place in it."""
        return {}

    def check(self, ids: Array) -> None:
        """Nothing to do: the indexes were checked whole before the ordering was built."""

    @cached_property
    def _easy_first(self) -> list[Array]:
        for metric in self.filters:
            if len(metric.index) > SMALL:
                metric.index.check_all_ids()
        return [metric.easy_first[:] for metric in self.filters]

    @property
    def _size(self) -> int:
        return len(self.filters[0].index)

    def _rankings(self, cuts: Cuts) -> list[Array]:
        """The ranking that each of these cuts applies to."""
        hard_first = [ranking[::-1] for ranking in self._easy_first]
        return (self._easy_first + hard_first)[: len(cuts)]

    def _within(self, cuts: Cuts) -> Array:
        within = within_cuts(self._rankings(cuts), cuts)
        return within if self.excluded is None else within & ~self.excluded

    def _label(self, sequence: Sequence[Cuts], label: Callable[..., int], combine: np.ufunc, highest: int) -> Array:
        """Give each sample `label(a ranking's cuts, the sample's place in it)`, combined over the rankings."""
        labels = np.zeros(self._size, np.min_scalar_type(highest))
        ranking_labels = np.empty_like(labels)
        cuts_by_ranking = zip(*sequence, strict=True)
        for ranking, cuts in zip(self._rankings(sequence[0]), cuts_by_ranking, strict=True):
            # Between two cuts, all places have one label.
            for start, end in pairwise(sorted({0, *cuts, self._size})):
                for _, ids in pieces(ranking[start:end]):
                    ranking_labels[ids.astype(np.intp)] = label(cuts, start)
            combine(labels, ranking_labels, out=labels)
        return labels

    def _stages(self, sequence: Sequence[Cuts]) -> Array:
        """Give the first stage of rising cuts that admits each sample, or `len(sequence)` for none."""
        stages = self._label(sequence, bisect.bisect_right, np.maximum, len(sequence))
        if self.excluded is not None:
            stages[self.excluded] = len(sequence)
        return stages

    def _sort_by_stage(self, sequence: Sequence[Cuts]) -> list[Array]:
        """The ordering, and how many samples each stage admits; the last count is of those never admitted."""
        return _sorted_by(self._stages(sequence), len(sequence) + 1)

    def _sort_keys(self, history: Sequence[Cuts], rising: int) -> list[_SortKey]:
        """The earliest decisions first. One key serves for all of the first `rising` cuts."""
        keys = [_SortKey(partial(self._stages, history[:rising]), never_admitted=rising)]
        for first in range(rising, len(history), _DECISIONS_PER_SORT):
            group = history[first : first + _DECISIONS_PER_SORT]
            all_refuse = 2 ** len(group) - 1
            make = partial(self._label, group, _refusals, np.bitwise_or, all_refuse)
            keys.append(_SortKey(make, never_admitted=all_refuse))
        return keys

    def _sort_by_decisions(self, history: Sequence[Cuts], rising: int) -> Clusters:
        keys = self._sort_keys(history, rising)
        ordering = _all_ids(self._size)
        for key in reversed(keys):  # the sorts are stable, so the last one counts most
            by_key, _ = _sorted_by(_gather(key.make(), ordering), key.never_admitted + 1)
            ordering = _gather(ordering, by_key)
            del by_key  # as large as the ordering

        ends_cluster = np.zeros(self._size, bool)
        for key in keys:
            decisions = _gather(key.make(), ordering)
            ends_cluster[:-1] |= decisions[1:] != decisions[:-1]
            if decisions[-1] != key.never_admitted:  # the last run is a cluster only if some cuts admitted it
                ends_cluster[-1] = True
        edges = np.append(0, np.flatnonzero(ends_cluster) + 1)
        first_members = ordering[edges[:-1]]
        admitted = self._within(history[-1])[first_members]
        return Clusters(tuple(history), history[-1], edges, admitted, ordering)

    def _ordering_to_split(self, clusters: Clusters) -> Array:
        """Give the ordering with ascending ids in the rest, which is what was never admitted."""
        if clusters.ordering is None:
            return _all_ids(self._size)
        ordering = clusters.ordering[:]
        rest_start = clusters.edges[-1]
        rest = ordering[rest_start:]
        if (rest[1:] < rest[:-1]).any():  # it was sorted for a sequence that the run now leaves
            return np.concatenate([ordering[:rest_start], np.sort(rest)])
        return ordering

    def _split(self, clusters: Clusters, cuts: Cuts) -> Clusters:
        ordering = self._ordering_to_split(clusters)
        is_inside = _gather(self._within(cuts), ordering)
        # The rest is split like any cluster. What stays refused of it is taken off again below.
        has_rest = clusters.edges[-1] < self._size
        edges = np.append(clusters.edges, self._size) if has_rest else clusters.edges
        mixed = _mixed_stretches(is_inside, edges)
        if len(mixed):
            ordering = ordering.copy()  # earlier positions still read the old one
        middles = _admitted_first(ordering, is_inside, edges[mixed], edges[mixed + 1])

        admitted = np.concatenate(doubled(is_inside.take(edges[:-1]), mixed))
        edges = np.concatenate(doubled(edges, mixed))
        first_halves = mixed + np.arange(len(mixed))
        second_halves = first_halves + 1
        admitted[first_halves] = True
        admitted[second_halves] = False
        edges[second_halves] = middles
        if has_rest and not admitted[-1]:
            edges = edges[:-1]
            admitted = admitted[:-1]

        history = clusters.history if len(admitted) == len(clusters) else (*clusters.history, cuts)
        return Clusters(history, cuts, edges, admitted, ordering, split=mixed[mixed < len(clusters)])
