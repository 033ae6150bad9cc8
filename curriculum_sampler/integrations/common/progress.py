"""Tracks how far training has come.

A framework may fetch more batches than it has trained on, and a checkpoint holds the position after those that it has
trained on.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from curriculum_sampler.checkpoint.envelope import encode
from curriculum_sampler.errors import OWN_WORDING, Wording, speaking
from curriculum_sampler.integrations.common.view import SamplerView
from curriculum_sampler.sampler import CurriculumSampler
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.files import Array


class _Loan(NamedTuple):
    """The batches that someone other than training has iterated over."""

    start: Position
    end: Position


@dataclass(frozen=True)
class _FrameworkReader:
    """The cursor's `Reader`, for a framework that fetches ahead."""

    in_training: Callable[[], Position]
    feedback_warning: Callable[[], str | None]

    def delivered(self, cursor: Cursor) -> Position:
        return self.in_training()

    def delivered_step(self, cursor: Cursor) -> int:
        warning = self.feedback_warning()
        if warning is not None:
            cursor.curriculum.messenger.warn_once_in_run(warning)
        return self.in_training().step

    def check(self, cursor: Cursor) -> None:
        """A delay that is too short shows at the first report."""


class Progress:
    """`trained` gives the framework's count of micro-batches that are trained on, if it fetches ahead of that."""

    _loan: _Loan | None = None

    def __init__(
        self, sampler: CurriculumSampler, wording: Wording = OWN_WORDING, trained: Callable[[], int] | None = None
    ) -> None:
        self.sampler = sampler
        self._view = SamplerView(sampler)
        self.wording = wording
        self.trained = trained
        self._ahead: deque[Position] = deque()  # before each batch that was fetched and is not trained on
        self._last: object = None  # the mark that the last fetch left
        self._counted = 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a loader is not the one that the framework is counting."""
        return {**vars(self), "trained": None, "_ahead": deque(), "_last": None, "_loan": None}

    def fetch(self, batches: Iterator[Any]) -> Any:
        """`next(batches)`, noting that the batch is yet to be trained on."""
        self._settle()
        before = self.sampler.bind().position
        with speaking(self.wording):
            batch = next(batches)
        self._ahead.append(before)
        self._last = self._view.mark
        return batch

    def _settle(self) -> None:
        """Goes by the framework's count and not by a hook, since another callback may save before ours is called."""
        trained = self.trained() if self.trained else self._counted + len(self._ahead)
        if self._view.mark is not self._last:  # the user has moved it, with a skip or a load
            self._ahead.clear()
        newly_trained = trained - self._counted
        for _ in range(min(len(self._ahead), newly_trained)):
            self._ahead.popleft()
        self._counted = trained

    def recount(self) -> None:
        """Start counting anew after the framework's count has jumped with nothing trained on, as at a resume."""
        self._counted = self.trained() if self.trained else 0

    @property
    def position(self) -> Position:
        """Give the position after the last batch that was trained on."""
        self._settle()
        return self._ahead[0] if self._ahead else self.sampler.bind().position

    @property
    def position_after_current_batch(self) -> Position:
        """Give the position after the batch that is being trained on."""
        self._settle()
        return self._ahead[1] if len(self._ahead) > 1 else self._view.fetched

    @property
    def is_ahead_of_training(self) -> bool:
        return self.position is not self._view.fetched

    @property
    def has_trained(self) -> bool:
        return self.position.step > 0

    @property
    def samples_trained(self) -> int:
        return self.position.progress.samples

    @property
    def has_trained_all(self) -> bool:
        return self.sampler.cursor.ending.is_over(self.position)

    @property
    def is_cut_short(self) -> bool:
        """Tell whether `total_steps`, `total_tokens` or the sources' `max_epochs` end the run where training stands."""
        return self.sampler.cursor.ending.is_cut_short(self.position)

    def has_ended_epochs(self, epochs: float | None) -> bool:
        """Tell whether repairs have brought training to the end of that many, maybe before the framework's count."""
        return epochs is not None and self._view.is_repaired and self.position.settled().progress.epoch >= epochs

    def defer_record(self, is_deferred: bool = True) -> None:
        """A step that is fetched is then no longer written to the record, until `write_record` is called."""
        if self.sampler.record is not None:
            self.sampler.record.is_deferred = is_deferred

    def write_record(self, position: Position, **further: Any) -> None:
        if self.sampler.record is not None:
            self.sampler.record.write(position, self.sampler.numbering, **further)

    def state_dict(self) -> dict[str, Any]:
        return encode(self.position) if self.is_ahead_of_training else self.sampler.state_dict()

    def answer_for(self, in_training: Callable[[], Position], feedback_warning: Callable[[], str | None]) -> None:
        """Make feedback and a step's figures refer to the batch that ends at `in_training`, until the next fetch."""
        self.sampler.cursor.reader = _FrameworkReader(in_training, feedback_warning)

    def answer_for_last_fetch(self) -> None:
        self.sampler.cursor.reader = None

    # Moves.

    def return_to(self, position: Position) -> None:
        self.sampler.run.go_back_to(position)

    def rewind(self) -> None:
        """Go back to where training stands, when the framework drops what it has fetched ahead."""
        if self.is_ahead_of_training:
            self.return_to(self.position)

    def leave_out(self, samples: Array) -> None:
        """Exclude these before the first batch, by the sampler's own ids. It is no collective."""
        cursor = self.sampler.bind()
        cursor.seek(cursor.position.excluding(samples))

    def skip_batches(self, batches: int) -> None:
        cursor = self.sampler.bind()
        cursor.seek(cursor.after_batches(cursor.position, batches))

    def go_back(self, batches: int) -> bool:
        """The stream runs one way, so this walks from its start. False, with no move, if that is not how it came."""
        cursor = self.sampler.bind()
        start = self.sampler.run.start(cursor.curriculum, cursor.shape)
        done = cursor.position.step * cursor.shape.accumulation - self._view.batches_left_in_step
        earlier = cursor.after_batches(start, done - batches)
        if cursor.after_batches(earlier, batches).encode() != cursor.position.encode():
            return False
        cursor.seek(earlier)
        return True

    def lend(self, batches: Iterator[Any]) -> Any:
        """`next(batches)`, for someone other than training, which gets the same batch after `take_back`."""
        start = self.sampler.bind().position
        if self._loan is not None and self._loan.end is start:
            start = self._loan.start
        batch = next(batches)
        self._loan = _Loan(start, self._view.fetched)
        return batch

    def take_back(self) -> None:
        if self._loan is not None and self._loan.end is self._view.fetched:
            self.sampler.cursor.commit(self._loan.start)
        self._loan = None
