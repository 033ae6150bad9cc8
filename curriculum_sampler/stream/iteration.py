"""Makes one iteration over a sampler."""

from collections.abc import Callable, Mapping
from typing import Any

from curriculum_sampler.errors import PastLastEpochError
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.ending import dry_words
from curriculum_sampler.stream.feedback.late import add_late_feedback
from curriculum_sampler.stream.feedback.prefetch import ForeignReader
from curriculum_sampler.stream.position import Position


class SamplerIterator:
    """Runs to the end of the epoch that the sampler is in at its first batch, or that a later load puts it in.

    Args:
        prepare: Readies the cursor for the first batch.
        note_delivery: Hears of the position after each batch that training gets.
        spans_epochs: Run to the end of the run instead.
        reader: Follows the loader that calls this, if that reads ahead.
    """

    def __init__(
        self,
        cursor: Cursor,
        prepare: Callable[[], None],
        note_delivery: Callable[[Position], None],
        spans_epochs: bool,
        reader: ForeignReader | None = None,
    ) -> None:
        self._cursor = cursor
        self._prepare = prepare
        self._note_delivery = note_delivery
        self._spans_epochs = spans_epochs
        self._reader = reader
        self._epoch: int | None = None
        self._loads = cursor.loads
        self._stopped = False

    def __iter__(self) -> "SamplerIterator":
        return self

    def __next__(self) -> list[int]:
        cursor = self._cursor
        cursor.reader = self._reader
        before = cursor.position
        try:
            self.stop_if_done()
            before = cursor.position  # which the start of the iteration may have moved
            ids, after = before.advanced()
            if self._reader is None:
                self._note_delivery(after)
            cursor.commit(after)
        finally:
            if self._reader is not None:
                self._reader.note_request(before, cursor.position, self._stopped)
                if self._reader.has_delivered:
                    self._note_delivery(self._reader.latest_in_training(cursor))
        return ids

    @property
    def _has_begun(self) -> bool:
        return self._epoch is not None and self._loads == self._cursor.loads

    def stop_if_done(self) -> None:
        cursor = self._cursor
        if not self._stopped and not self._has_begun:
            self._begin()
        self._stopped = self._stopped or not self.reaches(cursor.position)
        if not self._stopped:
            return
        if self._has_begun:
            cursor.enter_its_epoch()
        if cursor.ending.is_dry(cursor.position):
            self._say_why_it_ends()
        raise StopIteration

    def _say_why_it_ends(self) -> None:
        curriculum = self._cursor.curriculum
        cause, remedy = dry_words(curriculum)
        message = (
            f"The run ends after step {self._cursor.position.step:,}: {cause}, and cannot fill another step. "
            f"{remedy} to go on."
        )
        curriculum.messenger.info_once_in_run(message)

    def _begin(self) -> None:
        cursor = self._cursor
        self._prepare()
        ending = cursor.ending
        epoch = cursor.position.progress.epoch
        is_first_after_load = cursor.is_freshly_loaded
        cursor.is_freshly_loaded = False
        may_be_empty = is_first_after_load or cursor.position.progress.thrown.steps  # a skip may take whole epochs
        if ending.is_in_epochs and epoch >= ending.num_epochs and not may_be_empty:
            raise PastLastEpochError(
                f"num_epochs is {ending.num_epochs:,}, and the sampler has run them all, so this one would be empty.",
                "Give the config, one_pass or the sampler a num_epochs that covers your loop. Or loop over "
                "until_done().",
            )
        self._epoch = epoch
        self._loads = cursor.loads

    def reaches(self, position: Position) -> bool:
        """Tell whether the batch that follows `position` belongs to this iteration."""
        is_in_span = self._spans_epochs or position.settled().progress.epoch == self._epoch
        return is_in_span and not self._cursor.ending.is_over(position)

    # StatefulDataLoader saves these beside the sampler's state. Restored at an epoch's end, it prefetches from an
    # iterator that it then throws away, which must not take batches from the next epoch.
    def state_dict(self) -> dict[str, Any]:
        cursor = self._cursor
        is_at_end = self._has_begun and not self.reaches(cursor.position)
        state: dict[str, Any] = {"stopped": self._stopped or is_at_end}
        if self._reader is not None and cursor.position.feedback is not None:
            state["late_feedback"] = self._reader.open_entries(cursor)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        add_late_feedback(self._cursor.position, state_dict.get("late_feedback"))
        self._stopped = bool(state_dict.get("stopped", False))
