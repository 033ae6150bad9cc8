"""Where a window gets its samples: from the reserve first, and then from the source."""

from typing import NamedTuple

import numpy as np

from curriculum_sampler.order.blended import as_blended
from curriculum_sampler.order.reserve import Reserve
from curriculum_sampler.order.source import Source, Thresholds
from curriculum_sampler.support.files import Array


class Supply(NamedTuple):
    source: Source
    reserve: Reserve
    thresholds: Thresholds

    @classmethod
    def of(cls, source: Source, reserved: Array, thresholds: Thresholds) -> "Supply":
        """The reserve offers what the thresholds in force admit."""
        is_admitted = source.curriculum.pool.admits(reserved, source.difficulties)
        return cls(source, Reserve(reserved, _sources_of(source, reserved), is_admitted), thresholds)

    @property
    def offered(self) -> int:
        return int(self.reserve.is_offered.sum())

    @property
    def left_in_pass(self) -> int:
        return self.source.left_in_pass + self.offered

    def counts_by_source(self, ids: Array) -> Array:
        layout = self.source.curriculum.data.layout
        return np.bincount(_sources_of(self.source, ids), minlength=1 if layout is None else len(layout.names))

    def take(self, count: int) -> tuple[Array, "Supply"]:
        """It gives fewer if a mixture's sources run out."""
        blended = as_blended(self.source)
        if blended is not None:
            ids, source, rest = blended.take_after(self.reserve, self.thresholds, count)
            return ids, Supply(source, rest, self.thresholds)
        given, rest = self.reserve.split(np.array([count]))
        if len(given.ids) == count:
            return given.ids, self._replace(reserve=rest)
        new_ids, source = self.source.take(self.thresholds, count - len(given.ids))
        return np.concatenate([given.ids, new_ids], dtype=np.int64), Supply(source, rest, self.thresholds)

    def tried(self, count: int) -> tuple[Array, "Supply"]:
        """As `take`, for a result that is only looked at."""
        return self._replace(thresholds=self.thresholds._replace(is_trial=True)).take(count)

    def peek(self, count: int) -> Array:
        ids, _ = self.tried(count)
        return ids

    def rationed(self, count: int, given_back: int) -> "Supply":
        """For a window of this size. A reserve from before a rise would hide it, so new samples get half the room.

        The first `given_back` of the reserve have just left the queue. They go in again, unless they are far too many.
        """
        reserve = self.reserve
        blended = as_blended(self.source)
        gives_unseen_first = self.source.curriculum.order.gives_unseen_first
        if gives_unseen_first and blended is None:
            return self
        wanted = self.counts_by_source(self.peek(count))
        back_and_offered = reserve.ids[:given_back][reserve.is_offered[:given_back]]
        just_back = self.counts_by_source(back_and_offered)
        are_far_too_many = 4 * just_back > 5 * wanted
        going_in = np.where(are_far_too_many, 0, np.minimum(just_back, wanted))
        most = going_in + (wanted - going_in) // 2
        if gives_unseen_first and blended is not None:  # a source's reserve must be empty by the end of its pass
            most = np.where(blended.left_in_passes() > 2 * count, most, len(reserve.ids))
        has_room = reserve.turns(reserve.is_offered) < most[reserve.sources]
        return self._replace(reserve=reserve._replace(is_offered=reserve.is_offered & has_room))


def _sources_of(source: Source, ids: Array) -> Array:
    layout = source.curriculum.data.layout
    return np.zeros(len(ids), np.int64) if layout is None else layout.sources_of(ids).astype(np.int64)
