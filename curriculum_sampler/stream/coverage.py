"""Warns of a run that spends its steps on repeats, and never sees some of its data."""

from collections import deque

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.plans.clock import END, Reading
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.ending import Ending
from curriculum_sampler.stream.forecast import rough_steps, scaled_ending
from curriculum_sampler.stream.run import Run
from curriculum_sampler.stream.scaled import scale_for, scaled_down
from curriculum_sampler.stream.tally import tally_of
from curriculum_sampler.support.limits import MAX_STEPS

# A smaller share of the data is not worth a warning.
_UNSEEN_SHARE = 0.01
# The size of the copy that a sampler tries before its first batch.
_COPY_STEPS = 100
_COPY_DRAWS = 2**15
_MOST_PASSES = 20  # a run of more has time to see its data


def unseen_warning(curriculum: Curriculum, steps: int, draws: float, seen: float, admitted: float) -> str | None:
    """A run that is merely shorter than its data is meant to be. So are the repeats that weights ask for."""
    if curriculum.data.weights is not None:
        return None
    size = curriculum.data.num_samples
    if curriculum.pool.runs_ahead:  # and would have reached them all
        admitted = curriculum.epoch_size
    lost_to_repeats = min(admitted, draws) - seen
    if lost_to_repeats <= _UNSEEN_SHARE * size:
        return None
    return (
        f"{1 - seen / size:.1%} of the data is never seen: about {round(draws - seen):,} of the {round(draws):,} draws "
        f"of its {steps:,} steps are repeats. {_remedy_for_repeats(curriculum)}"
    )


def _remedy_for_repeats(curriculum: Curriculum) -> str:
    is_in_tokens = curriculum.settings.sampling.total_tokens is not None
    length_key = "total_tokens" if is_in_tokens else curriculum.messenger.wording.epochs_keyword
    train_longer = f"train longer ({length_key})"
    is_foreseeable = all(metric.is_foreseeable for metric in curriculum.plan.metrics.values())
    if curriculum.order_kind.gives_unseen_first or not is_foreseeable:
        return f"Admit more samples sooner, or {train_longer}."
    return (
        'Set "order" to "once", which repeats no sample while an admitted one is unseen, '
        f"or {train_longer} or shorten the ramp."
    )


def short_run_warning(run: Run) -> str | None:
    """Word the warning for a keyed run that has not begun."""
    position = run.cursor.position
    curriculum = run.curriculum
    pool = curriculum.pool
    is_keyed = not curriculum.order_kind.may_run_ahead and not curriculum.order_kind.is_deepspeeds
    is_alone_and_unweighted = curriculum.data.layout is None and curriculum.data.weights is None
    if not is_keyed or not is_alone_and_unweighted or not pool.filters or not pool.is_foreseeable:
        return None
    ending = _ending_of(run)
    steps = rough_steps(position, ending)
    if steps >= MAX_STEPS or _ends_with_a_whole_pass(run, steps):
        return None
    scale = scale_for(position, steps, _COPY_STEPS, _COPY_DRAWS)
    try:
        start = scaled_down(position, scale, holds_functions=True)
        (end,) = deque(tally_of(curriculum, start, scaled_ending(ending, scale)), maxlen=1)
    except ConfigError:  # an empty pool is the error of its own step
        return None
    admitted = end.after.order.ever_admitted * curriculum.data.num_samples / start.curriculum.data.num_samples
    steps = ending.total_steps or end.tally.step
    warning = unseen_warning(curriculum, steps, end.tally.samples, min(admitted, end.tally.seen), admitted)
    return f"This run is too short to see what it admits. By estimate, {warning}" if warning else None


def _ending_of(run: Run) -> Ending:
    length = run.length
    total_tokens = run.cursor.ending.total_tokens
    if total_tokens is not None:
        return Ending(total_tokens=total_tokens)
    if length.epochs is not None and not run.has_even_epochs:
        return Ending(total_samples=int(length.epochs * run.curriculum.epoch_size))
    return Ending(total_steps=run.given_steps(run.cursor.position) or MAX_STEPS)


def _ends_with_a_whole_pass(run: Run, steps: int) -> bool:
    """Tell whether the last pool stays for a whole pass. Under thresholds that only rise, it is then seen whole."""
    curriculum = run.curriculum
    steps_per_pass = run.cursor.position.batcher.steps_per_epoch
    if steps > _MOST_PASSES * steps_per_pass:
        return True
    if curriculum.plan.can_exclude or steps <= steps_per_pass:
        return False
    at_start_of_pass = curriculum.plan.fixed_difficulties(Reading.of_step(steps - steps_per_pass))
    return curriculum.pool.cuts(at_start_of_pass) == curriculum.pool.cuts(curriculum.plan.fixed_difficulties(END))
