"""How many steps a window may last, so that a rise of the thresholds shows in time.

A rise must show within 5% of the run or 20 steps, whichever is more, and within 20 steps where feedback made it. Only a
config with shares names its run's length. Any other must give the same batches however long it is run, so it goes by
the steps that it has made so far.
"""

from itertools import islice
from typing import NamedTuple

from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.order.source import Thresholds
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.limits import MAX_STEPS
from curriculum_sampler.support.numbers import divided_up

_LEAST_LAG = 20
_RUN_OVER_LAG = 20
_FIRST_STRETCH = _LEAST_LAG * _RUN_OVER_LAG  # the steps until a run's own length counts
_WINDOW_AFTER_LAST_RISE = _LEAST_LAG // 2 - 1  # in steps; two of them are within the lag
# After this many changes that admit nothing new, the next is taken for a rise.
_CHANGES_LOOKED_AT = 64


class _Timing(NamedTuple):
    """What is known of a run's length."""

    budget: Budget
    per_step: int

    def allowed_lag(self, curriculum: Curriculum, step: int) -> int:
        known_steps = curriculum.plan.timeline.run_steps if curriculum.plan.relative_marks else 0
        if self.budget.is_pass:  # whose `len` cannot depend on the run that is made of it
            known_steps = min(known_steps, self.budget.steps_per_epoch(self.per_step))
        return _lag_in_run(max(step, known_steps))


def _lag_in_run(steps: int) -> int:
    return max(_LEAST_LAG, steps // _RUN_OVER_LAG)


def _window_within(lag: int) -> int:
    """The rest of the lag is for the new samples to come up in the next window."""
    return max(_LEAST_LAG - 2, lag * 4 // 5)


def window_steps(budget: Budget, per_step: int, curriculum: Curriculum, thresholds: Thresholds) -> int | None:
    """For a window that begins under these thresholds. None where it may last any number of steps."""
    step = thresholds.step
    rising = {name: metric for name, metric in curriculum.plan.metrics.items() if metric.can_admit_more}
    for name in curriculum.plan.adaptive.keys() & rising.keys():
        if thresholds.values[name] != rising[name].hardest:
            return _window_within(_LEAST_LAG)
        del rising[name]  # from its hardest it can only fall, which dissolves a queue
    steps = _window_within(_Timing(budget, per_step).allowed_lag(curriculum, step))
    if not all(metric.is_foreseeable for metric in rising.values()):
        return steps
    until_rise = steps_until_rise(curriculum, thresholds)
    if until_rise is None:
        return _WINDOW_AFTER_LAST_RISE if _may_hold_outdated_repeats(curriculum, thresholds) else None
    # A long window would make this order run ahead long before it has to.
    return steps if curriculum.order.gives_unseen_first else steps + until_rise


def _may_hold_outdated_repeats(curriculum: Curriculum, thresholds: Thresholds) -> bool:
    """Repeats that wait from just before a rise would be spread over a long window, ahead of unseen samples."""
    if not curriculum.order.gives_unseen_first or not curriculum.plan.can_exclude:
        return False

    def earlier(step: int) -> int:
        return max(1, step - _WINDOW_AFTER_LAST_RISE)

    plan_steps = {name: earlier(step) for name, step in (thresholds.plan_steps or {}).items()}
    just_before = thresholds._replace(step=earlier(thresholds.step), plan_steps=plan_steps)
    return steps_until_rise(curriculum, just_before) is not None


def steps_until_rise(curriculum: Curriculum, thresholds: Thresholds) -> int | None:
    """Of fixed schedules. One that goes by tokens may rise at the next step, as long as it has a rise left."""
    plan_steps = thresholds.plan_steps or {}
    waits = []
    for name, metric in curriculum.plan.metrics.items():
        if not metric.can_admit_more or not metric.is_foreseeable:
            continue
        rise = _next_rise(curriculum, name, plan_steps.get(name, thresholds.step))
        if rise is not None:
            waits.append(1 if name in plan_steps else rise - thresholds.step)
    return min(waits, default=None)


def _next_rise(curriculum: Curriculum, name: str, step: int) -> int | None:
    metric = curriculum.plan.metrics[name]
    schedule = curriculum.plan.schedules[name]
    before = schedule(step)
    changes = islice(schedule.change_steps(step, MAX_STEPS), _CHANGES_LOOKED_AT)
    for looked_at, change in enumerate(changes, 1):
        move = metric.sign * (schedule(change) - before)
        admits_others = move > 0 or (move < 0 and metric.window is not None)
        if admits_others or looked_at == _CHANGES_LOOKED_AT:
            return change
        before = schedule(change)
    return None


def steps_with_short_windows(budget: Budget, per_step: int) -> int:
    """The steps of an epoch. A pass needs more of them while its windows are short, since those pack worse."""
    curriculum = budget.curriculum
    steps = budget.steps_per_epoch(per_step)
    rising = [name for name, metric in curriculum.plan.metrics.items() if metric.can_admit_more]
    if not budget.is_pass or not rising:
        return steps
    plan = curriculum.plan
    longest = _window_within(_lag_in_run(steps if plan.relative_marks else 0))
    if steps <= longest:
        return steps
    usual_samples = max(1, longest * budget.samples // steps * 3 // 4)  # a window is cut before it lasts too long
    if usual_samples >= budget.lookahead:
        return steps
    lost = budget.batches_lost_to(usual_samples)
    if not plan.relative_marks and not plan.has_clock and steps > 2 * _FIRST_STRETCH:
        moving_steps = min(steps, max(plan.last_change(name) for name in rising) + longest)
        lost = min(lost, divided_up(lost * _losing_steps(moving_steps), steps) + 2)
    return min(steps + divided_up(lost, per_step), budget.most_steps(per_step))


def _losing_steps(moving_steps: int) -> int:
    """After n such stretches, windows are n times the shortest, and lose an n-th as much."""
    starts = range(0, moving_steps, _FIRST_STRETCH)
    return sum(min(_FIRST_STRETCH, moving_steps - start) // max(1, start // _FIRST_STRETCH) for start in starts)
