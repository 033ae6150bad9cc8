"""Putting the metrics' marks on the steps of one run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from curriculum_sampler.config.marks import Mark
from curriculum_sampler.config.metric import MetricConfig
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.plans.timeline import Timeline
from curriculum_sampler.plans.timetable import described, is_start
from curriculum_sampler.plans.warp import Boundary, Warp


class Placed(NamedTuple):
    """Each by the metric's name."""

    metrics: dict[str, MetricConfig]  # with steps in place of marks
    warps: dict[str, Warp]  # of those whose marks are amounts of data
    points: dict[str, list[Mark]]  # of the same ones, for a fingerprint


def metrics_in_step(settings: Settings) -> list[list[str]]:
    """Sets of metrics that are read at one step. An order that knows what it has seen needs that of its filters."""
    if not settings.order.may_run_ahead:
        return [[name] for name in settings.metrics]
    by_source = (settings.learning.curriculum_metrics, *settings.sampling.own_metrics())
    filters = [[name for name, metric in metrics.items() if metric.filters] for metrics in by_source]
    others = [[name] for name, metric in settings.metrics.items() if not metric.filters]
    return [names for names in (*filters, *others) if names]


def place(origin: str, written: Mapping[str, MetricConfig], sets: Sequence[list[str]], timeline: Timeline) -> Placed:
    placed = Placed(dict(written), {}, {})
    for name, metric in written.items():
        timeline.check_rising(metric.marks, f"{origin}: metric {name!r} has {metric.mark_key}", "steps")
    for names in sets:
        metrics = {name: written[name] for name in names}
        marks = _marks_in_turn(origin, metrics, timeline)
        step_of = timeline.steps_of(marks)
        placed.metrics.update({name: metric.with_steps(step_of) for name, metric in metrics.items()})
        if not timeline.has_amounts(marks):
            continue
        boundaries = [each for metric in metrics.values() for each in _boundaries(metric, step_of, timeline)]
        warp = Warp(boundaries, timeline.timetable)
        for name, metric in metrics.items():
            placed.warps[name] = warp
            placed.points[name] = [described(timeline.point(mark)) for mark in metric.marks]
    return placed


def _marks_in_turn(origin: str, metrics: Mapping[str, MetricConfig], timeline: Timeline) -> list[Mark]:
    marks = [mark for metric in metrics.values() for mark in metric.marks]
    moving = [name for name, metric in metrics.items() if not all(is_start(timeline.point(m)) for m in metric.marks)]
    if len(metrics) == 1 or not timeline.has_amounts(marks):
        return marks
    opening = [mark for mark in marks if is_start(timeline.point(mark))]
    later = [mark for mark in marks if mark not in opening]
    units = {getattr(timeline.point(mark), "unit", "steps") for mark in later}
    if len(units) > 1 and len(moving) > 1:
        raise ConfigError(
            f"{origin}: the metrics {show(moving)} have marks in {' and '.join(sorted(units))}. Under this order "
            "they move together, so they need one clock.",
            'Give all of their marks in one unit, or set order to "keyed".',
        )
    opening.sort(key=lambda mark: timeline.timetable.step_of(timeline.point(mark)))
    return opening + (sorted(later, key=timeline.point) if len(units) == 1 else later)


def _boundaries(metric: MetricConfig, step_of: Mapping[Mark, int], timeline: Timeline) -> Iterator[Boundary]:
    for mark in metric.marks:
        point = timeline.shifted_point(mark)
        if metric.mark_key == "max_step":
            yield Boundary(step_of[mark] + 1, point, comes_a_step_later=True)
        else:
            yield Boundary(step_of[mark], point)
