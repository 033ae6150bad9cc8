"""From what a run has consumed to the step at which a schedule with marks in tokens is read.

The schedule is drawn over the timetable's steps. If samples turn out shorter or longer, or a resume changes the batch,
the run reaches a mark at another step. The schedule's step then waits before the mark or jumps to it, and between two
marks it follows the amount consumed. It never goes back.
"""

from collections.abc import Iterable
from typing import NamedTuple

from curriculum_sampler.plans.timetable import Point, Reading, Timetable


class Readings(NamedTuple):
    now: Reading
    at_last_step: Reading


class Boundary(NamedTuple):
    """The schedule is read at `plan_step` or later just when the run has reached `point`."""

    plan_step: int
    point: Point
    comes_a_step_later: bool = False  # as after `max_step`, which is the last step of what went before

    def is_reached(self, readings: Readings) -> bool:
        reading = readings.at_last_step if self.comes_a_step_later else readings.now
        return reading.has_reached(self.point)


class Warp:
    def __init__(self, boundaries: Iterable[Boundary], timetable: Timetable) -> None:
        self.boundaries = sorted(boundaries, key=lambda boundary: boundary.plan_step)
        self._timetable = timetable

    def plan_step(self, readings: Readings) -> int:
        lowest = max([1, *(each.plan_step for each in self.boundaries if each.is_reached(readings))])
        ahead = next((each for each in self.boundaries if each.plan_step > lowest), None)
        if ahead is None:
            return max(lowest, self._step_in_unit_of(self.boundaries[-1].point, readings.now))
        by_consumption = self._step_in_unit_of(ahead.point, readings.now)
        return max(lowest, min(by_consumption, ahead.plan_step - 1))

    def _step_in_unit_of(self, point: Point, now: Reading) -> int:
        if isinstance(point, int):
            return now.step
        return self._timetable.last_step_within(now.amount(point.unit), point.unit)
