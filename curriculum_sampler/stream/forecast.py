"""Works out where a run ends if tokens end it or its steps differ: by counting, drawing, or a scaled-down copy."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from curriculum_sampler.order.sieve import has_passes_of_unknown_size
from curriculum_sampler.plans.clock import Unit
from curriculum_sampler.pool.rules import Scale
from curriculum_sampler.stream.ending import Ending, epochs_begun
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.scaled import scale_for, scaled_down, spread
from curriculum_sampler.stream.walk import blank, has_known_tokens, unforeseeable_thresholds, walk
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.limits import MAX_STEPS
from curriculum_sampler.support.numbers import divided_up

MOST_DRAWN_STEPS = 200_000
MOST_DRAWN_SAMPLES = 30_000_000
MOST_PACKED_SAMPLES = 5_000_000

# The size of a copy. One under feedback is made again and again, and is a rough guess at any size.
COPY_STEPS = 2000
COPY_DRAWS = 2**19
_SMALLER_UNDER_FEEDBACK = 10
_LONGER_THAN_EXPECTED = 4
_MEASURED_LENGTHS = 4096
_ERROR_OF_AN_ESTIMATE = Fraction(1, 10)


class Forecast(NamedTuple):
    last_step: int
    epochs: int  # those that the run begins
    batches: int  # this rank's, that are still to come
    is_exact: bool


def is_foreseeable(position: Position) -> bool:
    """Tell whether the config says what will be drawn, and neither feedback nor a function of the user's."""
    has_set_weights = position.feedback is not None and position.feedback.shares is not None
    learns = position.curriculum.order_kind.learns_from_results
    return not unforeseeable_thresholds(position) and not has_set_weights and not learns


def is_countable(position: Position, needs_tokens: bool) -> bool:
    """Tell whether arithmetic gives the size of every step."""
    curriculum = position.curriculum
    blend = curriculum.plan.blend
    may_run_dry = blend is not None and blend.has_caps and (blend.can_run_dry or not is_foreseeable(position))
    if curriculum.settings.budget is not None or may_run_dry or has_passes_of_unknown_size(position.order):
        return False
    truncation = curriculum.rules.truncation
    has_known_cut = truncation is None or truncation.metric not in unforeseeable_thresholds(position)
    return not needs_tokens or (has_known_tokens(curriculum) and has_known_cut)


class Forecaster:
    """Makes forecasts. It keeps the last copy's tally, since an estimate is brought up to date many times."""

    def __init__(self) -> None:
        self._question: object = None
        self._tally: _Tally | None = None

    def forecast(self, position: Position, ending: Ending) -> Forecast:
        if ending.is_over(position):
            return Forecast(position.step, epochs_begun(position), 0, is_exact=True)
        goes_by_tokens = any(position.curriculum.settings.sampling.uses_of_tokens())
        with position.curriculum.messenger.looking_ahead():
            if is_countable(position, goes_by_tokens):
                return _summed_up(position, _counted(position, ending._replace(may_run_dry=False)))
            most_steps = _most_steps_to_draw(position)
            steps = rough_steps(position, ending)
            if steps > most_steps and ending.may_run_dry:  # it may end far sooner
                steps = self._estimate(position, ending).last_step - position.step
            if steps <= most_steps:
                give_up = Ending(total_steps=position.step + 2 * most_steps)
                drawn = _summed_up(position, walk(position, ending, give_up))
                if drawn.last_step != give_up.total_steps:
                    return drawn
            return self._estimate(position, ending)

    def _estimate(self, position: Position, ending: Ending) -> Forecast:
        """The run is taken to go on as its copy does, from where that had consumed as much."""
        goal = _in_amounts(position, ending)
        shares = (
            None if position.feedback is None or position.feedback.shares is None else position.feedback.shares.tolist()
        )
        question = (position.curriculum, position.shape, goal, unforeseeable_thresholds(position), shares)
        if self._tally is None or question != self._question:
            self._tally = _tally_of_copy(position, goal)
            self._question = question
        tally = self._tally
        progress = position.progress
        unit: Unit = "tokens" if goal.total_tokens else "samples" if goal.total_samples else "step"
        now = tally.at(unit, {"step": progress.step, "samples": progress.samples, "tokens": progress.tokens}[unit])
        end = tally.at(unit, goal.total_tokens or goal.total_samples or goal.total_steps or 0)
        steps = max(0 if position.batches_left else 1, math.ceil(end.step - now.step))
        epochs = progress.epoch + max(
            1, math.ceil((progress.epoch_samples + end.samples - now.samples) / position.curriculum.epoch_size)
        )
        if position.curriculum.settings.budget is not None:
            by_room = (progress.epoch_room / position.batcher.room_at(None) + steps) / position.batcher.steps_per_epoch
            is_by_room = (
                not position.order.epoch_is_a_pass or not position.curriculum.settings.sampling.has_uneven_epochs
            )
            epochs = progress.epoch + math.ceil(by_room) if is_by_room else epochs
        batches = position.own_batches_left + round(
            steps * position.shape.accumulation * tally.accumulation(now.step, end.step)
        )
        return Forecast(progress.step + steps, epochs, batches, is_exact=False)


def _counted(position: Position, ending: Ending) -> Iterator[Position]:
    """Walk without ids, once the exclusions that are yet to count have done so."""
    while position.order.epoch_is_a_pass and len(position.pending_exclusions) and not ending.is_over(position):
        position = position.after_step()
        yield position
    if not ending.is_over(position):
        yield from walk(blank(position), ending, is_blank=True)


