"""Leaving samples out of any order: it draws, drops those, and draws again. So the others keep their order.

Excluded samples are left out for good. When the data has grown, a new order begins on all of it, and its first pass
leaves out what the earlier order's pass had given.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.data.ids import distinct
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.order.earlier import DONE, Earlier
from curriculum_sampler.order.id_set import EMPTY, IdSet
from curriculum_sampler.order.protocol import Order, Tracing
from curriculum_sampler.order.shuffle.generator import RngState
from curriculum_sampler.order.weighted.visits import Visits, times_to_come, visits_of
from curriculum_sampler.plans.clock import END
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.pool.clusters import Cuts
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import PIECE, Array

# After so many draws that fell short, it pays to look ahead for how many are needed.
_BLIND_DRAWS = 3
_DRAWS_BEFORE_A_SCAN = 10


class _LeftOut:
    """The samples that a pass leaves out. It keeps its counts of them, since each reads them all."""

    def __init__(self, excluded: IdSet = EMPTY, earlier: Earlier | None = None, was_seen: Array | None = None) -> None:
        self.excluded = excluded
        self.earlier = earlier
        self.was_seen = was_seen  # a flag for each sample, while there is an earlier order
        self._counts: dict[Cuts, int] = {}
        self._counted_in: Visits | None = None
        self._for_good: _LeftOut | None = None

    @property
    def for_good(self) -> "_LeftOut":
        if self.earlier is not None and self._for_good is None:
            self._for_good = _LeftOut(self.excluded)
        return self._for_good or self

    @property
    def ids(self) -> Array:
        if self.was_seen is None:
            return self.excluded.ids
        flags = self.was_seen.copy()
        flags[self.excluded.ids] = True
        return np.flatnonzero(flags)

    def admitted(self, order: Order, difficulties: Difficulties) -> int:
        """Count those that the thresholds admit. In a weighted pass, count their copies."""
        pool = order.curriculum.pool
        visits = visits_of(order)
        if visits is not self._counted_in:
            self._counts = {}
            self._counted_in = visits
        cuts = pool.cuts(difficulties)
        if cuts not in self._counts:
            ids = self.ids[pool.admits(self.ids, difficulties)]
            self._counts[cuts] = len(ids) if visits is None else int(visits.counts_of(ids).sum())
        return self._counts[cuts]


class Sieve(NamedTuple):
    order: Order
    left_out: _LeftOut = _LeftOut()
    # The samples that are still to be dropped: by this pass, or where an epoch is no pass, of the earlier order's.
    pending: int = 0
    pass_number: int = 0
    is_changed: bool = False  # samples were excluded or added after this pass had begun

    @classmethod
    def around(cls, order: Order) -> "Sieve":
        return order if isinstance(order, Sieve) else cls(order)

    @classmethod
    def decode_around(cls, order: Order, saved: Mapping[str, Any], earlier: Earlier | None) -> "Sieve":
        """`saved` is this class's own part of a state. Its count of pending samples may be unknown."""
        left_out = _left_out_of(order, IdSet.from_text(saved["excluded"]), earlier)
        sieve = cls(order, left_out, saved["pending"], saved["pass_number"], saved["is_changed"])
        return sieve._recounted() if saved["pending"] is None else sieve

    def encode(self) -> dict[str, Any]:
        earlier = self.left_out.earlier
        own = {
            "excluded": self.excluded.text,
            "pending": self.pending,
            "pass_number": self.pass_number,
            "is_changed": self.is_changed,
        }
        return {**self.order.encode(), "sieve": own} | ({} if earlier is None else {"earlier": earlier.saved})

    def rebound(self, curriculum: Curriculum) -> "Sieve":
        return self._replace(order=self.order.rebound(curriculum))

    def rescheduled(self, curriculum: Curriculum, step: int) -> "Sieve":
        sieve = self._replace(order=self.order.rescheduled(curriculum, step))
        return sieve._recounted() if self.epoch_is_a_pass else sieve

    # What is left out.

    @property
    def excluded(self) -> IdSet:
        return self.left_out.excluded

    def excluding(self, ids: Array) -> "Sieve":
        ids = distinct(ids)
        ids = ids[~self.excluded.holds(ids)]
        if not len(ids):
            return self
        left_out = _LeftOut(self.excluded.with_more(ids), self.left_out.earlier, self.left_out.was_seen)
        if not self.epoch_is_a_pass:
            return self._replace(left_out=left_out)
        has_begun = self.is_changed or self.order.left_in_pass < self.curriculum.pool.epoch_size
        if not has_begun:
            pending = self.pending + _LeftOut(IdSet(ids)).admitted(self.order, self._final)
            return self._replace(left_out=left_out, pending=pending)
        was_seen = self.left_out.was_seen
        pending = self.pending + self._draws_to_come(ids if was_seen is None else ids[~was_seen[ids]])
        return self._replace(left_out=left_out, pending=pending, is_changed=True)

    def going_on_in(self, order: Order, earlier: Earlier | None) -> "Sieve":
        """Take a new order in place of its own. That leaves out what `earlier` has seen."""
        if earlier is not None and not (earlier.standings == DONE).any():
            earlier = None
        left_out = _left_out_of(order, self.excluded, earlier)
        if order.epoch_is_a_pass:
            pending = left_out.admitted(order, order.curriculum.plan.fixed_difficulties(END))
        else:
            pending = 0 if left_out.was_seen is None else int(np.count_nonzero(left_out.was_seen))
        return Sieve(order, left_out, pending, self.pass_number, is_changed=True)

    def without_exclusions(self) -> "Sieve":
        """Give one that tells as well what has been given, and has a smaller state."""
        return self._replace(left_out=_LeftOut(EMPTY, self.left_out.earlier, self.left_out.was_seen))

    def has_given(self, ids: Array) -> Array:
        flags = cast(Tracing, self.order).has_given(ids)
        was_seen = self.left_out.was_seen
        return flags if was_seen is None else flags | was_seen[ids]

    def _recounted(self) -> "Sieve":
        return self._replace(pending=self._draws_to_come(self.left_out.ids))

    def _draws_to_come(self, ids: Array) -> int:
        return int(times_to_come(self.order, ids[self.curriculum.pool.admits(ids, self._final)]).sum())

    @property
    def _final(self) -> Difficulties:
        return self.curriculum.plan.fixed_difficulties(END)

    @property
    def pass_size(self) -> int:
        """Count the samples of each later pass. Under weights, that is only what is to be expected."""
        if visits_of(self.order) is not None:
            return self.curriculum.draws_without(self.excluded.ids)
        return self.curriculum.pool.epoch_size - self.left_out.for_good.admitted(self.order, self._final)

    # As an `Order`.

    @property
    def curriculum(self) -> Curriculum:
        return self.order.curriculum

    @property
    def difficulties(self) -> Difficulties:
        return self.order.difficulties

    @property
    def epoch_is_a_pass(self) -> bool:
        return self.order.epoch_is_a_pass

    @property
    def left_in_pass(self) -> int:
        return max(0, self.order.left_in_pass - self.pending)

    @property
    def left_before_repeats(self) -> int | None:
        left = self.order.left_before_repeats
        if left is None or not self.pending:
            return left
        if left == self.order.left_in_pass:
            return self.left_in_pass
        admitted = self.left_out.admitted
        held_back = admitted(self.order, self._final) - admitted(self.order, self.difficulties)
        return min(max(0, left - self.pending + held_back), self.left_in_pass)

    @property
    def pool_size(self) -> int:
        pool_size = self.order.pool_size
        return pool_size and max(0, pool_size - self.left_out.for_good.admitted(self.order, self.difficulties))

    @property
    def ever_admitted(self) -> int:
        return self.order.ever_admitted - (self.order.pool_size - self.pool_size)

    @property
    def rng_state(self) -> RngState:
        return self.order.rng_state

    def left_in_run(self, targets: Targets) -> int:
        return self.order.left_in_run(targets)

    def begin_epoch(self) -> "Sieve":
        if not self.epoch_is_a_pass:
            return self
        left_out = self.left_out.for_good
        order = self.order.begin_epoch()
        pending = left_out.admitted(order, self._final)
        if pending == order.left_in_pass:
            raise self._all_excluded("that this pass would give")
        return Sieve(order, left_out, pending, self.pass_number + 1)

    def at(self, targets: Targets) -> "Sieve":
        return self._under(targets)._replace(order=self.order.at(targets))

    def _under(self, targets: Targets) -> "Sieve":
        """A threshold that falls splits clusters, and those start new passes."""
        if self.left_out.earlier is None or targets.difficulties == self.difficulties:
            return self
        return self._replace(left_out=self.left_out.for_good, pending=0) if self.curriculum.plan.can_exclude else self

    def take(self, targets: Targets, count: int) -> tuple[Array, "Sieve"]:
        sieve = self._under(targets)
        missing = wanted = min(count, self.left_in_pass) if self.epoch_is_a_pass else count
        parts: list[Array] = []
        while missing:
            draws = missing if len(parts) < _BLIND_DRAWS else sieve._draws_for(targets, missing, len(parts))
            drawn, order = sieve.order.take(targets, draws)
            is_dropped, pending = sieve._dropped(drawn)
            parts.append(drawn[~is_dropped])
            missing -= len(parts[-1])
            left_out = sieve.left_out if pending else sieve.left_out.for_good
            sieve = Sieve(order, left_out, pending, sieve.pass_number, sieve.is_changed)
        ids = np.concatenate(parts, dtype=np.int64) if parts else EMPTY.ids
        if wanted < count:
            ids = np.concatenate([ids, sieve._repeats(targets, count - wanted, ids)])
        return ids, sieve

    def skip(self, targets: Targets, count: int, steps: int) -> "Sieve":
        # Only the ids themselves tell how many are dropped.
        sieve = self
        for done in range(steps):
            _, sieve = sieve.take(targets.later(done), count)
        return sieve

    def _dropped(self, drawn: Array) -> tuple[Array, int]:
        """Flag those that are left out, and count the ones that are pending after them."""
        flags = self.excluded.holds(drawn)
        was_seen = None if self.left_out.was_seen is None else self.left_out.was_seen[drawn]
        if self.epoch_is_a_pass:
            flags = flags if was_seen is None else flags | was_seen
            return flags, self.pending - int(np.count_nonzero(flags))
        if was_seen is None:
            return flags, 0
        # They all lie in the first cluster, so each comes once before any comes again.
        was_seen &= was_seen.cumsum() <= self.pending
        return flags | was_seen, self.pending - int(np.count_nonzero(was_seen))

    def _draws_for(self, targets: Targets, missing: int, draws_so_far: int) -> int:
        """Count draws that keep no more than the missing ones. It looks further ahead each time."""
        if not self.epoch_is_a_pass and not self._has_any_to_draw(draws_so_far):
            raise self._all_excluded(f"in the pool at step {targets.step:,}")
        span = min(missing << min(2 * draws_so_far, PIECE.bit_length()), PIECE)
        if self.epoch_is_a_pass:
            left = self.order.left_before_repeats
            span = min(span, self.order.left_in_pass if left is None else left)
        if span <= missing:
            return missing
        drawn, _ = self.order.take(targets._replace(is_trial=True), span)
        is_dropped, _ = self._dropped(drawn)
        return min(span, int((~is_dropped).cumsum().searchsorted(missing)) + 1)

    def _has_any_to_draw(self, draws_so_far: int) -> bool:
        """Tell whether any sample is left. That reads all weights, so it waits until many draws have fallen short."""
        weights = self.curriculum.data.weights
        if weights is None or draws_so_far < _DRAWS_BEFORE_A_SCAN:
            return self.pool_size > 0
        ids = np.flatnonzero(weights.units(slice(None)))
        return bool(self.curriculum.pool.admits(ids[~self.excluded.holds(ids)], self.difficulties).any())

    def _repeats(self, targets: Targets, count: int, beside: Array) -> Array:
        """Fill a pass's last step with samples that it does not hold yet, if there are any."""
        next_pass = self.begin_epoch()
        ids, _ = next_pass.take(targets._replace(is_trial=True), min(count + len(beside), next_pass.left_in_pass))
        return np.resize(ids[np.isin(ids, beside).argsort(kind="stable")], count)

    def _all_excluded(self, which: str) -> ConfigError:
        return ConfigError(
            f"Every sample{self.curriculum.data.of_source} {which} is excluded.",
            "Exclude fewer, or let the schedule admit more.",
        )


