"""From the cluster that each slot has picked to the slot's id. Frozen as part of format 1.

A cluster's n-th sample stands at place `permute(n % size)` of its stretch, under the key `derive(its key, n // size)`.
For a slot, n counts the cluster's earlier draws and its earlier slots among the picks. A stable sort by cluster lines
those slots up, so that the second count is a distance in the queue.
"""

import numpy as np

from curriculum_sampler.pool.clusters import Clusters
from curriculum_sampler.stream.shuffle.permutation import SORTED_UP_TO, derive, permute
from curriculum_sampler.stream.shuffle.tables import Tables
from curriculum_sampler.support.files import Array


def read_picks(
    clusters: Clusters,
    keys: Array,
    draws: Array,
    picks: Array,
    count: int,
    slots: Array | None,
    tables: Tables,
    counts_passes: bool = True,
) -> Array:
    """The ids in `slots` of each take of `count` picks. Without `counts_passes`, every pass is like the first."""
    if len(clusters) == 1 and int(draws[0]) % clusters.pool_size + len(picks) <= clusters.pool_size:
        return _read_one_pass(clusters, keys, int(draws[0]), len(picks), count, slots, counts_passes)
    # On narrow integers NumPy's stable sort is a radix sort.
    queue = np.argsort(picks.astype(np.min_scalar_type(len(clusters))), kind="stable")
    taken = np.bincount(picks, minlength=len(clusters))
    first_turns = np.cumsum(taken) - taken
    if slots is None:
        turns = np.arange(len(queue))
    else:  # other ranks' slots hold their turns in the queue, but are neither permuted nor read
        is_own = np.zeros((len(picks) // count, count), bool)
        is_own[:, slots] = True
        turns = np.flatnonzero(is_own.ravel().take(queue))
        queue = queue[turns]
        taken = np.bincount(picks.take(queue), minlength=len(clusters))
    # The queue has a run of slots for each cluster that was picked. Most runs stay within their cluster's pass.
    picked = np.flatnonzero(taken > 0)
    runs, own_sizes, own_keys = taken.take(picked), clusters.sizes.take(picked), keys.take(picked)
    passes, first_places = np.divmod(draws.take(picked), own_sizes)
    places, sizes = turns + (first_places - first_turns.take(picked)).repeat(runs), own_sizes.repeat(runs)
    keys = derive(own_keys, passes * counts_passes).repeat(runs)
    if (places >= sizes).any():
        further, places = np.divmod(places, sizes)
        keys = derive(own_keys.repeat(runs), (passes.repeat(runs) + further) * counts_passes)
    # Kept tables pay where tiny clusters outnumber the slots, and no split has just renumbered them.
    if len(places) < len(clusters) and not len(clusters.split) and own_sizes.min() <= SORTED_UP_TO:
        ids = tables.permute(picked.repeat(runs), places, sizes, keys)
    else:
        ids = permute(places, sizes, keys)
    ids += clusters.edges.take(picked).repeat(runs)
    if clusters.lineup is not None:
        ids = clusters.lineup.take(ids)
    if slots is not None:
        return ids[np.argsort(queue)]
    in_slot_order = np.empty_like(ids)
    in_slot_order[queue] = ids
    return in_slot_order


def _read_one_pass(
    clusters: Clusters, keys: Array, drawn: int, length: int, count: int, slots: Array | None, counts_passes: bool
) -> Array:
    """The same where all picks are of the one cluster and stay within its pass, as in a plain shuffle."""
    passes, first = divmod(drawn, clusters.pool_size)
    places = np.arange(first, first + length, 1 if slots is None else count)
    places = places if slots is None else np.add.outer(places, slots).ravel()
    ids = permute(places, clusters.sizes, derive(keys, np.array([passes * counts_passes])))
    return ids if clusters.lineup is None else clusters.lineup.take(ids)
