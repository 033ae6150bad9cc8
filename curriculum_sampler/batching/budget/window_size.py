"""How many samples a window draws. It starts from the look-ahead, and cuts that for each reason in turn."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.batching.budget.distinct import packer_for
from curriculum_sampler.batching.budget.spans import steps_until_rise
from curriculum_sampler.batching.budget.supply import Supply
from curriculum_sampler.order.blended import as_blended
from curriculum_sampler.order.sorted import SortedSource
from curriculum_sampler.plans.schedules import first_step_where
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.numbers import divided_up

_TRIES = 3
# A small window packs badly, so where it can be helped, a cut leaves at least one part in this many.
_MOST_PARTS = 4
# What a source that runs out may fall short of its share in one window.
_SHORTFALL = 0.01


class WindowSize(NamedTuple):
    samples: int
    before_repeats: int | None = None  # the window may grow no further, and none of these may wait for the next


@dataclass(frozen=True)
class WindowSizer:
    budget: Budget
    per_step: int
    supply: Supply
    waiting: Array

    def in_pass(self, steps: int | None, has_batches_to_spare: bool) -> WindowSize:
        """Where an epoch is a pass, for a window that may last this many steps."""
        left = self.supply.left_in_pass
        count = self.budget.even_count(left, len(self.waiting))
        if self.supply.source.curriculum.order.is_sorted:
            return WindowSize(min(count, cast(SortedSource, self.supply.source).reach_among_ties))
        if not count or steps is None:
            return WindowSize(count)
        windows = divided_up(left, self._lasting(count, steps))
        count = divided_up(left, windows)  # so that the last is not small
        return WindowSize(self._before_running_ahead(count) if has_batches_to_spare else count)

    def in_stream(self, steps: int | None) -> WindowSize:
        """Where an epoch is no pass."""
        source = self.supply.source
        count = self.budget.count_from_pool(source.pool_size, len(self.waiting))
        if self.budget.packer.is_padded and source.pool_size:  # copies would pack no better
            count = max(1, min(count, source.pool_size - len(self.waiting)))
        unseen = source.left_before_repeats
        before_repeats = None
        if unseen is not None and (unseen or self.supply.offered):
            before_repeats = unseen + self.supply.offered
            count = min(count, before_repeats)
        count = self._before_a_cap(count)
        if steps is not None:
            if unseen == 0:  # repeats must not hold up what a rise admits
                until_rise = steps_until_rise(source.curriculum, self.supply.thresholds)
                steps = min(steps, until_rise or steps)
            count = self._before_running_ahead(self._lasting(count, steps))
        return self._before_a_source_repeats(count) or WindowSize(count, before_repeats)

    def _lasting(self, count: int, steps: int) -> int:
        most_batches = steps * self.per_step
        count = self._scaled_down(count, self._least_batches(self._window_of(count)), most_batches)
        for _ in range(_TRIES):
            ids = self._window_of(count)
            batches = packer_for(self.budget.packer, ids).fewest_batches(self.budget.costs(ids))
            batches -= 1  # the last one waits
            if batches <= most_batches:
                break
            count = self._scaled_down(count, batches, most_batches)
        return count

    def _window_of(self, count: int) -> Array:
        return np.concatenate([self.waiting, self.budget.usable(self.supply.peek(count))])

    def _least_batches(self, ids: Array) -> int:
        """Quick to tell, without packing."""
        by_tokens = divided_up(int(self.budget.costs(ids).sum()), self.budget.max_tokens)
        return max(by_tokens, divided_up(len(ids), self.budget.packer.most))

    def _scaled_down(self, count: int, batches: int, most_batches: int) -> int:
        if batches <= most_batches:
            return count
        window = (len(self.waiting) + count) * most_batches // batches
        return max(1, window - len(self.waiting))

    def _before_running_ahead(self, count: int) -> int:
        """Under "once", harder samples would else be mixed into a window while the schedule still has others."""
        supply = self.supply
        if not supply.source.curriculum.order.gives_unseen_first:
            return count

        def runs_ahead(size: int) -> bool:
            _, after = supply.tried(size)
            return after.source.difficulties != supply.thresholds.values

        smallest = divided_up(count, _MOST_PARTS)
        if not runs_ahead(count) or runs_ahead(smallest):
            return count
        return first_step_where(runs_ahead, smallest, count) - 1

    def _before_a_cap(self, count: int) -> int:
        """A source that runs out inside a window would be spread thinly over all of it."""
        supply = self.supply
        blended = as_blended(self.supply.source)
        if blended is None or not blended.curriculum.plan.may_run_dry:
            return count
        for _ in range(_TRIES):
            ids = supply.peek(count)
            lasting_share = blended.lasting_share(supply.reserve, supply.thresholds, ids, _SHORTFALL)
            if lasting_share == 1:
                break
            count = int(len(ids) * lasting_share) + 1
        return count

    def _before_a_source_repeats(self, count: int) -> WindowSize | None:
        """Under "once", its next pass would else be mixed with the last samples of this one. None if none is near."""
        supply = self.supply
        blended = as_blended(self.supply.source)
        if blended is None or not blended.curriculum.order.gives_unseen_first:
            return None
        smallest = divided_up(count, _MOST_PARTS)
        ids = supply.peek(count + smallest)
        wanted = supply.counts_by_source(ids)
        offered = supply.reserve.ids[supply.reserve.is_offered]
        left = blended.left_in_passes() + supply.counts_by_source(offered)
        # For each source, the size of the window that ends its pass.
        distances = left * len(ids) // np.maximum(wanted, 1)
        distances = distances[(left < wanted) & (distances >= smallest)]
        if not len(distances):
            return None
        distance = int(distances.min())
        if distance > count:  # in two halves, since a whole window would leave a rest too small to be cut off
            return WindowSize(distance // 2)
        return WindowSize(distance, before_repeats=distance)