def _summed_up(start: Position, positions: Iterator[Position]) -> Forecast:
    last = start
    batches = start.own_batches_left
    for position in positions:
        batches += (position.step - last.step) * position.batcher.shape_at(position.current.size).accumulation
        last = position
    return Forecast(last.step, epochs_begun(last), batches, is_exact=True)


def _most_steps_to_draw(position: Position) -> int:
    """0 where the config does not say what will be drawn."""
    if not is_foreseeable(position):
        return 0
    most_samples = MOST_DRAWN_SAMPLES if position.curriculum.settings.budget is None else MOST_PACKED_SAMPLES
    return min(MOST_DRAWN_STEPS, most_samples // position.batcher.samples_per_step)


def rough_steps(position: Position, ending: Ending) -> int:
    """Count the steps to come as if all were full, and of samples like the dataset's."""
    lengths = position.curriculum.data.lengths
    samples = float(position.batcher.samples_per_step)
    mean_length = 1 if lengths is None else lengths.values[spread(len(lengths.values), _MEASURED_LENGTHS)].mean()
    steps = ending.steps_of_size(position, samples, samples * mean_length)
    if ending.is_in_epochs:
        steps = min(steps, ending.steps_left(position))
    return max(1, steps)


def _in_amounts(position: Position, ending: Ending) -> Ending:
    """A copy has epochs of its own, so the run's become samples, or the tokens that they have room for."""
    if not ending.is_in_epochs or ending.total_samples is not None:
        return ending._replace(num_epochs=MAX_STEPS)
    curriculum = position.curriculum
    progress = position.progress
    lengths = curriculum.data.lengths
    if curriculum.settings.budget is not None and lengths is not None and not position.order.epoch_is_a_pass:
        room = ending.num_epochs * position.batcher.steps_per_epoch * position.batcher.room_at(None)
        return Ending(may_run_dry=ending.may_run_dry, total_tokens=room)
    earlier = progress.samples - progress.epoch_samples
    steps_to_skip = sum(steps for at_step, steps in curriculum.plan.skips.items() if at_step > progress.step)
    samples = earlier + (ending.num_epochs - progress.epoch) * curriculum.epoch_size
    samples = max(1, samples - int(steps_to_skip * position.batcher.samples_per_step))
    return Ending(may_run_dry=ending.may_run_dry, total_samples=samples)


class _Counters(NamedTuple):
    step: float
    samples: float


class _Tally(NamedTuple):
    """A copy's counters after each of its steps, from 0, in the run's own amounts."""

    step: Array
    samples: Array
    tokens: Array
    accumulations: Array  # as a part of the full one

    def at(self, unit: Unit, amount: int) -> _Counters:
        counter = getattr(self, unit)
        return _Counters(float(np.interp(amount, counter, self.step)), float(np.interp(amount, counter, self.samples)))

    def accumulation(self, first_step: float, last_step: float) -> float:
        first, last = self.step.searchsorted([first_step, last_step]).clip(1, len(self.step) - 1)
        return float(self.accumulations[first : last + 1].mean())


def scaled_ending(ending: Ending, scale: Scale) -> Ending:
    def scaled(total: int | None, factor: int) -> int | None:
        return None if total is None else divided_up(total, factor)

    return ending._replace(
        total_steps=scaled(ending.total_steps, scale.steps),
        total_samples=scaled(ending.total_samples, scale.amounts),
        total_tokens=scaled(ending.total_tokens, scale.amounts),
    )


def _tally_of_copy(position: Position, goal: Ending) -> _Tally:
    smaller = 1 if is_foreseeable(position) else _SMALLER_UNDER_FEEDBACK
    steps = position.step + rough_steps(position, goal)
    while True:
        scale = scale_for(position, steps, COPY_STEPS // smaller, COPY_DRAWS // smaller)
        start = scaled_down(position, scale, holds_functions=True)
        expected = divided_up(steps, scale.steps)
        give_up = Ending(total_steps=_LONGER_THAN_EXPECTED * expected)
        rows = [(0, 0, 0, 1.0)]
        for each in walk(start, scaled_ending(goal, scale), give_up):
            rows.append((*each.progress[:3], each.current.batch_count / start.shape.batches_per_step))
        own_steps, samples, tokens, accumulations = np.array(rows, float).T
        if own_steps[-1] == give_up.total_steps and steps < MAX_STEPS:
            steps *= 2 * _LONGER_THAN_EXPECTED
        elif own_steps[-1] * _LONGER_THAN_EXPECTED < expected and scale.steps > 1:  # its samples ran out
            steps = max(1, int(own_steps[-1] + 1)) * scale.steps
        else:
            return _Tally(own_steps * scale.steps, samples * scale.amounts, tokens * scale.amounts, accumulations)


def most_epochs(position: Position, ending: Ending, forecast: Forecast) -> int:
    """Err on the high side, since a loop over too few epochs would end the run early. Further ones are empty."""
    if forecast.is_exact:
        return forecast.epochs
    with_margin = forecast.epochs + math.ceil(forecast.epochs * _ERROR_OF_AN_ESTIMATE)
    curriculum = position.curriculum
    lengths = curriculum.data.lengths
    if ending.total_tokens is None or lengths is None or is_foreseeable(position):
        return with_margin
    # Feedback may leave nothing but the shortest samples.
    shortest = max(1, lengths.shortest) if curriculum.rules.truncation is None else 1
    dropped = position.batcher.samples_per_step if curriculum.settings.whole.dataloader_drop_last else 0
    fewest_tokens_in_epoch = shortest * max(1, curriculum.epoch_size - dropped)
    later_epochs = math.ceil((ending.total_tokens - position.progress.tokens) / fewest_tokens_in_epoch)
    return max(with_margin, position.progress.epoch + 1 + later_epochs)
