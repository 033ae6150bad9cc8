"""Schedules: from a step, counted from 1, to a difficulty."""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Protocol

from curriculum_sampler.config.schema import MetricConfig, Number, plain_number
from curriculum_sampler.errors import ConfigError, show, stop_iteration_error

# Lets a ramp that lands on a fractional multiple, such as 3 x 0.1, count as having reached it.
_FLOAT_SLACK = 1e-9


class Schedule(Protocol):
    def __call__(self, step: int) -> Number: ...

    def change_steps(self, first: int, last: int) -> Iterator[int]:
        """The steps after `first`, up to `last`, at which the difficulty may differ from the step before."""


class Ramp:
    """`fixed_linear` and `fixed_root`: a multiple of `difficulty_step` on a curve from the minimum to the maximum."""

    def __init__(self, metric: MetricConfig) -> None:
        values = metric.schedule_values
        self._low, self._high = metric.min_difficulty, metric.max_difficulty
        self._length = values["total_curriculum_step"]
        self._exponent = 1.0 / values.get("root_degree", 1)
        unit = Fraction(str(values["difficulty_step"]))
        self._unit, self._unit_ratio = float(unit), unit.as_integer_ratio()
        self._whole = all(isinstance(number, int) for number in (self._low, self._high, values["difficulty_step"]))
        self._lowest = self._multiple(math.ceil(Fraction(str(self._low)) / unit))

    def __call__(self, step: int) -> Number:
        return max(self.rounded_down(step), self._lowest)

    def rounded_down(self, step: int) -> Number:
        """The multiple at or below the curve, even if that is below the minimum."""
        try:
            # The order of these float operations is DeepSpeed's; another order rounds differently.
            curve = (step / self._length) ** self._exponent * (self._high - self._low) + self._low
            if self._whole:
                units = math.floor(curve) // self._unit_ratio[0]
            else:
                units = math.floor(curve / self._unit + _FLOAT_SLACK)
        except OverflowError:
            return self._high
        return self._multiple(units)

    def _multiple(self, units: int) -> Number:
        numerator, denominator = self._unit_ratio
        if self._whole:
            return min(units * numerator, self._high)
        return plain_number(min(units * numerator / denominator, self._high))

    def change_steps(self, first: int, last: int) -> Iterator[int]:
        step, final = first, self(last)
        while (value := self(step)) < final:
            reach = 1
            while step + reach < last and self(step + reach) <= value:
                reach *= 2
            step += bisect.bisect_right(range(step, min(step + reach, last) + 1), value, key=self)
            yield step


@dataclass(frozen=True)
class Stages:
    """`fixed_discrete`: each difficulty holds up to and including its step, the last one for ever."""

    difficulties: list[Number]
    last_steps: list[int]

    def __call__(self, step: int) -> Number:
        return self.difficulties[bisect.bisect_left(self.last_steps, step)]

    def change_steps(self, first: int, last: int) -> Iterator[int]:
        return (step + 1 for step in self.last_steps if first <= step < last)


@dataclass(frozen=True)
class Custom:
    metric: str
    function: Callable[[int], Any] | None = None

    def __call__(self, step: int) -> Number:
        if self.function is None:
            raise ConfigError(
                f"Metric {self.metric!r} has a custom schedule that was never set.",
                f"Call set_custom_curriculum_learning_schedule({{{self.metric!r}: function}}) before the first batch.",
            )
        try:
            value = self.function(step)
        except StopIteration as error:
            raise stop_iteration_error(f"At step {step}, the custom schedule of metric {self.metric!r}") from error
        try:
            return plain_number(value.item() if hasattr(value, "item") else value)
        except (ValueError, RuntimeError):
            raise ConfigError(
                f"The custom schedule of metric {self.metric!r} returned {show(value)} at step {step}.",
                "Return one finite number.",
            ) from None

    def change_steps(self, first: int, last: int) -> Iterator[int]:
        return iter(range(first + 1, last + 1))


def build_schedule(name: str, metric: MetricConfig) -> Schedule:
    if metric.schedule_type == "custom":
        return Custom(name)
    if metric.schedule_type == "fixed_discrete":
        return Stages(metric.schedule_values["difficulty"], metric.schedule_values["max_step"])
    return Ramp(metric)
