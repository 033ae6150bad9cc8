"""The position on the stream of batches.

Positions are immutable, and the next one is a pure function of the last. So a snapshot is a reference, and a loader
can peek as far ahead as it likes. Only `commit` and `seek` move the cursor.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, cast

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.pool.curriculum import MAX_STEPS, Curriculum, Difficulties
from curriculum_sampler.stream.batcher import Batcher
from curriculum_sampler.stream.budget import Budget
from curriculum_sampler.stream.fixed import FixedBatcher
from curriculum_sampler.stream.generator import RngState, seed_state
from curriculum_sampler.stream.groups import GroupBatcher
from curriculum_sampler.stream.mixture import MixtureSource
from curriculum_sampler.stream.orders import ORDERS
from curriculum_sampler.stream.pace import Pace, no_feedback, without_set_weights
from curriculum_sampler.stream.source import Blended, Source, Thresholds
from curriculum_sampler.stream.tokens import TokenBatcher
from curriculum_sampler.support.messages import Messenger

SOURCES: dict[str, type[Source]] = {**ORDERS, "mixture": MixtureSource}

# Every slot that is passed over still draws from the generator, so one skip is limited to what takes minutes.
MAX_SKIP_STEPS = 10**7


class Position(NamedTuple):
    step: int  # the last that was begun
    batcher: Batcher
    source: Source
    pace: Pace | None = None  # in a run that can take feedback

    def encode(self) -> dict[str, dict[str, Any]]:
        curriculum = self.source.curriculum
        cursor = {"curriculum_step": self.step, "run_steps": curriculum.run_steps if curriculum.has_shares else 0}
        cursor["is_frameworks_run"] = curriculum.is_frameworks_run
        cursor |= no_feedback() if self.pace is None else self.pace.encode(curriculum, self.step)
        batcher = self.batcher.encode()
        batcher["samples"] = curriculum.to_portable(batcher["samples"])
        return {"cursor": cursor, "batcher": batcher, "source": self.source.encode()}

    @property
    def blended(self) -> Blended | None:
        return None if self.source.curriculum.layout is None else cast(Blended, self.source)


class Reader(Protocol):
    """Whoever takes batches from the cursor before training gets them."""

    def delivered_step(self, cursor: "Cursor") -> int:
        """The step of the last batch that training got."""

    def check(self, cursor: "Cursor") -> None:
        """Refuse feedback if it is too far ahead for that."""


class Cursor:
    """`framework_steps` is a framework's count for the run, or MAX_STEPS while that is to come. It ends nothing."""

    reader: Reader | None = None

    def __init__(
        self,
        curriculum: Curriculum,
        shape: BatchShape,
        framework_steps: int | None = None,
        generations: int | None = None,
    ) -> None:
        settings = curriculum.settings
        self.num_epochs, self.total_steps = settings.sampling.num_epochs, settings.sampling.total_steps
        self.framework_steps, self._may_run_dry = framework_steps, curriculum.may_run_dry
        self.budget, self.generations = None, generations
        batcher: Batcher
        if generations is not None:
            batcher = GroupBatcher.new(curriculum, shape, generations)
        elif settings.budget is not None:
            self.budget = Budget(curriculum, settings.budget)
            batcher = TokenBatcher.new(self.budget, shape)
        else:
            batcher = FixedBatcher.new(curriculum, shape)
        source = SOURCES[curriculum.order].start(curriculum, 0, seed_state(settings.seed))
        self.position = self._in_run(Position(0, batcher, source, Pace.decode(curriculum, 0, no_feedback(), {})))

    @property
    def curriculum(self) -> Curriculum:
        return self.position.source.curriculum

    def check_start(self) -> None:
        """So that a run with no first step fails when it is made."""
        self.curriculum.check_first_pool(self.position.source.difficulties)
        is_custom = any(metric.schedule_type == "custom" for metric in self.curriculum.metrics.values())
        if not is_custom and self.is_dry(self.position):
            raise ConfigError(
                f"{self.curriculum.settings.source}: the sources' max_epochs leave too few samples for one step.",
                "Raise them, or make a step smaller.",
            )

    def run_steps(self, position: Position) -> int | None:
        """The length of the run, if anyone has given it."""
        sampling = position.source.curriculum.settings.sampling
        if (given := self.total_steps or self.framework_steps) or "num_epochs" not in sampling.model_fields_set:
            return given
        return min(sampling.num_epochs * position.batcher.steps_per_epoch, MAX_STEPS)

    def _in_run(self, position: Position) -> Position:
        """With the config's shares as steps of the run that this position's batcher makes."""
        step, batcher, source, pace = position
        before, run_steps = source.curriculum, self.run_steps(position)
        if not before.has_shares:
            return position
        if run_steps is None:
            raise ConfigError(
                f"{before.settings.source}: {before.shares[0]}, a share of the run, but the run has no length.",
                "Set total_steps or num_epochs, or give steps in place of shares.",
            )
        if (curriculum := before.in_run(run_steps, run_steps == self.framework_steps)) is before:
            return position
        if step == 0:
            source = SOURCES[curriculum.order].start(curriculum, 0, seed_state(before.settings.seed))
            return position._replace(source=source)
        curriculum.messenger.warn(
            f"The run now has {run_steps:,} steps, not {before.run_steps:,}, so the config's shares of it are other "
            f"steps. It goes on after step {step:,} under those, and every cluster keeps its place."
        )
        return self._rescheduled(position.encode(), batcher, source, curriculum, True)._replace(pace=pace)

    def _rescheduled(
        self, saved: Mapping[str, Any], batcher: Batcher, source: Source, curriculum: Curriculum, strict: bool
    ) -> Position:
        step = saved["cursor"]["curriculum_step"]
        if source.curriculum is not curriculum:
            source = batcher.settled(saved["batcher"], source).rescheduled(curriculum, step)
        held = {"samples": curriculum.from_portable(saved["batcher"]["samples"], saved["source"])}
        return Position(
            step, batcher.decode({**saved["batcher"], **held}, source, curriculum.messenger, strict), source
        )

    @property
    def shape(self) -> BatchShape:
        return self.position.batcher.shape

    def commit(self, position: Position) -> None:
        """Move to a position that `peek` gave, once its batch is delivered."""
        if position.pace is not None and position.step > self.position.step:
            position.pace.log.count_step(self.curriculum)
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
        pace = self.position.pace if self.position.step == 0 else Pace.decode(curriculum, 0, no_feedback(), {})
        self.position = Position(0, self.position.batcher.at_start(), self._new_source(0, seed_state(seed)), pace)

    def follow_run(self, framework_steps: int | None) -> None:
        before, self.framework_steps = self.framework_steps, framework_steps
        try:
            self.position = self._in_run(self.position)
        except ConfigError:
            self.framework_steps = before
            raise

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
        _, batcher, source, _ = position
        messenger = Messenger(is_silent=True) if is_asked_for else self.curriculum.messenger
        batcher = batcher.resized(shape).decode(batcher.encode(), source, messenger, True)
        return self._in_run(position._replace(batcher=batcher))

    def decode(self, saved: Mapping[str, Any], strict: bool, saved_under: Curriculum) -> Position:
        """From what a position's `encode` gave, maybe under other schedules. It keeps the order of its checkpoint."""
        source = SOURCES[saved["source"]["order"]].decode(
            saved_under, saved["cursor"]["curriculum_step"], saved["source"]
        )
        position = self._rescheduled(saved, self.position.batcher, source, self.curriculum, strict)
        return position._replace(pace=Pace.decode(self.curriculum, position.step, saved["cursor"], source.difficulties))

    def restarted(
        self, step: int, saved_batcher: Mapping[str, Any], rng_state: RngState, saved_pace: Mapping[str, Any]
    ) -> Position:
        """After `step`, with every pass still to begin, in the config's order and at its weights."""
        source, pace = self._new_source(step, rng_state), without_set_weights(saved_pace)
        batcher = self.position.batcher.restart(saved_batcher, source)
        return Position(step, batcher, source, Pace.decode(self.curriculum, step, pace, {}))

    def _new_source(self, step: int, rng_state: RngState) -> Source:
        return SOURCES[self.curriculum.order].start(self.curriculum, step, rng_state)


def _thresholds(
    curriculum: Curriculum, pace: Pace | None, step: int, scheduled: Difficulties
) -> tuple[Thresholds, Pace | None]:
    if pace is None:
        return Thresholds(step, scheduled), None
    pace = pace.at(curriculum, step)
    return pace.thresholds(step, scheduled), pace
