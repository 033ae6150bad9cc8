"""A step as a value: the ids that all ranks have yet to get, and how they are dealt.

Ids are dealt to the micro-batches in turn, as evenly as they go, the larger ones first. So the rest of a step is dealt
like the whole of it, and other ranks can take it over.
"""

from typing import NamedTuple

import numpy as np

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.order.source import Source, delivered_lengths
from curriculum_sampler.support.files import Array

_NOTHING = np.zeros(0, np.int64)


class Dealt(NamedTuple):
    own_ids: list[int]
    samples: int  # of all ranks
    tokens: int  # of all ranks
    step: "Step"


class Step(NamedTuple):
    size: int = 0
    tokens: int = 0
    rest: Array = _NOTHING
    lengths_of_rest: Array = _NOTHING  # empty in a run without lengths
    slots_done: int = 0  # what a full step would have handed out by now; 0 again once it is done

    @classmethod
    def of(cls, ids: Array, source: Source) -> "Step":
        if source.curriculum.data.lengths is None:
            return cls(len(ids), 0, ids)
        lengths = delivered_lengths(source, ids)
        return cls(len(ids), int(lengths.sum(dtype=np.int64)), ids, lengths)

    @property
    def handed_out(self) -> int:
        return self.size - len(self.rest) if self.slots_done else 0

    def deal(self, shape: BatchShape, batches: int) -> Dealt:
        """Give each rank its next micro-batches."""
        batches_left = (shape.total - self.slots_done) // shape.micro
        smaller_size, larger_batches = divmod(len(self.rest), batches_left)

        def start_of(batch: int) -> int:
            return batch * smaller_size + min(batch, larger_batches)

        batches_of_all_ranks = batches * shape.world_size
        samples = start_of(batches_of_all_ranks)
        if shape.world_size == 1:  # the commands deal millions of micro-batches at once
            own_ids = self.rest[:samples].tolist()
        else:
            own_ids = []
            for batch in range(shape.rank, batches_of_all_ranks, shape.world_size):
                own_ids += self.rest[start_of(batch) : start_of(batch + 1)].tolist()

        tokens = int(self.lengths_of_rest[:samples].sum(dtype=np.int64)) if len(self.lengths_of_rest) else 0
        if batches_of_all_ranks == batches_left:
            return Dealt(own_ids, samples, tokens, Step(self.size, self.tokens))
        slots_done = self.slots_done + batches * shape.stride
        after = Step(self.size, self.tokens, self.rest[samples:], self.lengths_of_rest[samples:], slots_done)
        return Dealt(own_ids, samples, tokens, after)
