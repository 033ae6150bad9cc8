"""What a plan says of a token budget: samples and tokens per step, and how full the batches are."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.order.shuffle.generator import new_generator
from curriculum_sampler.plans.plan import Difficulties
from curriculum_sampler.plans.truncation import LengthLimit, limited
from curriculum_sampler.pool.clusters import Clusters
from curriculum_sampler.stream.run import Run
from curriculum_sampler.support.files import Array

_TRIAL_WINDOWS = 2
# Pools within this ratio of the last that was tried are taken to pack alike.
_ALIKE = 1.02


@dataclass
class Usage:
    """Sums over some micro-batches."""

    batches: float = 0
    samples: float = 0
    tokens: float = 0
    cost: float = 0

    def add(self, other: "Usage", times: float = 1) -> None:
        for key, value in vars(other).items():
            setattr(self, key, getattr(self, key) + times * value)

    def add_batch(self, lengths: Array, budget: Budget) -> None:
        tokens = int(lengths.sum(dtype=np.int64))
        if budget.packer.is_padded:
            rows = len(lengths)
            width = int(lengths.max())
        else:
            rows = 1
            width = tokens
        padding = -width % budget.keys.pad_to_multiple_of
        self.add(Usage(batches=1, samples=len(lengths), tokens=tokens, cost=rows * (width + padding)))

    def figures(self, budget: Budget, per_step: int) -> dict[str, Any]:
        return {
            "samples_per_step": self.samples / self.batches * per_step,
            "tokens_per_step": self.tokens / self.batches * per_step,
            "fill": self.tokens / self.batches / budget.max_tokens,
            "real_share": self.tokens / self.cost if self.cost else 1.0,
        }


class Forecast:
    """What a run's stages will use, told without drawing them."""

    def __init__(self, run: Run, exact: bool) -> None:
        self._curriculum = run.cursor.curriculum
        self._counts = run.cursor.position.batcher.counts
        self._estimator = None if run.budget is None else _Estimator(run.budget, run.cursor.shape.total)
        self._exact = exact

    def usage(self, clusters: Clusters, difficulties: Difficulties) -> Usage:
        estimator = self._estimator
        if estimator is None:
            return Usage()
        if estimator.budget.is_pass:
            return estimator.of_a_pass(clusters, self._counts.steps_per_epoch)
        return estimator.of(clusters, self._curriculum.length_limit(difficulties))

    def samples_per_step(self, clusters: Clusters, difficulties: Difficulties) -> float:
        """The run's mean will do for a pass, and where the draws are about to be counted."""
        estimator = self._estimator
        if estimator is None or estimator.budget.is_pass or self._exact:
            return float(self._counts.samples_per_step)
        usage = self.usage(clusters, difficulties)
        return usage.samples / usage.batches * estimator.per_step


class _Tried(NamedTuple):
    """A pool, by its bounds in the lineup, and its usage."""

    retired: int
    pool_size: int
    usage: Usage

    def is_like(self, retired: int, pool_size: int) -> bool:
        shift = max(abs(self.retired - retired), abs(self.pool_size - pool_size))
        return shift <= (_ALIKE - 1) * pool_size


class _Estimator:
    """The usage of a stage, from a few windows of its pool."""

    def __init__(self, budget: Budget, per_step: int) -> None:
        self.budget = budget
        self.per_step = per_step
        self._bits = new_generator().bit_generator
        self._tried: _Tried | None = None

    def of(self, clusters: Clusters, limit: LengthLimit | None = None) -> Usage:
        if limit != self.budget.limit:
            self.budget = self.budget.cut_to(limit)
            self._tried = None
        retired = int(clusters.edges[clusters.admitted.argmax()])
        if self._tried is None or not self._tried.is_like(retired, clusters.pool_size):
            self._tried = _Tried(retired, clusters.pool_size, self._trial(clusters))
        return self._tried.usage

    def of_a_pass(self, clusters: Clusters, steps: int) -> Usage:
        """Its samples and tokens are known, and only its padding is not."""
        tried = self.of(clusters)
        tokens = self.budget.real_tokens
        cost = tokens * tried.cost / max(1, tried.tokens)
        return Usage(batches=steps * self.per_step, samples=self.budget.samples, tokens=tokens, cost=cost)

    def _trial(self, clusters: Clusters) -> Usage:
        budget = self.budget
        usage = Usage()
        take = partial(self._random_ids, clusters)
        waiting = np.zeros(0, np.int64)
        for _ in range(_TRIAL_WINDOWS):
            count = budget.count_from_pool(clusters.pool_size, len(waiting))
            ids, costs = budget.window(waiting, count, take, self.per_step)
            packed, left = budget.packer.pack_most(costs, len(waiting))
            waiting = ids[left]
            for batch in packed:
                lengths = limited(budget.lengths.take(ids[batch]), budget.limit)
                usage.add_batch(lengths, budget)
        return usage

    def _random_ids(self, clusters: Clusters, count: int) -> Array:
        """From the pool, with replacement."""
        tickets = (self._bits.random_raw(count) % np.uint64(clusters.pool_size)).astype(np.int64)
        ends = np.cumsum(clusters.pool_sizes)
        cluster = ends.searchsorted(tickets, "right")
        before_its_end = ends[cluster] - tickets
        places: Array = clusters.edges[cluster + 1] - before_its_end
        return places if clusters.lineup is None else clusters.lineup.take(places)
