"""Schedules: from a step, counted from 1, to a difficulty."""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any, Protocol

from curriculum_sampler.config.metric import MetricConfig, quantile_remedy
from curriculum_sampler.config.values import Number, exact, plain_number
from curriculum_sampler.errors import ConfigError, show, stop_iteration_error, wording_in_force

# Lets a ramp that lands on a fractional multiple, such as 3 x 0.1, count as having reached it.
_FLOAT_SLACK = 1e-9
_EXACT_SLACK = Fraction(str(_FLOAT_SLACK))


class Schedule(Protocol):
    def __call__(self, step: int) -> Number: ...

    def change_steps(self, first: int, last: int) -> Iterator[int]:
        """The steps after `first`, up to `last`, at which the difficulty may differ from the step before."""


def first_step_where(holds: Callable[[int], bool], first: int, last: int) -> int:
    """For a condition that holds from some step on; `last + 1` if it never does. A near step is found soonest."""
    reach = 1
    while first + reach <= last and not holds(first + reach - 1):
        first, reach = first + reach, reach * 2
    end = min(first + reach, last + 1)
    while first < end:  # `bisect` stops at 2**63
        middle = (first + end) // 2
        first, end = (first, middle) if holds(middle) else (middle + 1, end)
    return first


def _monotone_changes(schedule: Schedule, first: int, last: int) -> Iterator[int]:
    final = schedule(last)
    while (value := schedule(first)) != final:
        yield (first := first_step_where(lambda step: schedule(step) != value, first + 1, last))


