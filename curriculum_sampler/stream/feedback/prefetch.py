"""Following a loader that reads ahead of training by itself, and so can't read again what a report outdates."""

from collections import deque
from itertools import repeat
from typing import Any

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.callers import Lookahead
from curriculum_sampler.support.numbers import divided_up


class ForeignReader:
    """Tracks a loader that asks for its look-ahead at the start, and then once per delivered batch, even at the end."""

    def __init__(self, lookahead: Lookahead) -> None:
        self._lookahead = lookahead
        # After each of the last requests, so the oldest is that of the batch in training.
        self._positions: deque[Position] = deque(maxlen=lookahead.batches + 1)
        self._has_asked_for_all = False
        self._requests = 0

    def note_request(self, before: Position, after: Position, is_past_the_end: bool) -> None:
        self._has_asked_for_all = is_past_the_end
        if not self._positions:
            # Until the look-ahead is full, training has got nothing.
            self._positions.extend(repeat(before, self._lookahead.batches))
        self._positions.append(after)
        self._requests += 1

    @property
    def has_delivered(self) -> bool:
        return self._requests > self._lookahead.batches or not self._lookahead.is_countable

    @property
    def knows_what_is_delivered(self) -> bool:
        return self._lookahead.is_countable or (self._has_asked_for_all and not self._lookahead.holds_batches())

    def delivered(self, cursor: Cursor) -> Position:
        return self._delivered(cursor, "Use CurriculumLoader, or count the batch's own tokens and samples.")

    def delivered_step(self, cursor: Cursor) -> int:
        return self._delivered(cursor, "Pass step=, or use CurriculumLoader.").step

    def position_to_save(self, cursor: Cursor) -> Position:
        return self._delivered(cursor, "Use CurriculumLoader, or save after the epoch's last batch.")

    def _delivered(self, cursor: Cursor, remedy: str) -> Position:
        if not self.knows_what_is_delivered:
            raise ConfigError(
                f"This {self._lookahead.loader} reads ahead, and it does not show which batch training has got.", remedy
            )
        return self.latest_in_training(cursor)

    def latest_in_training(self, cursor: Cursor) -> Position:
        """Give the position in training. Where the loader hides that, give the last batch that it has asked for."""
        return self._positions[0] if self._positions and self._lookahead.is_countable else cursor.position

    def take_back(self, cursor: Cursor) -> None:
        """Undo the requests whose batches training never got, since the loop was broken off."""
        is_ahead = self._lookahead.is_countable and self._positions and self._positions[0] is not cursor.position
        if is_ahead and self._positions[-1] is cursor.position:
            cursor.seek(self._positions[0])
        cursor.reader = None

    @property
    def is_in_use(self) -> bool:
        return self._lookahead.holds_batches()

    def check(self, cursor: Cursor) -> None:
        loader = self._lookahead.loader
        batches = self._lookahead.batches
        snapshot_interval = self._lookahead.snapshot_interval
        steps = divided_up(batches, cursor.shape.accumulation)
        delay = cursor.curriculum.settings.sampling.feedback_delay
        if steps >= delay:
            raise ConfigError(
                f"This {loader} reads {batches} batches ahead of training, and cannot read them again when feedback "
                f"outdates them. A feedback_delay of {delay} does not cover that.",
                f"Use CurriculumLoader, or raise feedback_delay to {steps + 1}.",
            )
        if snapshot_interval > 1:
            raise ConfigError(
                f"This {loader} has snapshot_every_n_steps {snapshot_interval}, so its state would lack the feedback "
                "since its last snapshot.",
                "Leave that keyword out, or use CurriculumLoader.",
            )

    def open_entries(self, cursor: Cursor) -> list[list[Any]]:
        """The log's own entries for the steps that training is yet to report on, so they fill after this call."""
        feedback = cursor.position.feedback
        if feedback is None:
            return []
        steps = range(max(0, feedback.counted + 1), cursor.position.step + 1)
        return [list(feedback.log.entry(step)) for step in steps]
