"""The plan: the thresholds and the mix of each step. It knows no ids, and another run length makes another plan."""

import heapq
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple, TypeAlias

from curriculum_sampler.config.marks import Mark, is_relative
from curriculum_sampler.config.metric import SCHEDULE_KEYS, MetricConfig, ScheduleConfig
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.config.values import Number
from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.plans.blend import Blend
from curriculum_sampler.plans.placing import metrics_in_step, place
from curriculum_sampler.plans.schedules import Adaptive, Ramp, Schedule, build_schedule
from curriculum_sampler.plans.timeline import Timeline
from curriculum_sampler.plans.timetable import Amount, SizeChange, described
from curriculum_sampler.plans.warp import Warp

LAST_STEP = 2**80  # beyond every step that a schedule can name, also as a share

# By metric, in the config's order.
Difficulties: TypeAlias = Mapping[str, Number]
ScheduleFunctions: TypeAlias = Mapping[str, Callable[[int], Any]]


class Stretch(NamedTuple):
    """Steps over which no threshold moves."""

    first: int
    last: int
    difficulties: Difficulties


class Bounds(NamedTuple):
    lowest: Number
    highest: Number


@dataclass(frozen=True, eq=False)
class Plan:
    """A schedule that has a warp is read at the step that the warp gives. Any other is read at the run's step."""

    settings: Settings
    written: Mapping[str, MetricConfig]  # as the config has them
    metrics: Mapping[str, MetricConfig]  # with steps in place of marks
    timeline: Timeline
    blend: Blend | None = None  # of a mixture
    functions: ScheduleFunctions = field(default_factory=dict)  # of the custom schedules
    warps: Mapping[str, Warp] = field(default_factory=dict)
    points: Mapping[str, list[Mark]] = field(default_factory=dict)  # of the metrics that have a warp

    @classmethod
    def of(cls, settings: Settings, blend: Blend | None = None) -> "Plan":
        """For an endless run, but for the config's `total_tokens`."""
        total_tokens = settings.sampling.total_tokens
        timeline = Timeline(run_data=None if total_tokens is None else Amount(total_tokens, "tokens"))
        return cls(settings, settings.metrics, settings.metrics, timeline, blend).in_run(timeline)

    @property
    def origin(self) -> str:
        """How messages name the config."""
        return self.settings.origin

    def in_run(self, timeline: Timeline) -> "Plan":
        metrics, warps, points = place(self.origin, self.written, metrics_in_step(self.settings), timeline)
        blend = None if self.blend is None else self.blend.in_run(timeline)
        size_marks = [stage.from_step for stage in self.settings.sampling.batch_schedule or ()]
        timeline.check_rising(size_marks, f"{self.origin}: the from_step in batch_schedule is", "sizes")
        return replace(self, metrics=metrics, timeline=timeline, blend=blend, warps=warps, points=points)

    def only(self, names: Iterable[str]) -> "Plan":
        """For one source of a mixture, which has these of the metrics."""
        written = {name: self.written[name] for name in names}
        metrics = {name: self.metrics[name] for name in written}
        warps = {name: self.warps[name] for name in written if name in self.warps}
        return replace(self, written=written, metrics=metrics, blend=None, warps=warps)

    @cached_property
    def has_clock(self) -> bool:
        """Whether a step's plan may depend on what was consumed before it."""
        return self.settings.sampling.has_clock

    @cached_property
    def size_changes(self) -> list[SizeChange]:
        return size_changes(self.settings, self.timeline)

    @property
    def listed_size_changes(self) -> list[list[Mark]]:
        """As a state holds them."""
        return [[described(point), size] for point, size in self.size_changes]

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
        """Under the schedules in a state's fingerprint."""
        saved = json.loads(schedules)
        points = {name: keys.pop("points") for name, keys in saved.items() if "points" in keys}
        metrics = {name: _saved_metric(saved[name]) if name in saved else own for name, own in self.metrics.items()}
        return replace(self, metrics=metrics, timeline=self.timeline._replace(shift=0), points=points)

    @cached_property
    def relative_marks(self) -> list[str]:
        """Those that need the run's length, in words. Under `total_tokens` they are marks in tokens."""
        if self.settings.sampling.total_tokens is not None:
            return []
        found = [
            f"metric {name!r} has {key} {show(marks)}"
            for name, metric in self.written.items()
            for key, marks in metric.relative_marks.items()
        ]
        if self.blend is not None:
            found += [f"mixture.{key} is {show(mark)}" for key, mark in self.blend.config.marks() if is_relative(mark)]
        for stage in self.settings.sampling.batch_schedule or ():
            if is_relative(stage.from_step):
                found.append(f"batch_schedule has from_step {show(stage.from_step)}")
        return found

    @cached_property
    def can_exclude(self) -> bool:
        """Whether a sample that was admitted may be shut out again."""
        return any(metric.can_exclude for metric in self.metrics.values())

    @cached_property
    def may_run_dry(self) -> bool:
        """Whether the samples can run out before the run's end."""
        return self.settings.results is not None or (self.blend is not None and self.blend.has_caps)

    def _shift_of(self, name: str) -> int:
        """A warp has the shift in its steps already."""
        is_shifted = self.written[name].relative_marks and name not in self.warps
        return self.timeline.shift if is_shifted else 0

    def _shifted(self, name: str) -> MetricConfig:
        shift = self._shift_of(name)
        return self.metrics[name].shifted(self.written[name], shift) if shift else self.metrics[name]

    @cached_property
    def schedules(self) -> Mapping[str, Schedule]:
        return {
            name: build_schedule(name, self._shifted(name), self.functions.get(name), self._shift_of(name))
            for name in self.metrics
        }

    @cached_property
    def ramps(self) -> dict[str, Ramp]:
        return {name: schedule for name, schedule in self.schedules.items() if isinstance(schedule, Ramp)}

    @cached_property
    def adaptive(self) -> dict[str, Adaptive]:
        return {name: schedule for name, schedule in self.schedules.items() if isinstance(schedule, Adaptive)}

    def difficulties(self, step: int) -> Difficulties:
        """An adaptive metric is at its start here. A position knows its level."""
        return {name: schedule(step) for name, schedule in self.schedules.items()}

    def difficulties_at(self, step: int, plan_steps: Mapping[str, int]) -> Difficulties:
        """As `difficulties`, with these metrics at steps of their own."""
        return {name: schedule(plan_steps.get(name, step)) for name, schedule in self.schedules.items()}

    def first_step_after(self, step: int) -> int:
        """The earliest at which a schedule may be read once the run has made `step` steps."""
        return 1 if self.warps else step + 1

    def fixed_difficulties(self, step: int) -> Difficulties:
        """As `difficulties`, but calls no function of the user's: a custom schedule reports its easy end."""
        return {
            name: metric.easiest if metric.schedule_type == "custom" else self.schedules[name](step)
            for name, metric in self.metrics.items()
        }

    def as_listed(self, difficulties: Difficulties) -> Difficulties:
        return {name: difficulties[name] for name in self.metrics}

    @cached_property
    def _falling(self) -> set[str]:
        return {name for name, metric in self.metrics.items() if metric.falls}

    def hardest(self, first: Difficulties, *others: Difficulties) -> Difficulties:
        """For each metric, its hardest threshold among these. One that falls keeps its first."""
        hardest = dict(first)
        for difficulties in others:
            for name, value in difficulties.items():
                if value != hardest[name] and name not in self._falling:
                    harder = max if self.metrics[name].sign > 0 else min
                    hardest[name] = harder(value, hardest[name])
        return hardest

    def bounds(self, name: str) -> Bounds | None:
        """Of the thresholds that a schedule may give. None for a custom one."""
        metric = self.metrics[name]
        if metric.schedule_type == "custom":
            return None
        if name in self.adaptive:
            return Bounds(metric.min_difficulty, metric.max_difficulty)
        thresholds = [self.schedules[name](step) for step in (1, LAST_STEP, *self._corners(name))]
        return Bounds(min(thresholds), max(thresholds))

    def last_change(self, name: str) -> int:
        """A step from which a fixed schedule stands still."""
        ramp_end = self.metrics[name].schedule_values.get("total_curriculum_step", 0)
        return int(max([ramp_end, *self._corners(name)])) + 1

    def _corners(self, name: str) -> list[int]:
        values = self._shifted(name).schedule_values
        return [*values.get("step", ()), *values.get("max_step", ())]

    def stretches(self, first: int, last: int) -> Iterator[Stretch]:
        starts = self.change_steps(self.metrics, first, last) if first <= last else ()
        for start, following in pairwise(chain(starts, [last + 1])):
            yield Stretch(start, following - 1, self.difficulties(start))

    def change_steps(self, names: Iterable[str], first: int, last: int) -> Iterator[int]:
        """`first`, and the later steps at which one of these metrics may move."""
        changes = (self.schedules[name].change_steps(first, last) for name in names)
        return (step for step, _ in groupby(heapq.merge([first], *changes)))


def size_changes(settings: Settings, timeline: Timeline) -> list[SizeChange]:
    stages = settings.sampling.batch_schedule or ()
    return [SizeChange(timeline.point(stage.from_step), stage.batch_size) for stage in stages]


def _saved_metric(keys: dict[str, Any]) -> MetricConfig:
    schedule_config = {key: keys.pop(key) for key in SCHEDULE_KEYS[keys["schedule_type"]]}
    # Without the checks: shares of a short run may have become equal steps, which nobody may write.
    return MetricConfig.model_construct(**keys, schedule_config=ScheduleConfig(**schedule_config))
