"""The current permutation of each tiny cluster, kept from one block to the next.

One place of a tiny permutation costs as much as all of it. While a ramp adds a cluster at every step, a block is one
step and meets most clusters once, so it would pay that for nearly every slot. The result never depends on what is kept.
"""

import numpy as np

from curriculum_sampler.order.shuffle.permutation import SORTED_UP_TO, permute, tiny_tables
from curriculum_sampler.support.files import Array


class Tables:
    def __init__(self) -> None:
        self._allocate(0)

    def _allocate(self, count: int) -> None:
        """A row per cluster, valid for the key and the size beside it. The size 0 marks a row as empty."""
        # One statement, so that an interrupt cannot leave the three with different lengths.
        self._sizes, self._keys, self._rows = (
            np.zeros(count, np.int64),
            np.zeros(count, np.uint64),
            np.empty((count, SORTED_UP_TO), np.uint8),
        )

    def permute(self, clusters: Array, places: Array, sizes: Array, keys: Array) -> Array:
        """Do as `permute`, given the cluster of each place. Those ascend, and so do the passes within one."""
        if clusters[-1] >= len(self._sizes):
            self._allocate(2 * int(clusters[-1]) + 1)
        is_kept = (self._keys.take(clusters) == keys) & (self._sizes.take(clusters) == sizes)
        columns = np.where(is_kept, places, 0)  # what is read for the others is replaced below
        result: Array = self._rows[clusters, columns].astype(np.int64)
        large = np.flatnonzero(sizes > SORTED_UP_TO)
        if len(large):
            result[large] = permute(places[large], sizes[large], keys[large])
        missing = np.flatnonzero(~is_kept & (sizes <= SORTED_UP_TO))
        if len(missing):
            tables, rows = tiny_tables(sizes[missing], keys[missing])
            result[missing] = tables[rows, places[missing]]
            # A cluster may have several passes here. Only its last can be asked for again.
            owners = clusters[missing]
            is_last = np.append(owners[1:] != owners[:-1], True)
            last = missing[is_last]
            self._keep(owners[is_last], tables[rows[is_last]], sizes[last], keys[last])
        return result

    def _keep(self, clusters: Array, tables: Array, sizes: Array, keys: Array) -> None:
        self._sizes[clusters] = 0  # first, so that an interrupt leaves no row under another key
        self._rows[clusters, : tables.shape[1]] = tables
        self._keys[clusters] = keys
        self._sizes[clusters] = sizes
