"""Where a run will end if tokens end it, or if its steps differ in size.

With samples of one length that is arithmetic. Otherwise the steps to come are drawn, if that is quick enough.
"""

import math
from fractions import Fraction
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from curriculum_sampler.batching.batcher import Batcher
from curriculum_sampler.plans.plan import LAST_STEP, Difficulties
from curriculum_sampler.plans.timetable import Amount, Reading, SizeChange, Span, Timetable, size_at
from curriculum_sampler.plans.truncation import limited
from curriculum_sampler.plans.warp import Readings
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.mean_lengths import MeanLengths
from curriculum_sampler.stream.ending import Ending
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.limits import MAX_STEPS

MOST_DRAWN_STEPS = 200_000
MOST_DRAWN_SAMPLES = 30_000_000
MOST_PACKED_SAMPLES = 5_000_000
_MEASURED_SAMPLES = 4096
_STEPS_OVER_SPAN = 200
_ERROR_OF_AN_ESTIMATE = Fraction(1, 10)


class Outlook(NamedTuple):
    last_step: int
    epochs: int  # those that the run begins
    is_exact: bool


def timetable_of(
    curriculum: Curriculum, batcher: Batcher, changes: list[SizeChange], start: Reading, difficulties: Difficulties
) -> Timetable:
    """For samples that are cut as under these thresholds."""
    mean_length = _mean_length(curriculum, difficulties)
    return Timetable.ahead_of(start, changes, lambda size: batcher.rate(size, mean_length), _is_steady(curriculum))


def _mean_length(curriculum: Curriculum, difficulties: Difficulties) -> Fraction:
    lengths = curriculum.data.lengths
    if lengths is None:
        return Fraction(1)
    size = len(lengths.values)
    count = min(size, _MEASURED_SAMPLES)
    evenly_spread = np.arange(count) * size // count
    measured = limited(lengths.values[evenly_spread], curriculum.length_limit(difficulties))
    return Fraction(max(1, int(measured.sum(dtype=np.int64))), count)


def _is_steady(curriculum: Curriculum) -> bool:
    """Whether all steps of one batch size consume the same."""
    return curriculum.settings.has_full_steps and _has_even_tokens(curriculum)


def _has_even_tokens(curriculum: Curriculum) -> bool:
    """Whether all samples count for as many tokens, or nothing goes by tokens."""
    if not any(curriculum.settings.sampling.uses_of_tokens()):
        return True
    lengths = curriculum.data.lengths
    return lengths is not None and lengths.are_all_equal and curriculum.rules.truncation is None


