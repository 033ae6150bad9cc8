"""From raw draws to clusters, each with a chance in proportion to its size. Frozen as part of format 1.

A draw's upper 63 bits are a ticket. Each admitted sample earns its cluster the same number of consecutive tickets, and
the last admitted cluster also gets the few that are left over.
"""

import numpy as np

from curriculum_sampler.pool.clusters import Clusters
from curriculum_sampler.support.files import Array

_GUIDE_BITS = 13
_TICKETS = 2**63 - 1


class Lottery:
    def __init__(self, clusters: Clusters) -> None:
        ends = np.cumsum(clusters.pool_sizes)
        self._last_tickets = ends * (_TICKETS // clusters.pool_size) - 1
        self._last_tickets[np.searchsorted(ends, clusters.pool_size) :] = _TICKETS
        self._guide: Array | None = None

    def pick(self, raw: Array) -> Array:
        tickets = (raw >> np.uint64(1)).view(np.int64)
        if len(tickets) < 2 ** (_GUIDE_BITS - 1):
            return np.searchsorted(self._last_tickets, tickets)
        # A table by the leading bits settles most tickets without a search.
        if self._guide is None:
            firsts = np.arange(2**_GUIDE_BITS, dtype=np.int64) << (63 - _GUIDE_BITS)
            self._guide = np.searchsorted(self._last_tickets, firsts)
        picks: Array = self._guide.take(tickets >> (63 - _GUIDE_BITS))
        unsettled = np.flatnonzero(tickets > self._last_tickets.take(picks))
        picks[unsettled] = np.searchsorted(self._last_tickets, tickets[unsettled])
        return picks
