"""A run: its cursor, its length, and what is known of its end."""

import math
from fractions import Fraction
from typing import NamedTuple

from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.data.contents import Contents
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.plans.clock import UNKNOWN_LENGTH
from curriculum_sampler.plans.plan import ScheduleFunctions
from curriculum_sampler.plans.truncation import Truncation
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.builder import (
    RunLength,
    budget_of,
    first_position,
    has_same_marks,
    moved,
    new_batcher,
    on_clock,
)
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.ending import Ending
from curriculum_sampler.stream.forecast import Forecast, Forecaster, is_foreseeable, most_epochs
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.limits import MAX_STEPS
from curriculum_sampler.support.messages import SILENT

_ESTIMATES_OVER_THE_REST = 100  # an estimate is made anew after that part of the steps that it had left


class _KeptForecast(NamedTuple):
    forecast: Forecast
    made_at: Position
    changes: int

    def holds(self, cursor: Cursor) -> bool:
        position = cursor.position
        if self.made_at.curriculum is not position.curriculum or self.changes != cursor.changes:
            return False
        if self.forecast.is_exact:
            return is_foreseeable(position) == is_foreseeable(self.made_at)
        steps_left_then = self.forecast.last_step - self.made_at.step
        return position.step - self.made_at.step <= steps_left_then // _ESTIMATES_OVER_THE_REST


