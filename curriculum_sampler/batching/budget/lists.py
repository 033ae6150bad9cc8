"""The waiting ids during one step: which of them the plan lets in, and how many more each source must give."""

import math
from typing import NamedTuple

import numpy as np

from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.batching.budget.drawing import Drawing
from curriculum_sampler.batching.budget.horizon import (
    FEWEST_STEPS,
    LEAST_LAG,
    Horizon,
    least_steps,
    steps_before_a_late_rise,
    steps_left_for_a_move,
    steps_until_a_move,
    steps_within_lag,
    useful_steps,
)
from curriculum_sampler.batching.budget.mix import among, due_times, parts_of_lists
from curriculum_sampler.batching.budget.packing import Packer
from curriculum_sampler.plans.blend import normalised
from curriculum_sampler.plans.clock import END
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.support.files import Array

_NEARLY_FULL = 0.9
_LOW = 0.75  # of what a packed step wants
_GROWTH = 3  # lengths are only known once they are drawn, so a list grows by at most this many times itself
_FIRST_DRAW = 4
_SEARCHED_FOR_A_RISE = 16
_MOST_FRUITLESS_DRAWS = 8
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Offered(NamedTuple):
    """The waiting samples that this step may have."""

    places: Array  # among the waiting ids
    costs: Array
    batch_parts: Array
    amounts: Array  # in the mixture's unit
    sources: Array

    # By source.
    shares: Array
    debts: Array
    counts: Array
    totals: Array  # of the amounts
    mean_amounts: Array
    step_amount: float  # that a full step is expected to have, of all sources
    batches: float  # that they would fill

    def missing(self, steps: float) -> Array:
        """Count the samples that each source lacks, to last that many steps."""
        wanted = self.debts + self.shares * (steps * self.step_amount)
        return np.asarray(np.ceil(np.maximum(wanted - self.totals, 0) / self.mean_amounts - 1e-9).astype(np.int64))

    @property
    def lasting_amount(self) -> float:
        """Give what the mixture can deliver until the first list runs out."""
        is_active = self.shares > 0
        with np.errstate(over="ignore"):
            return float(((self.totals + self.mean_amounts / 2 - self.debts)[is_active] / self.shares[is_active]).min())


