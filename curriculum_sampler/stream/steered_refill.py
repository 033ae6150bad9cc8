"""The windows of format 3: from the reserve first, no longer than the plan allows, and delivered in its mix."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.pool.curriculum import LAST_STEP, Difficulties
from curriculum_sampler.pool.schedules import first_step_where
from curriculum_sampler.stream.balance import balanced, shuffled_within_steps
from curriculum_sampler.stream.distinct import DistinctPacker, by_visits
from curriculum_sampler.stream.generator import first_draw
from curriculum_sampler.stream.packing import Batches, Packer
from curriculum_sampler.stream.permutation import derive
from curriculum_sampler.stream.queue import OPEN, Steering, Stock
from curriculum_sampler.stream.refill import Refill, shuffled
from curriculum_sampler.stream.reserve import Reserve
from curriculum_sampler.stream.source import Blended, Source, Thresholds, as_blended, reporting
from curriculum_sampler.stream.spans import steps_until_rise, window_steps
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.numbers import divided_up

_TRIES_AT_A_SIZE = 3
_MOST_FRUITLESS_WINDOWS = 8
# A window is not cut to less than one of this many parts, since a small one packs badly.
_MOST_PARTS = 4
# A plan that has just moved may well move again, and most of a longer window would be packed in vain.
_STEPS_AFTER_A_MOVE = 32
# What a source that runs out may fall short of its share in one window.
_SHORTFALL = 0.01


class _Keys(NamedTuple):
    packing: int
    order: int
    ranks: int


class SteeredRefill(Refill):
    def __init__(self, stock: Stock, source: Source, thresholds: Thresholds, given_back: int) -> None:
        """The first `given_back` samples of the reserve have just left the queue."""
        super().__init__(stock, source, thresholds)
        self._curriculum = source.curriculum
        self._is_pass = source.epoch_is_a_pass
        self._given_back = given_back
        self._steps = window_steps(self.budget, self.plan.per_step, self._curriculum, thresholds.step)
        self._has_rises = any(metric.can_admit_more for metric in self._curriculum.metrics.values())
        self._packed_under = stock.queue.limit
        self._ran_ahead = stock.queue.steering.ran_ahead
        self._reserve = self._as_reserve(np.array(stock.queue.steering.reserve, np.int64))
        self._had_reserve = bool(len(self._reserve.ids))
        self._takes_need: list[Difficulties] = []
        self._left_before_repeats: int | None = None
        self._fruitless_windows = 0

    def result(self) -> tuple[Stock, Source]:
        stock, source = super().result()
        blended, queue = as_blended(source), stock.queue
        shares = [] if blended is None else blended.planned_shares(self.thresholds).tolist()
        if blended is not None and self.plan.per_step > 1:
            batches = shuffled_within_steps(queue.batches, self.plan.per_step, self._keys().ranks)
            queue = queue.holding(batches, self.budget, queue.limit)
        steering = Steering(self._reserve.ids.tolist(), shares, self._thresholds_to_keep())
        return stock._replace(queue=queue._replace(steering=steering)), source

    def add_window(self) -> None:
        overdue, batches_before = len(self.waiting), len(self.batches)
        self._cut_lengths()
        count = self._window_size()
        ids, _ = self.budget.window(self.waiting, count, self.take, self.plan.per_step)
        ids = self._with_the_last_few(self._with_debts_paid(ids))
        self.source = reporting(self.source, self._thresholds_to_keep())
        self._cut_lengths()
        if self.is_dry or self._has_outgrown_the_queue():
            ids = self.with_the_queue(ids)
        keys = self._keys()
        packed, left = self._packed(ids, overdue, keys.packing)
        self.waiting = ids[left]
        self.batches += self._in_order(shuffled(packed, ids, keys.order))
        self._check_progress(len(self.batches) > batches_before)

    def take(self, count: int) -> Array:
        if self._is_pass:
            count = min(count, self._left_in_pass())
        if self._left_before_repeats is not None:
            count = min(count, self._left_before_repeats)
            self._left_before_repeats -= count
        ids, self.source, self._reserve = self._drawn(count)
        self._takes_need.append(self.source.difficulties)
        self.is_dry = len(ids) < count
        return ids

    def share_of_owed(self, weights: Array) -> int:
        """Where `max_batch_size` fills batches, short samples that are yet to come need more than their tokens say."""
        by_samples = self.share_by(len(weights), self.progress.samples, self.budget.samples)
        return min(super().share_of_owed(weights), by_samples)

    def _drawn(self, count: int) -> tuple[Array, Source, Reserve]:
        """The next ids, and what they leave. Nothing is changed."""
        blended = as_blended(self.source)
        if blended is not None:
            return blended.take_after(self._reserve, self.thresholds, count)
        given, rest = self._reserve.split(np.array([count]))
        if len(given.ids) == count:
            return given.ids, self.source, rest
        ids, source = self.source.take(self.thresholds, count - len(given.ids), None)
        return np.concatenate([given.ids, ids], dtype=np.int64), source, rest

    def _as_reserve(self, ids: Array) -> Reserve:
        layout = self._curriculum.layout
        sources = np.zeros(len(ids), np.int64) if layout is None else layout.sources_of(ids).astype(np.int64)
        return Reserve(ids, sources, self._curriculum.admits(ids, self.source.difficulties))

    def _offered(self) -> int:
        return int(self._reserve.is_offered.sum())

    def _left_in_pass(self) -> int:
        return self.source.left_in_pass + self._offered()

    def _window_size(self) -> int:
        waiting, step = len(self.waiting), self.thresholds.step
        if self._is_pass:
            return self._size_in_pass(waiting)
        if self._given_back:
            self._steps = min(self._steps or _STEPS_AFTER_A_MOVE, _STEPS_AFTER_A_MOVE)
        count = self.budget.count_from_pool(self.source.pool_size, waiting)
        if self.budget.packer.is_padded and self.source.pool_size:  # copies would pack no better
            count = max(1, min(count, self.source.pool_size - waiting))
        if (unseen := self.source.left_before_repeats) is not None:
            self._left_before_repeats = unseen + self._offered() or None
            count = min(count, self._left_before_repeats or count)
            if not unseen and self._steps is not None:  # repeats must not hold up what a rise admits
                self._steps = min(self._steps, steps_until_rise(self._curriculum, step) or self._steps)
        count = self._cut_before_running_ahead(self._cut_to_span(self._cut_at_a_cap(count)))
        self._ration_old_samples(count)
        return count

    def _size_in_pass(self, waiting: int) -> int:
        left = self._left_in_pass()
        count = self.budget.even_count(left, waiting)
        ends_soon = self._steps is not None and self.goal != OPEN and self.owed() <= self._steps * self.plan.per_step
        if not count or ends_soon:
            return count
        windows = divided_up(left, self._cut_to_span(count))
        count = divided_up(left, windows)  # so that the last is not small
        return self._cut_before_running_ahead(count) if self._has_batches_to_spare() else count

    def _has_batches_to_spare(self) -> bool:
        """Whether the pass is on time for its epoch, with all of its margin."""
        batches = self.plan.steps * self.plan.per_step
        amounts = (self.budget.tokens, self.progress.tokens), (self.budget.samples, self.progress.samples)
        return self.goal == OPEN or any(self.owed() * whole >= (whole - done) * batches for whole, done in amounts)

    def _cut_before_running_ahead(self, count: int) -> int:
        """Under "once", harder samples would else be mixed into a window while the schedule still has others."""
        if self._curriculum.settings.order != "once" or self._steps is None:
            return count

        def runs_ahead(size: int) -> bool:
            return self._drawn(size)[1].difficulties != self.thresholds.values

        smallest = divided_up(count, _MOST_PARTS)
        if not runs_ahead(count) or runs_ahead(smallest):
            return count
        return first_step_where(runs_ahead, smallest, count) - 1

    def _cut_to_span(self, count: int) -> int:
        if self._steps is None:
            return count
        most_batches = self._steps * self.plan.per_step
        count = self._scaled_down(count, self._batches_for(self._peek(count), packs=False), most_batches)
        for _ in range(_TRIES_AT_A_SIZE):
            batches = self._batches_for(self._peek(count), packs=True) - 1  # the last one waits
            if batches <= most_batches:
                break
            count = self._scaled_down(count, batches, most_batches)
        return count

    def _scaled_down(self, count: int, batches: int, most_batches: int) -> int:
        waiting = len(self.waiting)
        return count if batches <= most_batches else max(1, (waiting + count) * most_batches // batches - waiting)

    def _peek(self, count: int) -> Array:
        """The window that this many more would make."""
        return np.concatenate([self.waiting, self.budget.usable(self._drawn(count)[0])])

    def _batches_for(self, ids: Array, packs: bool) -> int:
        """About how many these samples will make. Packing them tells better, and takes longer."""
        budget, weights = self.budget, self.budget.weights(ids)
        tokens = int(weights.sum())
        at_least = max(divided_up(tokens, budget.max_tokens), divided_up(len(ids), budget.packer.most))
        return max(at_least, self._packer(ids, 0).fewest_batches(weights)) if packs else at_least

    def _cut_at_a_cap(self, count: int) -> int:
        """A source that runs out inside a window would be spread thinly over all of it."""
        blended = as_blended(self.source)
        if blended is None or not self._curriculum.may_run_dry:
            return count
        for _ in range(_TRIES_AT_A_SIZE):
            ids = self._drawn(count)[0]
            lasts = blended.lasting_share(self._reserve, self.thresholds, ids, _SHORTFALL)
            if lasts == 1:
                break
            count = int(len(ids) * lasts) + 1
        return count

    def _ration_old_samples(self, count: int) -> None:
        """A large reserve from before a rise would hide it. So it fills half of a window, unless passes must end."""
        reserve, curriculum = self._reserve, self._curriculum
        if not self._has_rises or curriculum.settings.order == "once" or curriculum.may_run_dry:
            return
        if len(reserve.ids) > 2 * self.budget.lookahead:  # or it could grow without end
            return
        blended = as_blended(self.source)
        shares = np.ones(1) if blended is None else blended.planned_shares(self.thresholds)
        is_old = reserve.is_offered & (np.arange(len(reserve.ids)) >= self._given_back)
        must_wait = is_old & (reserve.turns(is_old) > count * shares[reserve.sources] / 2)
        self._reserve = reserve._replace(is_offered=reserve.is_offered & ~must_wait)

    def _with_debts_paid(self, ids: Array) -> Array:
        """Quotas in tokens can miss where lengths change within a take. The next take would make up for it too late."""
        for _ in range(_TRIES_AT_A_SIZE):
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

    def _with_the_last_few(self, ids: Array) -> Array:
        """Where a pass or the run ends, the samples that would else be left behind."""
        blended = as_blended(self.source)
        if blended is not None and self._curriculum.may_run_dry and not self.is_dry:
            left = blended.left_in_run(self.thresholds, self._reserve.ids)
            if left < self.plan.per_step * self.budget.packer.fewest:
                ids = np.concatenate([ids, self.budget.usable(self.take(left))])
                self.is_dry = True
        if self._is_pass and not self._left_in_pass() and len(self._reserve.ids):
            # A resume under a slower schedule has held them back, and now that schedule has to run ahead.
            final = self._curriculum.difficulties(LAST_STEP)
            due = self._reserve.ids[self._curriculum.admits(self._reserve.ids, final)]
            self._reserve = self._as_reserve(ids[:0])
            self._takes_need.append(final if len(due) else self.source.difficulties)
            ids = np.concatenate([ids, due])
        return ids

    def _thresholds_to_keep(self) -> list[Difficulties]:
        """Under "once", a source that begins a pass goes back to the schedule, while harder samples still wait."""
        curriculum = self._curriculum
        if curriculum.settings.order != "once" or not self._takes_need:
            return []
        if curriculum.layout is None:
            is_flushed = self._is_pass and self._had_reserve and not len(self._reserve.ids)
            return [curriculum.hardest(*self._takes_need)] if is_flushed else []
        needed = curriculum.hardest(*self._takes_need, *(self._ran_ahead if self._had_reserve else ()))
        return [*self._ran_ahead[-1:], needed]

    def _cut_lengths(self) -> None:
        if not self._is_pass:
            self.budget = self.plan.budget.cut_to(self._curriculum.length_limit(self.source.difficulties))

    def _has_outgrown_the_queue(self) -> bool:
        """Whether running ahead has moved the length that samples are cut to, since the queue was packed."""
        if self._is_pass:
            return False
        earlier, self._packed_under = self._packed_under, self.budget.limit
        return earlier != self.budget.limit

    def _keys(self) -> _Keys:
        """A window from the reserve alone leaves the generator where it was, so the step counts too."""
        key = np.array([first_draw(self.source.rng_state)], np.uint64)
        key = derive(derive(key, np.array([self.thresholds.step])), np.array([len(self.batches)]))
        return _Keys(*derive(key, np.arange(len(_Keys._fields))).tolist())

    def _packer(self, ids: Array, key: int) -> Packer:
        packer = self.budget.packer
        if not packer.is_padded:
            return packer
        pool = self.budget.samples if self._is_pass else self.source.pool_size
        return DistinctPacker.of_window(packer, ids, key, varies=3 * len(ids) > 2 * pool)

    def _packed(self, ids: Array, overdue: int, key: int) -> tuple[Batches, list[int]]:
        packer, weights = self._packer(ids, key), self.budget.weights(ids)
        if self._is_pass:
            return self.paced(packer, weights, overdue, not self._left_in_pass())
        if self.is_dry:
            return self.in_whole_steps(packer, weights)
        if self._left_before_repeats == 0:  # so none may wait for the next window
            return packer.pack_all(weights, 0)
        return packer.pack_most(weights, overdue)

    def _in_order(self, batches: Batches) -> Batches:
        if self._has_rises and self.budget.packer.is_padded and not self._given_back:
            batches = self._extremes_first(batches)
        ids = np.fromiter(chain.from_iterable(batches), np.int64)
        if not self._is_pass and len(np.unique(ids)) < len(ids):
            batches = by_visits(batches)
            ids = np.fromiter(chain.from_iterable(batches), np.int64)
        blended = as_blended(self.source)
        return batches if blended is None or not batches else self._in_the_mix(blended, batches, ids)

    def _extremes_first(self, batches: Batches) -> Batches:
        """Where scores go with length, what a rise has admitted is all in the widest batch or in the narrowest."""
        if len(batches) < 2:
            return batches
        widths = [int(self.budget.lengths.take(batch).max()) for batch in batches]
        extremes = dict.fromkeys([int(np.argmax(widths)), int(np.argmin(widths))])
        others = (batch for number, batch in enumerate(batches) if number not in extremes)
        return [*(batches[number] for number in extremes), *others]

    def _in_the_mix(self, blended: Blended, batches: Batches, ids: Array) -> Batches:
        sources, amounts = blended.amounts(ids)
        debts = blended.debts_without(np.concatenate([ids, self.waiting]))
        return balanced(batches, sources, amounts, blended.shares, debts)

    def _check_progress(self, has_new_batches: bool) -> None:
        self._fruitless_windows = 0 if has_new_batches else self._fruitless_windows + 1
        fewest = self.budget.packer.fewest
        has_only_copies_left = len(self.waiting) > max(self.budget.lookahead, 256) and fewest > 1
        if self._is_pass or (self._fruitless_windows <= _MOST_FRUITLESS_WINDOWS + fewest and not has_only_copies_left):
            return
        if not len(self.waiting):
            raise self.budget.all_too_long()
        raise ConfigError(
            f"At step {self.thresholds.step:,}, the pool has too few different samples for padded batches of "
            f"min_batch_size {fewest}: sample {self.waiting[0]} would be in one of them twice.",
            "Lower min_batch_size, admit more samples, or lower the weight of a tiny source.",
        )
