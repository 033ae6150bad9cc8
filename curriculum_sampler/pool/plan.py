"""The plan: the thresholds and the mix of each step. It knows no ids, and another run length makes another plan."""

import heapq
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple, TypeAlias

from curriculum_sampler.config.metric import SCHEDULE_KEYS, MetricConfig, ScheduleConfig, are_rising
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.config.values import Number
from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.pool.mixture.blend import Blend
from curriculum_sampler.pool.schedules import Adaptive, Ramp, Schedule, build_schedule
from curriculum_sampler.pool.timeline import Timeline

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
    origin: str  # how messages name the config
    written: Mapping[str, MetricConfig]  # as the config has them
    metrics: Mapping[str, MetricConfig]  # with steps in place of shares
    timeline: Timeline
    blend: Blend | None = None  # of a mixture
    functions: ScheduleFunctions = field(default_factory=dict)  # of the custom schedules

    @classmethod
    def of(cls, settings: Settings, blend: Blend | None = None) -> "Plan":
        """For an endless run."""
        timeline = Timeline()
        metrics = {name: metric.in_run(timeline.run_steps) for name, metric in settings.metrics.items()}
        return cls(settings.origin, settings.metrics, metrics, timeline, blend)

    def in_run(self, timeline: Timeline) -> "Plan":
        metrics = {name: self._metric_in_run(name, timeline) for name in self.written}
        blend = None if self.blend is None else self.blend.in_run(timeline)
        return replace(self, metrics=metrics, timeline=timeline, blend=blend)

    def _metric_in_run(self, name: str, timeline: Timeline) -> MetricConfig:
        metric = self.written[name].in_run(timeline.run_steps)
        for key, marks in self.written[name].relative_marks.items():
            steps = metric.schedule_values[key]
            if isinstance(marks, list) and not are_rising(steps, strictly=False):
                raise ConfigError(
                    f"{self.origin}: metric {name!r} has {key} {show(marks)}, which is {show(steps)} in "
                    f"this run of {timeline.run_steps:,} steps.",
                    "Give the steps in rising order.",
                )
        return metric

    def only(self, names: Iterable[str]) -> "Plan":
        """For one source of a mixture, which has these of the metrics."""
        written = {name: self.written[name] for name in names}
        metrics = {name: self.metrics[name] for name in written}
        return replace(self, written=written, metrics=metrics, blend=None)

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
        saved = {name: _saved_metric(keys) for name, keys in json.loads(schedules).items()}
        metrics = {name: saved.get(name, own) for name, own in self.metrics.items()}
        return replace(self, metrics=metrics, timeline=self.timeline._replace(shift=0))

    @cached_property
    def relative_marks(self) -> list[str]:
        """The marks that are shares of the run, in words."""
        found = [
            f"metric {name!r} has {key} {show(share)}"
            for name, metric in self.written.items()
            for key, share in metric.relative_marks.items()
        ]
        if self.blend is not None:
            found += [f"mixture.{key} is {show(share)}" for key, share in self.blend.config.relative_marks()]
        return found

    @cached_property
    def can_exclude(self) -> bool:
        """Whether a sample that was admitted may be shut out again."""
        return any(metric.can_exclude for metric in self.metrics.values())

    @cached_property
    def may_run_dry(self) -> bool:
        """Whether the samples can run out before the run's end."""
        return self.blend is not None and self.blend.has_caps

    def _shift_of(self, name: str) -> int:
        return self.timeline.shift if self.written[name].relative_marks else 0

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


def _saved_metric(keys: dict[str, Any]) -> MetricConfig:
    schedule_config = {key: keys.pop(key) for key in SCHEDULE_KEYS[keys["schedule_type"]]}
    # Without the checks: shares of a short run may have become equal steps, which nobody may write.
    return MetricConfig.model_construct(**keys, schedule_config=ScheduleConfig(**schedule_config))
