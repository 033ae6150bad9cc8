"""A step as a value, and the counters of a run."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from curriculum_sampler.plans.plan import Difficulties
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array

NO_IDS = np.zeros(0, np.int64)


class Thrown(NamedTuple):
    """Holds what the config's `skip` has thrown away. It uses up an epoch, and counts nowhere else."""

    skips: Sequence[Sequence[int]] = ()  # each is [at_step, steps]
    steps: int = 0
    epoch_steps: int = 0
    epoch_room: int = 0


class Progress(NamedTuple):
    """Steps count once they have begun. Samples and tokens count once they are handed out, to any rank."""

    step: int = 0
    samples: int = 0
    tokens: int = 0
    epoch: int = 0
    epoch_steps: int = 0
    epoch_samples: int = 0
    epoch_room: int = 0  # what those steps had room for: samples, or under a budget tokens
    passed: Mapping[str, Sequence[int]] = {}  # as in a `Reading`
    thrown: Thrown = Thrown()

    def in_next_epoch(self, epochs: int = 1) -> "Progress":
        thrown = Thrown(self.thrown.skips, self.thrown.steps)
        return Progress(self.step, self.samples, self.tokens, self.epoch + epochs, passed=self.passed, thrown=thrown)


class Batches(NamedTuple):
    """Micro-batches in the order in which they are dealt to the ranks. Each list has an entry more than there are."""

    ids: Array = NO_IDS
    starts: Sequence[int] = (0,)  # in `ids`
    samples_before: Sequence[int] = (0,)
    tokens_before: Sequence[int] | None = None  # None in a run without lengths

    @classmethod
    def of(cls, ids: Array, starts: Sequence[int], curriculum: Curriculum, difficulties: Difficulties) -> "Batches":
        if curriculum.data.lengths is None:
            return cls(ids, starts, starts)
        tokens_so_far = curriculum.lengths_of(ids, difficulties).cumsum(dtype=np.int64)
        return cls(ids, starts, starts, [0, *tokens_so_far[np.subtract(starts[1:], 1)].tolist()])

    @property
    def tokens(self) -> int:
        return 0 if self.tokens_before is None else self.tokens_before[-1]

    def ids_of(self, batch: int) -> Array:
        return self.ids[self.starts[batch] : self.starts[batch + 1]]


def even_starts(samples: int, batches: int) -> Sequence[int]:
    """The larger batches come first. So the rest of a step is dealt like the whole of it, also by other ranks."""
    smaller_size, larger_batches = divmod(samples, batches)
    if not larger_batches:
        return range(0, samples + 1, smaller_size)
    return list(accumulate((smaller_size + (batch < larger_batches) for batch in range(batches)), initial=0))


class Step(NamedTuple):
    """Holds one step, with the figures of all ranks."""

    difficulties: Difficulties
    size: int | None = None  # that `batch_schedule` gave it
    samples: int = 0
    tokens: int = 0
    batch_count: int = 0
    batches: Batches = Batches()  # after a load or a jump, those that were handed out may be missing
    ids: Array = NO_IDS  # one for each sample. They are unknown after a jump, or a load from the step's end.
