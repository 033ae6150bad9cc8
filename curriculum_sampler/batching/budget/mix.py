"""Keeping one step of a budget to a mixture's shares. Arrays by source have an entry for each of them."""

import math

import numpy as np

from curriculum_sampler.batching.budget.packing import Batch
from curriculum_sampler.support.files import Array


def due_times(sources: Array, amounts: Array, shares: Array, debts: Array) -> Array:
    """Give, for each sample, how much the whole mixture delivers until its source owes half of it."""
    by_source = sources.astype(np.min_scalar_type(len(shares))).argsort(kind="stable")
    totals = np.bincount(sources, amounts, len(shares))
    so_far = np.empty(len(sources))
    so_far[by_source] = amounts[by_source].cumsum()
    owed_by_then = so_far - (totals.cumsum() - totals + debts)[sources] - amounts / 2
    with np.errstate(over="ignore"):  # a tiny share is never due
        return np.asarray(owed_by_then / shares[sources])


def parts_of_lists(sources: Array, source_count: int) -> Array:
    """Give how far along its source's list each sample stands, from 0 to 1."""
    counts = np.bincount(sources, minlength=source_count)
    return due_times(sources, np.ones(len(sources)), counts, np.zeros(source_count))


def among(shares: Array, debts: Array) -> Array:
    """Cancel the debts of the sources that have no share, so that those of the others add up to 0."""
    kept = np.where(shares > 0, debts, 0)
    return np.asarray(kept - shares * math.fsum(kept.tolist()))


class Account:
    """Chooses a step's batches, and charges the sources for each.

    No debt may grow past half a batch or a quarter of a step. So over any stretch a source is within one batch, or half
    a step, of its share. Where no batch on offer keeps to that, fill gives way.
    """

    def __init__(self, sources: Array, amounts: Array, shares: Array, debts: Array, leeway: float, fewest: int) -> None:
        self._sources = sources
        self._amounts = amounts
        self._shares = shares
        self._leeway = leeway
        self._fewest = fewest
        self.debts = debts

    def choose(self, offers: list[Batch], most: int) -> tuple[int, Batch]:
        fitting = (number for number, offer in enumerate(offers) if self._fits(offer[:most]))
        number = next(fitting, None)
        if number is None:
            number = min(range(len(offers)), key=lambda each: min(offers[each]))  # it has the most overdue sample
            batch = self._cut_down(sorted(offers[number])[:most])
        else:
            batch = offers[number][:most]
        self.debts, _ = self._after(batch)
        return number, batch

    def _cut_down(self, batch: Batch) -> Batch:
        """Leave out the samples that are due last."""
        while len(batch) > self._fewest and not self._keeps_within(self._after(batch)[0], self._leeway):
            del batch[max(self._fewest, len(batch) * 7 // 8) :]
        return batch

    def _after(self, batch: Batch) -> tuple[Array, float]:
        """Give the debts after a batch, and its amount."""
        paid = np.bincount(self._sources[batch], self._amounts[batch], len(self._shares))
        amount = float(paid.sum())
        return self.debts + self._shares * amount - paid, amount

    def _fits(self, batch: Batch) -> bool:
        debts, amount = self._after(batch)
        return self._keeps_within(debts, max(self._leeway, amount / 2))

    def _keeps_within(self, debts: Array, leeway: float) -> bool:
        return bool((np.abs(debts) <= np.maximum(np.abs(self.debts), leeway)).all())
