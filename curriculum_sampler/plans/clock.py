"""The clock. A mark becomes a point, and a point is compared with the counter of its own unit."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

from curriculum_sampler.config.marks import Mark, are_rising, fraction_of_run, is_in_tokens, is_relative, tokens_of
from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.support.limits import MAX_STEPS
from curriculum_sampler.support.numbers import divided_up

# Each names a counter of `Reading`.
Unit: TypeAlias = Literal["step", "data_step", "samples", "tokens"]
_STEP_UNITS = ("step", "data_step")


class Point(NamedTuple):
    """The first step whose counter is at least `number`."""

    number: int
    unit: Unit = "step"
    per_step: int = 1  # what each step adds to that counter; 0 where that varies

    @property
    def is_a_step(self) -> bool:
        return self.unit in _STEP_UNITS

    @property
    def described(self) -> Mark:
        """Describe the point as a state holds it."""
        return self.number if self.is_a_step else f"{self.number} {self.unit}"

    @property
    def in_whole_steps(self) -> int:
        """Give its number, rounded up to what its counter will really show."""
        return divided_up(self.number, self.per_step) * self.per_step if self.per_step else self.number

    @property
    def known_step(self) -> int | None:
        if self.is_a_step:
            return self.number
        return 1 + divided_up(self.number, self.per_step) if self.per_step else None


class Reading(NamedTuple):
    """The counters as a step begins. Samples and tokens are those that all ranks have consumed before it."""

    step: int = 1
    data_step: int = 1  # the step that would be at this place in the data, had all steps been of today's size
    samples: int = 0
    tokens: int = 0
    last_samples: int = 0  # of the step before
    last_tokens: int = 0
    passed: Mapping[str, Sequence[int]] = {}  # the fields above, at the first step that reached each point

    @classmethod
    def of_step(cls, step: int) -> "Reading":
        return cls(step, step)

    def counter(self, unit: Unit) -> int:
        value: int = getattr(self, unit)
        return value

    def has_reached(self, point: Point) -> bool:
        return self.step >= 1 and self.counter(point.unit) >= point.number

    def had_reached(self, point: Point) -> bool:
        """Tell whether the step before had."""
        if point.is_a_step:
            return self.counter(point.unit) > point.number
        return self.later(-1).has_reached(point)

    def _per_step(self, unit: Unit) -> int:
        if unit in _STEP_UNITS:
            return 1
        return max(1, self.last_samples if unit == "samples" else self.last_tokens)

    def later(self, steps: int) -> "Reading":
        """Give the reading after that many steps like the last, or before them."""
        samples = self._per_step("samples")
        tokens = self._per_step("tokens")
        return Reading(
            step=self.step + steps,
            data_step=self.data_step + steps,
            samples=self.samples + steps * samples,
            tokens=self.tokens + steps * tokens,
            last_samples=samples,
            last_tokens=tokens,
            passed=self.passed,
        )

    def steps_until(self, point: Point) -> int:
        """Count them as if all were like the last. For a point that has passed, they are negative."""
        return divided_up(point.number - self.counter(point.unit), self._per_step(point.unit))

    def when(self, point: Point) -> "Reading":
        """Give the reading of the first step that reached a point."""
        noted = self.passed.get(str(point.described))
        if noted is not None:
            return Reading(*noted, passed=self.passed)  # type: ignore[misc, arg-type]
        if point.number <= (1 if point.is_a_step else 0):
            return Reading()
        return self.later(self.steps_until(point))

    def counter_at(self, point: Point, unit: Unit) -> int:
        """Give what the counter of any unit showed at a point that was reached."""
        if point.unit == unit or (point.is_a_step and unit in _STEP_UNITS):
            return point.in_whole_steps
        return self.when(point).counter(unit)

    def noting(self, points: Sequence[Point]) -> "Reading":
        """Note it at each of these points that it is the first to reach."""
        reached = (point for point in points if self.has_reached(point))
        new = [point for point in reached if str(point.described) not in self.passed]
        if not new:
            return self
        noted = {str(point.described): list(self.when(point)[:-1]) for point in new}
        return self._replace(passed={**self.passed, **noted})


START = Reading()
_BEYOND_ALL_MARKS = 2**100
END = START.later(_BEYOND_ALL_MARKS)
UNKNOWN_LENGTH = Point(MAX_STEPS)


class Clock(NamedTuple):
    """Turns a config's marks into the points of one run."""

    length: Point = UNKNOWN_LENGTH  # what a mark such as "40%" is a share of
    tokens_per_step: int = 0  # 0 where they vary

    def point(self, mark: Mark) -> Point:
        """A share of a run's steps is rounded down, to at least 1."""
        if isinstance(mark, int):
            return Point(mark)
        if is_in_tokens(mark):
            return self._amount(tokens_of(mark), "tokens")
        if not is_relative(mark):  # as a state describes a share of a run's samples
            return self._amount(int(mark.removesuffix(" samples")), "samples")
        share: Fraction = fraction_of_run(mark) * self.length.number
        if self.length.is_a_step:
            return Point(max(1, int(share)), self.length.unit)
        return self._amount(math.ceil(share), self.length.unit)

    def _amount(self, number: int, unit: Unit) -> Point:
        return Point(number, unit, self.tokens_per_step if unit == "tokens" else 0)

    def check_rising(self, marks: Sequence[Mark], where: str, what: str) -> None:
        """Check the order of the marks, where all of their steps are known."""
        awaits_length = self.length == UNKNOWN_LENGTH and any(map(is_relative, marks))
        steps = [step for mark in marks if (step := self.point(mark).known_step) is not None]
        if awaits_length or len(steps) < len(marks) or are_rising(steps, strictly=False):
            return
        has_steps = self.length.is_a_step and self.length != UNKNOWN_LENGTH
        length = f" of {self.length.number:,} steps" if has_steps else ""
        raise ConfigError(
            f"{where} {show(list(marks))}, which is {show(steps)} in this run{length}.",
            f"Give the {what} in rising order.",
        )
