"""A run: a cursor, and the builder that makes its position anew when the seed, the length or the shape changes."""

import math
from fractions import Fraction
from typing import NamedTuple

from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.data.contents import Contents
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.plans.plan import ScheduleFunctions
from curriculum_sampler.plans.truncation import Truncation
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.builder import Builder
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.ending import Ending
from curriculum_sampler.stream.outlook import Outlook, foresee, is_foreseeable, most_epochs
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.run_length import FrameworkRun
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.numbers import divided_up

_ESTIMATES_OVER_THE_REST = 100  # an estimate is made anew after that part of the steps that it had left


class _KeptOutlook(NamedTuple):
    outlook: Outlook
    made_at: Position
    jumps: int

    def holds(self, cursor: Cursor) -> bool:
        position = cursor.position
        if self.made_at.curriculum is not position.curriculum or self.jumps != cursor.jumps:
            return False
        if self.outlook.is_exact:
            return is_foreseeable(position) == is_foreseeable(self.made_at)
        steps_left_then = self.outlook.last_step - self.made_at.step
        return position.step - self.made_at.step <= steps_left_then // _ESTIMATES_OVER_THE_REST


class Run:
    def __init__(self, curriculum: Curriculum, shape: BatchShape, framework_run: FrameworkRun | None = None) -> None:
        self.builder = Builder(framework_run)
        self.cursor = Cursor(self.builder.start(curriculum, shape), Ending.of(curriculum))
        self._outlooks: dict[Ending, _KeptOutlook] = {}

    @property
    def curriculum(self) -> Curriculum:
        return self.cursor.curriculum

    @property
    def budget(self) -> Budget | None:
        return self.builder.budget(self.curriculum)

    @property
    def has_regular_steps(self) -> bool:
        """Whether the steps of an epoch and of the run are known without looking ahead."""
        sampling = self.curriculum.settings.sampling
        return sampling.total_tokens is None and not sampling.has_uneven_epochs

    def outlook(self, ending: Ending | None = None) -> Outlook:
        """From the cursor's position, to the run's own ending or to another."""
        cursor = self.cursor
        ending = ending or cursor.ending
        kept = self._outlooks.get(ending)
        if kept is None or not kept.holds(cursor):
            kept = _KeptOutlook(foresee(cursor.position, ending), cursor.position, cursor.jumps)
            self._outlooks[ending] = kept
        return kept.outlook

    def steps(self, position: Position) -> int | None:
        """Count the steps of the run, if anyone has given it a length. Its sources' caps may end it sooner."""
        given = self.given_steps(position)
        blend = self.curriculum.plan.blend
        is_counted = self.cursor.ending.total_tokens is not None
        if given is None or is_counted or blend is None or not blend.can_run_dry:
            return given
        return self.outlook(self.cursor.ending._replace(total_steps=given)).last_step

    def given_steps(self, position: Position) -> int | None:
        """Give the length that the config or a framework asks for, in steps."""
        length = self.builder.run_length(self.curriculum)
        if self.cursor.ending.total_tokens is not None:
            return self.outlook().last_step
        if self.has_regular_steps or length.epochs is None:
            return length.true_steps(position)
        if length.framework is not None:
            return length.framework.steps
        return self.steps_in_epochs(length.epochs)

    def steps_in_epochs(self, epochs: int | Fraction) -> int:
        """From the run's start. Where the last epoch is only begun, the run ends by its samples."""
        whole_epochs = math.ceil(epochs)
        samples = None if epochs == whole_epochs else math.ceil(epochs * self.curriculum.pool.epoch_size)
        ending = self.cursor.ending._replace(
            num_epochs=whole_epochs, total_steps=None, total_tokens=None, total_samples=samples
        )
        return self.outlook(ending).last_step

    def steps_in_this_epoch(self, position: Position) -> int:
        """Even if `total_steps` or `total_tokens` ends the run inside it."""
        counts = position.batcher.counts
        if not self.curriculum.settings.sampling.has_uneven_epochs:
            return counts.steps_per_epoch
        steps_begun = divided_up(counts.batches_done_in_epoch, position.batcher.shape.accumulation)
        return steps_begun + self.steps_in_epochs(position.batcher.epoch + 1) - position.step

    def steps_left(self) -> int:
        """Those that have not begun, unless the samples run out sooner."""
        position = self.cursor.position
        ending = self.cursor.ending
        if self.has_regular_steps or ending.total_steps is not None:
            return ending.steps_left(position)
        fewest = 0 if ending.is_over(position) or position.batcher.in_step else 1
        return max(fewest, self.outlook().last_step - position.step)

    def epochs(self, position: Position) -> int:
        """Those that the run begins."""
        ending = self.cursor.ending
        if self.has_regular_steps or ending.is_in_epochs:
            return ending.epochs_in_run(position)
        if ending.is_over(position):
            return foresee(position, ending).epochs
        return max(position.batcher.epoch + 1, most_epochs(position, ending, self.outlook()))

    def check_start(self) -> None:
        """So that a run with no first step fails when it is made."""
        position = self.cursor.position
        curriculum = position.curriculum
        curriculum.pool.check_first(position.source.difficulties)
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

    def reseed(self, seed: int) -> None:
        """Before the first batch, take a framework's seed."""
        position = self.cursor.position
        self.cursor.position = self.builder.start(self.curriculum.with_seed(seed), self.cursor.shape, position.pace)

    def reopen(self, curriculum: Curriculum) -> None:
        """Before the first batch, take the same config on data that lies in another way."""
        builder = Builder(self.builder.framework_run)
        curriculum = curriculum.with_plan(curriculum.plan.with_functions(self.curriculum.plan.functions))
        self.cursor.seek(builder.start(curriculum.under(self.curriculum.rules), self.cursor.shape))
        self.builder = builder

    def take_contents(self, contents: Contents) -> None:
        curriculum = self.curriculum
        self.cursor.position = self.cursor.position.rebound(curriculum.knowing(contents.over(curriculum.contents)))

    def follow_run(self, framework_run: FrameworkRun | None) -> None:
        builder = self.builder.following(framework_run)
        self.cursor.position = builder.in_new_run(self.cursor.position)
        self.builder = builder

    def follow_truncation(self, truncation: Truncation | None) -> None:
        truncation = self.curriculum.if_it_cuts(truncation)
        if truncation != self.curriculum.rules.truncation:
            self.cursor.seek(self.builder.truncating(self.cursor.position, truncation))

    def set_functions(self, functions: ScheduleFunctions) -> None:
        """Of the custom schedules."""
        self.curriculum.settings.check_metric_names("The custom schedule", functions)
        self.cursor.seek(_with_functions(self.cursor.position, functions))

    def go_back_to(self, position: Position) -> None:
        """To one that the cursor has had. Custom schedules that were set since stay."""
        self.cursor.seek(_with_functions(position, self.curriculum.plan.functions))

    def reshaped(self, position: Position, shape: BatchShape, is_asked_for: bool = False) -> Position:
        """The same place, for another rank or split. Another global batch gets a warning, unless it was asked for."""
        self.curriculum.check_files()
        messenger = Messenger(is_silent=True) if is_asked_for else self.curriculum.messenger
        return self.builder.reshaped(position, shape, messenger)


def _with_functions(position: Position, functions: ScheduleFunctions) -> Position:
    curriculum = position.curriculum
    if not curriculum.plan.metrics or functions == curriculum.plan.functions:
        return position
    return position.rebound(curriculum.with_plan(curriculum.plan.with_functions(functions)))
