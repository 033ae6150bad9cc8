"""Drawing a window: from the reserve first, no longer than the plan allows, and delivered in its mix."""

from fractions import Fraction
from itertools import chain
from typing import NamedTuple

import numpy as np

from curriculum_sampler.batching.budget.delivery_order import (
    balanced,
    by_visits,
    extremes_first,
    shuffled_within_steps,
)
from curriculum_sampler.batching.budget.distinct import packer_for
from curriculum_sampler.batching.budget.packing import Batches
from curriculum_sampler.batching.budget.queue import OPEN, Steering, Stock
from curriculum_sampler.batching.budget.refill import Refill, shuffled
from curriculum_sampler.batching.budget.spans import window_steps
from curriculum_sampler.batching.budget.supply import Supply
from curriculum_sampler.batching.budget.window_size import WindowSize, WindowSizer
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.order.blended import as_blended
from curriculum_sampler.order.shuffle.generator import first_draw
from curriculum_sampler.order.shuffle.permutation import derive
from curriculum_sampler.order.source import Source, Thresholds, reporting
from curriculum_sampler.plans.plan import LAST_STEP, Difficulties
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.numbers import divided_up

# A plan that has just moved may well move again, and most of a longer window would be packed in vain.
_STEPS_AFTER_A_MOVE = 32
# A reserve of more look-aheads than this is used up first, or it could grow without end.
_LARGEST_RATIONED_RESERVE = 2
_MUCH_LONGER = Fraction(21, 20)
_MOST_TOP_UPS = 3
_MOST_FRUITLESS_WINDOWS = 8
_MOST_STRANDED_COPIES = 256
_STEPS_IN_A_LAST_WINDOW = 3  # at least, at one sample a batch


class _Keys(NamedTuple):
    packing: int
    delivery: int
    ranks: int


