"""Works out how many steps an epoch has under a budget.

`len` is fixed before any epoch is drawn, so it must do for every shuffle and schedule. A trial packs some samples, and
a margin covers its scatter. Under "once" it also packs them from easy to hard, since like lengths pack worse than mixed
ones. It knows no seed, so a run has the same `len` wherever it resumes.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.batching.budget.horizon import RUN_OVER_LAG, least_steps, useful_steps
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.order.shuffle.permutation import derive, permute
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.numbers import divided_up

_PARTS = 16  # of a trial, whose scatter is measured
_FEWEST_PER_PART = 256
_MOST_SAMPLES = 2**18  # a large epoch is tried on an eighth of its samples, up to this many
_SHUFFLES_OF_A_SMALL_EPOCH = 4
_DEVIATIONS = 5


def count_steps(budget: Budget, per_step: int) -> int:
    most = budget.samples // budget.packer.fewest // per_step
    if not most:
        raise ConfigError(
            f"A step has {per_step} micro-batches (accumulation x ranks) of {budget.packer.fewest} or "
            f"more samples, so {budget.samples} samples are too few to give each rank a batch.",
            "Use more data, fewer ranks or less accumulation.",
        )
    return min(most, divided_up(_Trial(budget, per_step).batches(), per_step))


class _Trial:
    def __init__(self, budget: Budget, per_step: int) -> None:
        self._budget = budget
        self._per_step = per_step
        self._ids = budget.ids_of_an_epoch()
        parts = budget.packer.parts_of_a_batch(budget.costs(self._shuffled(min(budget.samples, 2**12))))
        self._samples_per_step = per_step * len(parts) / math.fsum(parts.tolist())

    def batches(self) -> int:
        budget = self._budget
        curriculum = budget.curriculum
        still = useful_steps(budget, self._samples_per_step, budget.samples)
        is_small = budget.samples <= max(budget.lookahead, 2 * self._samples_per_step)
        at_best = self._at_once() if is_small else self._in_epoch(still, is_sorted=False)
        can_rise = any(metric.can_admit_more for metric in curriculum.plan.metrics.values())
        if not curriculum.pool.runs_ahead or not (can_rise or curriculum.order_kind.is_sorted):
            return at_best
        least = min(still, least_steps(budget, 0, at_best / self._per_step))
        if is_small:
            return max(at_best, *(self._of_small_epoch(ids, least) for ids in self._small_epochs()))
        at_worst = max(at_best, *(self._in_epoch(least, is_sorted) for is_sorted in (False, True)))
        if curriculum.order_kind.is_sorted:
            return at_worst
        # The horizon grows with the run, so only its first steps lose by a short one.
        at_length = max(at_best, self._in_epoch(still, is_sorted=True))
        part_in_short_horizon = min(1, 1.25 * still * RUN_OVER_LAG * self._per_step / at_worst)
        return at_length + max(0, math.ceil((at_worst - at_length) * part_in_short_horizon))

    def _at_once(self) -> int:
        """The end of a pass is packed as tightly as it has to be. Of a small one, that is all of it."""
        return len(self._budget.packer.tightest(self._budget.costs(self._shuffled(self._budget.samples))))

    def _small_epochs(self) -> Iterator[Array]:
        for number in range(_SHUFFLES_OF_A_SMALL_EPOCH):
            yield self._shuffled(self._budget.samples, number)
        yield from self._easy_first(self._budget.samples, 1)

    def _of_small_epoch(self, ids: Array, horizon: float) -> int:
        return len(self._fills(self._budget.costs(ids), horizon))

    def _in_epoch(self, horizon: float, is_sorted: bool) -> int:
        samples = self._budget.samples
        per_horizon = math.ceil(horizon * self._samples_per_step)
        per_part = max(
            _FEWEST_PER_PART, min(per_horizon, _MOST_SAMPLES // 4), min(samples // 8, _MOST_SAMPLES) // _PARTS
        )
        length = _PARTS * per_part
        if is_sorted:
            trials = list(self._easy_first(length, _PARTS))
        else:
            passes = [self._shuffled(min(samples, length), number) for number in range(divided_up(length, samples))]
            trials = [np.concatenate(passes)[:length]]
        return max((self._scaled_up(self._fills(self._budget.costs(ids), horizon)) for ids in trials), default=0)

    def _shuffled(self, length: int, number: int = 0) -> Array:
        key = derive(np.zeros(1, np.uint64), np.array([number]))
        places = permute(np.arange(length), np.array([self._budget.samples]), key)
        return places if self._ids is None else self._ids.take(places)

    def _easy_first(self, length: int, runs: int) -> Iterator[Array]:
        """Give about `length` ids for each metric, in some runs that are evenly spread over its ranking."""
        budget = self._budget
        pool = budget.curriculum.pool
        for metric in pool.filters:
            end = pool.widest_cut(metric)
            run = length * end // budget.samples // runs
            places = np.arange(end)
            if run * runs < end:
                places = np.add.outer((2 * np.arange(runs) + 1) * end // (2 * runs) - run // 2, np.arange(run)).ravel()
            ids = metric.easy_first.take(places.clip(0, end - 1))
            ids = ids if budget.in_epoch is None else ids[budget.in_epoch[ids]]
            if len(ids):
                yield ids

    def _fills(self, costs: Array, horizon: float) -> list[int]:
        """Give the cost of each batch, where the samples are drawn that many steps ahead."""
        packer = self._budget.packer
        batches_before = np.append(0, packer.parts_of_a_batch(costs).cumsum())
        in_horizon = horizon * self._per_step
        fills: list[int] = []
        waiting = costs[:0]
        drawn = 0
        while drawn < len(costs) or len(waiting):
            missing = in_horizon - math.fsum(packer.parts_of_a_batch(waiting).tolist())
            end = min(len(costs), int(batches_before.searchsorted(batches_before[drawn] + missing)))
            waiting = np.concatenate([waiting, costs[drawn:end]])
            drawn = max(drawn, end)
            if packer.is_padded:
                batches = packer.tightest(waiting)
            else:
                batches = [
                    batch for _, batch in zip(range(math.ceil(in_horizon / 4)), packer.in_turn(waiting), strict=False)
                ]
            listed = waiting.tolist()
            fills += [sum(map(listed.__getitem__, batch)) for batch in batches]
            waiting = np.delete(waiting, np.concatenate(batches))
        return fills

    def _scaled_up(self, fills: list[int]) -> int:
        """Scale a trial's batches up to those of an epoch."""
        budget = self._budget
        if len(fills) > _PARTS and not budget.packer.is_padded:
            fills = fills[:-1]  # which nothing was left to fill
        cost = sum(fills)
        epoch_over_trial = budget.cost / cost
        mean = math.ceil(len(fills) * epoch_over_trial)
        if not budget.is_pass:
            return mean
        edges = [len(fills) * part // _PARTS for part in range(_PARTS + 1)]
        surpluses = [end - start - sum(fills[start:end]) * len(fills) / cost for start, end in pairwise(edges)]
        # Differences between neighbours leave out a trend from easy to hard.
        scatter = math.fsum((late - early) ** 2 for early, late in pairwise(surpluses)) / (2 * (_PARTS - 1))
        # The epoch's own scatter, and the error of the trial's mean.
        variance = scatter * _PARTS * epoch_over_trial * (1 + epoch_over_trial)
        # One more for each trial's length, for what was too rare to show in it.
        return mean + math.ceil(_DEVIATIONS * math.sqrt(variance) + epoch_over_trial / 2)
