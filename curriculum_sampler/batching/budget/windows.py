"""Drawing a window: how many samples to ask for, which of them can be used, and what they cost."""

from collections.abc import Callable

import numpy as np

from curriculum_sampler.batching.budget.packing import Packer
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.plans.truncation import LengthLimit, limited
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.numbers import divided_up

SMALLEST_WINDOW = 256


class Windows:
    limit: LengthLimit | None = None  # of one step, where that cuts samples shorter than `lengths` has them

    def __init__(self, lengths: Array, packer: Packer, lookahead: int, skips: bool) -> None:
        self.lengths = lengths
        self.packer = packer
        self.max_tokens = packer.budget
        self.lookahead = lookahead
        self.skips = skips  # samples that are over `longest_fitting`
        self.longest_fitting = packer.budget  # it stays that of the full budget, where a schedule scales this one down

    def usable(self, ids: Array) -> Array:
        return ids[self.lengths.take(ids) <= self.longest_fitting] if self.skips else ids

    def costs(self, ids: Array) -> Array:
        return self.packer.costs(limited(self.lengths.take(ids), self.limit))

    def even_count(self, left: int, waiting: int) -> int:
        """What to draw so that the rest of a pass makes windows of one size, and no small last one."""
        if not left:
            return 0
        room = max(1, self.lookahead - waiting)
        windows = divided_up(left, room)
        return divided_up(left, windows)

    def count_from_pool(self, pool_size: int, waiting: int) -> int:
        """What to draw where there are no passes. More than the pool would put copies of a sample side by side."""
        room = self.lookahead - waiting
        return max(1, min(room, max(pool_size, SMALLEST_WINDOW)))

    def window(
        self, waiting: Array, count: int, take: Callable[[int], Array], batches_per_step: int
    ) -> tuple[Array, Array]:
        """Ids and costs: those waiting, `count` more, and more until they are two steps' worth or `take` runs dry."""
        wanted_batches = 2 * batches_per_step
        ids = waiting
        fruitless = 0  # samples drawn since the last take that had a usable one
        while True:
            drawn = take(count)
            kept = self.usable(drawn)
            ids = np.concatenate([ids, kept], dtype=np.int64)
            fruitless = 0 if len(kept) else fruitless + count

            costs = self.costs(ids)
            tokens = int(costs.sum())
            missing_tokens = wanted_batches * self.max_tokens - tokens
            missing_samples = wanted_batches * self.packer.most - len(ids)
            if missing_tokens <= 0 or missing_samples <= 0 or len(drawn) < count:
                return ids, costs
            if fruitless > 4 * len(self.lengths) + SMALLEST_WINDOW:
                raise self.all_too_long()

            by_mean_cost = divided_up(missing_tokens * len(ids), tokens) if tokens else 1
            count = max(1, fruitless, min(by_mean_cost, len(ids), missing_samples))

    def all_too_long(self) -> ConfigError:
        return ConfigError(
            f"Every sample in the pool is over max_tokens {self.max_tokens}.",
            "Raise max_tokens, or let the schedule admit shorter samples.",
        )
