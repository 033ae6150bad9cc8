"""Decides how often one pass visits each sample.

Each visit is a copy, and an order deals the copies as it would samples.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from curriculum_sampler.data.weights import Weights, slices
from curriculum_sampler.order.earlier import Earlier
from curriculum_sampler.order.protocol import Order, Tracing
from curriculum_sampler.order.shuffle.generator import RngState, first_draw
from curriculum_sampler.order.shuffle.permutation import derive
from curriculum_sampler.order.weighted.ruler import BLOCK, Ruler, Spacing, Stretches, block_starts
from curriculum_sampler.pool.pool import Pool
from curriculum_sampler.support.files import Array, digest
from curriculum_sampler.support.numbers import divided_up

# Counters for `derive`, which keep these keys apart from those of the order.
_OF_THE_PASS, _OF_THE_OFFSET, _OF_THE_SHUFFLES = np.array([[-1], [0], [1]])


def ruler_by_id(weights: Weights, pool: Pool) -> Ruler:
    """Ranks share its sums, where the config has a folder for that."""

    def make() -> Ruler:
        name = digest("weights", BLOCK, weights.fingerprint)
        (starts,) = pool.cache.fetch(name, lambda: [block_starts(weights.values, weights.units_per_weight)])
        return Ruler(weights.values, weights.units_per_weight, starts)

    return cast(Ruler, weights.derived("ruler", make))


class Copies(NamedTuple):
    """The copies of a pass, numbered along an ordering. It stands in for that ordering."""

    ruler: Ruler
    ordering: Array | None = None  # None where the ids ascend
    spacing: Spacing | None = None  # None where the ruler's units are the copies themselves
    shuffle_key: Array | None = None

    @classmethod
    def of_counts(cls, counts: Array, ordering: Array | None) -> "Copies":
        by_place = counts if ordering is None else counts[ordering]
        return cls(Ruler(by_place, 1, block_starts(by_place, 1)), ordering)

    def take(self, numbers: Array) -> Array:
        points = numbers if self.spacing is None else self.spacing.points(numbers)
        places = self.ruler.places_at(points, self.shuffle_key)
        return places if self.ordering is None else self.ordering.take(places).astype(np.int64)

    def numbers_of(self, places: Array) -> Stretches:
        """Give the copies of the samples at these places in the ordering."""
        stretches = self.ruler.stretches_of(places, self.shuffle_key)
        return stretches if self.spacing is None else Stretches(*map(self.spacing.count_below, stretches))


@dataclass(frozen=True, eq=False)
class Visits:
    pool: Pool
    key: int
    draws: int  # that the weights share out
    earlier: Earlier | None = None  # an order that has made some of the visits. Its standings count them.
    _by_ordering: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_a_pass(cls, pool: Pool, rng_state: RngState, draws: int | None = None) -> "Visits | None":
        """Count a pass's visits, or give None in a run without weights."""
        if pool.data.weights is None:
            return None
        key = derive(np.array([first_draw(rng_state)], np.uint64), _OF_THE_PASS).item()
        return cls(pool, key, pool.epoch_size if draws is None else draws)

    def encode(self, left_in_pass: int) -> dict[str, Any]:
        """Give the keys that it adds to an order's state."""
        weights = cast(Weights, self.pool.data.weights).fingerprint
        own = {"key": self.key, "draws": self.draws, "left": left_in_pass, "weights": weights}
        return {"visits": own} | ({} if self.earlier is None else {"earlier": self.earlier.saved})

    @property
    def is_whole_pass(self) -> bool:
        return self.earlier is None and self.draws == self.pool.epoch_size

    @property
    def is_listed(self) -> bool:
        """Tell whether it keeps a count for each sample. A plain pass works out each draw by itself."""
        return self.earlier is not None or bool(self.pool.filters)

    @cached_property
    def size(self) -> int:
        return self.draws if self.earlier is None else int(self.counts.sum(dtype=np.int64))

    @cached_property
    def _by_weight(self) -> Copies:
        ruler = ruler_by_id(self.pool.weights_in_a_pass, self.pool)
        key = np.array([self.key], np.uint64)
        spacing = Spacing.of(np.array([self.draws]), np.array([ruler.length]), derive(key, _OF_THE_OFFSET))
        return Copies(ruler, None, spacing, derive(key, _OF_THE_SHUFFLES))

    def _due(self, ids: Array) -> Array:
        starts, ends = self._by_weight.numbers_of(ids)
        return np.asarray((ends - starts) * (self.draws > 0))

    @cached_property
    def counts(self) -> Array:
        """Count each sample's copies."""
        pieces = []
        for piece in slices(self.pool.data.num_samples):
            due = self._due(np.arange(piece.start, piece.stop))
            if self.earlier is not None:
                due = np.maximum(due - self.earlier.standings[piece], 0)
            pieces.append(due.astype(np.min_scalar_type(due.max())))
        return np.concatenate(pieces)

    def counts_of(self, ids: Array) -> Array:
        return self.counts[ids].astype(np.int64) if self.is_listed else self._due(ids)

    def along(self, ordering: Any) -> Copies:
        """Number the copies along an ordering of the ids, where None is the ascending one."""
        if not self.is_listed:
            return self._by_weight
        known = self._by_ordering
        if not known or known["ordering"] is not ordering:
            known.update(ordering=ordering, copies=Copies.of_counts(self.counts, listed(self.pool, ordering)))
        return cast(Copies, known["copies"])