def _left_out_of(order: Order, excluded: IdSet, earlier: Earlier | None) -> _LeftOut:
    if earlier is None:
        return _LeftOut(excluded)
    was_seen = earlier.standings == DONE
    if not order.epoch_is_a_pass:  # a quantile of more data may admit fewer of them
        ids = np.flatnonzero(was_seen)
        was_seen[ids] = order.curriculum.pool.admits(ids, earlier.saved["current_difficulties"])
    return _LeftOut(excluded, earlier, was_seen)


def unsieved(order: Order) -> Order:
    return order.order if isinstance(order, Sieve) else order


def excludes_more_than_its_config(order: Order) -> bool:
    return isinstance(order, Sieve) and len(order.excluded) > len(order.curriculum.excluded)


def has_usual_passes(order: Order) -> bool:
    """Tell whether this pass and the later ones are as long as the config says."""
    if not order.epoch_is_a_pass:
        return True
    visits = visits_of(unsieved(order))
    if not isinstance(order, Sieve):
        return visits is None or visits.is_whole_pass
    return visits is None and not order.is_changed and not excludes_more_than_its_config(order)


def has_passes_of_unknown_size(order: Order) -> bool:
    # How many draws an excluded sample takes from a weighted pass depends on that pass.
    return isinstance(order, Sieve) and visits_of(order.order) is not None