class Grid:
    """Rounding toward the easy end, to a multiple of `difficulty_step` within the metric's bounds.

    Where high values are easy, it works on their negatives, so that `low` is always the easy end.
    """

    def __init__(self, metric: MetricConfig) -> None:
        self.sign, step = metric.sign, metric.schedule_values["difficulty_step"]
        self.low, self.high = sorted((self.sign * metric.min_difficulty, self.sign * metric.max_difficulty))
        self.unit = Fraction(str(step))
        self.is_whole = all(isinstance(number, int) for number in (self.low, self.high, step))
        self._numerator, self._denominator = self.unit.as_integer_ratio()
        self.lowest = self.multiple(math.ceil(exact(self.low) / self.unit))

    def multiple(self, units: int) -> Number:
        if self.is_whole:
            return min(units * self._numerator, self.high)
        return plain_number(min(units * self._numerator / self._denominator, self.high))

    def rounded(self, level: Fraction | int) -> Number:
        """From a level to a threshold, each with its own sign."""
        if self.sign * level >= exact(self.high):
            return self.sign * self.high
        return self.sign * max(self.multiple(self.sign * level // self.unit), self.lowest)


class Ramp:
    """`fixed_linear` and `fixed_root`: a multiple of `difficulty_step` on a curve from the easy end to the hard one."""

    def __init__(self, metric: MetricConfig, origin: int = 0) -> None:
        """It begins after the step `origin`."""
        values, self._grid = metric.schedule_values, Grid(metric)
        self._origin = origin
        self._length = values["total_curriculum_step"]
        self._exponent = 1.0 / values.get("root_degree", 1)
        self._unit = values["difficulty_step"]

    def __call__(self, step: int) -> Number:
        return self._grid.sign * max(self.rounded_down(step), self._grid.lowest)

    def rounded_down(self, step: int) -> Number:
        """The multiple at or below the curve, even if that is below the minimum."""
        grid = self._grid
        step = max(0, step - self._origin)
        try:
            # The order of these float operations is DeepSpeed's; another order rounds differently.
            curve = (step / self._length) ** self._exponent * (grid.high - grid.low) + grid.low
            units = math.floor(curve) // self._unit if grid.is_whole else math.floor(curve / self._unit + _FLOAT_SLACK)
        except OverflowError:
            return grid.high
        return grid.multiple(units)

    def change_steps(self, first: int, last: int) -> Iterator[int]:
        return _monotone_changes(self, first, last)


class Lines:
    """`piecewise_linear`: straight lines between points, flat outside them. Of points at one step, the last counts."""

    def __init__(self, metric: MetricConfig) -> None:
        self._grid, self._steps = Grid(metric), metric.schedule_values["step"]
        self._levels = [exact(each) for each in metric.schedule_values["difficulty"]]

    def __call__(self, step: int) -> Number:
        passed = bisect.bisect_right(self._steps, step)
        level = self._levels[max(0, passed - 1)]
        if 0 < passed < len(self._steps) and (rise := self._levels[passed] - level):
            start, end = self._steps[passed - 1 : passed + 1]
            level += rise * Fraction(step - start, end - start)
        return self._grid.rounded(level)

    def change_steps(self, first: int, last: int) -> Iterator[int]:
        corners = sorted({step for step in self._steps if first < step <= last})
        for start, following in pairwise([first, *corners, last + 1]):
            yield from [start] * (start > first)
            yield from _monotone_changes(self, start, following - 1)


@dataclass(frozen=True)
class Stages:
    """`fixed_discrete`: each difficulty holds up to and including its step, the last one for ever."""

    difficulties: list[Number]
    last_steps: list[int]

    def __call__(self, step: int) -> Number:
        return self.difficulties[bisect.bisect_left(self.last_steps, step)]

    def change_steps(self, first: int, last: int) -> Iterator[int]:
        return (step + 1 for step in self.last_steps if first <= step < last)


class Adaptive:
    """`adaptive`: reports move a level, which the position holds. As a schedule, it is where that level starts."""

    def __init__(self, metric: MetricConfig) -> None:
        self._grid, self._metric = Grid(metric), metric
        self._target, self._gain = metric.schedule_values["target"], metric.schedule_values["gain"]
        self._start = self.threshold(metric.easiest)

    def __call__(self, step: int) -> Number:
        return self._start

    def change_steps(self, first: int, last: int) -> Iterator[int]:
        return iter(())

    def bounded(self, level: Number) -> Number:
        return min(max(level, self._metric.min_difficulty), self._metric.max_difficulty)

    def moved(self, level: Number, mean: float) -> Number:
        return self.bounded(level + self._grid.sign * self._gain * (mean - self._target))

    def threshold(self, level: Number) -> Number:
        """With slack, since ten moves of 0.1 add up to less than 1."""
        return self._grid.rounded(Fraction(level) + self._grid.sign * self._grid.unit * _EXACT_SLACK)


@dataclass(frozen=True)
class Custom:
    metric: str
    is_quantile: bool
    function: Callable[[int], Any] | None = None

    def __call__(self, step: int) -> Number:
        if self.function is None:
            raise ConfigError(
                f"Metric {self.metric!r} has a custom schedule that was never set.",
                wording_in_force().give_schedules.format(schedules=f"{{{self.metric!r}: function}}") + ".",
            )
        try:
            value = self.function(step)
        except StopIteration as error:
            raise stop_iteration_error(f"At step {step}, the custom schedule of metric {self.metric!r}") from error
        try:
            number = plain_number(value.item() if hasattr(value, "item") else value)
        except (ValueError, RuntimeError):
            raise ConfigError(
                f"The custom schedule of metric {self.metric!r} returned {show(value)} at step {step}.",
                "Return one finite number, of at most 9.2e+18 in size.",
            ) from None
        if self.is_quantile and not 0 <= number <= 1:
            raise ConfigError(
                f"The custom schedule of metric {self.metric!r} returned {number} at step {step}.",
                quantile_remedy(number),
            )
        return number

    def change_steps(self, first: int, last: int) -> Iterator[int]:
        return iter(range(first + 1, last + 1))


def build_schedule(
    name: str, metric: MetricConfig, function: Callable[[int], Any] | None = None, origin: int = 0
) -> Schedule:
    """For a metric whose shares are steps by now. A ramp begins after the step `origin`."""
    if metric.schedule_type == "custom":
        return Custom(name, metric.difficulty_type == "quantile", function)
    if metric.schedule_type == "adaptive":
        return Adaptive(metric)
    if metric.schedule_type == "fixed_discrete":
        return Stages(metric.schedule_values["difficulty"], metric.schedule_values["max_step"])
    return Lines(metric) if metric.schedule_type == "piecewise_linear" else Ramp(metric, origin)