def expected_course(position: Position, ending: Ending) -> Timetable:
    """From between two steps. While the plan moves the mean length, it goes by short spans, each with its own."""
    curriculum = position.curriculum
    plan = curriculum.plan
    batcher = position.batcher
    reading = position.readings.now
    lengths = curriculum.data.lengths
    if lengths is None or not _has_moving_lengths(curriculum):
        return timetable_of(curriculum, batcher, plan.size_changes, reading, plan.fixed_difficulties(LAST_STEP))

    mean_lengths = MeanLengths(curriculum, lengths.values)
    spans = []
    while True:
        planned = _planned_at(position, reading)
        mean_length = Fraction(mean_lengths.of_step(planned.difficulties, planned.shares)).limit_denominator()
        if planned.stands_still or reading.step > (ending.total_steps or MAX_STEPS):
            break
        spans.append(Span(reading, batcher.rate(size_at(plan.size_changes, reading), mean_length)))
        reading = spans[-1].reading_at(reading.step + max(1, reading.step // _STEPS_OVER_SPAN))
    rest = Timetable.ahead_of(reading, plan.size_changes, lambda size: batcher.rate(size, mean_length), is_exact=False)
    return rest._replace(spans=(*spans, *rest.spans))


def _has_moving_lengths(curriculum: Curriculum) -> bool:
    """Whether the tokens of a step count, and may depend on its thresholds or its mix."""
    if curriculum.settings.budget is not None or _has_even_tokens(curriculum):
        return False
    return bool(curriculum.plan.metrics) or curriculum.plan.blend is not None


class _Planned(NamedTuple):
    difficulties: Difficulties
    shares: Array | None
    stands_still: bool  # from here on


def _planned_at(position: Position, reading: Reading) -> _Planned:
    """What feedback has made of the run is taken to stay."""
    plan = position.curriculum.plan
    readings = Readings(reading, reading)
    difficulties = dict(position.source.difficulties)
    stands_still = True
    for name, metric in plan.metrics.items():
        if metric.is_foreseeable:
            plan_step = plan.warps[name].plan_step(readings) if name in plan.warps else reading.step
            difficulties[name] = plan.schedules[name](plan_step)
            stands_still &= plan_step > plan.last_change(name)

    shares = None if position.pace is None else position.pace.shares
    blend = plan.blend
    if blend is not None and shares is None:
        plan_step = reading.step if blend.warp is None else blend.warp.plan_step(readings)
        shares = blend.shares_at(plan_step)
        stands_still &= all(plan_step >= stage.first + stage.ramp for stage in blend.stages)
    return _Planned(difficulties, shares, stands_still)


def is_foreseeable(position: Position) -> bool:
    """Tell whether the config says what will be drawn, and neither feedback nor a function of the user's."""
    curriculum = position.curriculum
    has_set_weights = position.pace is not None and position.pace.shares is not None
    has_fixed_schedules = all(metric.is_foreseeable for metric in curriculum.plan.metrics.values())
    return has_fixed_schedules and not has_set_weights and not curriculum.order.learns_from_results


def most_epochs(position: Position, ending: Ending, outlook: Outlook) -> int:
    """Err on the high side, since a loop over too few epochs would end the run early. Further ones are empty."""
    if outlook.is_exact:
        return outlook.epochs
    with_margin = outlook.epochs + math.ceil(outlook.epochs * _ERROR_OF_AN_ESTIMATE)
    curriculum = position.curriculum
    lengths = curriculum.data.lengths
    if ending.total_tokens is None or lengths is None or is_foreseeable(position):
        return with_margin

    # Feedback may leave nothing but the shortest samples.
    counts = position.batcher.counts
    shortest = max(1, lengths.shortest) if curriculum.rules.truncation is None else 1
    dropped = counts.samples_per_step if curriculum.settings.whole.dataloader_drop_last else 0
    fewest_tokens_in_epoch = shortest * max(1, curriculum.pool.epoch_size - dropped)
    later_epochs = math.ceil((ending.total_tokens - counts.consumed_tokens) / fewest_tokens_in_epoch)
    return max(with_margin, position.batcher.epoch + 1 + later_epochs)


def most_steps_to_draw(position: Position) -> int:
    """0 where the config does not say what will be drawn."""
    curriculum = position.curriculum
    if not is_foreseeable(position):
        return 0
    most_samples = MOST_DRAWN_SAMPLES if curriculum.settings.budget is None else MOST_PACKED_SAMPLES
    return min(MOST_DRAWN_STEPS, most_samples // position.batcher.counts.samples_per_step)


def foresee(position: Position, ending: Ending) -> Outlook:
    """Draw the steps to come where that is possible and quick, and else estimate."""
    estimated = estimate(position, ending)
    curriculum = position.curriculum
    most_steps = most_steps_to_draw(position)
    if estimated.is_exact or estimated.last_step - position.step > most_steps:
        return estimated

    give_up_at = position.step + 2 * most_steps
    with curriculum.messenger.looking_ahead():
        while not ending.is_over(position):
            if position.step >= give_up_at:
                return estimate(position, ending)
            position = position.after_step()
    return _at_the_end(position)


def _at_the_end(position: Position) -> Outlook:
    is_inside_epoch = position.batcher.counts.batches_done_in_epoch > 0
    return Outlook(position.step, position.batcher.epoch + (1 if is_inside_epoch else 0), is_exact=True)


def estimate(position: Position, ending: Ending) -> Outlook:
    """By arithmetic alone. It does not see samples run out."""
    if position.batcher.in_step:
        position = position.after_step()
    if ending._replace(may_run_dry=False).is_over(position):
        return _at_the_end(position)

    timetable = expected_course(position, ending)
    last_step = ending.total_steps or MAX_STEPS
    if ending.total_tokens is not None:
        last_step = timetable.step_of(Amount(ending.total_tokens, "tokens")) - 1
    if ending.total_samples is not None:
        last_step = timetable.step_of(Amount(ending.total_samples, "samples")) - 1

    epochs = _Epochs(position, ending.num_epochs if ending.is_in_epochs else MAX_STEPS)
    for span, following in zip_longest(timetable.spans, timetable.spans[1:]):
        end_of_span = last_step if following is None else min(last_step, following.first.step - 1)
        epochs.go_to(end_of_span, span.rate.samples)
    blend = position.curriculum.plan.blend
    has_caps = ending.may_run_dry and blend is not None and blend.has_caps
    return Outlook(epochs.step, epochs.begun, timetable.is_exact and not has_caps)


class _Epochs:
    """Counts steps and epochs as a batcher of a fixed size would."""

    def __init__(self, position: Position, most_epochs: int) -> None:
        curriculum = position.curriculum
        self.step = position.step
        self._most_epochs = most_epochs
        self._done = position.batcher.epoch
        self._size = curriculum.pool.epoch_size
        self._drops_last = curriculum.settings.whole.dataloader_drop_last
        self._drawn: int | Fraction = position.batcher.encode()["epoch_samples"]
        if self._drawn and position.source.epoch_is_a_pass and curriculum.settings.budget is None:
            self._left: int | Fraction = position.source.left_in_pass
        else:
            self._left = self._size - self._drawn

    @property
    def begun(self) -> int:
        return self._done + (1 if self._drawn else 0)

    def go_to(self, last_step: int, batch: int | Fraction) -> None:
        """Or to the end of the last epoch, if that comes first."""
        most_dropped = batch - 1 if self._drops_last else 0
        if self.step < last_step and self._drawn and self._left <= most_dropped:
            self._end_epoch()
        while self.step < last_step and self._done < self._most_epochs:
            steps_to_end = _steps_for(self._left - most_dropped, batch)
            if self.step + steps_to_end > last_step:
                self._drawn += (last_step - self.step) * batch
                self._left -= (last_step - self.step) * batch
                self.step = last_step
                return
            self.step += steps_to_end
            self._end_epoch()
            steps_per_epoch = _steps_for(self._size - most_dropped, batch)
            whole_epochs = min((last_step - self.step) // steps_per_epoch, self._most_epochs - self._done)
            self.step += whole_epochs * steps_per_epoch
            self._done += whole_epochs

    def _end_epoch(self) -> None:
        self._done += 1
        self._drawn = 0
        self._left = self._size


def _steps_for(samples: int | Fraction, batch: int | Fraction) -> int:
    return max(1, math.ceil(Fraction(samples) / batch))
