"""A run's stages: the longest spans of steps that have the same thresholds in force, each with its figures."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.plans.plan import Difficulties
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.intersection import is_rising
from curriculum_sampler.report.plan.survey import Survey
from curriculum_sampler.stream.tally import Tally

_MAX_CUSTOM_STEPS = 10_000_000
# Each stage updates every cluster, and each new cut may add one.
_MAX_STAGES = 200_000
_MAX_STAGES_TIMES_CUTS = 20_000**2


class _Start(NamedTuple):
    step: int
    difficulties: Difficulties
    runs_ahead: bool = False


def check_custom_schedules(curriculum: Curriculum, steps: int) -> None:
    has_custom = any(metric.schedule_type == "custom" for metric in curriculum.plan.metrics.values())
    if has_custom and steps > _MAX_CUSTOM_STEPS:
        raise ConfigError(f"A custom schedule is planned for at most {_MAX_CUSTOM_STEPS:,} steps.", "Give fewer steps.")


def stages_of(survey: Survey) -> Iterator[dict[str, Any]]:
    curriculum = survey.curriculum
    size = curriculum.data.num_samples
    clusters = NO_CLUSTERS
    most_admitted = 0
    repeats = 0
    for start, following in pairwise([*_starts(survey), _Start(survey.steps + 1, {})]):
        before = survey.after(start.step - 1)
        end = survey.after(following.step - 1)
        if curriculum.data.layout is None:
            clusters = _clusters_from(start, curriculum, clusters)
            most_admitted = max(most_admitted, int(clusters.edges[-1]))
            pool = {"pool_size": clusters.pool_size, "clusters": int(clusters.admitted.sum())}
        else:
            most_admitted = size
            pool = {"pool_size": _pool_of_mixture(survey, start, end.step)}
        seen = min(end.seen, most_admitted)
        earlier_repeats = repeats
        repeats = max(repeats, round(end.samples - seen))
        yield {
            "first_step": start.step,
            "last_step": end.step,
            "difficulties": dict(start.difficulties),
            "runs_ahead": start.runs_ahead,
            **pool,
            "pool_share": pool["pool_size"] / size,
            "easiest_visits": end.easiest_visits,
            "never_seen_share": max(0.0, 1 - seen / size),
            "repeats": repeats - earlier_repeats,
            **use_of_budget(curriculum, before, end),
        }


def use_of_budget(curriculum: Curriculum, before: Tally, end: Tally) -> dict[str, float]:
    """Give the figures of the steps between two tallies. They are empty without a budget."""
    budget = curriculum.settings.budget
    if budget is None:
        return {}
    steps = end.step - before.step
    tokens = end.tokens - before.tokens
    padded_tokens = end.padded_tokens - before.padded_tokens
    return {
        "samples_per_step": (end.samples - before.samples) / steps,
        "tokens_per_step": tokens / steps,
        "fill": tokens / (end.batches - before.batches) / budget.usable_tokens,
        "real_share": tokens / padded_tokens if padded_tokens else 1.0,
    }


def _starts(survey: Survey) -> list[_Start]:
    """List all starts at once, so that too many are refused before any is worked out."""
    curriculum = survey.curriculum
    starts: list[_Start] = []
    cuts = set()
    for start in _stretches(survey):
        if starts and starts[-1].difficulties == start.difficulties:
            continue
        starts.append(start)
        cuts.add(curriculum.pool.cuts(start.difficulties))
        if len(starts) > min(_MAX_STAGES, _MAX_STAGES_TIMES_CUTS // len(cuts)):
            raise ConfigError(
                f"By step {start.step:,} the run has {len(starts):,} stages (different pools: {len(cuts):,}). A plan "
                f"takes up to {_MAX_STAGES:,} stages, and up to {_MAX_STAGES_TIMES_CUTS:,} stages times pools.",
                "Plan with a larger difficulty_step or fewer --steps. Training has no such limit.",
            )
    return starts


def _stretches(survey: Survey) -> Iterator[_Start]:
    """The schedules are read at every step, also where a copy has drawn only one for many. Neighbours may be alike."""
    plan = survey.curriculum.plan
    step = 1
    while step <= survey.steps:
        reading = survey.reading(step)
        scheduled = plan.difficulties(reading)
        drawn = survey.tally_with(step)
        in_force = scheduled if drawn.ahead is None else plan.hardest(scheduled, drawn.ahead)
        yield _Start(step, in_force, in_force != scheduled)
        start, end = survey.stretch_with(step)
        is_like_the_last = step > start.step + 1
        most = min(end.step, drawn.step) - step + 1 if is_like_the_last else 1
        step += plan.steps_with_same_thresholds(reading, plan.metrics, most)


def _clusters_from(start: _Start, curriculum: Curriculum, before: Clusters) -> Clusters:
    pool = curriculum.pool
    if not pool.runs_ahead:
        return pool.admit(before, start.step, start.difficulties)
    # The clusters of a pool that runs ahead begin anew with each epoch.
    cuts = pool.cuts(start.difficulties)
    rises = is_rising([before.cuts or cuts, cuts])
    return pool.grouping.widen(before if rises else NO_CLUSTERS, cuts)


def _pool_of_mixture(survey: Survey, start: _Start, last: int) -> int:
    """Count the admitted samples of the sources that have a weight."""
    curriculum = survey.curriculum
    blend = curriculum.plan.blend
    layout = curriculum.data.layout
    if blend is None or layout is None:
        return 0
    sizes = layout.sizes.copy()
    for number, pool in curriculum.pool.members.items():
        sizes[number] = pool.grouping.count(pool.cuts(start.difficulties))
    steps = [start.step, last, *(each.first for each in survey.slices if start.step < each.first < last)]
    has_weight = np.any([blend.shares_at(survey.reading(step)) for step in steps], axis=0)
    return int(sizes[has_weight].sum())
