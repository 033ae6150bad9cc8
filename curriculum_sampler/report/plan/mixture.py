"""The plan of a mixture: what each source gives in each stage, and its mistakes."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.plans.blend import normalised
from curriculum_sampler.pool.mixture import MixedCurriculum
from curriculum_sampler.report.plan.survey import Slice, Survey
from curriculum_sampler.support.files import Array

_MOST_PASSES = 4
_HEAVY_VISITS = 10


class _Given(NamedTuple):
    """Holds what each source has given."""

    samples: Array
    tokens: Array


class MixturePlan:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._curriculum = cast(MixedCurriculum, survey.curriculum)
        self._layout = self._curriculum.layout
        self._blend = self._curriculum.blend
        self._stages = [list(slices) for _, slices in groupby(survey.slices, lambda each: each.stages_begun)]

    def figures(self) -> dict[str, Any]:
        survey = self._survey
        firsts = [1, *(self._first_step_of(stage[0]) for stage in self._stages[1:]), survey.steps + 1]
        ends = [None, *(stage[-1] for stage in self._stages)]
        stages = []
        in_stages = []
        for (first, following), (before, end) in zip(pairwise(firsts), pairwise(ends), strict=True):
            given = self._fitted(_between(before, end), first, following - 1)
            in_stages.append(given)
            stages.append({"first_step": first, "last_step": following - 1, "sources": self._by_source(given)})
        tally = [
            {"first_step": end.first, "shares": self._layout.by_name(self._shares(_between(before, end)))}
            for before, end in zip([None, *survey.slices], survey.slices, strict=False)
        ]
        sources = self._by_source(_Given(*np.sum(in_stages, axis=0)))
        return {"unit": self._blend.config.unit, "stages": stages, "sources": sources, "course": tally}

    def _first_step_of(self, opening: Slice) -> int:
        return min(self._survey.step_of(self._blend.starts[opening.stages_begun - 1]), self._survey.steps)

    def _fitted(self, given: _Given, first: int, last: int) -> _Given:
        """A copy's stages begin only near the run's. So its amounts are scaled to what the run's steps consume."""
        survey = self._survey
        factor = (survey.consumed_by(last).samples - survey.consumed_by(first - 1).samples) / given.samples.sum()
        return _Given(given.samples * factor, given.tokens * factor)

    def _shares(self, given: _Given) -> Array:
        return normalised(given.tokens if self._blend.by_tokens else given.samples)

    def _by_source(self, given: _Given) -> dict[str, dict[str, Any]]:
        layout = self._layout
        has_lengths = self._curriculum.data.lengths is not None
        columns = {
            "share": layout.by_name(self._shares(given)),
            "samples": layout.by_name(given.samples.round().astype(np.int64)),
            "tokens": layout.by_name(given.tokens.round().astype(np.int64))
            if has_lengths
            else dict.fromkeys(layout.listed),
            "passes": layout.by_name(given.samples / np.maximum(1, layout.sizes)),
        }
        return {name: {key: column[name] for key, column in columns.items()} for name in layout.listed}

    def mistakes(self, sources: dict[str, Any], wanted_steps: int) -> Iterator[str]:
        survey = self._survey
        if survey.steps < wanted_steps:
            yield (
                f"The run ends after step {survey.steps:,} of {wanted_steps:,}, where its sources have reached their "
                "max_epochs."
            )
        for first in map(survey.step_of, self._blend.starts):
            if first > survey.steps:
                yield f"The mixture's stage from step {first:,} comes after the run's end. Move it, or train longer."
        yield from self._missing_from_stages()
        for name, visits in self._layout.by_name(survey.slices[-1].by_source.easiest_visits).items():
            passes = sources[name]["passes"]
            if passes > _MOST_PASSES:
                yield (
                    f"Source {name!r} is repeated {passes:,.1f} times, which is over {_MOST_PASSES}. Lower its weight, "
                    "or give it max_epochs."
                )
            elif visits > _HEAVY_VISITS:
                yield f"The easiest samples of source {name!r} are repeated {visits:,.0f} times. Widen its first pool."

    def _missing_from_stages(self) -> Iterator[str]:
        """A cap is meant to end a source. It is seldom meant to take it out of a later stage that asks for it."""
        survey = self._survey
        followings = [*(each.first for each in survey.slices[1:]), survey.steps + 1]
        steps_without = np.zeros(len(self._layout.names), np.int64)
        for each, following in zip(survey.slices, followings, strict=True):
            if each.stages_begun:
                steps_without += each.has_run_out * (following - each.first)
        for name, steps in self._layout.by_name(steps_without).items():
            if steps:
                yield (
                    f"Source {name!r} reaches its max_epochs, so it is at 0% for {steps:,} steps in which a stage "
                    "gives it a weight. Raise its max_epochs, or lower its weight before then."
                )


def _between(before: Slice | None, end: Slice | None) -> _Given:
    totals = cast(Slice, end).by_source
    if before is None:
        return _Given(totals.samples, totals.tokens)
    return _Given(totals.samples - before.by_source.samples, totals.tokens - before.by_source.tokens)
