"""The current permutation of each tiny cluster, kept from one block to the next.

One place of a tiny permutation costs as much as all of it. While a ramp adds a cluster at every step, a block is one
step and meets most clusters once, so it would pay that for nearly every slot. The result never depends on what is kept.
"""

import numpy as np

from curriculum_sampler.stream.shuffle.permutation import SORTED_UP_TO, permute, tiny_tables
from curriculum_sampler.support.files import Array


class Tables:
    def __init__(self) -> None:
        self._allocate(0)

    def _allocate(self, count: int) -> None:
        """A row per cluster. It holds for the key and the size beside it, and no cluster has the size 0."""
        self._sizes, self._keys, self._rows = (
            np.zeros(count, np.int64),
            np.zeros(count, np.uint64),
            np.empty((count, SORTED_UP_TO), np.uint8),
        )

    def permute(self, clusters: Array, places: Array, sizes: Array, keys: Array) -> Array:
        """As `permute`, given the cluster of each place. Those ascend, and so do the passes within one."""
        if clusters[-1] >= len(self._sizes):
            self._allocate(2 * int(clusters[-1]) + 1)
        is_kept = (self._keys.take(clusters) == keys) & (self._sizes.take(clusters) == sizes)
        result: Array = self._rows[clusters, places * is_kept].astype(np.int64)
        if len(large := np.flatnonzero(sizes > SORTED_UP_TO)):
            result[large] = permute(places[large], sizes[large], keys[large])
        if len(missing := np.flatnonzero(~is_kept & (sizes <= SORTED_UP_TO))):
            tables, rows = tiny_tables(sizes[missing], keys[missing])
            result[missing], owners = tables[rows, places[missing]], clusters[missing]
            is_newest = np.append(owners[1:] != owners[:-1], True)
            newest, owners = missing[is_newest], owners[is_newest]
            self._sizes[owners] = 0  # first, so that an interrupt leaves no row under another key
            self._rows[owners, : tables.shape[1]], self._keys[owners] = tables[rows[is_newest]], keys[newest]
            self._sizes[owners] = sizes[newest]
        return result
