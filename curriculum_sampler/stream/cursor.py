"""The position on the stream of batches.

Positions are immutable, and the next one is a pure function of the last. So a snapshot is a reference, and a loader
can peek as far ahead as it likes. Only `commit` and `seek` move the cursor.
"""

from typing import NamedTuple, Protocol

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.ending import Ending
from curriculum_sampler.stream.outlook import estimate
from curriculum_sampler.stream.position import Position, in_force

# Every slot that is passed over still draws from the generator, so one skip is limited to what takes minutes.
MAX_SKIP_STEPS = 10**7
_MAX_SKIPPED_SAMPLES = 10**10
_MAX_SKIPPED_SAMPLES_WITH_LENGTHS = 10**9  # these must be read, to count their tokens


class Reader(Protocol):
    """Whoever takes batches from the cursor before training gets them."""

    def delivered(self, cursor: "Cursor") -> Position:
        """After the last batch that training got."""

    def delivered_step(self, cursor: "Cursor") -> int:
        """Its step, for feedback."""

    def check(self, cursor: "Cursor") -> None:
        """Refuse feedback if it is too far ahead for that."""


class PeekedStep(NamedTuple):
    batches: list[list[int]]
    after: Position


class Cursor:
    reader: Reader | None = None
    jumps = 0  # counted, so that whoever has looked ahead can tell if that still holds
    loads = 0  # counted, so that iterators notice them
    is_freshly_loaded = False  # no iteration has begun since the last load

    def __init__(self, position: Position, ending: Ending) -> None:
        self.position = position
        self.ending = ending

    @property
    def curriculum(self) -> Curriculum:
        return self.position.source.curriculum

    @property
    def shape(self) -> BatchShape:
        return self.position.batcher.shape

    def commit(self, position: Position) -> None:
        """Move to a position that `peek` gave, once its batch is delivered."""
        if position.pace is not None and position.step > self.position.step:
            position.pace.log.note_step(position.source, position.batcher)
        self.position = position

    def seek(self, position: Position) -> None:
        """Jump. The position is copied, so whoever has peeked ahead sees that it is not the one they left."""
        if position.pace is not None:
            position.pace.log.forget_after(position.step)
        self.position = Position(*position)
        self.jumps += 1

    def peek(self, position: Position, batches: int = 1) -> tuple[list[int], Position]:
        """This rank's next micro-batch, or several of one step, and the position after that."""
        return position.advanced(batches)

    def peek_step(self, position: Position) -> PeekedStep:
        """This rank's micro-batches of the next step."""
        batches = []
        for _ in range(position.batcher.shape.accumulation):
            ids, position = self.peek(position)
            batches.append(ids)
        return PeekedStep(batches, position)

    def skipped(self, position: Position, batches: int) -> Position:
        """Some micro-batches on, or at the run's end. It reads no ids but those of a step that it leaves half done."""
        self.curriculum.check_files()
        to_finish = min(batches, position.batcher.counts.batches_left_in_step)
        if to_finish:
            _, position = self.peek(position, to_finish)
        steps, rest = divmod(batches - to_finish, position.batcher.shape.accumulation)
        position = self._skipped_to(position, position.step + steps)
        if rest and not self.ending.is_over(position):
            _, position = self.peek(position, rest)
        return position

    def _skipped_to(self, position: Position, goal: int) -> Position:
        """In several goes where the run's end shows only on the way."""
        if position.curriculum.plan.has_clock:
            _check_skip(position, min(goal, estimate(position, self.ending).last_step))
            return self._walked_to(position, goal)
        while position.step < goal and not self.ending.is_over(position):
            last = min(goal, position.step + self.ending.steps_left(position))
            _check_skip(position, last)
            if self.ending.may_run_dry:
                return self._walked_to(position, last)
            position = _jumped_to(position, last)
        return position

    def _walked_to(self, position: Position, last: int) -> Position:
        """For a run that may end at any step, or whose plan depends on what it has drawn."""
        while position.step < last and not self.ending.is_over(position):
            position = position.after_step()
        return position


def _jumped_to(position: Position, last: int) -> Position:
    """Over all steps at a time that have the same thresholds."""
    step, batcher, source, pace, _ = position
    curriculum = source.curriculum
    for stretch in curriculum.plan.stretches(step + 1, last):
        while step < stretch.last:
            thresholds, pace = in_force(curriculum, pace, step + 1, stretch.difficulties)
            end = stretch.last if pace is None else pace.holds_until(stretch.last)
            batcher, source = batcher.skip(source, thresholds, end - step)
            step = end
    if pace is not None:
        pace = pace.at(curriculum, last)
    return Position(last, batcher, source, pace)


def _check_skip(position: Position, last: int) -> None:
    has_lengths = position.curriculum.data.lengths is not None
    most_samples = _MAX_SKIPPED_SAMPLES_WITH_LENGTHS if has_lengths else _MAX_SKIPPED_SAMPLES
    most_steps = min(MAX_SKIP_STEPS, most_samples // position.batcher.counts.samples_per_step)
    if last - position.step > most_steps:
        raise ConfigError(
            f"Going from step {position.step:,} to step {last:,} is over the limit of {most_steps:,} steps at a time "
            f"({MAX_SKIP_STEPS:,} steps or {most_samples:,} samples), since each is drawn on the way.",
            "Start from a checkpoint near that step, or skip in several calls.",
        )
