"""Taking feedback in: its checks, the mean over ranks, and the step that it belongs to."""

import math
import numbers
import statistics
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from curriculum_sampler.data.layout import listing
from curriculum_sampler.errors import ConfigError, show, whole_number
from curriculum_sampler.plans.blend import shares_of
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.support.collective import gather_or_fail
from curriculum_sampler.support.limits import MAX_STEPS
from curriculum_sampler.support.ranks import process_group

# Larger values count as this, so that no sum overflows.
LARGEST = 1e100

Values = dict[str, float]
Given = TypeVar("Given")


def report(cursor: Cursor, values: object, step: object, group: Any) -> None:
    curriculum = cursor.curriculum
    feedback = cursor.position.feedback
    if not curriculum.plan.metrics:  # so that one script also runs the baseline
        return
    at, by_rank = gathered("report", group, lambda: (_metric_values(curriculum, values), checked_step(cursor, step, 1)))
    means = {}
    for name in sorted({name for each in by_rank for name in each}):
        given = [each[name] for each in by_rank if name in each]
        finite = list(filter(math.isfinite, given))
        if len(finite) < len(given):
            warn_of_not_finite(curriculum, f"A report for {name!r}", "value")
        if finite:
            means[name] = finite[0] if len(finite) == 1 else statistics.mean(finite)
    if feedback is not None and means:
        feedback.log.add_report(at, means)


def set_weights(cursor: Cursor, weights: object, step: object, group: Any) -> None:
    curriculum = cursor.curriculum
    feedback = cursor.position.feedback
    if curriculum.data.layout is None or feedback is None:
        raise ConfigError(
            f"set_weights got {show(weights)}, but this sampler has no sources.",
            f"For a mixture, pass {curriculum.messenger.wording.sources_keyword}=.",
        )
    if cursor.reader is not None:
        cursor.reader.check(cursor)
    at, by_rank = gathered(
        "set_weights", group, lambda: (_source_weights(cursor, weights), checked_step(cursor, step, 0))
    )
    # One weight can't be left out alone: that would pause its source.
    finite = [each for each in by_rank if all(map(math.isfinite, each.values()))]
    if len(finite) < len(by_rank):
        warn_of_not_finite(curriculum, "A weight for set_weights", "set of weights")
    if finite:
        sums = {name: math.fsum(each.get(name, 0) for each in finite) for name in curriculum.data.layout.names}
        feedback.log.set_shares(
            at, curriculum.data.layout.by_name(shares_of(sums, curriculum.data.layout, "set_weights"))
        )


def warn_of_not_finite(curriculum: Curriculum, what: str, left_out: str) -> None:
    curriculum.messenger.warn_once_in_run(f"{what} is not finite. Every such {left_out} is left out.")


def gathered(call: str, group: Any, checked: Callable[[], tuple[Given, int]]) -> tuple[int, list[Given]]:
    """The step, and each rank's values."""
    if process_group() is None:
        values, step = checked()
        return step, [values]
    by_rank = gather_or_fail(checked, group, ConfigError, f"failed in {call}")
    steps = sorted({step for _, step in by_rank.values()})
    if len(steps) > 1:
        raise ConfigError(
            f"The ranks call {call} for different steps: {show(steps)}.", "Call it on every rank, at the same batch."
        )
    return steps[0], [values for values, _ in by_rank.values()]


def checked_step(cursor: Cursor, given: object, first: int) -> int:
    position = cursor.position
    if given is not None:
        step = whole_number("step", given, first, MAX_STEPS)
    else:
        step = position.step if cursor.reader is None else cursor.reader.delivered_step(cursor)
    if step < first:
        raise ConfigError("A report came before the first batch, so it has no step.", "Report after a batch.")
    if step > position.step:
        raise ConfigError(
            f"Feedback came for step {step:,}, which is in the future: the run is at step {position.step:,}.",
            "Give the step of a batch that was delivered, counted from 1, or leave it out.",
        )
    if position.feedback is None:
        return step
    delay = position.feedback.log.delay
    if step <= position.step - delay:
        raise ConfigError(
            f"Feedback on step {step:,} comes too late: with feedback_delay {delay} it counts from step "
            f"{step + delay:,}, and step {position.step:,} has begun.",
            f"Give it sooner, or raise feedback_delay to {position.step - step + 1:,} or more.",
        )
    if step <= position.feedback.counted:
        raise ConfigError(
            f"Feedback on step {step:,} comes too late: that step has counted, under an earlier feedback_delay.",
            "Leave it out.",
        )
    return step


def _metric_values(curriculum: Curriculum, values: object) -> Values:
    known = (
        f"The adaptive metrics are {listing(curriculum.plan.adaptive)}."
        if curriculum.plan.adaptive
        else "None is adaptive."
    )
    if not isinstance(values, Mapping):
        raise ConfigError(f"report got {show(values)}.", f"Give a dict with a number per metric. {known}")
    for name in values:
        if name not in curriculum.plan.metrics:
            raise ConfigError(
                f"report names {show(name)}, which is no metric. The metrics are {listing(curriculum.plan.metrics)}.",
                known,
            )
        if name not in curriculum.plan.adaptive:
            raise ConfigError(
                f'report names {name!r}, whose schedule_type is "{curriculum.plan.metrics[name].schedule_type}".',
                'Set it to "adaptive", or leave that metric out.',
            )
    return {name: _number(value, f"The report for {name!r}") for name, value in values.items()}


def _source_weights(cursor: Cursor, weights: object) -> Values:
    layout = cursor.curriculum.data.layout
    checked = {}
    if not isinstance(weights, Mapping) or layout is None:
        raise ConfigError(f"set_weights got {show(weights)}.", "Give a dict with a weight per source.")
    for given, value in weights.items():
        name = layout.names[layout.number_of(given, "set_weights")]
        weight = _number(value, f"The weight of source {name!r}")
        checked[name] = weight
        if -math.inf < weight < 0:
            raise ConfigError(f"set_weights gives source {name!r} a weight of {weight}.", "Give 0 or more.")
    if not any(checked.values()):
        raise ConfigError(f"set_weights got {show(weights)}, so all weights are 0.", "Give some source more.")
    return checked


def _number(value: Any, what: str) -> float:
    """Read a number, also from a tensor or an array of one element."""
    number = value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1 else value
    if not isinstance(number, numbers.Real):
        raise ConfigError(f"{what} is {show(value)}.", "Give one number, such as the batch's mean.")
    if number != number or number in (math.inf, -math.inf):
        return float(number)
    return float(min(max(number, -LARGEST), LARGEST))  # type: ignore[arg-type]
