"""Decides how many of a take's samples each source gives.

A take adds `share x amount` to what each source owes, and what it gives is taken off. The rest is carried on as its
credit, so errors never add up, and the smallest share is paid in the end. Samples go one by one to whoever owes most,
which keeps all credits near one level. A source that is about to run out passes the rest of its debt to the others.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from curriculum_sampler.support.files import Array

_REFINEMENTS = 2
_HEADROOM = 4  # a source never owes this much more than its share of a step


def debts(credit: Array, shares: Array, amount: float, room: Array | None) -> Array:
    """Give what each source owes in a take of `amount`. `room` is the most that each can give, if any is limited."""
    owed: Array = credit + amount * shares
    if room is None:
        return owed
    while True:
        runs_out = (owed > room) & (shares > 0)
        if not runs_out.any():
            return owed
        excess = math.fsum((owed - room)[runs_out].tolist())
        owed = np.where(runs_out, room, owed)
        shares = np.where(runs_out, 0, shares)
        remaining_share = math.fsum(shares.tolist())
        if remaining_share:
            owed += excess * (shares / remaining_share)


def whole_samples(owed: Array, count: int, most: Array) -> Array:
    """Counts near `owed` that add up to `count`, which is at most the sum of `most`."""
    rounded_down = np.maximum(owed, 0).astype(np.int64)
    counts: Array = np.minimum(rounded_down, most)
    while missing := count - int(counts.sum()):
        if missing > 0:  # those that owe most give one more
            counts[_lowest(counts - owed, missing, among=counts < most)] += 1
        else:  # those that owe least give one fewer
            counts[_lowest(owed - counts, -missing, among=counts > 0)] -= 1
    return counts


class Paid(NamedTuple):
    counts: Array
    credit: Array  # after them


def whole_samples_over(steps: int, credit: Array, shares: Array, count: int) -> Paid | None:
    """Give what that many steps of `whole_samples` add up to. None where they have to be made one by one.

    While no sum of floats is rounded, and each source gives some samples in every step, the totals are those of a
    single step that owes it all.
    """
    per_step = count * shares
    is_active = shares > 0
    grid = np.spacing(per_step + _HEADROOM)
    is_exact = (per_step % grid == 0) & (credit % grid == 0)
    gives_in_every_step = (per_step >= 2) & (np.abs(credit) < 1)
    if not (is_exact & gives_in_every_step)[is_active].all():
        return None
    before_last = [divmod(Fraction(each) * (steps - 1), 1) for each in per_step.tolist()]
    earlier = np.array([int(whole) for whole, _ in before_last])
    owed = credit + np.array([float(rest) for _, rest in before_last]) + per_step
    last_count = steps * count - int(earlier.sum())
    last = whole_samples(owed, last_count, np.where(is_active, last_count, 0))
    return Paid(earlier + last, owed - last)


def _lowest(values: Array, count: int, among: Array) -> Array:
    """Choose up to `count` of the flagged sources, those with the lowest values. A tie goes to the earlier source."""
    (sources,) = among.nonzero()
    lowest_first = values.take(sources).argsort(kind="stable")
    return sources.take(lowest_first[:count])


def by_cost(credit: Array, shares: Array, count: int, offered: Array, costs: Array, is_all: Array) -> Array:
    """Counts that add up to `count`, where samples differ in cost.

    `costs` are those of the next `offered` samples of each source in turn. `is_all` flags the sources that have no more
    than they offer. A sample falls due once its source owes half of it, and all of those before it.

    What is owed depends on the take's cost, and that on who is chosen. So the first choice is of those that fall due
    soonest, and each further one goes by the cost of the last.
    """
    source_of_sample = np.arange(len(offered)).repeat(offered)
    totals = sums_by_source(costs, offered)
    earlier_totals = totals.cumsum() - totals
    due_at_debt = costs.cumsum() - earlier_totals.take(source_of_sample) - costs / 2
    room = np.where(is_all, totals, np.inf)
    with np.errstate(over="ignore"):  # a tiny share is never due
        due_at_amount = (due_at_debt - credit.take(source_of_sample)) / shares.take(source_of_sample)
    chosen = np.argsort(due_at_amount, kind="stable")[:count]
    for _ in range(_REFINEMENTS):
        amount = int(costs.take(chosen).sum())
        owed = debts(credit, shares, amount, room)
        chosen = np.argsort(due_at_debt - owed.take(source_of_sample), kind="stable")[:count]
    return np.bincount(source_of_sample.take(chosen), minlength=len(offered))


def sums_by_source(values: Array, counts: Array) -> Array:
    """`values` holds `counts[0]` values of the first source, then those of the second, and so on."""
    running_sums = np.append(0, values.cumsum())
    return np.diff(running_sums.take(counts.cumsum()), prepend=0)


def by_deadline(credit: Array, shares: Array, worths: Array) -> list[int]:
    """Rank the sources that have a share, for a step that goes to just one. `worths` is what a step of each amounts to.

    Of those that are not ahead, the first is the one that would soonest be a whole step behind. So none strays further
    than about one step from its total.
    """
    (sources,) = shares.nonzero()
    own_credit = credit[sources]
    with np.errstate(over="ignore"):  # a tiny share is never due
        deadlines = (worths[sources] - own_credit) / shares[sources]
    is_ahead = own_credit < min(0, own_credit.max(initial=-np.inf))
    ranking: list[int] = sources[np.lexsort((deadlines, is_ahead))].tolist()
    return ranking


def after_one_source(credit: Array, shares: Array, source: int, paid: float) -> Array:
    """Give the credit after a step that went to this source."""
    credit = credit + paid * shares
    credit[source] -= paid
    return credit
