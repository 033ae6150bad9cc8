"""Turns the cluster that each slot has picked into the slot's id. Frozen as part of format 1.

A cluster's n-th sample stands at place `permute(n % size)` of its stretch, under the key `derive(its key, n // size)`.
For a slot, n counts the cluster's earlier draws and its earlier slots among the picks. A stable sort by cluster lines
those slots up, so that the second count is a distance in the queue.
"""

import numpy as np

from curriculum_sampler.order.shuffle.permutation import derive, permute, permute_runs, unpermute
from curriculum_sampler.pool.clusters import Clusters
from curriculum_sampler.support.files import Array


def read_picks(clusters: Clusters, keys: Array, draws: Array, picks: Array, counts_passes: bool = True) -> Array:
    """Give the id of each pick. Without `counts_passes`, every pass is like the first."""
    if len(clusters) == 1:
        drawn = int(draws[0])
        if drawn % clusters.pool_size + len(picks) <= clusters.pool_size:
            return _read_one_pass(clusters, keys, drawn, len(picks), counts_passes)

    # On narrow integers NumPy's stable sort is a radix sort.
    queue = np.argsort(picks.astype(np.min_scalar_type(len(clusters))), kind="stable")
    taken = np.bincount(picks, minlength=len(clusters))
    first_turns = np.cumsum(taken) - taken
    ids = _read_turns(clusters, keys, draws, first_turns, taken, counts_passes)
    by_slot = np.empty_like(ids)
    by_slot[queue] = ids
    return by_slot


def are_given(clusters: Clusters, keys: Array, passes: Array | int, given: Array, places: Array) -> Array:
    """Flag the places in the ordering that their clusters' passes have given. `given` counts those of each."""
    flags = np.zeros(len(places), bool)
    inside = np.flatnonzero(places < clusters.edges[-1])
    owners = clusters.edges.searchsorted(places[inside], "right") - 1
    pass_keys = derive(keys, np.broadcast_to(passes, len(keys)))
    turns = unpermute(places[inside] - clusters.edges[owners], clusters.sizes[owners], pass_keys[owners])
    flags[inside] = turns < given[owners]
    return flags


def _read_turns(
    clusters: Clusters, keys: Array, draws: Array, first_turns: Array, taken: Array, counts_passes: bool
) -> Array:
    """Give the id at each turn of the queue. Each cluster's run begins at `first_turns`, and has `taken` of them."""
    # A value per picked cluster becomes one per turn by `repeat(runs)`.
    picked = np.flatnonzero(taken > 0)
    runs = taken.take(picked)
    cluster_sizes = clusters.sizes.take(picked)
    cluster_keys = keys.take(picked)
    passes, first_places = np.divmod(draws.take(picked), cluster_sizes)

    places = np.arange(runs.sum()) + (first_places - first_turns.take(picked)).repeat(runs)
    last_places = places.take(runs.cumsum() - 1)
    enters_next_pass = (last_places >= cluster_sizes).any()
    if not enters_next_pass:  # as nearly always
        ordering_places = permute_runs(places, cluster_sizes, _pass_keys(cluster_keys, passes, counts_passes), runs)
    else:
        sizes = cluster_sizes.repeat(runs)
        further_passes, places = np.divmod(places, sizes)
        pass_keys = _pass_keys(cluster_keys.repeat(runs), passes.repeat(runs) + further_passes, counts_passes)
        ordering_places = permute(places, sizes, pass_keys)
    ordering_places += clusters.edges.take(picked).repeat(runs)
    return _ids_at(clusters, ordering_places)


def _read_one_pass(clusters: Clusters, keys: Array, drawn: int, length: int, counts_passes: bool) -> Array:
    """`read_picks` where all `length` picks are of the one cluster and within one pass, as in a plain shuffle."""
    passes, first = divmod(drawn, clusters.pool_size)
    places = np.arange(first, first + length)
    pass_key = _pass_keys(keys, np.array([passes]), counts_passes)
    return _ids_at(clusters, permute(places, clusters.sizes, pass_key))


def _pass_keys(keys: Array, passes: Array, counts_passes: bool) -> Array:
    return derive(keys, passes if counts_passes else np.zeros_like(passes))


def _ids_at(clusters: Clusters, ordering_places: Array) -> Array:
    return ordering_places if clusters.ordering is None else clusters.ordering.take(ordering_places)
