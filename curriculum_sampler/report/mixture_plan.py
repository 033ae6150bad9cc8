"""The plan of a mixture: its stages by source, its thresholds, and its mistakes."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, cast

import numpy as np

from curriculum_sampler.pool.mixture.blend import normalised
from curriculum_sampler.pool.mixture.curriculum import MixedCurriculum
from curriculum_sampler.report.mixture_course import Slice, counted, estimated
from curriculum_sampler.stream.run import Run

_MOST_PASSES, _HEAVY_VISITS = 4, 10


def plan_mixture(run: Run, steps: int, exact: bool) -> dict[str, Any]:
    """The keys of `plan` that differ for a mixture."""
    cursor = run.cursor
    curriculum = cast(MixedCurriculum, cursor.curriculum)
    course = list((counted if exact else estimated)(run, curriculum, steps))
    firsts, end = [stage.first for stage in curriculum.blend.stages], course[-1]
    by_stage = groupby(course, lambda each: sum(first <= each.first for first in firsts))
    whole = _figures(curriculum, course)
    result = {
        "steps": end.last,
        "samples_per_step": sum(each["samples"] for each in whole["sources"].values()) / end.last,
        "stages": list(_threshold_stages(curriculum, course)),
        "mixture": {
            "unit": curriculum.blend.config.unit,
            "stages": [_figures(curriculum, list(part)) for _, part in by_stage],
            "sources": whole["sources"],
            "course": [
                {"first_step": each.first, "shares": curriculum.layout.by_name(_shares(curriculum, [each]))}
                for each in course
            ],
        },
        "warnings": list(_mistakes(curriculum, course, whole["sources"], steps)),
    }
    if (budget := run.budget) is not None:
        tokens = sum(each["tokens"] for each in whole["sources"].values()) / end.last
        result |= {"tokens_per_step": tokens, "fill": tokens / cursor.shape.total / budget.max_tokens}
    return result


def _shares(curriculum: MixedCurriculum, part: Sequence[Slice]) -> Any:
    return normalised(np.sum([each.tokens if curriculum.blend.by_tokens else each.samples for each in part], axis=0))


def _figures(curriculum: MixedCurriculum, part: Sequence[Slice]) -> dict[str, Any]:
    layout, samples = curriculum.layout, np.sum([each.samples for each in part], axis=0)
    tokens = np.sum([each.tokens for each in part], axis=0).round().astype(np.int64)
    columns = {
        "share": _shares(curriculum, part),
        "samples": samples.round().astype(np.int64),
        "tokens": np.full(len(tokens), None) if curriculum.data.lengths is None else tokens,
        "passes": samples / np.maximum(1, layout.sizes),
    }
    named = {key: layout.by_name(values) for key, values in columns.items()}
    sources = {name: {key: named[key][name] for key in columns} for name in layout.listed}
    return {"first_step": part[0].first, "last_step": part[-1].last, "sources": sources}


def _threshold_stages(curriculum: MixedCurriculum, course: Sequence[Slice]) -> Iterator[dict[str, Any]]:
    draws = 0.0
    repeats = 0
    for _, slices in groupby(course, lambda each: each.difficulties):
        part = list(slices)
        draws += sum(float(each.samples.sum()) for each in part)
        earlier_repeats, repeats = repeats, max(repeats, round(draws - float(part[-1].seen.sum())))
        yield _threshold_stage(curriculum, part) | {"repeats": repeats - earlier_repeats}


def _threshold_stage(curriculum: MixedCurriculum, part: Sequence[Slice]) -> dict[str, Any]:
    difficulties, pools, end = part[0].difficulties, curriculum.layout.sizes.copy(), part[-1]
    for number, member in curriculum.members.items():
        pools[number] = member.pool.grouping.count(member.pool.cuts(difficulties))
    pool = int(pools[np.any([each.samples for each in part], axis=0)].sum())
    is_once = curriculum.order.gives_unseen_first
    return {
        "first_step": part[0].first,
        "last_step": end.last,
        "difficulties": dict(difficulties),
        "runs_ahead": is_once and difficulties != curriculum.plan.difficulties(end.last),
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
        if (passes := sources[name]["passes"]) > _MOST_PASSES:
            yield (
                f"Source {name!r} is repeated {passes:,.1f} times, which is over {_MOST_PASSES}. Lower its weight, or "
                "give it max_epochs."
            )
        elif visits > _HEAVY_VISITS:
            yield f"The easiest samples of source {name!r} are repeated {visits:,.0f} times. Widen its first pool."
