"""Which batcher a run gets."""

from fractions import Fraction
from functools import cache, partial

from curriculum_sampler.batching.batcher import Batcher
from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.batching.budget.tokens import TokenBatcher
from curriculum_sampler.batching.fixed import FixedBatcher
from curriculum_sampler.batching.groups import GroupBatcher
from curriculum_sampler.batching.scheduled import ScheduledBatcher, shape_of_size
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.plans.truncation import LengthLimit
from curriculum_sampler.pool.curriculum import Curriculum


class Batchers:
    """It makes those of one run."""

    def __init__(self) -> None:
        self._budgets: dict[tuple[LengthLimit | None, Fraction], Budget] = {}  # kept, since each reads all lengths

    def new(self, curriculum: Curriculum, shape: BatchShape) -> Batcher:
        if curriculum.rules.generations is not None:
            return GroupBatcher.new(curriculum, shape, curriculum.rules.generations)
        if curriculum.settings.batch_sizes:
            return ScheduledBatcher.new(curriculum.settings, shape, cache(partial(self._of_size, curriculum)))
        return self._of_size(curriculum, shape, None)

    def _of_size(self, curriculum: Curriculum, shape: BatchShape, size: int | None) -> Batcher:
        budget = self.budget(curriculum, size)
        if budget is not None:
            return TokenBatcher.new(budget, shape)
        if size is not None:
            shape = shape_of_size(curriculum.settings, shape, size)
        return FixedBatcher.new(curriculum, shape)

    def budget(self, curriculum: Curriculum, size: int | None = None) -> Budget | None:
        """At a size of the batch schedule, or else the whole one."""
        settings = curriculum.settings
        if settings.budget is None:
            return None
        fraction = Fraction(1) if size is None else Fraction(size, max(settings.batch_sizes))
        key = (curriculum.longest_limit(), fraction)
        if key not in self._budgets:
            self._budgets[key] = Budget(curriculum, settings.budget, fraction)
        return self._budgets[key]
