"""What the batcher of a token budget holds between steps."""

from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.batching.budget.packing import Batches
from curriculum_sampler.batching.budget.spans import steps_with_short_windows
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.plans.plan import Difficulties
from curriculum_sampler.plans.truncation import LengthLimit, limited
from curriculum_sampler.support.files import Array

OPEN = 0  # the steps of a tight epoch, or of one after a change of budget, until the end of its pass is in sight


class Signature(NamedTuple):
    """All that the packing and an epoch's length depend on. A state holds it as one list, under "plan"."""

    packing: list[int | str]
    steps: int  # of an epoch

    def encode(self) -> list[int | str]:
        return [*self.packing, self.steps]

    @classmethod
    def decode(cls, saved: list[Any]) -> "Signature":
        *packing, steps = saved
        return cls(packing, steps)


class Sizing:
    """What stays the same from step to step."""

    def __init__(self, budget: Budget, shape: BatchShape) -> None:
        self.budget = budget
        self.shape = shape
        self.per_step = shape.batches_per_step
        self.steps = steps_with_short_windows(budget, self.per_step)
        is_tight = budget.is_pass and budget.curriculum.settings.sampling.has_tight_epochs
        self.first_goal = OPEN if is_tight else self.steps  # of each epoch
        self.samples_per_step = Fraction(budget.samples, self.steps)

    @property
    def signature(self) -> Signature:
        return Signature(self.budget.signature, self.steps)


class Progress(NamedTuple):
    """Of the source's pass."""

    number: int = 0
    samples: int = 0
    tokens: int = 0
    is_over: bool = False


class Steering(NamedTuple):
    """What keeps the queue true to the plan. Its lists are never changed in place."""

    reserve: list[int]  # drawn, and taken out of the queue again
    shares: list[float]  # a mixture's planned ones, when the queue was drawn
    ran_ahead: list[Difficulties]  # thresholds that waiting samples may need, where the source has left them since
    is_outdated: bool = False  # the queue was drawn under another config, or by an older release

    @classmethod
    def new(cls, is_outdated: bool = False) -> "Steering":
        return cls(reserve=[], shares=[], ran_ahead=[], is_outdated=is_outdated)

    def encode(self) -> dict[str, Any]:
        """The reserve's ids stand at the end of the batcher's samples."""
        return {
            "reserved": len(self.reserve),
            "shares": self.shares,
            "ran_ahead": self.ran_ahead,
            "is_outdated": self.is_outdated,
        }

    @classmethod
    def decode(cls, saved: Mapping[str, Any] | None, reserve: list[int]) -> "Steering":
        if saved is None:
            return cls.new(is_outdated=True)
        return cls(reserve, saved["shares"], saved["ran_ahead"], saved["is_outdated"])


class Queue(NamedTuple):
    batches: Batches  # of ids; never changed in place
    samples: list[int]  # before each batch, and after the last
    tokens: list[int]
    limit: LengthLimit | None  # under which those are counted
    waiting: list[int]  # drawn, and in no batch yet
    progress: Progress
    steering: Steering

    @classmethod
    def empty(cls, pass_number: int = 0) -> "Queue":
        return cls(
            batches=[],
            samples=[0],
            tokens=[0],
            limit=None,
            waiting=[],
            progress=Progress(pass_number),
            steering=Steering.new(),
        )

    def holding(self, batches: Batches, budget: Budget, limit: LengthLimit | None) -> "Queue":
        samples = list(accumulate(map(len, batches), initial=0))
        ids = np.fromiter(chain.from_iterable(batches), np.int64, samples[-1])
        lengths = limited(budget.whole_lengths.take(ids), limit)
        tokens_before_sample = np.append(0, lengths.cumsum(dtype=np.int64))
        tokens = tokens_before_sample[samples].tolist()
        return self._replace(batches=batches, samples=samples, tokens=tokens, limit=limit)

    def ids_from(self, first_batch: int) -> list[int]:
        """Those of the batches from this one on, and those that wait for the next window."""
        return [*chain.from_iterable(self.batches[first_batch:]), *self.waiting]


class Stock(NamedTuple):
    """A batcher before a step."""

    sizing: Sizing
    queue: Queue
    first: int  # the first batch that is not delivered
    goal: int  # this epoch's steps
    epoch: int
    steps_done: int  # in this epoch

    @property
    def undelivered(self) -> Array:
        """The ids that are queued or wait, without the reserve."""
        return np.array(self.queue.ids_from(self.first), np.int64)

    @property
    def has_a_step(self) -> bool:
        return len(self.queue.batches) - self.first >= self.sizing.per_step