class Weighted(Order, Protocol):
    """The orders that deal a weighted pass."""

    @property
    def visits(self) -> Visits | None: ...

    def times_given(self, ids: Array) -> Array:
        """Count each sample's copies that the pass has given."""


def visits_of(order: Order) -> Visits | None:
    return getattr(order, "visits", None)


def times_to_come(order: Order, ids: Array) -> Array:
    """Count how often the pass under way has still to give each sample, if it admits that."""
    visits = visits_of(order)
    if visits is None:
        return ~cast(Tracing, order).has_given(ids)
    return np.asarray(visits.counts_of(ids) - cast(Weighted, order).times_given(ids))


def times_given_to_each(order: Weighted, visits: Visits) -> Array:
    """Count each sample's visits in the pass under way, with those that an earlier order has made."""
    pieces = []
    for piece in slices(visits.pool.data.num_samples):
        times = order.times_given(np.arange(piece.start, piece.stop))
        if visits.earlier is not None:
            times += visits.earlier.standings[piece]
        pieces.append(times.astype(np.min_scalar_type(times.max())))
    return np.concatenate(pieces)


def listed(pool: Pool, ordering: Any) -> Array | None:
    """Give an ordering as an array, checked whole, since a ruler reads all of it."""
    if ordering is None:
        return None

    def make() -> bool:
        for metric in pool.filters:
            metric.index.check_all_ids()
        return True

    cast(Weights, pool.data.weights).derived("checked", make)
    return cast(Array, ordering[:])


def flagged_per_sample(copies: Stretches, flags_of: Callable[[Array], Array]) -> Array:
    """Count each sample's copies that `flags_of` flags, which is a function of their numbers."""
    counts = copies.ends - copies.starts
    owners = np.arange(len(counts)).repeat(counts)
    numbers = np.arange(len(owners)) + (copies.ends - counts.cumsum()).repeat(counts)
    return np.bincount(owners[flags_of(numbers)], minlength=len(counts))


def typical_visits(pool: Pool) -> Array | None:
    """Count each sample's visits in some epoch, if there are weights. Sources count by their sizes."""
    layout = pool.data.layout
    if pool.data.weights is None:
        return None
    if layout is None:
        return Visits(pool, 0, pool.epoch_size).counts
    visits = np.zeros(layout.size, np.uint32)
    for number, member in pool.members.items():
        draws = divided_up(pool.epoch_size * member.data.num_samples, layout.size)
        visits[layout.rows(number)] = Visits(member, 0, draws).counts
    return visits
