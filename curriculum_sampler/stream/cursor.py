"""The position on the stream of batches.

Positions are immutable, and the next one is a pure function of the last. So a snapshot is a reference, and a loader
can peek as far ahead as it likes. Only `commit` and `seek` move the cursor.
"""

from typing import Protocol, cast

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.pool.curriculum import Curriculum, Difficulties
from curriculum_sampler.pool.truncation import Truncation
from curriculum_sampler.stream.batchers.budget.budget import Budget
from curriculum_sampler.stream.builder import Builder
from curriculum_sampler.stream.feedback.pace import Pace
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.run_length import FrameworkRun
from curriculum_sampler.stream.sources.source import Blended, Thresholds
from curriculum_sampler.support.messages import Messenger

# Every slot that is passed over still draws from the generator, so one skip is limited to what takes minutes.
MAX_SKIP_STEPS = 10**7


class Reader(Protocol):
    """Whoever takes batches from the cursor before training gets them."""

    def delivered(self, cursor: "Cursor") -> Position:
        """After the last batch that training got."""

    def delivered_step(self, cursor: "Cursor") -> int:
        """Its step, for feedback."""

    def check(self, cursor: "Cursor") -> None:
        """Refuse feedback if it is too far ahead for that."""


class Cursor:
    reader: Reader | None = None

    def __init__(
        self,
        curriculum: Curriculum,
        shape: BatchShape,
        framework_run: FrameworkRun | None = None,
        generations: int | None = None,
    ) -> None:
        sampling = curriculum.settings.sampling
        self.num_epochs = sampling.num_epochs
        self.total_steps = sampling.total_steps
        self.generations = generations
        self.builder = Builder(framework_run, generations)
        self._may_run_dry = curriculum.may_run_dry
        self.position = self.builder.start(curriculum, shape)

    @property
    def curriculum(self) -> Curriculum:
        return self.position.source.curriculum

    @property
    def budget(self) -> Budget | None:
        return self.builder.budget(self.curriculum)

    @property
    def has_uneven_batches(self) -> bool:
        """Whether micro-batches may differ in their number of samples."""
        settings = self.curriculum.settings
        return settings.budget is not None or settings.sampling.last_step == "short"

    def check_start(self) -> None:
        """So that a run with no first step fails when it is made."""
        self.curriculum.check_first_pool(self.position.source.difficulties)
        is_custom = any(metric.schedule_type == "custom" for metric in self.curriculum.metrics.values())
        if not is_custom and self.is_dry(self.position):
            raise ConfigError(
                f"{self.curriculum.settings.origin}: the sources' max_epochs leave too few samples for one step.",
                "Raise them, or make a step smaller.",
            )

    def run_steps(self, position: Position) -> int | None:
        """The length of the run, if anyone has given it."""
        return self.builder.run(self.curriculum).true_steps(position)

    @property
    def shape(self) -> BatchShape:
        return self.position.batcher.shape

    def commit(self, position: Position) -> None:
        """Move to a position that `peek` gave, once its batch is delivered."""
        if position.pace is not None and position.step > self.position.step:
            position.pace.log.watch.note_step(position.source, position.batcher.samples_in_step)
        self.position = position

    def seek(self, position: Position) -> None:
        """Jump. The position is copied, so whoever has peeked ahead sees that it is not the one they left."""
        if position.pace is not None:
            position.pace.log.forget_after(position.step)
        self.position = Position(*position)

    def reseed(self, seed: int) -> None:
        """Go to the start of the run that has this seed."""
        curriculum = self.curriculum
        curriculum.settings = curriculum.settings.overridden(seed=seed)
        curriculum.fingerprint = {**curriculum.fingerprint, "seed": seed}
        pace = self.position.pace if self.position.step == 0 else None
        self.position = self.builder.start(curriculum, self.shape, pace)

    def follow_run(self, framework_run: FrameworkRun | None) -> None:
        builder, before = self.builder, self.builder.framework_run
        builder.framework_run = framework_run
        try:
            self.position = builder.in_new_run(self.position)
        except ConfigError:
            builder.framework_run = before
            raise

    def follow_truncation(self, truncation: Truncation | None) -> None:
        truncation = self.curriculum.if_it_cuts(truncation)
        if truncation != self.curriculum.rules.truncation:
            self.seek(self.builder.truncating(self.position, truncation))

    def is_over(self, position: Position) -> bool:
        return (self.total_steps is None and position.batcher.epoch >= self.num_epochs) or self.is_cut_short(position)

    def is_cut_short(self, position: Position) -> bool:
        """Whether the run ends here, wherever that is in its epoch."""
        if self.total_steps is not None and position.step >= self.total_steps:
            return not position.batcher.in_step
        return self._may_run_dry and self.is_dry(position)

    def is_dry(self, position: Position) -> bool:
        step, batcher, source, pace = position
        if not self._may_run_dry or batcher.in_step:
            return False
        thresholds, _ = _thresholds(source.curriculum, pace, step + 1, source.curriculum.difficulties(step + 1))
        return not batcher.can_draw(cast(Blended, source), thresholds)

    def steps_left(self, position: Position) -> int:
        """Those that have not begun, unless the samples run out sooner."""
        if self.total_steps is not None:
            return max(0, self.total_steps - position.step)
        batcher = position.batcher
        later_epochs = self.num_epochs - batcher.epoch - 1
        return 0 if later_epochs < 0 else batcher.steps_left_in_epoch + later_epochs * batcher.steps_per_epoch

    def epochs_in_run(self, position: Position) -> int:
        """Under `total_steps`, those that it begins."""
        if self.total_steps is None:
            return self.num_epochs
        batcher, steps = position.batcher, self.steps_left(position)
        if not steps:
            return batcher.epoch + bool(batcher.batches_done_in_epoch or batcher.in_step)
        return batcher.epoch + 1 + max(0, -((batcher.steps_left_in_epoch - steps) // batcher.steps_per_epoch))

    def peek(self, position: Position, batches: int = 1) -> tuple[list[int], Position]:
        """This rank's next micro-batch, or several of one step, and the position after that."""
        step, batcher, source, pace = position
        if not batcher.in_step:
            step, curriculum = step + 1, source.curriculum
            curriculum.check_files()
            thresholds, pace = _thresholds(curriculum, pace, step, curriculum.difficulties(step))
            batcher, source = batcher.draw(source, thresholds)
        ids, batcher = batcher.hand_out(batches)
        return ids, Position(step, batcher, source, pace)

    def peek_step(self, position: Position) -> tuple[list[list[int]], Position]:
        """This rank's micro-batches of the next step."""
        batches = []
        for _ in range(position.batcher.shape.accumulation):
            ids, position = self.peek(position)
            batches.append(ids)
        return batches, position

    def skipped(self, position: Position, batches: int) -> Position:
        """Some micro-batches on, or at the run's end. It reads no ids but those of a step that it leaves half done."""
        self.curriculum.check_files()
        if to_finish := min(batches, position.batcher.batches_left_in_step):
            position = self.peek(position, to_finish)[1]
        wanted, rest = divmod(batches - to_finish, position.batcher.shape.accumulation)
        while steps := min(wanted, self.steps_left(position)):
            step, batcher, source, pace = position
            if steps > (most := min(MAX_SKIP_STEPS, batcher.most_skipped_samples // batcher.samples_per_step)):
                raise ConfigError(
                    f"Going from step {step:,} to step {step + steps:,} is over the limit of {most:,} steps at a time "
                    f"({MAX_SKIP_STEPS:,} steps or {batcher.most_skipped_samples:,} samples), since each is drawn on "
                    "the way.",
                    "Start from a checkpoint near that step, or skip in several calls.",
                )
            if self._may_run_dry:  # so each step must be looked at
                while position.step < step + steps and not self.is_over(position):
                    position = self.peek(position, batcher.shape.accumulation)[1]
                break
            for first, last, difficulties in source.curriculum.stretches(step + 1, step + steps):
                while first <= last:
                    thresholds, pace = _thresholds(source.curriculum, pace, first, difficulties)
                    end = last if pace is None else pace.holds_until(last)
                    batcher, source = batcher.skip(source, thresholds, end - first + 1)
                    first = end + 1
            pace = pace and pace.at(source.curriculum, step + steps)
            position, wanted = Position(step + steps, batcher, source, pace), wanted - steps
        return self.peek(position, rest)[1] if rest and not self.is_over(position) else position

    def reshaped(self, position: Position, shape: BatchShape, is_asked_for: bool = False) -> Position:
        """The same place, for another rank or split. Another global batch gets a warning, unless it was asked for."""
        self.curriculum.check_files()
        messenger = Messenger(is_silent=True) if is_asked_for else self.curriculum.messenger
        return self.builder.reshaped(position, shape, messenger)


def _thresholds(
    curriculum: Curriculum, pace: Pace | None, step: int, scheduled: Difficulties
) -> tuple[Thresholds, Pace | None]:
    if pace is None:
        return Thresholds(step, scheduled), None
    pace = pace.at(curriculum, step)
    return pace.thresholds(step, scheduled), pace