class SteeredRefill(Refill):
    def __init__(self, stock: Stock, source: Source, thresholds: Thresholds, given_back: int) -> None:
        """The first `given_back` samples of the reserve have just left the queue."""
        super().__init__(stock, source, thresholds)
        steering = stock.queue.steering
        self._curriculum = source.curriculum
        self._is_pass = source.epoch_is_a_pass
        self._has_rises = any(metric.can_admit_more for metric in self._curriculum.plan.metrics.values())
        self._given_back = given_back
        self._reserve = Supply.of(source, np.array(steering.reserve, np.int64), thresholds).reserve
        self._packed_under = stock.queue.limit
        # The reserve is offered under the thresholds in force, which a source leaves when it begins another pass.
        self._thresholds_of_takes: list[Difficulties] = [source.difficulties] if self._reserve.is_offered.any() else []
        self._before_repeats: int | None = None
        self._fruitless_windows = 0
        self._undelivered = stock.undelivered

    @property
    def _supply(self) -> Supply:
        return Supply(self.source, self._reserve, self.thresholds)

    def result(self) -> tuple[Stock, Source]:
        stock, source = super().result()
        blended = as_blended(source)
        queue = stock.queue
        shares = [] if blended is None else blended.planned_shares(self.thresholds).tolist()
        if blended is not None and self.sizing.per_step > 1:
            batches = shuffled_within_steps(queue.batches, self.sizing.per_step, self._keys().ranks)
            queue = queue.holding(batches, self.budget, queue.limit)
        steering = Steering(self._reserve.ids.tolist(), shares, self._thresholds_to_keep())
        return stock._replace(queue=queue._replace(steering=steering)), source

    def add_window(self) -> None:
        overdue = len(self.waiting)
        batches_before = len(self.batches)
        self._cut_lengths()
        count, self._before_repeats = self._size()
        self._ration_reserve(count)
        ids, _ = self.budget.window(self.waiting, count, self.take, self.sizing.per_step)
        ids = self._with_debts_paid(ids)
        ids = self._with_a_short_rest(ids)
        ids = self._with_the_rest_of_the_pass(ids) if self._is_pass else self._with_the_rest_of_the_run(ids)

        self.source = reporting(self.source, self._thresholds_to_keep())
        self._cut_lengths()  # running ahead may have moved the limit
        if self.is_dry or (not self._is_pass and self.budget.limit != self._packed_under):
            ids = self.with_the_queue(ids)
        self._packed_under = self.budget.limit

        keys = self._keys()
        packed, left = self._packed(ids, overdue, keys.packing)
        self.waiting = ids[left]
        self.batches += self._arranged(shuffled(packed, ids, keys.delivery))
        self._check_progress(has_new_batches=len(self.batches) > batches_before)

    def take(self, count: int) -> Array:
        if self._is_pass:
            count = min(count, self._supply.left_in_pass)
        if self._before_repeats is not None:
            count = min(count, self._before_repeats)
            self._before_repeats -= count
        ids, supply = self._supply.take(count)
        self.source = self._recounted(supply.source)
        self._undelivered = np.concatenate([self._undelivered, ids])
        self._reserve = supply.reserve
        self._thresholds_of_takes.append(self.source.difficulties)
        self.is_dry = len(ids) < count
        return ids

    def _recounted(self, after_take: Source) -> Source:
        """A take that runs ahead may lengthen the cut, also for the samples that were drawn before it."""
        blended = as_blended(after_take)
        limit_before = self._curriculum.length_limit(self.source.difficulties)
        if blended is None or limit_before == self._curriculum.length_limit(after_take.difficulties):
            return after_take
        return blended.recounted(self._undelivered, limit_before)

    def _cut_lengths(self) -> None:
        if not self._is_pass:
            self.budget = self.sizing.budget.cut_to(self._curriculum.length_limit(self.source.difficulties))

    def _size(self) -> WindowSize:
        per_step = self.sizing.per_step
        sizer = WindowSizer(self.budget, per_step, self._supply, self.waiting)
        steps = window_steps(self.budget, per_step, self._curriculum, self.thresholds)
        if self._is_pass:
            ends_in_time = steps is not None and self.goal != OPEN and self.owed() <= steps * per_step
            return sizer.in_pass(None if ends_in_time else steps, self._has_batches_to_spare())
        if self._given_back:
            steps = min(steps or _STEPS_AFTER_A_MOVE, _STEPS_AFTER_A_MOVE)
        return sizer.in_stream(steps)

    def _has_batches_to_spare(self) -> bool:
        """Whether the pass is on time for its epoch, with all of its margin."""
        if self.goal == OPEN:
            return True
        batches = self.sizing.steps * self.sizing.per_step

        def is_on_time(done: int, in_pass: int) -> bool:
            return self.owed() * in_pass >= (in_pass - done) * batches

        by_tokens = is_on_time(self.progress.tokens, self.budget.tokens)
        return by_tokens or is_on_time(self.progress.samples, self.budget.samples)

    def _ration_reserve(self, count: int) -> None:
        """Not where the data ends, since a sample that waited past that would be lost."""
        is_bounded = 0 < len(self._reserve.ids) <= _LARGEST_RATIONED_RESERVE * self.budget.lookahead
        if self._has_rises and is_bounded and not self._is_pass and not self._curriculum.plan.may_run_dry:
            going_in_again = 0 if self._cuts_much_longer() else self._given_back
            self._reserve = self._supply.rationed(count, going_in_again).reserve

    def _cuts_much_longer(self) -> bool:
        """Than under the last window. Its samples could then fill this one too, and so put off a rise once more."""
        before = self._packed_under
        now = self.budget.limit
        return before is not None and now is not None and now.tokens > _MUCH_LONGER * before.tokens

    def _with_debts_paid(self, ids: Array) -> Array:
        """Quotas in tokens can miss where lengths change within a take. The next window would mend that too late."""
        for _ in range(_MOST_TOP_UPS):
            blended = as_blended(self.source)
            if blended is None or self.is_dry or not len(ids):
                break
            _, amounts = blended.amounts(ids)
            debts = blended.debts_without(ids[:0])[blended.shares > 0]
            gap = int(np.ptp(debts)) if len(debts) else 0
            if gap <= 2 * amounts.max():
                break
            count = min(len(ids), divided_up(gap * len(ids), int(amounts.sum())))
            ids = np.concatenate([ids, self.budget.usable(self.take(count))])
        return ids

    def _with_a_short_rest(self, ids: Array) -> Array:
        """Of a tight epoch. Alone, those samples might be too few to make whole steps."""
        if self.sizing.first_goal != OPEN:
            return ids
        left = self._supply.left_in_pass
        if not 0 < left < _STEPS_IN_A_LAST_WINDOW * self.sizing.per_step * self.budget.packer.fewest:
            return ids
        return np.concatenate([ids, self.budget.usable(self.take(left))])

    def _with_the_rest_of_the_run(self, ids: Array) -> Array:
        """If capped sources have too few samples left for a step of their own."""
        blended = as_blended(self.source)
        if blended is None or not self._curriculum.plan.may_run_dry or self.is_dry:
            return ids
        left = blended.left_after(self._reserve.ids, self.thresholds)
        if left >= self.sizing.per_step * self.budget.packer.fewest:
            return ids
        self._before_repeats = None
        ids = np.concatenate([ids, self.budget.usable(self.take(left))])
        self.is_dry = True
        return ids

    def _with_the_rest_of_the_pass(self, ids: Array) -> Array:
        """After a resume, a slower schedule may hold reserved samples back. Once only they are left, it runs ahead."""
        reserved = self._reserve.ids
        if self._supply.left_in_pass or not len(reserved):
            return ids
        final = self._curriculum.plan.difficulties(LAST_STEP)
        due = reserved[self._curriculum.pool.admits(reserved, final)]
        self._reserve = self._reserve.only(np.zeros(len(reserved), bool))
        if len(due):
            self._thresholds_of_takes.append(final)
        return np.concatenate([ids, due])

    def _thresholds_to_keep(self) -> list[Difficulties]:
        """Under "once", a source that begins a pass goes back to the schedule, while harder samples still wait."""
        curriculum = self._curriculum
        before = self.stock.queue.steering
        if not curriculum.order.gives_unseen_first or not self._thresholds_of_takes:
            return []
        if curriculum.data.layout is None:
            has_emptied_reserve = self._is_pass and before.reserve and not len(self._reserve.ids)
            return [curriculum.plan.hardest(*self._thresholds_of_takes)] if has_emptied_reserve else []
        for_reserve = before.ran_ahead if before.reserve else []
        needed = curriculum.plan.hardest(*self._thresholds_of_takes, *for_reserve)
        return [*before.ran_ahead[-1:], needed]  # a few samples of the last window are in this one

    def _keys(self) -> _Keys:
        """A window from the reserve alone leaves the generator where it was, so the step counts too."""
        key = np.array([first_draw(self.source.rng_state)], np.uint64)
        for counter in (self.thresholds.step, len(self.batches)):
            key = derive(key, np.array([counter]))
        return _Keys(*derive(key, np.arange(len(_Keys._fields))).tolist())

    def _packed(self, ids: Array, overdue: int, key: int) -> tuple[Batches, list[int]]:
        pool_size = self.budget.samples if self._is_pass else self.source.pool_size
        holds_most_of_pool = 3 * len(ids) > 2 * pool_size
        packer = packer_for(self.budget.packer, ids, key if holds_most_of_pool else None)
        costs = self.budget.costs(ids)
        if self._is_pass:
            return self.paced(packer, costs, overdue, is_last=not self._supply.left_in_pass)
        if self.is_dry:
            return self.in_whole_steps(packer, costs)
        if self._before_repeats == 0:
            return packer.pack_all(costs, 0)
        return packer.pack_most(costs, overdue)

    def _arranged(self, batches: Batches) -> Batches:
        if not batches:
            return batches
        if self._has_rises and self.budget.packer.is_padded and not self._given_back:
            batches = extremes_first(batches, self.budget.lengths)
        if not self._is_pass:
            batches = by_visits(batches)
        blended = as_blended(self.source)
        if blended is None:
            return batches
        ids = np.fromiter(chain.from_iterable(batches), np.int64)
        sources, amounts = blended.amounts(ids)
        debts = blended.debts_without(np.concatenate([ids, self.waiting]))
        return balanced(batches, sources, amounts, blended.shares, debts)

    def _check_progress(self, has_new_batches: bool) -> None:
        self._fruitless_windows = 0 if has_new_batches else self._fruitless_windows + 1
        fewest = self.budget.packer.fewest
        is_stalled = self._fruitless_windows > _MOST_FRUITLESS_WINDOWS + fewest
        strands_copies = fewest > 1 and len(self.waiting) > max(self.budget.lookahead, _MOST_STRANDED_COPIES)
        if self._is_pass or not (is_stalled or strands_copies):
            return
        if not len(self.waiting):
            raise self.budget.all_too_long()
        raise ConfigError(
            f"At step {self.thresholds.step:,}, the pool has too few different samples for padded batches of "
            f"min_batch_size {fewest}: sample {self.waiting[0]} would be in one of them twice.",
            "Lower min_batch_size, admit more samples, or lower the weight of a tiny source.",
        )
