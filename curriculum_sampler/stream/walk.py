"""Walking along the stream. Where samples have one length and the plan stands still, it jumps by arithmetic."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from curriculum_sampler.batching.fixed import FixedBatcher
from curriculum_sampler.batching.step import Step
from curriculum_sampler.order.mixture import as_mixture
from curriculum_sampler.order.protocol import ENDLESS, Order
from curriculum_sampler.order.sieve import Sieve
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.ending import Ending
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.limits import MAX_STEPS

_ANY_SAMPLE = np.zeros(1, np.int64)


def walk(position: Position, *endings: Ending, is_blank: bool = False) -> Iterator[Position]:
    """Give the position after each step or jump, until one of the endings is reached."""
    curriculum = position.curriculum
    may_jump = is_blank or (has_known_tokens(curriculum) and not curriculum.order_kind.learns_from_results)
    while not any(ending.is_over(position) for ending in endings):
        position = position.settled()
        jumped = _jumped(position, endings, is_blank) if may_jump and not position.batches_left else None
        position = jumped or position.after_step()
        yield position


def walked(position: Position, *endings: Ending) -> Position:
    for position in walk(position, *endings):  # noqa: B007, B020
        pass
    return position


def has_known_tokens(curriculum: Curriculum) -> bool:
    """Tell whether a step's targets say how many samples and tokens it has."""
    truncation = curriculum.rules.truncation
    cut_runs_ahead = (
        truncation is not None
        and curriculum.plan.metrics[truncation.metric].filters
        and curriculum.order_kind.may_run_ahead
    )
    is_scaled_down = curriculum.rules.scale.amounts > 1
    return (
        curriculum.settings.budget is None and curriculum.has_one_length and not cut_runs_ahead and not is_scaled_down
    )


def _jumped(position: Position, endings: Sequence[Ending], is_blank: bool) -> Position | None:
    """Pass over full steps that have the same targets, and read no ids. None if the next step is no such one."""
    batcher = cast(FixedBatcher, position.batcher)
    curriculum = position.curriculum
    targets, feedback = position.next_targets()
    rule = batcher.rules[targets.size]
    samples = rule.shape.total
    tokens = samples * int(curriculum.lengths_of(_ANY_SAMPLE, targets.difficulties)[0])
    most = min(ending.steps_of_size(position, samples, tokens) for ending in endings)
    skips_ahead = [at_step for at_step in curriculum.plan.skips if at_step > position.step + 1]
    most = min([most, *(at_step - position.step - 1 for at_step in skips_ahead)])
    if feedback is not None:
        most = feedback.holds_until(position.step + most) - position.step
    if (samples, tokens) != (position.current.samples, position.current.tokens):
        most = most if position.progress.epoch_steps == 0 and is_blank else 1
    targets = targets._replace(reading=targets.reading._replace(last_samples=samples, last_tokens=tokens))
    most = _steps_with_same_targets(position, targets, most, is_blank)
    if most < 1:
        return None

    progress = position.progress
    order = position.order if progress.epoch_steps else position.order.begin_epoch()
    left_in_epoch = batcher.left_in_epoch(position)
    steps = min(most, rule.full_steps_in(left_in_epoch))
    epochs = 0
    has_full_epochs = rule.last_step != "short" and not order.epoch_is_a_pass
    if not progress.epoch_steps and (is_blank or has_full_epochs):
        rule = rule._replace(epoch_size=left_in_epoch)
        last_epoch = min(ending.num_epochs if ending.is_in_epochs else MAX_STEPS for ending in endings)
        epochs = min((most - 1) // rule.steps_per_epoch, last_epoch - progress.epoch)
    if epochs:
        steps = epochs * rule.steps_per_epoch
        drawn = epochs * rule.samples_per_epoch(order.epoch_is_a_pass)
        progress = progress.in_next_epoch(epochs)
    elif steps > 0:
        drawn = steps * samples
        progress = progress._replace(
            epoch_steps=progress.epoch_steps + steps,
            epoch_samples=progress.epoch_samples + drawn,
            epoch_room=progress.epoch_room + drawn,
        )
    else:
        return None
    progress = progress._replace(
        step=progress.step + steps,
        samples=progress.samples + drawn,
        tokens=progress.tokens + drawn * tokens // samples,
        passed=targets.reading.passed,
    )
    order = order.skip(targets, samples, steps)
    step = Step(order.difficulties, targets.size, samples, tokens, batcher.shape_at(targets.size).batches_per_step)
    feedback = feedback and feedback.at(curriculum, progress.step)
    return Position(batcher, progress, order, position.waiting, feedback, step).in_its_epoch()


def _steps_with_same_targets(position: Position, targets: Targets, most: int, is_blank: bool) -> int:
    curriculum = position.curriculum
    plan = curriculum.plan
    truncation = curriculum.rules.truncation
    most = plan.steps_with_same_size(targets.reading, most)
    if is_blank:
        return plan.steps_with_same_thresholds(targets.reading, [truncation.metric] if truncation else [], most)
    most = plan.steps_with_same_shares(targets.reading, most)
    most = plan.steps_with_same_thresholds(targets.reading, plan.metrics, most)
    mixture = as_mixture(position.order)
    if mixture is not None and plan.may_run_dry:
        most = min(most, mixture.steps_before_a_cap(targets, targets.reading.last_samples))
    return most


def blank(position: Position) -> Position:
    """Give the same place with no ids, for a walk that only counts."""
    order = position.order
    curriculum = position.curriculum
    curriculum = curriculum.with_plan(replace(curriculum.plan, held=unforeseeable_thresholds(position)))
    pass_size = order.pass_size if isinstance(order, Sieve) else curriculum.epoch_size
    stand_in = _BlankOrder(curriculum, position.difficulties, order.epoch_is_a_pass, order.left_in_pass, pass_size)
    return position._replace(order=cast(Order, stand_in), feedback=None)


def unforeseeable_thresholds(position: Position) -> Difficulties:
    """Give those that feedback or a function of the user's has set."""
    metrics = position.curriculum.plan.metrics
    return {name: threshold for name, threshold in position.difficulties.items() if not metrics[name].is_foreseeable}


class _BlankOrder(NamedTuple):
    """Offers what a batcher of a fixed size asks of an order."""

    curriculum: Curriculum
    difficulties: Difficulties
    epoch_is_a_pass: bool
    left_in_pass: int
    pass_size: int

    def left_in_run(self, targets: Targets) -> int:
        return ENDLESS

    def begin_epoch(self) -> "_BlankOrder":
        return self._replace(left_in_pass=self.pass_size)

    def skip(self, targets: Targets, count: int, steps: int) -> "_BlankOrder":
        return self._replace(difficulties=targets.difficulties, left_in_pass=max(0, self.left_in_pass - count * steps))

    def take(self, targets: Targets, count: int) -> tuple[Array, "_BlankOrder"]:
        return np.broadcast_to(_ANY_SAMPLE, count), self.skip(targets, count, 1)
