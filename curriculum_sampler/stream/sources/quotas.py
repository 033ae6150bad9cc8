"""How many of a take's samples each source gives.

A take adds `share x amount` to what each source owes, and what it gives is taken off. The rest is carried on as its
credit, so errors never add up, and the smallest share is paid in the end. Samples go one by one to whoever owes most,
which keeps all credits near one level. A source that is about to run out passes the rest of its debt to the others.
"""

import math

import numpy as np

from curriculum_sampler.support.files import Array

_REFINEMENTS = 2


def debts(credit: Array, shares: Array, amount: float, room: Array | None) -> Array:
    """`room` is the most that each can give, if any is limited."""
    owed: Array = credit + amount * shares
    while room is not None and (over := (owed > room) & (shares > 0)).any():
        excess = math.fsum((owed - room)[over].tolist())
        owed, shares = np.where(over, room, owed), np.where(over, 0, shares)
        owed += excess * (shares / (math.fsum(shares.tolist()) or 1))
    return owed


def whole_samples(owed: Array, count: int, most: Array) -> Array:
    """Counts that add up to `count`, which is at most the sum of `most`."""
    counts: Array = np.minimum(np.maximum(owed, 0).astype(np.int64), most)
    while missing := count - int(counts.sum()):
        able, rest = (counts < most, counts - owed) if missing > 0 else (counts > 0, owed - counts)
        sources = able.nonzero()[0]
        counts[sources.take(rest.take(sources).argsort(kind="stable")[: abs(missing)])] += 1 if missing > 0 else -1
    return counts


def by_cost(credit: Array, shares: Array, count: int, offered: Array, costs: Array, is_all: Array) -> Array:
    """Counts, where samples differ in cost. `costs` are those of the next `offered` samples of each source in turn.

    The take's amount depends on who is chosen. It is first found by choosing in the order of falling due.
    """
    sources, totals = np.arange(len(offered)).repeat(offered), sums_by_source(costs, offered)
    midpoints = costs.cumsum() - (totals.cumsum() - totals).take(sources) - costs / 2
    room = np.where(is_all, totals, np.inf)
    with np.errstate(over="ignore"):
        chosen = np.argsort((midpoints - credit.take(sources)) / shares.take(sources), kind="stable")[:count]
    for _ in range(_REFINEMENTS):
        owed = debts(credit, shares, int(costs.take(chosen).sum()), room)
        chosen = np.argsort(midpoints - owed.take(sources), kind="stable")[:count]
    return np.bincount(sources.take(chosen), minlength=len(offered))


def sums_by_source(values: Array, counts: Array) -> Array:
    return np.diff(np.append(0, values.cumsum()).take(counts.cumsum()), prepend=0)
