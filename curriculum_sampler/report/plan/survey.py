"""A run that goes by tokens, laid out over its true steps, so that a report can treat it as any other."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

from curriculum_sampler.config.values import Number
from curriculum_sampler.plans.plan import Bounds, Plan
from curriculum_sampler.plans.schedules import Schedule, first_step_where
from curriculum_sampler.plans.timetable import Rate, Span, Timetable, size_at
from curriculum_sampler.plans.warp import Readings, Warp
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.outlook import expected_course, most_steps_to_draw


def survey(cursor: Cursor, steps: int, must_draw: bool) -> Timetable:
    """What the run has consumed before each of its first steps: drawn where that is quick, and else expected."""
    position = cursor.position
    expected = expected_course(position, cursor.ending)
    lengths = position.curriculum.data.lengths
    is_cut = position.curriculum.rules.truncation is not None
    is_arithmetic = expected.is_exact and (lengths is None or (lengths.are_all_equal and not is_cut))
    if is_arithmetic or not (must_draw or steps <= most_steps_to_draw(position)):
        return expected._replace(is_exact=is_arithmetic)

    spans = []
    with position.curriculum.messenger.looking_ahead():
        while position.step < steps and not cursor.ending.is_over(position):
            reading = position.readings.now
            position = position.after_step()
            counts = position.batcher.counts
            spans.append(Span(reading, Rate(counts.samples_in_step, max(1, counts.tokens_in_step))))
    return Timetable(tuple(spans), is_exact=True)


@dataclass(frozen=True)
class _OverTrueSteps:
    schedule: Schedule
    plan_step: Callable[[int], int]

    def __call__(self, step: int) -> Number:
        return self.schedule(self.plan_step(step))

    def change_steps(self, first: int, last: int) -> Iterator[int]:
        for change in self.schedule.change_steps(self.plan_step(first), self.plan_step(last)):
            yield self._first_step_at(change, first, last)

    def _first_step_at(self, plan_step: int, first: int, last: int) -> int:
        return first_step_where(lambda step: self.plan_step(step) >= plan_step, first, last)


def _plan_step(warp: Warp, course: Timetable, step: int) -> int:
    return warp.plan_step(Readings(course.reading_at(step), course.reading_at(step - 1)))


@dataclass(frozen=True, eq=False, kw_only=True)
class _SurveyedPlan(Plan):
    """It describes a run, and cannot drive one."""

    drawn_on: Plan
    course: Timetable

    @cached_property
    def schedules(self) -> Mapping[str, Schedule]:
        schedules = dict(self.drawn_on.schedules)
        for name in self.warps.keys() & schedules.keys():
            schedules[name] = _OverTrueSteps(schedules[name], partial(_plan_step, self.warps[name], self.course))
        return {name: schedules[name] for name in self.metrics}

    def bounds(self, name: str) -> Bounds | None:
        return self.drawn_on.bounds(name)


def over_true_steps(curriculum: Curriculum, course: Timetable) -> Curriculum:
    plan = curriculum.plan
    values = {field.name: getattr(plan, field.name) for field in fields(Plan)}
    if plan.blend is not None:
        unchecked = course._replace(is_exact=False)  # the run has taken its marks as they are
        values["blend"] = plan.blend.in_run(plan.timeline._replace(timetable=unchecked))
    return curriculum.with_plan(_SurveyedPlan(**values, drawn_on=plan, course=course))


def clock_figures(curriculum: Curriculum, course: Timetable, steps: int) -> dict[str, Any]:
    """The keys of `plan` that only a run with a clock has."""
    timeline = curriculum.plan.timeline
    counts_tokens = curriculum.data.lengths is not None

    def tokens_before(step: int) -> int | None:
        return round(course.reading_at(step).tokens) if counts_tokens else None

    marks = []
    for key, mark in curriculum.settings.sampling.marks():
        if not key.endswith("ramp_steps"):  # which is a duration
            step = max(1, course.step_of(timeline.point(mark)))
            marks.append({"key": key, "mark": mark, "step": step, "tokens": tokens_before(step)})
    figures = {"marks": marks, "tokens": tokens_before(steps + 1), "marks_are_exact": course.is_exact}
    changes = curriculum.plan.size_changes
    if changes:
        firsts = sorted({1, *(max(1, course.step_of(change.point)) for change in changes)})
        figures["batch_sizes"] = [
            {"first_step": first, "tokens": tokens_before(first), "size": size_at(changes, course.reading_at(first))}
            for first in firsts
            if first <= steps
        ]
    return figures
