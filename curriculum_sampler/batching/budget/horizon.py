"""Decides how far ahead a budget draws, in steps.

More samples pack better, and hold up what a rise admits for longer.
"""

from typing import NamedTuple

from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.plans.plan import Plan, Targets
from curriculum_sampler.support.limits import MAX_STEPS

# A rise must show within this many steps, or within one part in this many of the run so far.
LEAST_LAG = 20
RUN_OVER_LAG = 20
_USABLE_PART_OF_A_LAG = 0.8  # the rest is for the padding, and for the new samples to come up
_LATE_PART_OF_A_LAG = 0.7  # from which new samples pass a list that would last too long
_LAST_PART_OF_A_LAG = 0.9  # by which a list must end

FEWEST_STEPS = 2
# Packed batches gain nothing from more than the larger of these.
_PACKED_STEPS = 4
_PACKED_SAMPLES = 512
_PARTS_OF_AN_EPOCH = 4


class Horizon(NamedTuple):
    wanted: float
    least: float  # for this many, a pass runs ahead of its schedules
    most: float  # a list that lasts longer would make a rise show too late
    follows_a_move: bool  # of the thresholds
    step: int

    def for_a_part(self, part: float) -> "Horizon":
        """Give it in the own steps of a source that gets only this part of them."""
        if part == 1:
            return self
        wanted, least, most = (max(FEWEST_STEPS, steps * part) for steps in (self.wanted, self.least, self.most))
        return self._replace(wanted=wanted, least=min(least, self.least), most=most)


def lag_at(step: int) -> float:
    return max(LEAST_LAG, step / RUN_OVER_LAG)


def steps_within_lag(step: int) -> float:
    return lag_at(step) * _USABLE_PART_OF_A_LAG


def steps_left_for_a_move(step: int, moved_at: int) -> float:
    """Give how long a list from before that move may still last. A longer cut or a smaller share may have stretched it.

    New samples that pass a list cost padding, so this sets a limit only near the end of the lag.
    """
    lag = lag_at(step)
    waited = step - moved_at
    is_near_the_end = moved_at and _LATE_PART_OF_A_LAG * lag <= waited <= lag
    return _LAST_PART_OF_A_LAG * lag - waited if is_near_the_end else MAX_STEPS


def useful_steps(budget: Budget, samples_per_step: float, pool_size: int) -> float:
    """Give the horizon of a plan that stands still. More than the pool would only be copies."""
    steps = min(budget.lookahead, pool_size) / samples_per_step
    if not budget.packer.is_padded:
        steps = min(steps, max(_PACKED_STEPS, _PACKED_SAMPLES / samples_per_step))
    return max(FEWEST_STEPS, steps)


def least_steps(budget: Budget, step: int, steps_per_epoch: float) -> float:
    """A short epoch is drawn in several parts, so that its curriculum shows."""
    if budget.curriculum.order_kind.is_sorted:
        return FEWEST_STEPS
    return max(1, min(steps_within_lag(step), steps_per_epoch / _PARTS_OF_AN_EPOCH))


def steps_before_a_late_rise(plan: Plan, targets: Targets, step: int, moved_at: int, steps_per_reading: int) -> float:
    """`step` counts the steps that are drawn. In a scaled-down run, each stands for several of the reading's."""
    rising = {name: metric for name, metric in plan.metrics.items() if metric.can_admit_more}
    if not rising:
        return MAX_STEPS
    is_recent = 0 < moved_at > step - LEAST_LAG
    for name in plan.adaptive.keys() & rising.keys():
        if is_recent or targets.difficulties[name] != rising[name].hardest:
            return steps_within_lag(0)
    steps = steps_within_lag(step)
    if moved_at and step - moved_at < steps / _USABLE_PART_OF_A_LAG:
        return steps
    return steps + (steps_until_a_move(plan, targets, steps_per_reading) - 1) * _USABLE_PART_OF_A_LAG


def steps_until_a_move(plan: Plan, targets: Targets, steps_per_reading: int) -> int:
    """Count the steps until a threshold that can admit more moves. The step at hand counts."""
    rising = [name for name, metric in plan.metrics.items() if metric.can_admit_more]
    if plan.adaptive.keys() & rising:
        return 1
    return max(1, plan.steps_with_same_thresholds(targets.reading, rising, MAX_STEPS) // steps_per_reading)
