"""An order as a budget draws from it, source by source. A run without a mixture is one source."""

from typing import cast

import numpy as np

from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.batching.budget.waiting import Waiting
from curriculum_sampler.order.falling import FallingOrder
from curriculum_sampler.order.kinds import not_counting
from curriculum_sampler.order.members import own_targets
from curriculum_sampler.order.mixture import MixtureOrder, as_mixture
from curriculum_sampler.order.protocol import Order
from curriculum_sampler.order.sieve import unsieved
from curriculum_sampler.order.sorted import SortedOrder
from curriculum_sampler.plans.blend import NO_CAP
from curriculum_sampler.plans.plan import Targets
from curriculum_sampler.support.files import Array

_NO_LIMIT = NO_CAP


class Drawing:
    """Draws the samples of one step. Its arrays have an entry per source."""

    def __init__(self, budget: Budget, order: Order, targets: Targets, waiting: Waiting, epoch: int) -> None:
        self._budget = budget
        self._targets = targets
        self._epoch = epoch
        self._layout = order.curriculum.data.layout
        self.order = order.at(targets)
        self.waiting = waiting
        self.planned_shares = np.ones(1) if targets.shares is None else targets.shares
        self._shut_out: Array | int = 0  # of the waiting samples
        self._catch_up()

    @property
    def _mixture(self) -> MixtureOrder | None:
        return as_mixture(self.order)

    @property
    def debts(self) -> Array:
        """Give what each source has fallen short of its share by, in the mixture's unit."""
        return np.zeros(1) if self._mixture is None else self._mixture.credit

    def sources_of(self, ids: Array) -> Array:
        return np.zeros(len(ids), np.intp) if self._layout is None else self._layout.sources_of(ids).astype(np.intp)

    @property
    def pool_sizes(self) -> Array:
        if self._mixture is not None:
            return np.maximum(self._mixture.pool_sizes, 1)
        return np.array([self._budget.samples if self._budget.is_pass else self.order.pool_size])

    @property
    def left(self) -> Array:
        """Give what each source may still deliver: in this pass, or within its cap."""
        if self._mixture is not None:
            return np.asarray(np.maximum(self._mixture.members.room(self._targets) + self._shut_out, 0))
        return np.array([self.order.left_in_pass if self._budget.is_pass else _NO_LIMIT])

    def within_caps(self, sources: Array, is_offered: Array) -> Array:
        """A cap counts what is delivered. Waiting samples that are shut out leave room for others, and then lose it."""
        if self._mixture is None:
            return is_offered
        room = self._mixture.members.room(self._targets)
        self._shut_out = np.bincount(sources[~is_offered], minlength=len(room))
        for number in np.flatnonzero(room + self._shut_out < 0).tolist():
            too_many = -(room + self._shut_out)[number]
            is_offered[np.flatnonzero(is_offered & (sources == number))[-too_many:]] = False
        self._shut_out = np.bincount(sources[~is_offered], minlength=len(room))
        return is_offered

    def left_before(self, waiting: Array) -> tuple[Array, Array]:
        """Give what each has before it runs ahead of its schedules, and what it has before it repeats a sample."""
        before_harder = np.full(len(self.planned_shares), _NO_LIMIT)
        before_repeats = before_harder.copy()
        kind = self.order.curriculum.order_kind
        if not kind.gives_unseen_first:
            return before_harder, before_repeats
        members = {0: self.order} if self._mixture is None else self._mixture.members.filtering
        for number, member in members.items():
            if not self.planned_shares[number]:
                continue
            order = member.at(own_targets(self._targets, member))
            if not order.epoch_is_a_pass:
                holds_unseen = self.is_repeating and self.waiting.were_unseen
                before_repeats[number] = 0 if holds_unseen else order.left_before_repeats
                continue
            before_repeats[number] = order.left_in_pass
            if isinstance(own := unsieved(order), SortedOrder):
                before_harder[number] = own.reach_among_ties(int(waiting[number]))
            elif order.left_before_repeats != order.left_in_pass:
                before_harder[number] = order.left_before_repeats
        return before_harder, before_repeats

    def take(self, counts: Array, is_first_in_line: bool = False) -> int:
        """Add that many of each source to the waiting ids, less those that are skipped. Count the added ones."""
        budget = self._budget
        were_unseen = not self.is_repeating
        if self._mixture is None:
            drawn, self.order = self.order.take(self._targets, int(counts[0]))
        else:
            drawn, self.order = self._mixture.take_each(self._targets, counts)
        ids = budget.usable(drawn)
        if len(ids) < len(drawn):
            self.order = not_counting(self.order, drawn[~np.isin(drawn, ids)])
        waiting = self.waiting
        place = waiting.leading_repeats if is_first_in_line else len(waiting.ids)
        in_line = [waiting.ids[:place], ids, waiting.ids[place:]]
        self.waiting = waiting._replace(ids=np.concatenate(in_line, dtype=np.int64), were_unseen=were_unseen)
        if budget.is_pass:
            cost = waiting.drawn_cost + int(budget.costs(ids).sum())
            self.waiting = self.waiting._replace(drawn_samples=waiting.drawn_samples + len(ids), drawn_cost=cost)
        return len(ids)

    @property
    def is_repeating(self) -> bool:
        """Tell whether the "once" order, under a fall or a window, has no admitted sample that is unseen."""
        has_fallen = self.order.curriculum.order_kind.gives_unseen_first and not self._budget.is_pass
        return has_fallen and self._mixture is None and not cast(FallingOrder, unsieved(self.order)).has_unseen

    @property
    def is_late(self) -> bool:
        """Tell whether the pass is that of an earlier epoch."""
        return self._budget.is_pass and self.waiting.pass_number < self._epoch

    def _catch_up(self) -> None:
        if self.is_late and not len(self.waiting.ids) and not self.order.left_in_pass:
            self.begin_pass()

    def begin_pass(self) -> None:
        self.order = self.order.begin_epoch().at(self._targets)
        self.waiting = self.waiting._replace(pass_number=self.waiting.pass_number + 1, drawn_samples=0, drawn_cost=0)

    def rest_of_pass(self) -> Array:
        """Give the ids that the pass has still to give, without moving."""
        left = self.order.left_in_pass
        if not left:
            return self.waiting.ids[:0]
        ids, _ = self.order.take(self._targets._replace(is_trial=True), left)
        return self._budget.usable(ids)
