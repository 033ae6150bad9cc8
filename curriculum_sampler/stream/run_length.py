"""The length of a run, which the config's shares are shares of.

A run that is measured in epochs has its shares in its data. They become steps as if every step had been of today's
size. Where earlier steps had another, the run's true step is ahead of that count or behind it, and the shares are
shifted by as much.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from curriculum_sampler.batching.size_rule import SizeRule
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.limits import MAX_STEPS

_RUN_OVER_ROUNDING = 100


class FrameworkRun(NamedTuple):
    """A framework's count for the run. It ends nothing."""

    steps: int  # MAX_STEPS while it is to come
    epochs: Fraction | None = None  # the sampler's, where the framework goes on for an amount of data


class RunLength(NamedTuple):
    """In steps or in epochs, or neither if nobody has given it."""

    steps: int | None
    epochs: int | Fraction | None
    framework: FrameworkRun | None

    @classmethod
    def of(cls, settings: Settings, framework: FrameworkRun | None) -> "RunLength":
        sampling = settings.sampling
        if sampling.total_steps is not None:
            return cls(sampling.total_steps, None, framework)
        if framework is not None:
            return cls(framework.steps if framework.epochs is None else None, framework.epochs, framework)
        return cls(None, sampling.num_epochs if sampling.has_given_epochs else None, None)

    def in_steps(self, steps_per_epoch: int) -> int | None:
        """If all were of one size."""
        return self.steps if self.epochs is None else min(math.ceil(self.epochs * steps_per_epoch), MAX_STEPS)

    def true_steps(self, position: Position) -> int | None:
        steps = self.in_steps(position.batcher.counts.steps_per_epoch)
        if steps is None or self.epochs is None or steps == MAX_STEPS:
            return steps
        return steps + drift(position)

    @property
    def is_frameworks(self) -> bool:
        return self.framework is not None and self.steps in (None, self.framework.steps)


def drift(position: Position) -> int:
    """The steps that a run has made, less those that it would have taken at today's size."""
    return position.step - position.batcher.counts.steps_into_run


def saved_steps_per_epoch(saved_batcher: Mapping[str, Any], curriculum: Curriculum) -> int:
    if "plan" in saved_batcher:
        *_, steps = saved_batcher["plan"]
        return int(steps)
    shape = BatchShape(saved_batcher["global_batch_size"])
    return SizeRule.of(curriculum, shape).steps_per_epoch


def step_size(saved_batcher: Mapping[str, Any]) -> list[Any]:
    """What a step is made of. Where it differs, the batches do."""
    if "plan" in saved_batcher:
        return [saved_batcher["max_tokens"], saved_batcher["batches_per_step"], *saved_batcher["plan"]]
    return [saved_batcher["global_batch_size"]]


def has_misplaced_marks(position: Position) -> bool:
    """Tell whether a change of batch size has moved the shares of the run, by more than their rounding."""
    timeline = position.curriculum.plan.timeline
    tolerance = max(1, timeline.run_steps // _RUN_OVER_ROUNDING)
    return abs(drift(position) - timeline.shift) > tolerance
