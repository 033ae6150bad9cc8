"""The plan of a run without a mixture: the figures of each stage, and its mistakes."""

from collections.abc import Iterator, Mapping
from typing import Any

from curriculum_sampler.pool.coverage import Outcome, Stage, expected_under_once
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.report.plan.mistakes import find_mistakes
from curriculum_sampler.report.plan.stages import stages_of, stretches_in_force
from curriculum_sampler.report.plan.usage import Forecast, Usage
from curriculum_sampler.report.plan.visits import Repeats, counted, expected_once
from curriculum_sampler.stream.run import Run


def plan_one_source(run: Run, outline: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `plan` that the outline lacks, or that a budget changes."""
    curriculum = run.cursor.curriculum
    budget = run.budget
    per_step = run.cursor.shape.total
    # An estimate of the "once" order knows whole epochs only.
    knows_usage_by_stage = outline["exact"] or not curriculum.pool.runs_ahead

    stages = []
    whole_usage = Usage()
    repeats = Repeats()
    draws = 0.0
    for outcome, usage in _outcomes(run, outline["steps"], outline["exact"]):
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


def _outcomes(run: Run, steps: int, exact: bool) -> Iterator[tuple[Outcome, Usage]]:
    cursor = run.cursor
    forecast = Forecast(run, exact)
    stages = stages_of(cursor.curriculum, steps, stretches_in_force(cursor, steps, exact), forecast.samples_per_step)
    if exact:
        return counted(run, _before_counting(cursor.curriculum, stages))
    if cursor.curriculum.pool.runs_ahead:
        outcomes = expected_once(cursor, stages)
    else:
        outcomes = expected_under_once(cursor.curriculum, stages)
    return ((each, forecast.usage(each.stage.clusters, each.stage.difficulties)) for each in outcomes)


def _before_counting(curriculum: Curriculum, stages: Iterator[Stage]) -> Iterator[Outcome]:
    """Outcomes that are right in what was admitted, which the batches do not show."""
    if curriculum.pool.runs_ahead:
        return (Outcome(stage, easiest_visits=0, seen=0, admitted=curriculum.pool.epoch_size) for stage in stages)
    return expected_under_once(curriculum, stages)
