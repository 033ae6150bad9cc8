"""Schedules: from a reading of the clock to a difficulty. Between two of its points, none turns back."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

from curriculum_sampler.config.metric import MetricConfig, quantile_remedy
from curriculum_sampler.config.values import Number, exact, plain_number
from curriculum_sampler.errors import ConfigError, show, stop_iteration_error
from curriculum_sampler.plans.clock import Point, Reading

# Lets a ramp that lands on a fractional multiple, such as 3 x 0.1, count as having reached it.
_FLOAT_SLACK = 1e-9
_EXACT_SLACK = Fraction(str(_FLOAT_SLACK))


Schedule: TypeAlias = Callable[[Reading], Number]


def first_step_where(holds: Callable[[int], bool], first: int, last: int) -> int:
    """The first step from which a condition holds for good, or `last + 1`. The search is quickest for a near step."""
    reach = 1
    while first + reach <= last and not holds(first + reach - 1):
        first += reach
        reach *= 2
    end = min(first + reach, last + 1)
    while first < end:  # `bisect` stops at 2**63
        middle = (first + end) // 2
        if holds(middle):
            end = middle
        else:
            first = middle + 1
    return first


def count_reached(points: Sequence[Point], is_reached: Callable[[Point], bool]) -> int:
    return bisect.bisect_left(points, True, key=lambda point: not is_reached(point))


class Grid:
    """Rounding toward the easy end, to a multiple of `difficulty_step` within the metric's bounds.

    Where high values are easy, it works on their negatives, so that `low` is always the easy end.
    """

    def __init__(self, metric: MetricConfig) -> None:
        difficulty_step = metric.schedule_values["difficulty_step"]
        self.sign = metric.sign
        self.low = self.sign * metric.easiest
        self.high = self.sign * metric.hardest
        self.unit = Fraction(str(difficulty_step))
        self.is_whole = all(isinstance(number, int) for number in (self.low, self.high, difficulty_step))
        self._numerator, self._denominator = self.unit.as_integer_ratio()
        self.lowest = self.multiple(math.ceil(exact(self.low) / self.unit))

    def multiple(self, units: int) -> Number:
        """Give that many times `difficulty_step`, but no more than `high`."""
        if self.is_whole:
            return min(units * self._numerator, self.high)
        return plain_number(min(units * self._numerator / self._denominator, self.high))

    def rounded(self, level: Fraction | int) -> Number:
        """The threshold for a level. Both are as the config writes them, not negated."""
        hardness = self.sign * level
        if hardness >= exact(self.high):
            return self.sign * self.high
        on_grid = self.multiple(hardness // self.unit)
        return self.sign * max(on_grid, self.lowest)


class Ramp:
    """`fixed_linear` and `fixed_root`: a multiple of `difficulty_step` on a curve from the easy end to the hard one."""

    def __init__(self, metric: MetricConfig, end: Point) -> None:
        values = metric.schedule_values
        self._grid = Grid(metric)
        self._end = end
        self._first_move = 0 if end.is_a_step else end.per_step  # a count of steps includes the one at hand
        self._length = end.in_whole_steps + self._first_move
        self._exponent = 1.0 / values.get("root_degree", 1)
        self._unit: Number = values["difficulty_step"]

    def __call__(self, reading: Reading) -> Number:
        return self._grid.sign * max(self.rounded_down(reading), self._grid.lowest)

    def rounded_down(self, reading: Reading) -> Number:
        """The multiple at or below the curve, even if that is below the minimum."""
        grid = self._grid
        counter = reading.counter(self._end.unit)
        done = counter + self._first_move
        if counter >= self._end.number:
            done = max(done, self._length)
        try:
            # The order of these float operations is DeepSpeed's; another order rounds differently.
            curve = (done / self._length) ** self._exponent * (grid.high - grid.low) + grid.low
            units = self._units_in(curve)
        except (OverflowError, ZeroDivisionError):
            return grid.high
        return grid.multiple(units)

    def _units_in(self, curve: float) -> int:
        if self._grid.is_whole:
            return int(math.floor(curve) // self._unit)
        return math.floor(curve / self._unit + _FLOAT_SLACK)


class Lines:
    """`piecewise_linear`: straight lines between points, flat outside them. Of points at one step, the last counts."""

    def __init__(self, metric: MetricConfig, points: list[Point]) -> None:
        self._grid = Grid(metric)
        self._points = points
        self._levels = [exact(difficulty) for difficulty in metric.schedule_values["difficulty"]]

    def __call__(self, reading: Reading) -> Number:
        return self._grid.rounded(self._level(reading))

    def _level(self, reading: Reading) -> int | Fraction:
        following = count_reached(self._points, reading.has_reached)
        if following == 0:
            return self._levels[0]
        level = self._levels[following - 1]
        if following == len(self._points) or self._levels[following] == level:
            return level
        start, end = self._points[following - 1 : following + 1]
        at_start = reading.counter_at(start, end.unit)
        done = max(0, reading.counter(end.unit) - at_start)
        rise = self._levels[following] - level
        return level + rise * Fraction(done, max(1, end.in_whole_steps - at_start))


@dataclass(frozen=True)
class Stages:
    """`fixed_discrete`: each difficulty holds up to and including its step, the last one for ever."""

    difficulties: list[Number]
    last_steps: list[Point]

    def __call__(self, reading: Reading) -> Number:
        return self.difficulties[count_reached(self.last_steps, reading.had_reached)]


@dataclass(frozen=True)
class Staircase:
    """Thresholds that a state lists: the first from the start, and each further one from its point."""

    thresholds: list[Number]
    points: list[Point]

    def __call__(self, reading: Reading) -> Number:
        return self.thresholds[count_reached(self.points, reading.has_reached)]


class Adaptive:
    """`adaptive`: reports move a level, which the position holds. As a schedule, it is where that level starts."""

    def __init__(self, metric: MetricConfig) -> None:
        self._grid = Grid(metric)
        self._metric = metric
        self._target = metric.schedule_values["target"]
        self._gain = metric.schedule_values["gain"]
        self.start = self.threshold(metric.easiest)

    def __call__(self, reading: Reading) -> Number:
        return self.start

    def bounded(self, level: Number) -> Number:
        return min(max(level, self._metric.min_difficulty), self._metric.max_difficulty)

    def moved(self, level: Number, mean: float) -> Number:
        return self.bounded(level + self._grid.sign * self._gain * (mean - self._target))

    def threshold(self, level: Number) -> Number:
        """Give a level's threshold, with slack, since ten moves of 0.1 add up to less than 1."""
        slack = self._grid.sign * self._grid.unit * _EXACT_SLACK
        return self._grid.rounded(Fraction(level) + slack)


@dataclass(frozen=True)
class Custom:
    metric: str
    is_quantile: bool
    function: Callable[[int], Any] | None = None

    def __call__(self, reading: Reading) -> Number:
        step = reading.step
        if self.function is None:
            example = "{" + f"{self.metric!r}: function" + "}"
            raise ConfigError(
                f"Metric {self.metric!r} has a custom schedule that was never set.",
                lambda wording: f"{wording.give_schedules.format(schedules=example)}.",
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


def build_schedule(
    name: str, metric: MetricConfig, points: list[Point], function: Callable[[int], Any] | None = None
) -> Schedule:
    """`points` are those of the metric's marks."""
    if metric.schedule_type == "custom":
        return Custom(name, metric.difficulty_type == "quantile", function)
    if metric.schedule_type == "adaptive":
        return Adaptive(metric)
    if metric.schedule_type == "fixed_discrete":
        return Stages(metric.schedule_values["difficulty"], points)
    if metric.schedule_type == "piecewise_linear":
        return Lines(metric, points)
    return Ramp(metric, *points)
