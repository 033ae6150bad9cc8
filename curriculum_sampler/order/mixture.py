"""A Source made of Sources. Quotas say how many of a take's ids each gives, and a raw draw per slot says where."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.order.learning import Verdicts
from curriculum_sampler.order.members import Members, Taken
from curriculum_sampler.order.quotas import by_cost, debts, sums_by_source, whole_samples
from curriculum_sampler.order.reserve import Reserve
from curriculum_sampler.order.results.in_mixture import Learners
from curriculum_sampler.order.shuffle.generator import RngState, advanced, first_draw, new_generator
from curriculum_sampler.order.source import Thresholds
from curriculum_sampler.plans.blend import normalised
from curriculum_sampler.plans.plan import Difficulties
from curriculum_sampler.plans.truncation import LengthLimit, limited
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.mixture import MIXTURE, MixedCurriculum
from curriculum_sampler.support.files import Array

_SOURCE_BITS = np.uint64(2**16 - 1)
# A take that runs ahead may move the length that samples are cut to, and with it what each source should give.
_TRIES_AT_A_LIMIT = 2


class _Quota(NamedTuple):
    """What a take asks of the sources."""

    total: int
    shares: Array
    most: Array  # that each can give in this take
    room: Array | None  # that each can give in the whole run, if any is capped


class _Payment(NamedTuple):
    counts: Array
    credit: Array  # after it
    taken: Taken


class _Move(NamedTuple):
    ids: Array  # each source's in turn
    counts: Array
    source: "MixtureSource"


class MixtureSource(NamedTuple):
    members: Members
    generator: np.random.Generator
    rng_state: RngState
    difficulties: Difficulties
    shares: Array  # those of the last move
    credit: Array

    @classmethod
    def start(cls, curriculum: Curriculum, step: int, rng_state: RngState) -> "MixtureSource":
        mixed = cast(MixedCurriculum, curriculum)
        members = Members.start(mixed, step, first_draw(rng_state), {})
        difficulties = mixed.plan.fixed_difficulties(max(1, step))
        shares = mixed.blend.shares_at(max(1, step))
        return cls(members, new_generator(), advanced(rng_state, 1), difficulties, shares, np.zeros(len(shares)))

    @classmethod
    def decode(cls, curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> "MixtureSource":
        mixed = cast(MixedCurriculum, curriculum)
        members = Members.decode(mixed, step, saved)
        scheduled = mixed.plan.fixed_difficulties(max(1, step))
        difficulties = mixed.plan.as_listed({**scheduled, **saved["current_difficulties"]})
        has_same_sources = list(saved["names"]) == mixed.layout.names and saved["unit"] == mixed.blend.config.unit
        if has_same_sources and step:
            shares = np.array(saved["shares"], float)
            credit = np.array(saved["credit"], float)
        else:
            shares = mixed.blend.shares_at(max(1, step))
            credit = np.zeros(len(shares))
        return cls(members, new_generator(), saved["np_rng_state"], difficulties, shares, credit)

    def encode(self) -> dict[str, Any]:
        return {
            "order": MIXTURE,
            "np_rng_state": advanced(self.rng_state, 0),
            "current_difficulties": dict(self.difficulties),
            "unit": self.curriculum.blend.config.unit,
            "shares": self.shares.tolist(),
            "credit": self.credit.tolist(),
            **self.members.encode(),
        }

    def rebound(self, curriculum: Curriculum) -> "MixtureSource":
        return self._replace(members=self.members.rebound(cast(MixedCurriculum, curriculum)))

    def rescheduled(self, curriculum: Curriculum, step: int) -> "MixtureSource":
        return self._replace(members=self.members.rescheduled(cast(MixedCurriculum, curriculum), step))

    @property
    def curriculum(self) -> MixedCurriculum:
        return self.members.curriculum

    @property
    def epoch_is_a_pass(self) -> bool:
        return False

    @property
    def left_in_pass(self) -> int:
        return 0

    @property
    def left_before_repeats(self) -> None:
        return None

    @property
    def ever_admitted(self) -> int:
        sizes = self.curriculum.layout.sizes.copy()
        for number, source in self.members.filtering.items():
            sizes[number] = source.ever_admitted
        return int(sizes.sum())

    @property
    def pool_size(self) -> int:
        sizes = self.curriculum.layout.sizes.copy()
        for number, source in self.members.filtering.items():
            sizes[number] = source.pool_size
        return int(sizes[self.shares > 0].sum())

    @property
    def shares_by_name(self) -> dict[str, float]:
        return self.curriculum.layout.by_name(self.shares)

    def planned_shares(self, thresholds: Thresholds) -> Array:
        return self.curriculum.blend.shares_at(thresholds.step) if thresholds.shares is None else thresholds.shares

    def consumed_by_name(self, held: Array) -> dict[str, int]:
        layout = self.curriculum.layout
        undelivered = np.bincount(layout.sources_of(held), minlength=len(layout.names))
        return layout.by_name(self.members.given - self.members.skipped - undelivered)

    def left_in_run(self, thresholds: Thresholds) -> int:
        return sum(self.members.room(thresholds)[self._shares(thresholds) > 0].tolist())

    def left_after(self, given_back: Array, thresholds: Thresholds) -> int:
        return self._owing(given_back).left_in_run(thresholds)

    def delivering(self, thresholds: Thresholds, held: Array, is_replanned: bool) -> "MixtureSource":
        source = self._replace(members=self.members.at(thresholds)) if is_replanned else self
        if not self.curriculum.plan.may_run_dry:
            return source.at(thresholds)
        delivered = source._owing(held)
        self._note_caps(delivered.members, self.planned_shares(thresholds))
        return delivered.at(thresholds)._replace(members=source.members)

    def amounts(self, ids: Array) -> tuple[Array, Array]:
        return self.curriculum.layout.sources_of(ids), self._costs(ids, self.curriculum.length_limit(self.difficulties))

    def debts_without(self, ids: Array) -> Array:
        return self._debts_without(ids, self.shares, self.curriculum.length_limit(self.difficulties))

    def _debts_without(self, ids: Array, shares: Array, limit: LengthLimit | None) -> Array:
        costs = self._costs(ids, limit)
        paid = np.zeros(len(shares), np.int64)
        np.add.at(paid, self.curriculum.layout.sources_of(ids), costs)
        return np.asarray(self.credit + paid - int(costs.sum()) * shares)

    def recounted(self, ids: Array, counted_under: LengthLimit | None) -> "MixtureSource":
        gained = self.debts_without(ids) - self._debts_without(ids, self.shares, counted_under)
        return self._replace(credit=self.credit - gained)

    def given_back(self, ids: Array, shares: Array | None, limit: LengthLimit | None) -> "MixtureSource":
        caps = self.curriculum.blend.caps
        has_room = self._owing(ids).members.spent < caps
        # A source that ran out among these ids was not drawn at its share.
        if shares is None or (has_room & (shares > 0) & (self.members.given >= caps)).any():
            return self._replace(credit=np.zeros(len(self.credit)))
        return self._replace(credit=self._debts_without(ids, normalised(np.where(has_room, shares, 0)), limit))

    def take_after(
        self, reserve: Reserve, thresholds: Thresholds, count: int
    ) -> tuple[Array, "MixtureSource", Reserve]:
        ids, source = self._holding(reserve).take(thresholds, count)
        return ids, source._holding(None), source.members.reserve or reserve

    def left_in_passes(self) -> Array:
        sizes = np.maximum(self.curriculum.layout.sizes, 1)
        left: Array = sizes - self.members.given % sizes
        for number, source in self.members.filtering.items():
            left[number] = source.left_in_pass if source.epoch_is_a_pass else source.left_before_repeats
        return left

    def lasting_share(self, reserve: Reserve, thresholds: Thresholds, ids: Array, shortfall: float) -> float:
        holding = self._holding(reserve)
        sources, amounts = self.amounts(ids)
        counts = np.bincount(sources, minlength=len(self.credit))
        given = np.bincount(sources, amounts, len(self.credit))
        planned = holding._shares(thresholds) * int(amounts.sum())
        runs_out = holding.members.spent + counts >= self.curriculum.blend.caps
        is_short = runs_out & (planned - given > shortfall * int(amounts.sum()) + amounts.max(initial=0))
        return float((given[is_short] / planned[is_short]).min(initial=1))

    def _holding(self, reserve: Reserve | None) -> "MixtureSource":
        return self._replace(members=self.members._replace(reserve=reserve))

    def _owing(self, ids: Array) -> "MixtureSource":
        """As if these had been given back."""
        return self._holding(Reserve(ids, self.curriculum.layout.sources_of(ids), np.zeros(len(ids), bool)))

    def begin_epoch(self) -> "MixtureSource":
        return self

    def at(self, thresholds: Thresholds) -> "MixtureSource":
        shares = self._shares(thresholds)
        return self._replace(difficulties=self._hardest(thresholds, self.members, shares, ()), shares=shares)

    def take(self, thresholds: Thresholds, count: int) -> tuple[Array, "MixtureSource"]:
        """It gives fewer if the sources run out."""
        in_turn, counts, source = self._moved(thresholds, count)
        # Sorting the draws shuffles the sources' numbers in their low bits. A source's ids keep their order.
        self.generator.bit_generator.state = self.rng_state
        draws = self.generator.bit_generator.random_raw(len(in_turn)) & ~_SOURCE_BITS
        draws |= np.arange(len(counts), dtype=np.uint64).repeat(counts)
        draws.sort()
        ids = np.empty_like(in_turn)
        source_by_slot = draws.astype(np.uint8 if len(counts) <= 256 else np.uint16)
        ids[source_by_slot.argsort(kind="stable")] = in_turn
        return ids, source

    def skip(self, thresholds: Thresholds, count: int, steps: int) -> "MixtureSource":
        source = self
        for step in range(thresholds.step, thresholds.step + steps):
            source = source._moved(thresholds._replace(step=step), count, reads=False).source
        return source

    # As `Learning`, where its sources are.

    def hearing(self, verdicts: Sequence[Verdicts], last_step: int) -> "MixtureSource":
        return self._replace(members=self.members._replace(filtering=self._learners.hearing(verdicts, last_step)))

    def excluding(self, ids: Array) -> "MixtureSource":
        return self._replace(members=self.members._replace(filtering=self._learners.excluding(ids)))

    def delivered_in(self, step: int) -> Array:
        return self._learners.delivered_in(step)

    @property
    def class_sizes(self) -> Array:
        return self._learners.class_sizes

    @property
    def has_drawn_without_weight(self) -> bool:
        return self._learners.has_drawn_without_weight

    @property
    def _learners(self) -> Learners:
        return Learners(self.curriculum.layout, self.members.filtering)

    def _shares(self, thresholds: Thresholds) -> Array:
        shares = self.planned_shares(thresholds)
        if not self.curriculum.plan.may_run_dry:
            return shares
        is_spent = self.members.room(thresholds) <= 0
        return normalised(np.where(is_spent, 0, shares)) if is_spent.any() else shares

    def _moved(self, thresholds: Thresholds, count: int, reads: bool = True) -> "_Move":
        blend = self.curriculum.blend
        quota = self._quota(thresholds, count)
        budget = self.curriculum.settings.budget
        if blend.by_tokens or (budget is not None and budget.too_long == "skip"):
            counts, credit, taken = self._paid_by_cost(thresholds, quota)
        else:
            counts, credit, taken = self._paid_in_samples(thresholds, quota, reads)
        members = taken.members
        if blend.has_caps and members.reserve is None:  # else `delivering` says so, once they are delivered
            self._note_caps(members, counts)
        difficulties = self._hardest(thresholds, members, quota.shares, taken.ran_ahead)
        rng_state = advanced(self.rng_state, quota.total)
        after = MixtureSource(members, self.generator, rng_state, difficulties, quota.shares, credit)
        return _Move(taken.ids, counts, after)

    def _quota(self, thresholds: Thresholds, count: int) -> _Quota:
        shares = self._shares(thresholds)
        most = np.where(shares > 0, count, 0)
        if not self.curriculum.plan.may_run_dry:
            return _Quota(count, shares, most, None)
        room = np.maximum(self.members.room(thresholds), 0)
        most = np.minimum(most, room)
        return _Quota(min(count, int(most.sum())), shares, most, room)

    def _paid_in_samples(self, thresholds: Thresholds, quota: _Quota, reads: bool) -> _Payment:
        members = self.members
        owed = debts(self.credit, quota.shares, quota.total, quota.room)
        counts = whole_samples(owed, quota.total, quota.most)
        if reads or members.filtering:
            taken = members.take(thresholds, counts)
        else:
            taken = Taken(counts[:0], [], members._replace(given=members.given + counts))
        return _Payment(counts, owed - counts, taken)

    def _paid_by_cost(self, thresholds: Thresholds, quota: _Quota) -> _Payment:
        limit = self._limit_in_force(thresholds, self.members, quota.shares, ())
        for _ in range(_TRIES_AT_A_LIMIT):
            chosen_under = limit
            counts = self._counts_by_cost(thresholds, quota, chosen_under)
            taken = self.members.take(thresholds, counts)
            limit = self._limit_in_force(thresholds, taken.members, quota.shares, taken.ran_ahead)
            if limit == chosen_under:
                break
        costs = self._costs(taken.ids, limit)
        paid = sums_by_source(costs, counts)
        skipped = taken.members.skipped + sums_by_source(costs == 0, counts)
        room = None if quota.room is None else np.where(counts == quota.room, paid, np.inf)
        credit = debts(self.credit, quota.shares, int(paid.sum()), room) - paid
        return _Payment(counts, credit, taken._replace(members=taken.members._replace(skipped=skipped)))

    def _limit_in_force(
        self, thresholds: Thresholds, members: Members, shares: Array, ahead: Iterable[Difficulties]
    ) -> LengthLimit | None:
        """A batcher with a reserve has set the thresholds that its waiting samples need."""
        if self.curriculum.rules.truncation is None:
            return None
        waiting = [] if members.reserve is None else [self.difficulties]
        return self.curriculum.length_limit(self._hardest(thresholds, members, shares, [*ahead, *waiting]))

    def _costs(self, ids: Array, limit: LengthLimit | None) -> Array:
        """In the mixture's unit. A sample that the batcher will skip counts for nothing."""
        curriculum = self.curriculum
        budget = curriculum.settings.budget
        lengths = np.ones_like(ids) if curriculum.data.lengths is None else curriculum.data.lengths.values.take(ids)
        costs = np.ones_like(ids)
        if curriculum.blend.by_tokens:
            costs = np.maximum(limited(lengths, limit).astype(np.int64), 1)
        if budget is None or budget.too_long != "skip":
            return costs
        return np.where(limited(lengths, curriculum.longest_limit()) > budget.usable_tokens, 0, costs)

    def _counts_by_cost(self, thresholds: Thresholds, quota: _Quota, limit: LengthLimit | None) -> Array:
        """It looks at each source's next samples, and at more of them wherever all were chosen."""
        count, shares, most, _ = quota
        left = self.members.room(thresholds)
        offered = np.minimum(most, (2 * count * shares).astype(np.int64) + 2)
        while True:
            trial = self.members.take(thresholds._replace(is_trial=True), offered)
            counts = by_cost(self.credit, shares, count, offered, self._costs(trial.ids, limit), offered >= left)
            is_short = (counts == offered) & (offered < most)
            if not is_short.any():
                return counts
            offered = np.where(is_short, np.minimum(most, 4 * offered), offered)

    def _hardest(
        self, thresholds: Thresholds, members: Members, shares: Array, ahead: Iterable[Difficulties]
    ) -> Difficulties:
        if not self.curriculum.order.may_run_ahead:
            return thresholds.values
        in_force = (source.difficulties for number, source in members.filtering.items() if shares[number])
        return self.curriculum.plan.hardest(thresholds.values, *ahead, *in_force)

    def _note_caps(self, members: Members, wanted: Array) -> None:
        curriculum = self.curriculum
        for number in np.flatnonzero((members.spent >= curriculum.blend.caps) & (wanted > 0)).tolist():
            name = curriculum.layout.names[number]
            curriculum.messenger.info_once_in_run(
                f"Source {name!r} has given its max_epochs of {curriculum.blend.config.sources[name].max_epochs} "
                f"({members.spent[number]:,} samples), so its weight passes to the others."
            )
