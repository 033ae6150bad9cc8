"""The plan of a mixture: its stages by source, its thresholds, and its mistakes."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, cast

import numpy as np

from curriculum_sampler.plans.blend import normalised
from curriculum_sampler.pool.mixture import MixedCurriculum
from curriculum_sampler.report.plan.mixture_course import Slice, counted, estimated
from curriculum_sampler.report.plan.subject import Subject
from curriculum_sampler.report.plan.visits import Repeats
from curriculum_sampler.support.files import Array

_MOST_PASSES = 4
_HEAVY_VISITS = 10


def plan_mixture(subject: Subject, steps: int, exact: bool) -> dict[str, Any]:
    """The keys of `plan` that differ for a mixture."""
    run = subject.run
    curriculum = cast(MixedCurriculum, subject.curriculum)
    course = list(counted(run, curriculum, steps)) if exact else estimated(subject, curriculum, steps)
    last_step = course[-1].last
    sources = _by_source(curriculum, course)
    result = {
        "steps": last_step,
        "samples_per_step": sum(each["samples"] for each in sources.values()) / last_step,
        "stages": list(_threshold_stages(curriculum, course)),
        "mixture": {
            "unit": curriculum.blend.config.unit,
            "stages": list(_mixture_stages(curriculum, course)),
            "sources": sources,
            "course": [
                {"first_step": each.first, "shares": curriculum.layout.by_name(_shares(curriculum, [each]))}
                for each in course
            ],
        },
        "warnings": list(_mistakes(curriculum, course, sources, steps)),
    }
    if run.budget is not None:
        tokens_per_step = sum(each["tokens"] for each in sources.values()) / last_step
        result["tokens_per_step"] = tokens_per_step
        result["fill"] = tokens_per_step / run.cursor.shape.total / run.budget.max_tokens
    return result


def _shares(curriculum: MixedCurriculum, part: Sequence[Slice]) -> Array:
    amounts = [each.tokens if curriculum.blend.by_tokens else each.samples for each in part]
    return normalised(np.sum(amounts, axis=0))


def _by_source(curriculum: MixedCurriculum, part: Sequence[Slice]) -> dict[str, dict[str, Any]]:
    layout = curriculum.layout
    samples = np.sum([each.samples for each in part], axis=0)
    tokens = np.sum([each.tokens for each in part], axis=0).round().astype(np.int64)
    columns = {
        "share": layout.by_name(_shares(curriculum, part)),
        "samples": layout.by_name(samples.round().astype(np.int64)),
        "tokens": dict.fromkeys(layout.listed) if curriculum.data.lengths is None else layout.by_name(tokens),
        "passes": layout.by_name(samples / np.maximum(1, layout.sizes)),
    }
    return {name: {key: column[name] for key, column in columns.items()} for name in layout.listed}


def _mixture_stages(curriculum: MixedCurriculum, course: Sequence[Slice]) -> Iterator[dict[str, Any]]:
    def stages_begun(each: Slice) -> int:
        return sum(stage.first <= each.first for stage in curriculum.blend.stages)

    for _, slices in groupby(course, stages_begun):
        part = list(slices)
        yield {"first_step": part[0].first, "last_step": part[-1].last, "sources": _by_source(curriculum, part)}


def _threshold_stages(curriculum: MixedCurriculum, course: Sequence[Slice]) -> Iterator[dict[str, Any]]:
    draws = 0.0
    repeats = Repeats()
    for _, slices in groupby(course, lambda each: each.difficulties):
        part = list(slices)
        draws += sum(float(each.samples.sum()) for each in part)
        seen = float(part[-1].seen.sum())
        yield _threshold_stage(curriculum, part) | {"repeats": repeats.added_by(draws, seen)}


def _threshold_stage(curriculum: MixedCurriculum, part: Sequence[Slice]) -> dict[str, Any]:
    start = part[0]
    end = part[-1]
    pools = curriculum.layout.sizes.copy()
    for number, member in curriculum.members.items():
        pools[number] = member.pool.grouping.count(member.pool.cuts(start.difficulties))
    is_drawn_from = np.any([each.samples for each in part], axis=0)
    pool = int(pools[is_drawn_from].sum())
    can_run_ahead = curriculum.order.may_run_ahead
    return {
        "first_step": start.first,
        "last_step": end.last,
        "difficulties": dict(start.difficulties),
        "runs_ahead": can_run_ahead and start.difficulties != curriculum.plan.difficulties(end.last),
        "pool_size": pool,
        "pool_share": pool / curriculum.data.num_samples,
        "easiest_visits": float(end.easiest_visits.max()),
        "never_seen_share": max(0.0, 1 - float(end.seen.sum()) / curriculum.data.num_samples),
    }


def _mistakes(
    curriculum: MixedCurriculum, course: Sequence[Slice], sources: dict[str, Any], steps: int
) -> Iterator[str]:
    end = course[-1]
    if end.last < steps:
        yield f"The run ends after step {end.last:,} of {steps:,}, where its sources have reached their max_epochs."
    for stage in curriculum.blend.stages[1:]:
        if stage.first > end.last:
            yield f"The mixture's stage from step {stage.first:,} comes after the run's end. Move it, or train longer."
    for name, visits in curriculum.layout.by_name(end.easiest_visits).items():
        passes = sources[name]["passes"]
        if passes > _MOST_PASSES:
            yield (
                f"Source {name!r} is repeated {passes:,.1f} times, which is over {_MOST_PASSES}. Lower its weight, or "
                "give it max_epochs."
            )
        elif visits > _HEAVY_VISITS:
            yield f"The easiest samples of source {name!r} are repeated {visits:,.0f} times. Widen its first pool."
