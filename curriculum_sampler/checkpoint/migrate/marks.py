"""Format 3 put each mark in tokens on an expected step. Its fingerprint has those steps, and the marks as `points`."""

import json
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from curriculum_sampler.config.marks import Mark
from curriculum_sampler.plans.clock import Clock, Point, Reading
from curriculum_sampler.plans.plan import saved_metric
from curriculum_sampler.plans.schedules import build_schedule, first_step_where

_MARK_KEYS = ("total_curriculum_step", "max_step", "step")


def upgraded_fingerprint(old: Mapping[str, Any]) -> dict[str, Any]:
    fingerprint = {**old, "schedules": upgraded_schedules(old["schedules"])}
    if "mixture" in old:
        fingerprint["mixture"] = json.dumps(_upgraded_mixture(json.loads(old["mixture"])), sort_keys=True)
    return fingerprint


def upgraded_schedules(text: str) -> str:
    schedules = json.loads(text)
    for keys in schedules.values():
        points = keys.pop("points", None)
        for key in keys.keys() & _MARK_KEYS if points else ():
            keys[key] = points if isinstance(keys[key], list) else points[0]
    return json.dumps(schedules, sort_keys=True)


def _upgraded_mixture(mixture: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a mixture, whose points are each stage's start, and the end of each ramp that arrives before the next."""
    points = iter(mixture.pop("points", ()))
    firsts = [first for first, _ in mixture["stages"]]
    stages = []
    for first, ramp in mixture["stages"]:
        start = next(points, None)
        if start is None:
            return mixture
        if ramp and all(later > first + ramp for later in firsts if later > first):
            next(points)
        stages.append([start, None])
    return {**mixture, "stages": stages}


def listed_thresholds(fingerprint: Mapping[str, Any], cursor: Mapping[str, Any]) -> dict[str, list[list[Any]]]:
    """Give the amounts at which each such ramp or line moved on, so that a keyed run keeps its batches."""
    listed: dict[str, list[list[Any]]] = {}
    for name, keys in json.loads(fingerprint["schedules"]).items():
        marks = keys.pop("points", None)
        if marks is None or keys["schedule_type"] == "fixed_discrete":
            continue
        metric = saved_metric(keys)
        expected_steps = list(map(int, metric.marks))
        schedule = build_schedule(name, metric, list(map(Point, expected_steps)))
        step = 1
        thresholds = [schedule(Reading())]
        moves: list[Mark] = []
        for corner in (*expected_steps, 2 * expected_steps[-1]):
            while schedule(Reading.of_step(max(step, corner))) != thresholds[-1]:
                step = first_step_where(lambda at: schedule(Reading.of_step(at)) != thresholds[-1], step, corner)  # noqa: B023
                thresholds.append(schedule(Reading.of_step(step)))
                moves.append(_mark_of(step, expected_steps, marks, cursor["timetable"]["spans"]))
            step = max(step, corner)
        listed[name] = [thresholds, moves]
    return listed


def _mark_of(step: int, expected_steps: list[int], marks: list[Mark], spans: Sequence[Sequence[str]]) -> Mark:
    """Turn a step into a mark. Between two marks, the schedule was read at the step where that amount was expected."""
    following = next((number for number, each in enumerate(expected_steps) if each >= step), None)
    if following is not None and expected_steps[following] == step:
        return marks[following]
    points = list(map(Clock().point, marks))
    goal = points[-1 if following is None else following]
    if goal.is_a_step:
        return step
    span = next(span for span in reversed(spans) if int(span[0]) <= step)
    first_step, samples, tokens, samples_per_step, tokens_per_step = map(Fraction, span)
    before, per_step = (tokens, tokens_per_step) if goal.unit == "tokens" else (samples, samples_per_step)
    passed = [point.number for point in points[:following] if point.unit == goal.unit]
    amount = max([math.ceil(before + (step - first_step) * per_step), *passed])
    return goal._replace(number=amount if following is None else min(amount, goal.number)).described