class Lists:
    def __init__(self, budget: Budget, packer: Packer, per_step: int, drawing: Drawing, targets: Targets) -> None:
        self._budget = budget
        self._packer = packer
        self._per_step = per_step
        self._targets = targets
        self._curriculum = drawing.order.curriculum
        self.drawing = drawing
        self.difficulties = targets.difficulties
        self._is_adaptive = bool(self._curriculum.plan.adaptive)
        self._rested_at: Difficulties | None = None  # the last step's thresholds, if they had stood for a while
        self.urgent = 0  # so many of the first waiting ids

    def open(self, last_difficulties: Difficulties) -> None:
        """A source that begins a pass goes back to its schedules, while harder samples of the last may still wait."""
        curriculum = self._curriculum
        waiting = self.drawing.waiting
        has_rested = not waiting.thresholds_moved_at or self._targets.step - waiting.thresholds_moved_at > LEAST_LAG
        self._rested_at = last_difficulties if has_rested else None
        self._follow_the_order()
        if curriculum.order_kind.may_run_ahead and waiting.are_admitted and not curriculum.plan.can_exclude:
            harder = curriculum.plan.hardest(self.difficulties, last_difficulties)
            if harder != self.difficulties and not curriculum.pool.admits(waiting.ids, self.difficulties).all():
                self.difficulties = harder
        self._look()

    def _follow_the_order(self) -> None:
        curriculum = self._curriculum
        drawing = self.drawing
        if curriculum.order_kind.may_run_ahead:
            self.difficulties = curriculum.plan.hardest(self.difficulties, drawing.order.difficulties)
        if self._budget.is_pass and not drawing.waiting.are_admitted and not drawing.order.left_in_pass:
            # After a load, a slower schedule may hold back the last samples of a pass. So it runs ahead to its end.
            final = curriculum.plan.fixed_difficulties(END)
            self.difficulties = {**self.difficulties, **{name: final[name] for name in curriculum.data.indexes}}
            is_admitted = curriculum.pool.admits(drawing.waiting.ids, self.difficulties)
            drawing.waiting = drawing.waiting.without(np.flatnonzero(~is_admitted))

    def _look(self) -> None:
        curriculum = self._curriculum
        drawing = self.drawing
        ids = drawing.waiting.ids
        sources = drawing.sources_of(ids)
        is_offered = drawing.planned_shares[sources] > 0
        if curriculum.plan.can_exclude or not drawing.waiting.are_admitted:
            is_admitted = curriculum.pool.admits(ids, self.difficulties)
            drawing.waiting = drawing.waiting._replace(are_admitted=bool(is_admitted.all()))
            is_offered &= is_admitted
        if curriculum.plan.may_run_dry:
            is_offered = drawing.within_caps(sources, is_offered)
        places = is_offered.nonzero()[0]
        ids = ids[places]
        sources = sources[places]

        # A pass has its number of steps, so it is packed for the longest cut.
        widths = self._budget.lengths[ids] if self._budget.is_pass else self._budget.widths_at(ids, self.difficulties)
        costs = self._packer.costs(widths)
        batch_parts = self._packer.parts_of_a_batch(costs)
        blend = curriculum.plan.blend
        by_tokens = blend is not None and blend.by_tokens
        amounts = (
            curriculum.lengths_of(ids, self.difficulties).clip(1).astype(float) if by_tokens else np.ones(len(ids))
        )

        shares = drawing.planned_shares
        counts = np.bincount(sources, minlength=len(shares))
        if curriculum.plan.may_run_dry:
            shares = normalised(np.where((counts > 0) | (drawing.left > 0), shares, 0))
        totals = np.bincount(sources, amounts, len(shares))
        # A source with an empty list is taken to be like the data.
        is_empty = counts == 0
        mean_cost = self._budget.cost / self._budget.samples
        known = counts + is_empty
        mean_amounts = (totals + is_empty * (mean_cost if by_tokens else 1)) / known
        usual_part = min(1, max(mean_cost / self._packer.budget, 1 / self._packer.most))
        parts = np.bincount(sources, batch_parts, len(shares))
        mean_parts = (parts + is_empty * usual_part) / known
        batches_per_amount = math.fsum((shares * mean_parts / mean_amounts).tolist())
        # A padded batch holds no more of a source than its pool.
        by_pools = float((shares / (drawing.pool_sizes * mean_amounts)).max()) if self._packer.is_padded else 0
        self._is_limited_by_a_pool = by_pools > batches_per_amount
        batches_per_amount = max(batches_per_amount, by_pools)
        step_amount = self._per_step / batches_per_amount if batches_per_amount else 0
        debts = drawing.debts if blend is None else among(shares, drawing.debts)
        self.offered = Offered(
            places,
            costs,
            batch_parts,
            amounts,
            sources,
            shares,
            debts,
            counts,
            totals,
            mean_amounts,
            step_amount,
            math.fsum(parts.tolist()),
        )

    def horizon(self, step: int, steps_per_epoch: int) -> Horizon:
        curriculum = self._curriculum
        moved_at = self.drawing.waiting.thresholds_moved_at
        most = steps_before_a_late_rise(curriculum.plan, self._targets, step, moved_at, curriculum.rules.scale.steps)
        follows_a_move = 0 < moved_at > step - 2 * steps_within_lag(step)
        wanted = most
        if self.drawing.is_repeating:  # repeats must not hold up the unseen samples that a move admits
            wanted = min(most, steps_until_a_move(curriculum.plan, self._targets, curriculum.rules.scale.steps))
        longest = most / _NEARLY_FULL
        if self._packer.is_padded:  # packed lists are topped up as they go
            longest = min(longest, steps_left_for_a_move(step, self.drawing.waiting.outdated_since))
        return Horizon(wanted, least_steps(self._budget, step, steps_per_epoch), longest, follows_a_move, step)

    def dilute(self, is_outdated: Array, horizon: Horizon) -> None:
        """Spread as many new samples through these sources' lists, so that no stretch has only the old ones.

        An order that gives unseen samples first wants the old ones first anyway.
        """
        if self._curriculum.order_kind.gives_unseen_first or not is_outdated.any():
            return
        drawing = self.drawing
        room = self.offered.missing(2 * min(horizon.wanted, self._useful_steps))
        old = len(drawing.waiting.ids)
        drawing.take(np.minimum.reduce([self.offered.counts * is_outdated, room, drawing.left]))
        ids = drawing.waiting.ids
        turns = [parts_of_lists(drawing.sources_of(each), len(is_outdated)) for each in (ids[:old], ids[old:])]
        drawing.waiting = drawing.waiting._replace(ids=ids[np.concatenate(turns).argsort(kind="stable")])
        self._look()

    def top_up(self, horizon: Horizon) -> None:
        """Padded batches need many samples to sort, so their list is used up before it is renewed."""
        if not self.offered.shares.any():
            return
        self._let_new_samples_pass(horizon)
        if not self._is_low(horizon):
            return
        self.drawing.waiting = self.drawing.waiting._replace(outdated_since=0)
        left_over = len(self.offered.places)
        fruitless = 0
        while fruitless < _MOST_FRUITLESS_DRAWS and self._lacking(horizon, _NEARLY_FULL).any():
            counts = np.minimum(self._lacking(horizon), _GROWTH * self.offered.counts + _FIRST_DRAW)
            fruitless = 0 if self.take(counts) else fruitless + 1
        is_renewed = left_over < len(self.offered.places) / 2
        if self._packer.is_padded and is_renewed and horizon.follows_a_move:
            self._lead_with_the_extremes()

    def _is_low(self, horizon: Horizon) -> bool:
        offered = self.offered
        if not self._packer.is_padded:
            return bool(self._lacking(horizon, _LOW).any())
        is_mixed = len(offered.shares) > 1
        lasting_part = min(1, offered.lasting_amount / max(1, float(offered.totals.sum()))) if is_mixed else 1
        if offered.batches * lasting_part < self._per_step - 1e-9 or lasting_part < 1 / 2:
            return True
        # Samples that are shut out leave gaps among the lengths.
        has_gaps = len(offered.places) < len(self.drawing.waiting.ids) and self._is_adaptive
        return has_gaps and bool(self._lacking(horizon, _LOW).any())

    @property
    def leeway(self) -> float:
        """Give the debt that a source may run up: half a batch, or a quarter of a step."""
        offered = self.offered
        batch_amount = offered.step_amount / self._per_step
        if offered.batches:  # a pass's last samples may be so short that they make a step look far larger than it is
            batch_amount = min(batch_amount, float(offered.totals.sum()) / offered.batches)
        return batch_amount * max(1 / 2, self._per_step / 4)

    @property
    def _useful_steps(self) -> float:
        offered = self.offered
        samples_per_step = offered.step_amount * math.fsum((offered.shares / offered.mean_amounts).tolist())
        pool_size = int(self.drawing.pool_sizes[offered.shares > 0].sum())
        return useful_steps(self._budget, max(1, samples_per_step), pool_size)

    def _lacking(self, horizon: Horizon, part: float = 1) -> Array:
        """Count what each source should give now, for its list to last that part of the horizon."""
        offered = self.offered
        steps = min(horizon.wanted, self._useful_steps)
        if self._curriculum.rules.truncation is not None and len(offered.places):
            # Under a longer cut, the same list will last longer.
            longest_costs = self._budget.costs(self.drawing.waiting.ids[offered.places])
            part_left_by_cut = float(offered.costs.sum() / longest_costs.sum())
            steps = min(steps, max(FEWEST_STEPS, horizon.wanted * part_left_by_cut))
        counts = offered.missing(steps * part)
        if self._curriculum.order_kind.gives_unseen_first and counts.any():
            before_harder, before_repeats = self.drawing.left_before(offered.counts)
            # What the schedules admit is drawn first, so that it also comes first.
            ahead = offered.missing(min(steps, horizon.least) * part)
            counts = np.minimum(counts, np.where(before_harder > 0, before_harder, ahead))
            # The next pass begins once the last is delivered. A source whose passes are over at once cannot wait.
            # Nor can one that has fallen behind its share, as when each rise lets in a few more of its last samples.
            soon_needed = offered.shares * offered.step_amount * FEWEST_STEPS / offered.mean_amounts
            is_small = (self.drawing.pool_sizes < soon_needed) & (len(counts) > 1)
            may_repeat = np.where(offered.counts == 0, np.maximum(before_repeats, 1), before_repeats)
            is_behind = offered.debts > self.leeway
            may_repeat = np.where(is_behind, np.maximum(may_repeat, offered.missing(1)), may_repeat)
            counts = np.where(is_small, counts, np.minimum(counts, may_repeat))
        return np.asarray(np.minimum(counts, self.drawing.left))

    def _let_new_samples_pass(self, horizon: Horizon) -> None:
        """A list may be far too long, as when samples are suddenly cut to many times the length.

        New samples then get half of its source's share, ahead of it, until it is short again.
        """
        offered = self.offered
        per_step = offered.shares * offered.step_amount
        is_too_long = offered.totals - offered.debts > per_step * horizon.most + 2 * offered.mean_amounts
        if not is_too_long.any():
            return
        if horizon.follows_a_move:
            self.drawing.waiting = self.drawing.waiting._replace(thresholds_moved_at=horizon.step)
        rounding = self._targets.step * _GOLDEN_RATIO % 1
        counts = (per_step / offered.mean_amounts / 2 + rounding).astype(np.int64) * is_too_long
        before = self._rested_at if self._rested_at != self.difficulties else None
        if before is not None:  # a source may give only a few samples within the lag, so one of those must be new
            counts = np.maximum(counts, _SEARCHED_FOR_A_RISE * is_too_long)
        counts = np.minimum.reduce([counts, self.drawing.left, *self.drawing.left_before(offered.counts)])
        if counts.any():
            self.urgent = self.take(counts, is_first_in_line=True) + self.drawing.waiting.leading_repeats
        if before is not None:
            was_admitted = self._curriculum.pool.admits(self.drawing.waiting.ids[: self.urgent], before)
            self._put_first(np.flatnonzero(~was_admitted))

    def _lead_with_the_extremes(self) -> None:
        """Put the widest batch and the narrowest first.

        Where scores go with length, they hold what a rise has admitted.
        """
        offered = self.offered
        batches = self._packer.tightest(offered.costs)
        if len(batches) < 2 or self._curriculum.order_kind.is_sorted:
            return
        self._put_first(offered.places[[batches[0][0], batches[-1][0]]])

    def _lead_with_repeats(self) -> None:
        """Mark all offered samples as repeats. Else those that are left at a rise could come long after it."""
        drawing = self.drawing
        repeats = self.offered.places
        drawing.waiting = drawing.waiting._replace(leading_repeats=0)
        self._put_first(repeats)
        drawing.waiting = drawing.waiting._replace(leading_repeats=len(repeats))

    def _put_first(self, leaders: Array) -> None:
        """Move these places to the front of the line, but behind any leading repeats."""
        ids = self.drawing.waiting.ids
        repeats = self.drawing.waiting.leading_repeats
        in_line = np.concatenate([leaders, np.delete(np.arange(len(ids)), leaders)])
        repeats_first = in_line[np.argsort(in_line >= repeats, kind="stable")]
        self.drawing.waiting = self.drawing.waiting._replace(ids=ids[repeats_first])
        self._look()

    def take(self, counts: Array, is_first_in_line: bool = False) -> int:
        are_repeats = self.drawing.is_repeating
        added = self.drawing.take(counts, is_first_in_line)
        self._follow_the_order()
        self._look()
        if are_repeats:
            self._lead_with_repeats()
        return added

    def due(self) -> Array:
        """Give the offered samples that keep to the mix, by their numbers, the most overdue first."""
        offered = self.offered
        if len(offered.shares) == 1:
            return np.arange(len(offered.places))
        times = due_times(offered.sources, offered.amounts, offered.shares, offered.debts)
        in_turn = times.argsort(kind="stable")
        if self._is_limited_by_a_pool:  # then later samples would only crowd its own out of their batch
            count = int(times[in_turn].searchsorted(offered.step_amount, "right"))
            return in_turn[: max(count, self._per_step * self._packer.fewest)]
        count = int(times[in_turn].searchsorted(offered.lasting_amount, "right"))
        for_a_step = int(offered.batch_parts[in_turn].cumsum().searchsorted(self._per_step)) + 1
        return in_turn[: max(count, for_a_step, self._per_step * self._packer.fewest)]
