"""Turns raw draws into clusters, each with a chance in proportion to its size. Frozen as part of format 1.

A draw's upper 63 bits are a ticket. Each admitted sample earns its cluster the same number of consecutive tickets, and
the last admitted cluster also gets the few that are left over.
"""

import numpy as np

from curriculum_sampler.support.files import Array

_GUIDE_BITS = 13
_GUIDE_PAYS_FROM = 2 ** (_GUIDE_BITS - 1)  # tickets
_TICKETS = 2**63 - 1


class Holders:
    """Says who holds each ticket, where each holder has a run of them, up to its last."""

    def __init__(self, last_tickets: Array) -> None:
        self._last_tickets = last_tickets
        self._shift = max(0, int(last_tickets[-1]).bit_length() - _GUIDE_BITS)  # leaves a ticket's leading bits
        self._guide: Array | None = None

    def of(self, tickets: Array) -> Array:
        if len(tickets) < _GUIDE_PAYS_FROM:
            return np.searchsorted(self._last_tickets, tickets)
        # A table by the leading bits settles most tickets without a search.
        if self._guide is None:
            first_tickets = np.arange(2**_GUIDE_BITS, dtype=np.int64) << self._shift
            self._guide = np.searchsorted(self._last_tickets, first_tickets)
        holders: Array = self._guide.take(tickets >> self._shift)
        unsettled = np.flatnonzero(tickets > self._last_tickets.take(holders))
        holders[unsettled] = np.searchsorted(self._last_tickets, tickets[unsettled])
        return holders


class Lottery:
    def __init__(self, chances: Array) -> None:
        """Take each cluster's chances. Without weights, it has one for each sample that it adds to the pool."""
        ends = np.cumsum(chances)
        last_tickets = ends * (_TICKETS // int(ends[-1])) - 1
        last_admitted = np.searchsorted(ends, ends[-1])
        last_tickets[last_admitted:] = _TICKETS
        self._holders = Holders(last_tickets)

    def pick(self, raw: Array) -> Array:
        return self._holders.of((raw >> np.uint64(1)).view(np.int64))
