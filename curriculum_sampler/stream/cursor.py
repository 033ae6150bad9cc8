"""The position on the stream of batches.

Positions are immutable, and the next one is a pure function of the last. So a snapshot is a reference, and a loader
can peek as far ahead as it likes. Only `commit` and `seek` move the cursor.
"""

from typing import Protocol

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.ending import Ending
from curriculum_sampler.stream.forecast import rough_steps
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.walk import walked

# Every slot that is passed over still draws from the generator, so one skip is limited to what takes minutes.
MAX_SKIP_STEPS = 10**7
_MAX_SKIPPED_SAMPLES = 10**10
_MAX_SKIPPED_SAMPLES_WITH_LENGTHS = 10**9  # these must be read, to count their tokens


class Reader(Protocol):
    """Whoever takes batches from the cursor before training gets them."""

    def delivered(self, cursor: "Cursor") -> Position:
        """Give the position after the last batch that training got."""

    def delivered_step(self, cursor: "Cursor") -> int:
        """Give the step of that batch, for feedback."""

    def check(self, cursor: "Cursor") -> None:
        """Refuse feedback if it is too far ahead for that."""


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
        return self.position.order.curriculum

    @property
    def shape(self) -> BatchShape:
        return self.position.batcher.shape

    @property
    def changes(self) -> int:
        """Count the jumps and the exclusions. Each may outdate what is known of the run's end."""
        feedback = self.position.feedback
        return self.jumps + (0 if feedback is None else feedback.log.exclusions)

    def commit(self, position: Position) -> None:
        """Move to a position that lies ahead, once its batch is delivered."""
        if position.feedback is not None and position.step > self.position.step:
            position.feedback.log.note_step(position.order, position.current)
        self.position = position

    def seek(self, position: Position) -> None:
        """Jump. The position is copied, so whoever has looked ahead sees that it is not the one they left."""
        if position.feedback is not None:
            position.feedback.log.forget_after(position.step)
        self.position = Position(*position)
        self.jumps += 1

    def enter_its_epoch(self) -> None:
        """Move on to the next epoch, if a skip or an exclusion has taken the rest of this one."""
        settled = self.position.settled()
        if settled.progress.epoch != self.position.progress.epoch:
            self.position = settled

    def after_batches(self, position: Position, batches: int) -> Position:
        """Go on by some of this rank's micro-batches, or to the run's end."""
        while batches and not self.ending.is_over(position):
            is_regular = not position.batches_left and not self.curriculum.settings.sampling.varies_accumulation
            steps = batches // position.shape.accumulation if is_regular else 0
            if steps:
                position = self.after_step(position, position.step + steps)
                batches -= steps * position.shape.accumulation
            else:
                _, position = position.advanced()
                batches -= 1
        return position

    def after_step(self, position: Position, step: int) -> Position:
        """Go on to the end of that step, or to the run's end."""
        return self.up_to(position, Ending(total_steps=step))

    def up_to(self, position: Position, goal: Ending) -> Position:
        self.curriculum.check_files()
        _check_distance(position, min(rough_steps(position, goal), rough_steps(position, self.ending)))
        return walked(position, self.ending, goal)


def _check_distance(position: Position, steps: int) -> None:
    most_samples = _MAX_SKIPPED_SAMPLES if position.curriculum.has_one_length else _MAX_SKIPPED_SAMPLES_WITH_LENGTHS
    most_steps = min(MAX_SKIP_STEPS, most_samples // position.batcher.samples_per_step)
    if steps > most_steps:
        raise ConfigError(
            f"Going from step {position.step:,} to step {position.step + steps:,} is over the limit of {most_steps:,} "
            f"steps at a time ({MAX_SKIP_STEPS:,} steps or {most_samples:,} samples), since each is drawn on the way.",
            "Start from a checkpoint near that step, or skip in several calls.",
        )
