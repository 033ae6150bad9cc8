"""What a plan says of a token budget: samples and tokens per step, and how full the batches are."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from curriculum_sampler.pool.clusters import Clusters
from curriculum_sampler.pool.plan import Difficulties
from curriculum_sampler.pool.truncation import LengthLimit, limited
from curriculum_sampler.stream.batchers.budget.budget import Budget
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.shuffle.generator import new_generator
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
        rows, width = (len(lengths), int(lengths.max())) if budget.packer.is_padded else (1, tokens)
        cost = rows * (width + -width % budget.keys.pad_to_multiple_of)
        self.add(Usage(1, len(lengths), tokens, cost))

    def figures(self, budget: Budget, per_step: int) -> dict[str, Any]:
        return {
            "samples_per_step": self.samples / self.batches * per_step,
            "tokens_per_step": self.tokens / self.batches * per_step,
            "fill": self.tokens / self.batches / budget.max_tokens,
            "real_share": self.tokens / self.cost if self.cost else 1.0,
        }


class Estimator:
    """The usage of a stage, from a few windows of its pool."""

    def __init__(self, budget: Budget, per_step: int) -> None:
        self._budget, self._per_step = budget, per_step
        self._bits = new_generator().bit_generator
        self._tried: tuple[int, int, Usage] | None = None  # a pool's bounds in the layout, and its usage

    def of(self, clusters: Clusters, limit: LengthLimit | None = None) -> Usage:
        if limit != self._budget.limit:
            self._budget = self._budget.cut_to(limit)
            self._tried = None
        retired = int(clusters.edges[clusters.admitted.argmax()])
        if (
            self._tried is None
            or max(abs(self._tried[0] - retired), abs(self._tried[1] - clusters.pool_size))
            > (_ALIKE - 1) * clusters.pool_size
        ):
            self._tried = retired, clusters.pool_size, self._trial(clusters)
        return self._tried[2]

    def _trial(self, clusters: Clusters) -> Usage:
        budget, usage, ends = self._budget, Usage(), np.cumsum(clusters.pool_sizes)

        def take(count: int) -> Array:
            tickets = (self._bits.random_raw(count) % np.uint64(clusters.pool_size)).astype(np.int64)
            cluster = ends.searchsorted(tickets, "right")
            places: Array = clusters.edges[cluster + 1] - (ends[cluster] - tickets)
            return places if clusters.lineup is None else clusters.lineup.take(places)

        waiting = np.zeros(0, np.int64)
        for _ in range(_TRIAL_WINDOWS):
            count = budget.count_from_pool(clusters.pool_size, len(waiting))
            ids, costs = budget.window(waiting, count, take, self._per_step)
            packed, left = budget.packer.pack_most(costs, len(waiting))
            waiting = ids[left]
            for batch in packed:
                usage.add_batch(limited(budget.lengths.take(ids[batch]), budget.limit), budget)
        return usage

    def of_a_pass(self, clusters: Clusters, steps: int) -> Usage:
        """Its samples and tokens are known, and only its padding is not."""
        budget, tried = self._budget, self.of(clusters)
        tokens = budget.real_tokens
        return Usage(steps * self._per_step, budget.samples, tokens, tokens * tried.cost / max(1, tried.tokens))


def thresholds_in_force(cursor: Cursor, steps: int) -> Iterator[tuple[int, int, Difficulties]]:
    """As `Curriculum.stretches`, read off the stream, a step at a time."""
    position = cursor.position
    for step in range(1, steps + 1):
        position = cursor.skipped(position, cursor.shape.accumulation)
        yield step, step, position.source.difficulties