class Run:
    def __init__(self, curriculum: Curriculum, shape: BatchShape, frameworks_length: RunLength | None = None) -> None:
        self.frameworks_length = frameworks_length
        self.cursor = Cursor(self.start(curriculum, shape), Ending.of(curriculum))
        self._forecaster = Forecaster()
        self._forecasts: dict[object, _KeptForecast] = {}

    @property
    def curriculum(self) -> Curriculum:
        return self.cursor.curriculum

    @property
    def budget(self) -> Budget | None:
        return budget_of(self.cursor.position.batcher)

    @property
    def length(self) -> RunLength:
        return RunLength.of(self.curriculum, self.frameworks_length)

    def start(self, curriculum: Curriculum, shape: BatchShape, like: Position | None = None) -> Position:
        """`like` is a position on the same data. Its feedback and exclusions so far are kept."""
        batcher = new_batcher(curriculum, shape, like)
        curriculum = on_clock(curriculum, RunLength.of(curriculum, self.frameworks_length), batcher)
        return first_position(curriculum, batcher, like)

    @property
    def awaits_length(self) -> bool:
        """Tell whether the config has shares of a run whose length nobody has given."""
        return bool(self.curriculum.plan.relative_marks) and self.length == RunLength()

    def check_has_length(self) -> None:
        if self.awaits_length:
            curriculum = self.curriculum
            raise ConfigError(
                f"{curriculum.settings.origin}: {curriculum.plan.relative_marks[0]}, a share of the run, but the run "
                "has no length.",
                lambda wording: f"{wording.give_run_length}, or give steps in place of shares.",
            )

    def check_start(self) -> None:
        """Make the first step, so that a run with none fails when it is made."""
        position = self.cursor.position
        curriculum = position.curriculum
        curriculum.pool.check_first(position.difficulties)
        is_custom = any(metric.schedule_type == "custom" for metric in curriculum.plan.metrics.values())
        if is_custom or not self.cursor.ending.is_dry(position):
            return
        if curriculum.settings.results is not None:
            raise ConfigError(
                f"{curriculum.settings.origin}: sample_results puts no sample into a step twice, and there are too few "
                "samples for one step.",
                "Make a step smaller.",
            )
        raise ConfigError(
            f"{curriculum.settings.origin}: the sources' max_epochs leave too few samples for one step.",
            "Raise them, or make a step smaller.",
        )

    # Counts.

    @property
    def has_even_epochs(self) -> bool:
        """Tell whether every epoch from this one on has the batcher's number of steps."""
        return self.cursor.position.has_usual_epochs and not self.curriculum.settings.sampling.has_uneven_epochs

    @property
    def has_regular_steps(self) -> bool:
        """Tell whether the steps of an epoch and of the run are known without looking ahead."""
        return self.has_even_epochs and self.curriculum.settings.sampling.total_tokens is None

    def forecast(self, ending: Ending | None = None) -> Forecast:
        """Look ahead from the cursor's position, to the run's own ending or to another."""
        ending = ending or self.cursor.ending
        return self._kept(ending, key=ending).forecast

    def _kept(self, ending: Ending, key: object) -> _KeptForecast:
        cursor = self.cursor
        kept = self._forecasts.get(key)
        if kept is None or not kept.holds(cursor):
            kept = _KeptForecast(self._forecaster.forecast(cursor.position, ending), cursor.position, cursor.changes)
            self._forecasts[key] = kept
        return kept

    def steps(self, position: Position) -> int | None:
        """Count the steps of the run, if anyone has given it a length. Its sources' caps may end it sooner."""
        given = self.given_steps(position)
        blend = self.curriculum.plan.blend
        is_counted = self.cursor.ending.total_tokens is not None
        if given is None or is_counted or blend is None or not blend.can_run_dry:
            return given
        return self.forecast(self.cursor.ending._replace(total_steps=given)).last_step

    def given_steps(self, position: Position) -> int | None:
        """Give the length that the config or a framework asks for, in steps."""
        length = self.length
        if self.cursor.ending.total_tokens is not None:
            return self.forecast().last_step
        if length.epochs is None or (length.steps is not None and self.curriculum.settings.sampling.has_uneven_epochs):
            return length.steps
        if not self.has_even_epochs:
            return self.steps_in_epochs(length.epochs)
        steps_to_come = math.ceil(length.epochs * position.batcher.steps_per_epoch) - position.steps_into_data
        return min(position.step + steps_to_come, MAX_STEPS)

    def ending_after(self, epochs: int | Fraction) -> Ending:
        """Give the ending after these epochs. Where the last is only begun, the run ends by its samples."""
        whole_epochs = math.ceil(epochs)
        samples = None if epochs == whole_epochs else math.ceil(epochs * self.curriculum.epoch_size)
        return Ending(whole_epochs, may_run_dry=self.cursor.ending.may_run_dry, total_samples=samples)

    def steps_in_epochs(self, epochs: int | Fraction) -> int:
        """Count the steps from the run's start."""
        return self.forecast(self.ending_after(epochs)).last_step

    def batches_in_this_epoch(self, position: Position) -> int:
        """Count this rank's, even if `total_steps` or `total_tokens` ends the run inside it."""
        if self.has_even_epochs:
            return position.batcher.steps_per_epoch * position.shape.accumulation
        epoch = position.progress.epoch
        kept = self._kept(self.ending_after(epoch + 1), key=epoch)
        return kept.made_at.own_batches_done_in_epoch + kept.forecast.batches

    def batches_in_run(self, position: Position) -> int:
        """Count this rank's. Those before a load are taken to have been in full steps."""
        ending = self.cursor.ending
        accumulation = position.shape.accumulation
        if self.has_regular_steps:
            return (ending.total_steps or position.batcher.steps_per_epoch * ending.num_epochs) * accumulation
        if ending.total_steps is not None and not self.curriculum.settings.sampling.varies_accumulation:
            return ending.total_steps * accumulation
        kept = self._kept(ending, key=ending)
        return kept.made_at.step * accumulation - kept.made_at.own_batches_left + kept.forecast.batches

    def steps_left(self) -> int:
        """Count the steps that have not begun, unless the samples run out sooner."""
        position = self.cursor.position
        ending = self.cursor.ending
        if self.has_regular_steps or ending.total_steps is not None:
            return ending.steps_left(position)
        fewest = 0 if ending.is_over(position) or position.batches_left else 1
        return max(fewest, self.forecast().last_step - position.step)

    def epochs(self, position: Position) -> int:
        """Count the epochs that the run begins."""
        ending = self.cursor.ending
        if self.has_regular_steps or ending.is_in_epochs:
            return ending.epochs_in_run(position)
        if ending.is_over(position):
            return self._forecaster.forecast(position, ending).epochs
        return max(position.progress.epoch + 1, most_epochs(position, ending, self.forecast()))

    # Changes.

    def reseed(self, seed: int) -> None:
        """Take a framework's seed, before the first batch."""
        self.cursor.position = self.start(self.curriculum.with_seed(seed), self.cursor.shape, self.cursor.position)

    def reopen(self, curriculum: Curriculum) -> None:
        """Take the same config on data that lies in another way, before the first batch."""
        curriculum = curriculum.with_plan(curriculum.plan.with_functions(self.curriculum.plan.functions))
        self.cursor.seek(self.start(curriculum.under(self.curriculum.rules), self.cursor.shape))

    def take_contents(self, contents: Contents) -> None:
        curriculum = self.curriculum
        self.cursor.position = self.cursor.position.rebound(curriculum.knowing(contents.over(curriculum.contents)))

    def follow_run(self, frameworks_length: RunLength | None) -> None:
        position = self.cursor.position
        before = position.curriculum
        curriculum = on_clock(before, RunLength.of(before, frameworks_length), position.batcher)
        self.cursor.position = moved(position, curriculum, position.batcher)
        self.frameworks_length = frameworks_length
        lengths = [each.plan.clock.length for each in (before, curriculum)]
        if position.step and not has_same_marks(before, curriculum) and UNKNOWN_LENGTH not in lengths:
            unit = "steps" if lengths[1].is_a_step else "samples"
            curriculum.messenger.note_change(
                f"The run now has {lengths[1].number:,} {unit}, not {lengths[0].number:,}, so the config's shares of "
                f"it are other steps. It goes on after step {position.step:,} under those, and every cluster keeps its "
                "place."
            )

    def follow_truncation(self, truncation: Truncation | None) -> None:
        position = self.cursor.position
        rules = self.curriculum.rules._replace(truncation=self.curriculum.if_it_cuts(truncation))
        if rules != self.curriculum.rules:
            curriculum = self.curriculum.under(rules)
            batcher = new_batcher(curriculum, position.shape, position)
            self.cursor.seek(moved(position, on_clock(curriculum, self.length, batcher), batcher))

    def set_functions(self, functions: ScheduleFunctions) -> None:
        """Set the functions of the custom schedules."""
        self.cursor.seek(_with_functions(self.cursor.position, functions))

    def go_back_to(self, position: Position) -> None:
        """Go back to a position that the cursor has had. Custom schedules that were set since stay."""
        self.cursor.seek(_with_functions(position, self.curriculum.plan.functions))

    def reshaped(self, position: Position, shape: BatchShape, is_asked_for: bool = False) -> Position:
        """The same place, for another rank or split. Another global batch gets a warning, unless it was asked for."""
        curriculum = position.curriculum
        curriculum.check_files()
        batcher = new_batcher(curriculum, shape, position)
        messenger = SILENT if is_asked_for else curriculum.messenger
        return moved(position, on_clock(curriculum, self.length, batcher), batcher, messenger)


def _with_functions(position: Position, functions: ScheduleFunctions) -> Position:
    curriculum = position.curriculum
    if not curriculum.plan.metrics or functions == curriculum.plan.functions:
        return position
    return position.rebound(curriculum.with_plan(curriculum.plan.with_functions(functions)))
