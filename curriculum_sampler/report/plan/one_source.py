"""The plan of a run without a mixture: the figures of each stage, and its mistakes."""

from collections.abc import Iterator, Mapping
from typing import Any

from curriculum_sampler.pool.coverage import Outcome, Stage, expected_coverage
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.report.plan.mistakes import find_mistakes
from curriculum_sampler.report.plan.stages import stages_of, stretches_in_force
from curriculum_sampler.report.plan.subject import Subject
from curriculum_sampler.report.plan.usage import Forecast, Usage
from curriculum_sampler.report.plan.visits import Repeats, counted, expected_once


def plan_one_source(subject: Subject, outline: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `plan` that the outline lacks, or that a budget changes."""
    run, curriculum, _ = subject
    budget = run.budget
    per_step = run.cursor.shape.total
    # An estimate of the "once" order knows whole epochs only.
    knows_usage_by_stage = outline["exact"] or not curriculum.pool.runs_ahead

    stages = []
    whole_usage = Usage()
    repeats = Repeats()
    draws = 0.0
    for outcome, usage in _outcomes(subject, outline["steps"], outline["exact"]):
        stage = outcome.stage
        draws = draws + stage.draws if outcome.draws is None else outcome.draws
        figures = _figures(curriculum, outcome)
        figures["repeats"] = repeats.added_by(draws, outcome.seen)
        if budget is not None:
            whole_usage.add(usage, times=stage.steps * per_step / usage.batches)
            if knows_usage_by_stage:
                figures |= usage.figures(budget, per_step)
        stages.append(figures)

    result: dict[str, Any] = {"stages": stages}
    if budget is not None:
        result |= whole_usage.figures(budget, per_step)
    result["warnings"] = list(find_mistakes(curriculum, {**outline, **result}, end=outcome))
    return result


def _figures(curriculum: Curriculum, outcome: Outcome) -> dict[str, Any]:
    stage = outcome.stage
    size = curriculum.data.num_samples
    return {
        "first_step": stage.first,
        "last_step": stage.last,
        "difficulties": dict(stage.difficulties),
        "runs_ahead": curriculum.pool.runs_ahead and stage.difficulties != curriculum.plan.difficulties(stage.first),
        "pool_size": stage.clusters.pool_size,
        "pool_share": stage.clusters.pool_size / size,
        "clusters": int(stage.clusters.admitted.sum()),
        "easiest_visits": outcome.easiest_visits,
        "never_seen_share": max(0.0, 1 - outcome.seen / size),
    }


def _outcomes(subject: Subject, steps: int, exact: bool) -> Iterator[tuple[Outcome, Usage]]:
    run, curriculum, _ = subject
    forecast = Forecast(run, exact)
    at_full_size = stages_of(curriculum, steps, stretches_in_force(subject, steps, exact), forecast.samples_per_step)
    stages = (
        each._replace(batch=each.batch * subject.part_of_full_size(each.first, each.last)) for each in at_full_size
    )
    if exact:
        return counted(run, _before_counting(curriculum, stages))
    runs_ahead = curriculum.pool.runs_ahead
    outcomes = expected_once(subject, stages) if runs_ahead else expected_coverage(curriculum, stages)
    return ((each, _expected_usage(subject, forecast, each.stage)) for each in outcomes)


def _expected_usage(subject: Subject, forecast: Forecast, stage: Stage) -> Usage:
    at_full_size = forecast.usage(stage.clusters, stage.difficulties)
    usage = Usage()
    usage.add(at_full_size, times=subject.part_of_full_size(stage.first, stage.last))
    usage.batches = at_full_size.batches
    return usage


def _before_counting(curriculum: Curriculum, stages: Iterator[Stage]) -> Iterator[Outcome]:
    """Outcomes that are right in what was admitted, which the batches do not show."""
    if curriculum.pool.runs_ahead:
        return (Outcome(stage, easiest_visits=0, seen=0, admitted=curriculum.pool.epoch_size) for stage in stages)
    return expected_coverage(curriculum, stages)
