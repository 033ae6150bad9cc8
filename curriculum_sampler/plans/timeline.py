"""Where a config's marks fall in one run."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from curriculum_sampler.config.marks import Mark, are_rising, fraction_of_run, is_in_tokens, is_relative, tokens_of
from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.plans.timetable import PROVISIONAL, Amount, Point, Timetable
from curriculum_sampler.support.limits import MAX_STEPS


class Timeline(NamedTuple):
    run_steps: int = MAX_STEPS  # an endless run, until its length is known
    shift: int = 0  # the steps by which a change of batch size has moved the relative marks
    run_data: Amount | None = None  # what relative marks are a part of, in place of `run_steps`
    timetable: Timetable = PROVISIONAL

    def point(self, mark: Mark) -> Point:
        """A percentage of the run's steps is rounded down, to at least 1. It is not shifted."""
        if isinstance(mark, int):
            return mark
        if is_in_tokens(mark):
            return Amount(tokens_of(mark), "tokens")
        if self.run_data is None:
            return max(1, int(fraction_of_run(mark) * self.run_steps))
        return Amount(math.ceil(fraction_of_run(mark) * self.run_data.number), self.run_data.unit)

    def shifted_point(self, mark: Mark) -> Point:
        point = self.point(mark)
        return max(1, point + self.shift) if isinstance(point, int) and is_relative(mark) else point

    def has_amounts(self, marks: Iterable[Mark]) -> bool:
        return any(isinstance(self.point(mark), Amount) for mark in marks)

    def steps_of(self, marks: Sequence[Mark]) -> dict[Mark, int]:
        """For the marks of one schedule. Among amounts, each point has a step of its own, after the one before."""
        if not self.has_amounts(marks):
            return {mark: self.timetable.step_of(self.point(mark)) for mark in marks}
        by_point: dict[Point, int] = {}
        earliest = 0
        for point in dict.fromkeys(map(self.shifted_point, marks)):
            by_point[point] = max(earliest, self.timetable.step_of(point))
            earliest = by_point[point] + 1
        return {mark: by_point[self.shifted_point(mark)] for mark in marks}

    def check_rising(self, marks: Sequence[Mark], where: str, what: str) -> None:
        """As far as the marks' steps can be known."""
        awaits_length = self.run_data is None and self.run_steps == MAX_STEPS
        is_known = self.timetable.is_exact or not self.has_amounts(marks)
        if not is_known or (awaits_length and any(map(is_relative, marks))):
            return
        steps = [self.timetable.step_of(self.point(mark)) for mark in marks]
        if not are_rising(steps, strictly=False):
            length = "" if self.run_steps == MAX_STEPS else f" of {self.run_steps:,} steps"
            raise ConfigError(
                f"{where} {show(list(marks))}, which is {show(steps)} in this run{length}.",
                f"Give the {what} in rising order.",
            )
