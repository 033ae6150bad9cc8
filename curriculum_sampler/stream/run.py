"""A run: a cursor, and the builder that makes its position anew when the seed, the length or the shape changes."""

from dataclasses import replace

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.plan import ScheduleFunctions
from curriculum_sampler.pool.truncation import Truncation
from curriculum_sampler.stream.batchers.budget.budget import Budget
from curriculum_sampler.stream.builder import Builder
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.ending import Ending
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.run_length import FrameworkRun
from curriculum_sampler.support.messages import Messenger


class Run:
    def __init__(self, curriculum: Curriculum, shape: BatchShape, framework_run: FrameworkRun | None = None) -> None:
        self.builder = Builder(framework_run)
        self.cursor = Cursor(self.builder.start(curriculum, shape), Ending.of(curriculum))

    @property
    def curriculum(self) -> Curriculum:
        return self.cursor.curriculum

    @property
    def budget(self) -> Budget | None:
        return self.builder.budget(self.curriculum)

    def steps(self, position: Position) -> int | None:
        """The length of the run, if anyone has given it."""
        return self.builder.run_length(self.curriculum).true_steps(position)

    def warnings(self) -> list[str]:
        """What the config is unlikely to have meant."""
        budget = self.budget
        return self.curriculum.settings.warnings() + ([] if budget is None else budget.notes)

    def check_start(self) -> None:
        """So that a run with no first step fails when it is made."""
        position = self.cursor.position
        curriculum = position.curriculum
        curriculum.pool.check_first(position.source.difficulties)
        is_custom = any(metric.schedule_type == "custom" for metric in curriculum.plan.metrics.values())
        if not is_custom and self.cursor.ending.is_dry(position):
            raise ConfigError(
                f"{curriculum.settings.origin}: the sources' max_epochs leave too few samples for one step.",
                "Raise them, or make a step smaller.",
            )

    def reseed(self, seed: int) -> None:
        """Go to the start of the run that has this seed."""
        position = self.cursor.position
        curriculum = replace(position.curriculum, settings=position.curriculum.settings.overridden(seed=seed))
        pace = position.pace if position.step == 0 else None
        self.cursor.position = self.builder.start(curriculum, position.batcher.shape, pace)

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
