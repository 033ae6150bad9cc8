"""The plan: the thresholds, the mix and the size of each step. Another run length makes another plan."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from curriculum_sampler.config.marks import Mark, is_relative
from curriculum_sampler.config.metric import SCHEDULE_KEYS, MetricConfig, ScheduleConfig
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.config.values import Number
from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.plans.blend import Blend
from curriculum_sampler.plans.clock import END, START, Clock, Point, Reading
from curriculum_sampler.plans.schedules import (
    Adaptive,
    Ramp,
    Schedule,
    Staircase,
    build_schedule,
    count_reached,
    first_step_where,
)
from curriculum_sampler.support.files import Array

# By metric, in the config's order.
Difficulties: TypeAlias = Mapping[str, Number]
ScheduleFunctions: TypeAlias = Mapping[str, Callable[[int], Any]]


class Targets(NamedTuple):
    """Holds what the plan and the feedback ask of one step."""

    reading: Reading
    difficulties: Difficulties
    shares: Array | None = None  # of a mixture's sources, by number
    size: int | None = None  # the global batch, where `batch_schedule` sets it
    is_trial: bool = False  # the move will be thrown away, so it warns of nothing

    @property
    def step(self) -> int:
        return self.reading.step

    def later(self, steps: int) -> "Targets":
        """Give the same for a later step."""
        return self._replace(reading=self.reading.later(steps))


class Bounds(NamedTuple):
    lowest: Number
    highest: Number


@dataclass(frozen=True, eq=False)
class Plan:
    settings: Settings
    metrics: Mapping[str, MetricConfig]
    clock: Clock = Clock()  # noqa: RUF009
    blend: Blend | None = None  # of a mixture
    functions: ScheduleFunctions = field(default_factory=dict)  # of the custom schedules
    held: Difficulties = field(default_factory=dict)  # thresholds that stand still, whatever their schedules say
    # Thresholds and marks that a state lists for a metric. They stand for its schedule until that changes.
    listed: Mapping[str, list[list[Any]]] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: Settings, blend: Blend | None = None) -> "Plan":
        """Make the plan for a run whose length is not known yet."""
        return cls(settings, settings.metrics, blend=blend)

    def on(self, clock: Clock) -> "Plan":
        origin = self.settings.origin
        for name, metric in self.metrics.items():
            clock.check_rising(metric.marks, f"{origin}: metric {name!r} has {metric.mark_key}", "steps")
        clock.check_rising(self._size_marks, f"{origin}: the from_step in batch_schedule is", "sizes")
        listed = self.listed if clock.length == self.clock.length else {}
        return replace(self, clock=clock, blend=None if self.blend is None else self.blend.on(clock), listed=listed)

    def only(self, names: Iterable[str]) -> "Plan":
        """Give the plan for one source of a mixture, which has these of the metrics."""
        return replace(self, metrics={name: self.metrics[name] for name in names}, blend=None)

    def with_functions(self, functions: ScheduleFunctions) -> "Plan":
        for name, function in functions.items():
            if not callable(function):
                raise ConfigError(
                    f"The custom schedule of {name!r} is {show(function)}.", "Give a function of the step."
                )
            kind = self.metrics[name].schedule_type
            if kind != "custom":
                raise ConfigError(
                    f'Metric {name!r} has schedule_type "{kind}".', 'Set it to "custom" to use a function.'
                )
        return replace(self, functions={**self.functions, **functions})

    def as_saved(self, schedules: str) -> "Plan":
        """Give the plan under the schedules in a state's fingerprint."""
        saved = json.loads(schedules)
        metrics = {name: saved_metric(saved[name]) if name in saved else own for name, own in self.metrics.items()}
        return replace(self, metrics=metrics)

    # What holds for the whole run.

    @cached_property
    def relative_marks(self) -> list[str]:
        """List the marks that need the run's length, in words. Under `total_tokens` they are marks in tokens."""
        sampling = self.settings.sampling
        if sampling.total_tokens is not None:
            return []
        return [f"{key} is {show(mark)}" for key, mark in sampling.marks() if is_relative(mark)]

    @cached_property
    def can_exclude(self) -> bool:
        """Tell whether a sample that was admitted may be shut out again."""
        return any(metric.can_exclude for metric in self.metrics.values())

    @cached_property
    def may_run_dry(self) -> bool:
        """Tell whether the samples can run out before the run's end."""
        return self.settings.results is not None or (self.blend is not None and self.blend.has_caps)

    @cached_property
    def skips(self) -> dict[int, int]:
        """Give how many steps' worth of samples are thrown away before a step, by that step."""
        return {skip.at_step: skip.steps for skip in self.settings.sampling.skip}

    @cached_property
    def points(self) -> Mapping[str, list[Point]]:
        """Give the points of each metric's marks."""
        return {name: list(map(self.clock.point, metric.marks)) for name, metric in self.metrics.items()}

    @property
    def _size_marks(self) -> list[Mark]:
        return [stage.from_step for stage in self.settings.sampling.batch_schedule or ()]

    @cached_property
    def size_points(self) -> list[Point]:
        return list(map(self.clock.point, self._size_marks))

    @property
    def listed_size_changes(self) -> list[list[Mark]]:
        """List the changes of size as a state holds them."""
        sizes = self.settings.batch_sizes
        return [[point.described, size] for point, size in zip(self.size_points, sizes, strict=True)]

    @cached_property
    def points_to_note(self) -> list[Point]:
        """Give the points from which a line may set out toward a point of another unit."""
        points = [] if self.blend is None else list(self.blend.starts)
        for name, metric in self.metrics.items():
            if metric.schedule_type == "piecewise_linear":
                points += self.points[name]
        ramps = [] if self.blend is None else [stage.ramp for stage in self.blend.stages]
        return [] if all(point.is_a_step for point in (*points, *ramps)) else points

    @cached_property
    def schedules(self) -> Mapping[str, Schedule]:
        return {name: self._schedule_of(name) for name in self.metrics}

    def _schedule_of(self, name: str) -> Schedule:
        if name in self.held:
            return lambda _: self.held[name]
        if name in self.listed:
            thresholds, marks = self.listed[name]
            return Staircase(thresholds, list(map(self.clock.point, marks)))
        return build_schedule(name, self.metrics[name], self.points[name], self.functions.get(name))

    @cached_property
    def ramps(self) -> dict[str, Ramp]:
        return {name: schedule for name, schedule in self.schedules.items() if isinstance(schedule, Ramp)}

    @cached_property
    def adaptive(self) -> dict[str, Adaptive]:
        return {name: schedule for name, schedule in self.schedules.items() if isinstance(schedule, Adaptive)}

    def bounds(self, name: str) -> Bounds | None:
        """Give the bounds of a schedule's thresholds, or None for a custom one."""
        metric = self.metrics[name]
        if metric.schedule_type == "custom":
            return None
        if metric.schedule_type == "adaptive":
            return Bounds(metric.min_difficulty, metric.max_difficulty)
        corners = [START.later(max(0, START.steps_until(point))) for point in self.points[name]]
        thresholds = list(map(self.schedules[name], (START, END, *corners)))
        return Bounds(min(thresholds), max(thresholds))

    # What holds at one reading of the clock.

    def at(self, reading: Reading) -> Targets:
        """An adaptive metric is at its start here. Feedback knows its level."""
        shares = None if self.blend is None else self.blend.shares_at(reading)
        return Targets(reading, self.difficulties(reading), shares, self.size_at(reading))

    def difficulties(self, reading: Reading) -> Difficulties:
        return {name: schedule(reading) for name, schedule in self.schedules.items()}

    def fixed_difficulties(self, reading: Reading) -> Difficulties:
        """Do as `difficulties`, but call no function of the user's: a custom schedule reports its easy end."""
        return {
            name: metric.easiest if self._calls_a_function(name) else self.schedules[name](reading)
            for name, metric in self.metrics.items()
        }

    def _calls_a_function(self, name: str) -> bool:
        return self.metrics[name].schedule_type == "custom" and name not in self.held

    def size_at(self, reading: Reading) -> int | None:
        """Give the step's size, or None where the batch is the full one."""
        if not self.size_points:
            return None
        changes = count_reached(self.size_points, reading.has_reached)
        return self.settings.batch_sizes[changes - 1] if changes else None

    def as_listed(self, difficulties: Difficulties) -> Difficulties:
        return {name: difficulties[name] for name in self.metrics}

    def hardest(self, first: Difficulties, *others: Difficulties) -> Difficulties:
        """Give each metric's hardest threshold among these. One that may fall keeps its first."""
        hardest = dict(first)
        for difficulties in others:
            for name, value in difficulties.items():
                metric = self.metrics[name]
                if value != hardest[name] and metric.is_foreseeable and not metric.falls:
                    harder = max if metric.sign > 0 else min
                    hardest[name] = harder(value, hardest[name])
        return hardest

    # How long that lasts. Each of these counts the step at hand, and takes all steps to be like the last.

    def steps_with_same_thresholds(self, reading: Reading, names: Iterable[str], most: int) -> int:
        for name in names:
            if self._calls_a_function(name):
                return 1
            most = _steps_alike(self.schedules[name], self.points[name], reading, most)
        return most

    def steps_with_same_shares(self, reading: Reading, most: int) -> int:
        blend = self.blend
        if blend is None or not blend.stages:
            return most
        return _steps_alike(lambda at: blend.shares_at(at).tobytes(), blend.starts, reading, most)

    def steps_with_same_size(self, reading: Reading, most: int) -> int:
        return _steps_alike(self.size_at, self.size_points, reading, most)

    def thresholds_in_turn(self, names: Iterable[str], tokens_per_step: int) -> Iterator[Difficulties]:
        """Give the thresholds at the start, and after each move of one of these fixed schedules."""
        names = [name for name in names if self.metrics[name].is_foreseeable]
        reading = Reading(last_tokens=tokens_per_step)
        while reading.step < END.step:
            yield self.fixed_difficulties(reading)
            reading = reading.later(self.steps_with_same_thresholds(reading, names, END.step))


def _steps_alike(value_at: Callable[[Reading], object], points: list[Point], reading: Reading, most: int) -> int:
    """The search stops at each point and just after it, since a value may turn back there."""
    waits = [reading.steps_until(point) for point in points]
    most = min([most, *(max(1, wait) for wait in waits if wait >= 0)])
    if most == 1:
        return 1
    value = value_at(reading)
    if value_at(reading.later(most - 1)) == value:
        return most
    return first_step_where(lambda steps: value_at(reading.later(steps)) != value, 1, most - 1)


def saved_metric(keys: dict[str, Any]) -> MetricConfig:
    schedule_keys = {key: keys.pop(key) for key in SCHEDULE_KEYS[keys["schedule_type"]]}
    # Without the checks: shares of a short run may have become equal steps, which nobody may write.
    return MetricConfig.model_construct(**keys, schedule_config=ScheduleConfig.model_construct(**schedule_keys))
