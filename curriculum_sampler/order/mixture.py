"""The order of a mixture. Quotas say how many ids each source gives, and a raw draw per slot says where."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.index.token_counts import TokenCounts
from curriculum_sampler.order.learning import Outcomes
from curriculum_sampler.order.members import Members, Taken
from curriculum_sampler.order.protocol import ENDLESS, Order
from curriculum_sampler.order.quotas import (
    after_one_source,
    by_cost,
    by_deadline,
    debts,
    sums_by_source,
    whole_samples,
    whole_samples_over,
)
from curriculum_sampler.order.results.in_mixture import Learners
from curriculum_sampler.order.shuffle.generator import RngState, advanced, first_draw, new_generator
from curriculum_sampler.plans.blend import normalised
from curriculum_sampler.plans.clock import Reading
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.plans.truncation import LengthLimit, limited
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.mixture import MIXTURE, MixedCurriculum
from curriculum_sampler.support.files import Array

_SOURCE_BITS = np.uint64(2**16 - 1)
# A take that runs ahead may move the length that samples are cut to, and with it what each source should give.
_TRIES_AT_A_LIMIT = 2
_STEPS_WORTH_A_JUMP = 4
_MOST_OFF_ITS_SHARE = 4  # samples, or steps where each is of one source


class _Quota(NamedTuple):
    """Holds what a take asks of the sources."""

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
    order: "MixtureOrder"


class MixtureOrder(NamedTuple):
    members: Members
    generator: np.random.Generator
    rng_state: RngState
    difficulties: Difficulties
    shares: Array  # those of the last move
    credit: Array
    last_source: int | None = None  # where each step is of one source

    @classmethod
    def start(cls, curriculum: Curriculum, step: int, rng_state: RngState) -> "MixtureOrder":
        mixed = cast(MixedCurriculum, curriculum)
        members = Members.start(mixed, step, first_draw(rng_state), {})
        difficulties = mixed.plan.fixed_difficulties(Reading.of_step(max(1, step)))
        shares = mixed.blend.shares_at(Reading.of_step(max(1, step)))
        return cls(members, new_generator(), advanced(rng_state, 1), difficulties, shares, np.zeros(len(shares)))

    @classmethod
    def decode(cls, curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> "MixtureOrder":
        mixed = cast(MixedCurriculum, curriculum)
        members = Members.decode(mixed, step, saved)
        scheduled = mixed.plan.fixed_difficulties(Reading.of_step(max(1, step)))
        difficulties = mixed.plan.as_listed({**scheduled, **saved["current_difficulties"]})
        has_same_sources = list(saved["names"]) == mixed.layout.names and saved["unit"] == mixed.blend.config.unit
        if has_same_sources and step:
            shares = np.array(saved["shares"], float)
            credit = np.array(saved["credit"], float) / _tokens_per_credit(mixed)
        else:
            shares = mixed.blend.shares_at(Reading.of_step(max(1, step)))
            credit = np.zeros(len(shares))
        last_source = (
            mixed.layout.numbers.get(saved["last_source"])
            if "last_source" in saved and mixed.blend.has_one_source_per_step
            else None
        )
        return cls(members, new_generator(), saved["np_rng_state"], difficulties, shares, credit, last_source)

    def encode(self) -> dict[str, Any]:
        return {
            "order": MIXTURE,
            "np_rng_state": advanced(self.rng_state, 0),
            "current_difficulties": dict(self.difficulties),
            "unit": self.curriculum.blend.config.unit,
            "shares": self.shares.tolist(),
            "credit": (self.credit * _tokens_per_credit(self.curriculum)).tolist(),
            **({} if self.last_source is None else {"last_source": self.curriculum.layout.names[self.last_source]}),
            **self.members.encode(),
        }

    def rebound(self, curriculum: Curriculum) -> "MixtureOrder":
        mixed = cast(MixedCurriculum, curriculum)
        credit = self.credit * (_tokens_per_credit(self.curriculum) / _tokens_per_credit(mixed))
        return self._replace(members=self.members.rebound(mixed), credit=credit)

    def rescheduled(self, curriculum: Curriculum, step: int) -> "MixtureOrder":
        return self._replace(members=self.members.rescheduled(cast(MixedCurriculum, curriculum), step))

    def grown(self, curriculum: Curriculum, step: int) -> "MixtureOrder":
        mixed = cast(MixedCurriculum, curriculum)
        return self.rebound(mixed)._replace(members=self.members.grown(mixed, step))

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
        return int(self.pool_sizes[self.shares > 0].sum())

    @property
    def pool_sizes(self) -> Array:
        sizes: Array = self.curriculum.layout.sizes.copy()
        for number, source in self.members.filtering.items():
            sizes[number] = source.pool_size
        return sizes

    def consumed_by_name(self, held: Array) -> dict[str, int]:
        layout = self.curriculum.layout
        undelivered = np.bincount(layout.sources_of(held), minlength=len(layout.names))
        return layout.by_name(self.members.given - self.members.skipped - undelivered)

    def left_in_run(self, targets: Targets) -> int:
        rooms = self.members.room(targets)[self._shares(targets) > 0].tolist()
        return int(max(rooms, default=0) if self.curriculum.blend.has_one_source_per_step else sum(rooms))

    def begin_epoch(self) -> "MixtureOrder":
        return self

    def at(self, targets: Targets) -> "MixtureOrder":
        shares = self._shares(targets)
        return self._replace(difficulties=self._hardest(targets, self.members, shares, ()), shares=shares)

    def take(self, targets: Targets, count: int) -> tuple[Array, "MixtureOrder"]:
        """Take `count` ids, or fewer if the sources run out."""
        in_turn, counts, order = self._moved(targets, count)
        # Sorting the draws shuffles the sources' numbers in their low bits. A source's ids keep their order.
        self.generator.bit_generator.state = self.rng_state
        draws = self.generator.bit_generator.random_raw(len(in_turn)) & ~_SOURCE_BITS
        draws |= np.arange(len(counts), dtype=np.uint64).repeat(counts)
        draws.sort()
        ids = np.empty_like(in_turn)
        source_by_slot = draws.astype(np.uint8 if len(counts) <= 256 else np.uint16)
        ids[source_by_slot.argsort(kind="stable")] = in_turn
        return ids, order

    def skip(self, targets: Targets, count: int, steps: int) -> "MixtureOrder":
        order = self
        for done in range(steps):
            if steps - done > _STEPS_WORTH_A_JUMP and (jumped := order._jumped(targets, count, steps - done)):
                return jumped
            order = order._moved(targets.later(done), count, reads=False).order
        return order

    def _jumped(self, targets: Targets, count: int, steps: int) -> "MixtureOrder | None":
        """Make all the steps in one move, where that gives just what they would. No cap may be reached in them."""
        if (
            self.members.needs_reading
            or _goes_by_cost(self.curriculum)
            or self.curriculum.blend.has_one_source_per_step
        ):
            return None
        shares = self._shares(targets)
        paid = whole_samples_over(steps, self.credit, shares, count)
        if paid is None:
            return None
        members = self.members.skip(targets, paid.counts)
        rng_state = advanced(self.rng_state, count * steps)
        return MixtureOrder(members, self.generator, rng_state, targets.difficulties, shares, paid.credit)

    def steps_before_a_cap(self, targets: Targets, count: int) -> int:
        """Count the steps of this size in which no source can reach its cap."""
        shares = self._shares(targets)
        most_off = _MOST_OFF_ITS_SHARE * (count if self.curriculum.blend.has_one_source_per_step else 1)
        room = self.members.room(targets)[shares > 0] - most_off
        return max(0, int((room / (count * shares[shares > 0])).min(initial=ENDLESS)) - 1)

    def take_each(self, targets: Targets, counts: Array) -> tuple[Array, "MixtureOrder"]:
        """Give that many ids of each source in turn, for a batcher that keeps to the shares itself."""
        taken = self.members.take(targets, counts)
        difficulties = self.curriculum.plan.hardest(self.difficulties, *taken.ran_ahead)
        rng_state = advanced(self.rng_state, len(taken.ids))
        return taken.ids, self._replace(members=taken.members, rng_state=rng_state, difficulties=difficulties)

    # As `Learning`, where its sources are.

    def hearing(self, outcomes: Sequence[Outcomes], last_step: int) -> "MixtureOrder":
        return self._replace(members=self.members._replace(filtering=self._learners.hearing(outcomes, last_step)))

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

    def _shares(self, targets: Targets) -> Array:
        shares = cast(Array, targets.shares)
        if not self.curriculum.plan.may_run_dry:
            return shares
        is_spent = self.members.room(targets) <= 0
        return normalised(np.where(is_spent, 0, shares)) if is_spent.any() else shares

    def _moved(self, targets: Targets, count: int, reads: bool = True) -> "_Move":
        blend = self.curriculum.blend
        quota = self._quota(targets, count)
        if blend.has_one_source_per_step:
            counts, credit, taken = self._paid_by_one_source(targets, quota, reads)
        elif _goes_by_cost(self.curriculum):
            counts, credit, taken = self._paid_by_cost(targets, quota)
        else:
            counts, credit, taken = self._paid_in_samples(targets, quota, reads)
        members = taken.members
        if blend.has_caps and not targets.is_trial:
            self.note_caps((members.room_in_caps < (count if blend.has_one_source_per_step else 1)) & (counts > 0))
        difficulties = self._hardest(targets, members, quota.shares, taken.ran_ahead)
        rng_state = advanced(self.rng_state, quota.total)
        source = int(counts.argmax()) if blend.has_one_source_per_step else None
        after = MixtureOrder(members, self.generator, rng_state, difficulties, quota.shares, credit, source)
        return _Move(taken.ids, counts, after)

    def _quota(self, targets: Targets, count: int) -> _Quota:
        shares = self._shares(targets)
        most = np.where(shares > 0, count, 0)
        if not self.curriculum.plan.may_run_dry:
            return _Quota(count, shares, most, None)
        room = np.maximum(self.members.room(targets), 0)
        most = np.minimum(most, room)
        if self.curriculum.blend.has_one_source_per_step:  # then a source is spent once it cannot fill a step
            count = int(most.max())
            return _Quota(count, normalised(np.where(most == count, shares, 0)), most, room)
        return _Quota(min(count, int(most.sum())), shares, most, room)

    def _paid_in_samples(self, targets: Targets, quota: _Quota, reads: bool) -> _Payment:
        members = self.members
        owed = debts(self.credit, quota.shares, quota.total, quota.room)
        counts = whole_samples(owed, quota.total, quota.most)
        if reads or members.needs_reading:
            taken = members.take(targets, counts)
        else:
            taken = Taken(counts[:0], [], members.skip(targets, counts))
        return _Payment(counts, owed - counts, taken)

    def _paid_by_one_source(self, targets: Targets, quota: _Quota, reads: bool) -> _Payment:
        members = self.members
        goes_by_cost = _goes_by_cost(self.curriculum)
        worths = quota.total * (self.curriculum.mean_lengths if goes_by_cost else np.ones(len(quota.shares)))
        source = by_deadline(self.credit, quota.shares, worths)[0]
        counts = np.zeros(len(worths), np.int64)
        counts[source] = quota.total
        if reads or members.needs_reading or goes_by_cost:
            taken = members.take(targets, counts)
        else:
            taken = Taken(counts[:0], [], members.skip(targets, counts))
        paid = quota.total
        if goes_by_cost:
            limit = self._limit_in_force(targets, taken.members, quota.shares, taken.ran_ahead)
            paid = int(self._costs(taken.ids, limit).sum())
        return _Payment(counts, after_one_source(self.credit, quota.shares, source, paid), taken)

    def _paid_by_cost(self, targets: Targets, quota: _Quota) -> _Payment:
        limit = self._limit_in_force(targets, self.members, quota.shares, ())
        for _ in range(_TRIES_AT_A_LIMIT):
            chosen_under = limit
            counts = self._counts_by_cost(targets, quota, chosen_under)
            taken = self.members.take(targets, counts)
            limit = self._limit_in_force(targets, taken.members, quota.shares, taken.ran_ahead)
            if limit == chosen_under:
                break
        costs = self._costs(taken.ids, limit)
        paid = sums_by_source(costs, counts)
        room = None if quota.room is None else np.where(counts == quota.room, paid, np.inf)
        credit = debts(self.credit, quota.shares, int(paid.sum()), room) - paid
        return _Payment(counts, credit, taken)

    def _limit_in_force(
        self, targets: Targets, members: Members, shares: Array, ahead: Iterable[Difficulties]
    ) -> LengthLimit | None:
        if self.curriculum.rules.truncation is None:
            return None
        return self.curriculum.length_limit(self._hardest(targets, members, shares, ahead))

    def _costs(self, ids: Array, limit: LengthLimit | None) -> Array:
        lengths = cast(TokenCounts, self.curriculum.data.lengths).values.take(ids)
        return np.asarray(np.maximum(limited(lengths, limit).astype(np.int64), 1))

    def _counts_by_cost(self, targets: Targets, quota: _Quota, limit: LengthLimit | None) -> Array:
        """Count each source's part by looking at its next samples, and at more of them wherever all were chosen."""
        count, shares, most, _ = quota
        left = self.members.room(targets)
        offered = np.minimum(most, (2 * count * shares).astype(np.int64) + 2)
        while True:
            trial = self.members.take(targets._replace(is_trial=True), offered)
            counts = by_cost(self.credit, shares, count, offered, self._costs(trial.ids, limit), offered >= left)
            is_short = (counts == offered) & (offered < most)
            if not is_short.any():
                return counts
            offered = np.where(is_short, np.minimum(most, 4 * offered), offered)

    def _hardest(
        self, targets: Targets, members: Members, shares: Array, ahead: Iterable[Difficulties]
    ) -> Difficulties:
        if not self.curriculum.order_kind.may_run_ahead:
            return targets.difficulties
        in_force = (source.difficulties for number, source in members.filtering.items() if shares[number])
        return self.curriculum.plan.hardest(targets.difficulties, *ahead, *in_force)

    def note_caps(self, has_run_out: Array) -> None:
        curriculum = self.curriculum
        for number in np.flatnonzero(has_run_out).tolist():
            name = curriculum.layout.names[number]
            curriculum.messenger.info_once_in_run(
                f"Source {name!r} has given its max_epochs of {curriculum.blend.config.sources[name].max_epochs} "
                f"({curriculum.blend.caps[number]:,} samples), so its weight passes to the others."
            )


def as_mixture(order: Order) -> MixtureOrder | None:
    return None if order.curriculum.data.layout is None else cast(MixtureOrder, order)


def _goes_by_cost(curriculum: MixedCurriculum) -> bool:
    """Tell whether samples must be weighed. Where all have one length, shares of tokens are shares of samples."""
    can_differ = not curriculum.has_one_length or curriculum.rules.truncation is not None
    return curriculum.blend.by_tokens and (can_differ or curriculum.settings.budget is not None)


def _tokens_per_credit(curriculum: MixedCurriculum) -> int:
    """A state holds the credit in the config's unit."""
    lengths = curriculum.data.lengths
    is_in_samples = curriculum.blend.by_tokens and not _goes_by_cost(curriculum)
    return max(1, lengths.longest) if is_in_samples and lengths is not None else 1
