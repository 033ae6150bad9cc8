"""Makes one step of a budget, from its waiting lists to its micro-batches."""

import math
from typing import NamedTuple, cast

import numpy as np

from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.batching.budget.lists import Lists
from curriculum_sampler.batching.budget.mix import Account
from curriculum_sampler.batching.budget.packing import Candidates, Packer, first_offered
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.order.protocol import ENDLESS
from curriculum_sampler.order.shuffle.generator import first_draw
from curriculum_sampler.order.shuffle.permutation import derive
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.numbers import divided_up

_THIN_SIZES = 16  # a thinner budget moves in so many parts of the whole, since each move regroups padded batches
_THINNER_THAN_NEEDED = 0.9
_MOST_TRIES = 64
_LAST_STEPS = 4


class Packed(NamedTuple):
    places: list[Array]  # for each batch, among the waiting ids
    debts: Array


class StepPacker:
    def __init__(self, budget: Budget, packer: Packer, per_step: int, lists: Lists, step: int) -> None:
        self._budget = budget
        self._packer = packer
        self._per_step = per_step
        self._lists = lists
        self._drawing = lists.drawing
        self._number = step
        self._fewest_samples = per_step * packer.fewest

    def in_stream(self) -> Packed | None:
        """Pack a step that is in no hurry. Where the samples end, they are paced to end with a whole step."""
        drawing = self._drawing
        offered = self._lists.offered
        undrawn = sum(drawing.left[offered.shares > 0].tolist())
        if self._budget.skips and self._budget.is_pass and undrawn <= self._budget.lookahead:
            undrawn = len(drawing.rest_of_pass())
        if (
            undrawn >= _LAST_STEPS * self._fewest_samples
            or offered.batches > 2 * _LAST_STEPS * self._per_step
            or drawing.is_late
        ):
            return self._with_enough_samples(self._packer, ENDLESS)
        self._draw_the_rest()
        offered = self._lists.offered
        steps = min(
            divided_up(len(self._packer.tightest(offered.costs)), self._per_step),
            len(offered.places) // self._fewest_samples,
        )
        later_batches = max(0, steps - 1) * self._per_step
        most_samples = len(offered.places) - later_batches * self._packer.fewest
        packed = self._with_enough_samples(self._packer, most_samples if steps else ENDLESS)
        if packed is None or not 0 < steps <= _LAST_STEPS or self._lists.offered is not offered:
            return packed
        is_left = ~np.isin(offered.places, np.concatenate(packed.places))
        if self._fits(offered.costs[is_left], later_batches):
            return packed
        return self._pack(self._packer, most_samples, is_tight=True) or packed

    def in_paced_pass(self, batches_left: int) -> Packed | None:
        """Pack a step of a pass that has this many batches to go. Its last ones are thinner, or as tight as can be."""
        budget = self._budget
        drawing = self._drawing
        is_near_the_end = drawing.order.left_in_pass <= max(budget.lookahead, 2 * self._fewest_samples)
        if is_near_the_end:
            undrawn = budget.costs(drawing.rest_of_pass())
            if not len(undrawn):
                self._draw_the_rest()
            samples, cost = len(undrawn), int(undrawn.sum())
        else:
            samples = budget.samples - drawing.waiting.drawn_samples
            cost = budget.cost - drawing.waiting.drawn_cost
        samples += len(drawing.waiting.ids)
        cost += int(budget.costs(drawing.waiting.ids).sum())
        later_batches = batches_left - self._per_step
        most_samples = max(self._fewest_samples, samples - later_batches * self._packer.fewest)

        pass_number = drawing.waiting.pass_number
        packed = self._with_enough_samples(self._thinned(samples, cost, batches_left), most_samples)
        if packed is None or not is_near_the_end or drawing.waiting.pass_number > pass_number:
            return packed
        rest = np.concatenate([np.delete(drawing.waiting.ids, np.concatenate(packed.places)), drawing.rest_of_pass()])
        if self._fits(budget.costs(rest), later_batches):
            return packed
        self._draw_the_rest()
        return self._pack(self._packer, most_samples, is_tight=True) or packed

    def _thinned(self, samples: int, cost: int, batches: int) -> Packer:
        """A pass spreads its rest over its batches, once they would be under half full."""
        packer = self._packer
        fill = max(cost / packer.budget, samples / packer.most) / batches
        if fill >= 1 / 2:
            return packer
        parts = math.ceil(cost / packer.budget / batches / _THINNER_THAN_NEEDED * _THIN_SIZES)
        return packer.with_budget(packer.budget * parts // _THIN_SIZES)

    def _fits(self, costs: Array, batches: int) -> bool:
        packer = self._packer
        if not packer.is_padded and 2 * packer.parts_of_a_batch(costs).sum() < batches:
            return True
        return len(packer.tightest(costs)) <= batches

    def _draw_the_rest(self) -> None:
        left = np.where(self._lists.offered.shares > 0, self._drawing.left, 0)
        if left.any():
            self._lists.take(left)

    def _with_enough_samples(self, packer: Packer, most_samples: int) -> Packed | None:
        """Pack enough samples, or give None where the sources have run dry.

        The next pass completes one that has too few.
        """
        lists = self._lists
        drawing = self._drawing
        for tries in range(_MOST_TRIES):
            packed = self._pack(packer, most_samples, takes_any=tries > 0)
            if packed is not None:
                return packed
            if self._budget.is_pass and not drawing.order.left_in_pass:
                drawing.begin_pass()
            lists.urgent = len(drawing.waiting.ids)
            missing = max(1, self._fewest_samples - len(lists.offered.places))
            if self._budget.skips and not self._budget.is_pass:
                missing = min(missing << tries, max(missing, divided_up(len(self._budget.lengths), 8)))
            counts = np.minimum(np.ceil(lists.offered.shares * missing).astype(np.int64), drawing.left)
            if not counts.any():
                return None
            lists.take(counts)
        raise self._too_few_samples()

    def _pack(
        self, packer: Packer, most_samples: int, is_tight: bool = False, takes_any: bool = False
    ) -> Packed | None:
        lists = self._lists
        offered = lists.offered
        if len(offered.places) < self._fewest_samples:
            return None
        numbers = np.arange(len(offered.places)) if is_tight or takes_any else lists.due()
        places = offered.places[numbers]
        holds_most_of_pool = 3 * len(places) > 2 * self._drawing.pool_sizes[offered.shares > 0].sum()
        key = self.key() if packer.is_padded and holds_most_of_pool else None
        costs = np.minimum(offered.costs[numbers], packer.budget)
        is_repeat = places < self._drawing.waiting.leading_repeats
        is_urgent = (places < lists.urgent) | self._budget.curriculum.order_kind.is_sorted
        if not is_repeat.all():
            is_urgent |= is_repeat
        candidates = Candidates(self._drawing.waiting.ids[places], costs, is_urgent, key)

        account = Account(
            offered.sources[numbers],
            offered.amounts[numbers],
            offered.shares,
            offered.debts,
            lists.leeway,
            packer.fewest,
        )
        choose = first_offered if len(offered.shares) == 1 or is_tight else account.choose
        batches = packer.step(candidates, self._per_step, most_samples, choose, is_tight)
        return None if batches is None else Packed([places[batch] for batch in batches], account.debts)

    def key(self) -> int:
        """The generator only moves when samples are drawn, so the step counts too."""
        drawn = np.array([first_draw(self._drawing.order.rng_state)], np.uint64)
        return cast(int, derive(drawn, np.array([self._number])).item())

    def _too_few_samples(self) -> ConfigError:
        offered = self._lists.offered
        if not len(offered.places):
            return ConfigError(
                f"Every sample in the pool is over max_tokens {self._budget.max_tokens}.",
                "Raise max_tokens, or let the schedule admit shorter samples.",
            )
        sample = self._drawing.waiting.ids[offered.places[0]]
        return ConfigError(
            f"At step {self._number:,}, the pool has too few different samples for padded batches of min_batch_size "
            f"{self._packer.fewest}: sample {sample} would be in one of them twice.",
            "Lower min_batch_size, admit more samples, or lower the weight of a tiny source.",
        )
