"""A whole run, drawn or tried on a copy, with its figures at any step."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.order.mixture import as_mixture
from curriculum_sampler.plans.clock import Point, Reading
from curriculum_sampler.plans.schedules import count_reached, first_step_where
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.rules import Scale
from curriculum_sampler.report.plan.visits import visits_by_weight
from curriculum_sampler.stream.ending import Ending
from curriculum_sampler.stream.forecast import COPY_DRAWS, COPY_STEPS, is_countable, scaled_ending
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.run import Run
from curriculum_sampler.stream.scaled import scale_for, scaled_down, without_least_weights
from curriculum_sampler.stream.tally import BySource, Moment, Tally, tally_of
from curriculum_sampler.stream.walk import blank, walk
from curriculum_sampler.support.files import Array

_SLICES = 128
_FIGURES = ("samples", "tokens", "padded_tokens", "batches", "seen", "easiest_visits")


class Consumed(NamedTuple):
    """Holds the counts at the end of a step. From one of these to the next, all steps are taken to be alike."""

    step: int
    samples: int
    tokens: int


class Slice(NamedTuple):
    """Some steps of a mixture, all in one of its stages."""

    first: int
    stages_begun: int
    by_source: BySource  # by its end
    has_run_out: Array  # flags for the sources that have a weight, and no samples left


@dataclass(frozen=True)
class Survey:
    curriculum: Curriculum
    steps: int
    tallies: list[Tally]
    consumed: list[Consumed]
    is_consumption_exact: bool
    slices: list[Slice]
    admitted: float  # at any time
    visits_by_weight: list[dict[str, Any]] | None

    @classmethod
    def of(cls, run: Run, steps: int, exact: bool) -> "Survey":
        curriculum = run.curriculum
        position = run.cursor.position
        scale = Scale() if exact else scale_for(position, steps, COPY_STEPS, 2 * COPY_DRAWS)
        start = position if exact else scaled_down(position, scale, holds_functions=False)
        ending = Ending(total_steps=steps, may_run_dry=run.cursor.ending.may_run_dry)
        tallies = [Tally(0, 0, 0, 0, 0, 0, 0)]
        slices: list[Slice] = []
        with curriculum.messenger.looking_ahead():
            for moment in tally_of(curriculum, start, scaled_ending(ending, scale)):
                if curriculum.plan.blend is not None:
                    _add_to(slices, moment, tallies[-1].step + 1, steps)
                tallies.append(moment.tally)
        steps = min(steps, tallies[-1].step)
        is_counted = not exact and is_countable(position, needs_tokens=True)
        consumed = [Consumed(each.step, round(each.samples), round(each.tokens)) for each in tallies]
        if is_counted:
            consumed[1:] = _counted(position, steps)
        admitted = moment.after.order.ever_admitted * curriculum.data.num_samples / start.curriculum.data.num_samples
        return cls(
            curriculum, steps, tallies, consumed, exact or is_counted, slices, admitted, _by_weight(curriculum, moment)
        )

    @cached_property
    def _columns(self) -> dict[str, Array]:
        return {key: np.array([getattr(each, key) for each in self.tallies], float) for key in ("step", *_FIGURES)}

    def after(self, step: int) -> Tally:
        columns = self._columns
        figures = {key: float(np.interp(step, columns["step"], columns[key])) for key in _FIGURES}
        return Tally(step, **figures)  # type: ignore[arg-type]

    def tally_with(self, step: int) -> Tally:
        """Give that of the drawn step which stands for this one."""
        return self.tallies[bisect_left(self.tallies, step, key=lambda each: each.step)]

    def stretch_with(self, step: int) -> tuple[Consumed, Consumed]:
        following = bisect_left(self.consumed, step, 1, len(self.consumed) - 1, key=lambda each: each.step)
        return self.consumed[following - 1], self.consumed[following]

    def consumed_by(self, step: int) -> Consumed:
        start, end = self.stretch_with(step)
        done = max(0, step - start.step)
        length = end.step - start.step
        samples = start.samples + (end.samples - start.samples) * done // length
        return Consumed(step, samples, start.tokens + (end.tokens - start.tokens) * done // length)

    def reading(self, step: int) -> Reading:
        now = self.consumed_by(step - 1)
        before = self.consumed_by(step - 2)
        return Reading(step, step, now.samples, now.tokens, now.samples - before.samples, now.tokens - before.tokens)

    def step_of(self, point: Point) -> int:
        """Past the run's end, it is taken to go on as it ends."""
        return first_step_where(lambda step: self.reading(step).has_reached(point), 1, 2**64)


def _by_weight(real: Curriculum, last: Moment) -> list[dict[str, Any]] | None:
    own = last.after.curriculum
    if own.data.weights is None:
        return None
    size = real.data.num_samples
    to_real_visits = own.rules.scale.amounts * own.data.num_samples / size
    weights = own.data.weights.values if own is real else without_least_weights(own.data.weights.values)
    return visits_by_weight(weights, last.visits * to_real_visits, size)


def _counted(position: Position, steps: int) -> list[Consumed]:
    counted = walk(blank(position), Ending(total_steps=steps), is_blank=True)
    return [Consumed(each.step, each.progress.samples, each.progress.tokens) for each in counted]


def _add_to(slices: list[Slice], moment: Moment, first: int, steps: int) -> None:
    mixture = as_mixture(moment.after.order)
    targets, _ = moment.before.next_targets()
    if mixture is None or targets.shares is None:
        return
    stages_begun = count_reached(mixture.curriculum.blend.starts, targets.reading.has_reached)
    new = Slice(first, stages_begun, moment.by_source, (targets.shares > 0) & (mixture.shares == 0))
    if slices:
        last = slices[-1]
        is_alike = last.stages_begun == stages_begun and (last.has_run_out == new.has_run_out).all()
        if is_alike and first - last.first < steps / _SLICES:
            new = new._replace(first=slices.pop().first)
    slices.append(new)
