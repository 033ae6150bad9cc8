"""From raw draws to clusters, each with a chance in proportion to its size. Frozen as part of format 1.

A draw's upper 63 bits are a ticket. Each admitted sample earns its cluster the same number of consecutive tickets, and
the last admitted cluster also gets the few that are left over.
"""

import numpy as np

from curriculum_sampler.pool.clusters import Clusters
from curriculum_sampler.support.files import Array

_GUIDE_BITS = 13
_GUIDE_SHIFT = 63 - _GUIDE_BITS  # leaves a ticket's leading bits
_GUIDE_PAYS_FROM = 2 ** (_GUIDE_BITS - 1)  # tickets
_TICKETS = 2**63 - 1


class Lottery:
    def __init__(self, clusters: Clusters) -> None:
        ends = np.cumsum(clusters.pool_sizes)
        tickets_per_sample = _TICKETS // clusters.pool_size
        self._last_tickets = ends * tickets_per_sample - 1
        last_admitted = np.searchsorted(ends, clusters.pool_size)
        self._last_tickets[last_admitted:] = _TICKETS
        self._guide: Array | None = None

    def pick(self, raw: Array) -> Array:
        tickets = (raw >> np.uint64(1)).view(np.int64)
        if len(tickets) < _GUIDE_PAYS_FROM:
            return np.searchsorted(self._last_tickets, tickets)
        # A table by the leading bits settles most tickets without a search.
        if self._guide is None:
            first_tickets = np.arange(2**_GUIDE_BITS, dtype=np.int64) << _GUIDE_SHIFT
            self._guide = np.searchsorted(self._last_tickets, first_tickets)
        picks: Array = self._guide.take(tickets >> _GUIDE_SHIFT)
        unsettled = np.flatnonzero(tickets > self._last_tickets.take(picks))
        picks[unsettled] = np.searchsorted(self._last_tickets, tickets[unsettled])
        return picks
