"""A mixture's plan: each source's share at each step, and the most that it may give.

Shares are floats, but only `fsum` and single operations touch them, which give the same bits on every machine.
"""

import bisect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.marks import shifted_steps
from curriculum_sampler.config.mixture import MixtureConfig, StageConfig
from curriculum_sampler.config.values import Number, exact
from curriculum_sampler.data.layout import Layout, listing
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.plans.timeline import Timeline
from curriculum_sampler.plans.timetable import Amount, Point, described, is_start
from curriculum_sampler.plans.warp import Boundary, Warp
from curriculum_sampler.support.files import Array, digest

NO_CAP = 2**62


def normalised(weights: Array) -> Array:
    return weights / (math.fsum(weights.tolist()) or 1)


def shares_of(weights: Mapping[str, Number], layout: Layout, where: str) -> Array:
    """By the sources' numbers. One that is left out has none."""
    values = np.zeros(len(layout.names))
    for name, weight in weights.items():
        number = layout.number_of(name, where)
        values[number] = weight
        if weight and not layout.sizes[number]:
            raise ConfigError(
                f"{where} gives source {name!r} a weight of {weight}, but it has no samples.",
                "Set that weight to 0, or give the source data.",
            )
    return normalised(values)


class _Stage(NamedTuple):
    first: int
    ramp: int
    before: Array  # the shares in force at the step before
    shares: Array


class _Ramp(NamedTuple):
    steps: int
    end: Point  # in the unit of the stage's own mark


def _ramp_of(stage: StageConfig, first: int, timeline: Timeline) -> _Ramp:
    timetable = timeline.timetable
    start = timeline.shifted_point(stage.from_step)
    length = timeline.point(stage.ramp_steps)
    if isinstance(length, int):
        if isinstance(start, int):
            return _Ramp(length, start + length)
        consumed = timetable.reading_at(first + length).amount(start.unit)
        return _Ramp(length, Amount(math.ceil(consumed), start.unit))

    has_one_unit = isinstance(start, Amount) and start.unit == length.unit
    if isinstance(start, Amount) and has_one_unit:
        before = start.number
    else:
        before = math.ceil(timetable.reading_at(first).amount(length.unit))
    end = Amount(before + length.number, length.unit)
    steps = max(0, timetable.step_of(end) - first)
    if has_one_unit or is_start(start):
        return _Ramp(steps, end)
    return _ramp_of(stage.model_copy(update={"ramp_steps": steps}), first, timeline)


class Blend:
    def __init__(self, origin: str, config: MixtureConfig, layout: Layout, amounts: Array, timeline: Timeline) -> None:
        """`amounts` is what each source has, in the config's unit."""
        self.config = config
        self.by_tokens = config.unit == "tokens"
        self._origin = origin
        self._layout = layout
        self._amounts = amounts
        marks = [stage.from_step for stage in config.stages]
        step_of = timeline.steps_of(marks)
        self._firsts = [step_of[mark] for mark in marks]
        ramps = [_ramp_of(stage, step_of[stage.from_step], timeline) for stage in config.stages]
        self._ramps = [ramp.steps for ramp in ramps]
        self.warp = self._warp(timeline, ramps)

        opening, *later = self._shares_by_stage()
        self.stages = [_Stage(1, 0, opening, opening)]
        self._later_firsts: list[int] = []
        is_shifted_already = timeline.has_amounts(marks)
        shifted = self._firsts if is_shifted_already else shifted_steps(marks, self._firsts, timeline.shift)
        for first, ramp, shares in zip(shifted, self._ramps, later, strict=True):
            self.stages.append(_Stage(first, ramp, self.shares_at(first - 1), shares))
            self._later_firsts.append(first)

        self.caps = self._caps()
        is_capped = self.caps < NO_CAP
        self.has_caps = bool(is_capped.any())
        self.can_run_dry = any(is_capped[stage.shares > 0].all() for stage in self.stages)

    def in_run(self, timeline: Timeline) -> "Blend":
        marks = [stage.from_step for stage in self.config.stages]
        timeline.check_rising(marks, f"{self._origin}: the stages' from_step is", "stages")
        return Blend(self._origin, self.config, self._layout, self._amounts, timeline)

    def _warp(self, timeline: Timeline, ramps: list["_Ramp"]) -> Warp | None:
        boundaries = []
        for stage, first, ramp in zip(self.config.stages, self._firsts, ramps, strict=True):
            boundaries.append(Boundary(first, timeline.shifted_point(stage.from_step)))
            following = next((later for later in self._firsts if later > first), math.inf)
            if ramp.steps and first + ramp.steps < following:
                boundaries.append(Boundary(first + ramp.steps, ramp.end))
        has_amounts = any(isinstance(boundary.point, Amount) for boundary in boundaries)
        return Warp(boundaries, timeline.timetable) if has_amounts else None

    def _shares_by_stage(self) -> list[Array]:
        """The opening ones come first."""
        config = self.config
        given = [
            shares_of(weights, self._layout, f"{self._origin}: mixture.{key}") for key, weights in config.all_weights()
        ]
        if config.weights is None:
            return [normalised(self._amounts.astype(float)), *given]
        mentioned = {name for _, weights in config.all_weights() for name in weights}
        forgotten = [name for name in self._layout.listed if name not in mentioned]
        if forgotten:
            raise ConfigError(
                f"{self._origin}: no weights mention source {listing(forgotten)}, which would never be trained on.",
                "Give every source a weight, if only 0.",
            )
        return given

    def _caps(self) -> Array:
        layout = self._layout
        caps = np.full(len(layout.names), NO_CAP)
        for name, source in self.config.sources.items():
            if source.max_epochs is not None:
                samples = int(exact(source.max_epochs) * layout.listed[name])
                caps[layout.numbers[name]] = min(NO_CAP, samples)
        return caps

    def shares_at(self, step: int) -> Array:
        """A ramp has made its first move at `from_step`, and arrives at its last step, as a schedule's does."""
        stage = self.stages[bisect.bisect_right(self._later_firsts, step)]
        steps_done = step + 1 - stage.first
        if not stage.ramp or steps_done >= stage.ramp:
            return stage.shares
        return np.asarray(stage.before + (stage.shares - stage.before) * (steps_done / stage.ramp))

    def described(self) -> dict[str, Any]:
        """For a fingerprint."""
        layout = self._layout
        points = {} if self.warp is None else {"points": [described(each.point) for each in self.warp.boundaries]}
        return {
            **points,
            "sources": layout.names,
            "sizes": layout.sizes.tolist(),
            "layout": layout.fingerprint,
            "unit": self.config.unit,
            "stages": list(zip(self._firsts, self._ramps, strict=True)),
            "weights": digest(*(stage.shares.astype("<f8") for stage in self.stages)),
            "caps": {name: cap for name, cap in layout.by_name(self.caps).items() if cap < NO_CAP},
        }
