"""Keeping one step of a budget to a mixture's shares. Arrays by source have an entry for each of them."""

import math

import numpy as np

from curriculum_sampler.batching.budget.packing import Batch
from curriculum_sampler.support.files import Array


def due_times(sources: Array, amounts: Array, shares: Array, debts: Array) -> Array:
    """For each sample, give how much the whole mixture delivers until its source owes half of it."""
    by_source = sources.astype(np.min_scalar_type(len(shares))).argsort(kind="stable")
    totals = np.bincount(sources, amounts, len(shares))
    so_far = np.empty(len(sources))
    so_far[by_source] = amounts[by_source].cumsum()
    owed_by_then = so_far - (totals.cumsum() - totals + debts)[sources] - amounts / 2
    with np.errstate(over="ignore"):  # a tiny share is never due
        return np.asarray(owed_by_then / shares[sources])


def among(shares: Array, debts: Array) -> Array:
    """Cancel the debts of the sources that have no share, so that those of the others add up to 0."""
    kept = np.where(shares > 0, debts, 0)
    return np.asarray(kept - shares * math.fsum(kept.tolist()))


class Account:
    """It chooses a step's batches, and charges the sources for each.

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
        excesses = []
        for offer in offers:
            excesses.append(self._excess(offer[:most]))
            if excesses[-1] <= 0:
                break
        number = int(np.argmin(excesses))
        batch = offers[number][:most]
        if excesses[number] > 0:
            batch = self._cut_down(batch)
        self.debts, _ = self._after(batch)
        return number, batch

    def _cut_down(self, batch: Batch) -> Batch:
        """Leave out the samples that are due last."""
        kept = sorted(batch)
        while len(kept) > self._fewest and self._excess(kept) > 0:
            del kept[max(self._fewest, len(kept) * 7 // 8) :]
        return kept

    def _after(self, batch: Batch) -> tuple[Array, float]:
        """Give the debts after a batch, and its amount."""
        paid = np.bincount(self._sources[batch], self._amounts[batch], len(self._shares))
        amount = float(paid.sum())
        return self.debts + self._shares * amount - paid, amount

    def _excess(self, batch: Batch) -> float:
        debts, amount = self._after(batch)
        allowed = np.maximum(np.abs(self.debts), max(self._leeway, amount / 2))
        return float((np.abs(debts) - allowed).max())
