"""Making positions: a run's start, and the same place under another shape, run length or rule.

Nothing in here moves a cursor, so whatever it refuses has changed nothing.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.batching.batcher import Batcher, Loaded
from curriculum_sampler.batching.budget.batcher import TokenBatcher
from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.batching.budget.waiting import Waiting
from curriculum_sampler.batching.fixed import FixedBatcher
from curriculum_sampler.batching.size_rule import SizeRule
from curriculum_sampler.batching.step import Progress, Step, Thrown
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.order import kinds
from curriculum_sampler.order.orders import rescheduled
from curriculum_sampler.order.protocol import Order, Recalling
from curriculum_sampler.order.shuffle.generator import RngState, seed_state
from curriculum_sampler.plans.clock import START, UNKNOWN_LENGTH, Clock, Point
from curriculum_sampler.plans.truncation import Truncation
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.feedback.state import Feedback, no_feedback, with_pending_ids, without_set_weights
from curriculum_sampler.stream.position import ID_KEYS, Position
from curriculum_sampler.support.limits import MAX_STEPS
from curriculum_sampler.support.messages import SILENT, Messenger


class RunLength(NamedTuple):
    """Holds a length in steps, in epochs, or in neither if nobody has given it. A framework's length ends nothing."""

    steps: int | None = None
    epochs: int | Fraction | None = None  # they count in place of the steps
    is_frameworks: bool = False

    @classmethod
    def of(cls, curriculum: Curriculum, frameworks: "RunLength | None") -> "RunLength":
        sampling = curriculum.settings.sampling
        if sampling.total_steps is not None:
            return cls(sampling.total_steps, None, frameworks is not None and frameworks.steps == sampling.total_steps)
        if frameworks is not None:
            return frameworks._replace(is_frameworks=True)
        return cls(None, sampling.num_epochs if sampling.has_given_epochs else None)

    @classmethod
    def saved(cls, cursor: Mapping[str, Any], curriculum: Curriculum) -> "RunLength | None":
        """Give the length that a saved run's shares were of."""
        if cursor["run_samples"] is not None:
            return cls(None, Fraction(cursor["run_samples"], curriculum.epoch_size))
        return cls(cursor["run_steps"]) if cursor["run_steps"] else None


def budget_of(batcher: Batcher) -> Budget | None:
    budget: Budget | None = getattr(batcher, "budget", None)
    return budget


def new_batcher(curriculum: Curriculum, shape: BatchShape, like: Position | None = None) -> Batcher:
    """A budget reads all lengths, so it takes over that of a position on the same data."""
    keys = curriculum.settings.budget
    if keys is None or curriculum.rules.generations is not None:
        return FixedBatcher(curriculum, shape)
    budget = None if like is None else budget_of(like.batcher)
    if like is None or budget is None or budget.curriculum.longest_limit() != curriculum.longest_limit():
        return TokenBatcher(Budget(curriculum, keys), shape)
    return like.batcher if like.shape == shape else TokenBatcher(budget, shape)


def on_clock(
    curriculum: Curriculum, length: RunLength, batcher: Batcher, steps_per_epoch: int | None = None
) -> Curriculum:
    """Resolve its marks for this run. It keeps its plan where they fall as before."""
    sampling = curriculum.settings.sampling
    lengths = curriculum.data.lengths
    has_uneven_steps = curriculum.settings.budget is not None or sampling.batch_schedule or curriculum.rules.truncation
    is_steady = (
        lengths is not None and any(sampling.uses_of_tokens()) and lengths.are_all_equal and not has_uneven_steps
    )
    tokens_per_step = int(batcher.samples_per_step) * lengths.longest if is_steady and lengths is not None else 0
    clock = Clock(_length_of_run(curriculum, length, steps_per_epoch or batcher.steps_per_epoch), tokens_per_step)
    is_frameworks_run = bool(curriculum.plan.relative_marks) and length.is_frameworks
    if is_frameworks_run != curriculum.is_frameworks_run:
        curriculum = replace(curriculum, is_frameworks_run=is_frameworks_run)
    return curriculum if clock == curriculum.plan.clock else curriculum.with_plan(curriculum.plan.on(clock))


def _length_of_run(curriculum: Curriculum, length: RunLength, steps_per_epoch: int) -> Point:
    sampling = curriculum.settings.sampling
    if sampling.total_tokens is not None:
        return Point(sampling.total_tokens, "tokens")
    if not curriculum.plan.relative_marks:
        return UNKNOWN_LENGTH
    if length.epochs is None:
        return Point(length.steps or MAX_STEPS)
    if sampling.has_uneven_epochs:  # then steps are no measure of the data
        return Point(math.ceil(length.epochs * curriculum.epoch_size), "samples")
    return Point(min(math.ceil(length.epochs * steps_per_epoch), MAX_STEPS - 1), "data_step")


def first_position(curriculum: Curriculum, batcher: Batcher, like: Position | None = None) -> Position:
    """Make a run's first position, with the feedback and the exclusions of `like`."""
    order = _new_order(curriculum, batcher, 0, seed_state(curriculum.settings.seed))
    feedback = Feedback.decode(curriculum, 0, no_feedback(), {}) if like is None else like.feedback
    start = Position(batcher, Progress(), order, Waiting(), feedback, Step(curriculum.plan.fixed_difficulties(START)))
    return start if like is None else start.excluding(kinds.excluded_ids(like.order))


def _new_order(curriculum: Curriculum, batcher: Batcher, step: int, rng_state: RngState) -> Order:
    order = kinds.excluding(kinds.start(curriculum, step, rng_state), curriculum.excluded)
    budget = budget_of(batcher)
    if not curriculum.order_kind.learns_from_results or budget is None or not budget.skips:
        return order
    return kinds.excluding(order, np.flatnonzero(budget.lengths > budget.max_tokens))


def has_same_marks(first: Curriculum, second: Curriculum) -> bool:
    has_same_sizes = first.plan.listed_size_changes == second.plan.listed_size_changes
    return first.plan is second.plan or (first.fingerprint == second.fingerprint and has_same_sizes)


def moved(position: Position, curriculum: Curriculum, batcher: Batcher, messenger: Messenger = SILENT) -> Position:
    """Give the same place under another clock, cut or shape."""
    before = position.curriculum
    keeps_its_order = has_same_marks(before, curriculum)
    if not position.step and not keeps_its_order:
        return first_position(curriculum, batcher, position)
    if keeps_its_order and batcher is position.batcher and before.rules == curriculum.rules:
        return position.rebound(curriculum)
    counts = position.encode_counts()
    layout = curriculum.data.layout
    if layout is not None:
        counts |= {key: layout.from_portable(counts[key], layout.names, layout.sizes.tolist()) for key in ID_KEYS}
    order = (
        position.order.rebound(curriculum)
        if keeps_its_order
        else _rescheduled(position.order, curriculum, position.step, counts)
    )
    after = _at(position.step, counts, position.difficulties, order, batcher, position.feedback, messenger, strict=True)
    return after if keeps_its_order else replanned(after)


def replanned(position: Position) -> Position:
    """Adapt a position whose waiting samples were drawn under another plan."""
    return position._replace(waiting=position.waiting._replace(are_admitted=not len(position.waiting.ids)))


def _rescheduled(order: Order, curriculum: Curriculum, step: int, counts: Mapping[str, Any]) -> Order:
    """Reschedule the order. Between two epochs of a fixed size, what is left of the last pass is given up."""
    is_between_epochs = counts["kind"] == "fixed" and not counts["epoch_steps"]
    return rescheduled(order.begin_epoch() if is_between_epochs else order, curriculum, step)


def with_saved_cut(saved: Mapping[str, Any], curriculum: Curriculum) -> Curriculum:
    """The loader that cut the saved run's samples may be yet to be made."""
    cursor = saved["cursor"]
    was_cut_by_a_loader = cursor["truncation"] is not None and cursor["truncated_by"] is None
    if curriculum.rules.truncation is not None or not was_cut_by_a_loader:
        return curriculum
    return curriculum.under(
        curriculum.rules._replace(truncation=curriculum.if_it_cuts(Truncation(**cursor["truncation"])))
    )


def saved_steps_per_epoch(counts: Mapping[str, Any], curriculum: Curriculum) -> int:
    if counts["kind"] == "tokens":
        return int(counts["steps_per_epoch"])
    return SizeRule.of(curriculum, BatchShape(counts["global_batch_size"])).steps_per_epoch


def decoded(
    saved: Mapping[str, Any], curriculum: Curriculum, batcher: Batcher, strict: bool, before_growth: Curriculum | None
) -> Position:
    """Make a position of what `encode` gave, maybe under other schedules. It keeps the order of its checkpoint."""
    step = saved["cursor"]["curriculum_step"]
    schedules = saved["fingerprint"]["schedules"]
    is_unchanged = schedules == curriculum.fingerprint["schedules"]
    listed = saved["cursor"]["listed_thresholds"] if is_unchanged else {}
    if listed != curriculum.plan.listed:
        curriculum = curriculum.with_plan(replace(curriculum.plan, listed=listed))

    def own_ids(ids: list[int]) -> list[int]:
        return curriculum.data.from_portable(ids, saved["source"])

    as_then = before_growth or curriculum
    order = kinds.decode(as_then if is_unchanged else as_then.as_saved(schedules), step, saved["source"])
    counts = _with_ids_of_step({**saved["batcher"], **{key: own_ids(saved["batcher"][key]) for key in ID_KEYS}}, order)
    if not is_unchanged:
        order = _rescheduled(order, as_then, step, counts)
    in_force = curriculum.plan.as_listed({**order.difficulties, **saved["cursor"]["current_difficulties"]})
    if before_growth is not None:
        order, counts = _grown(order, counts, curriculum, step)
    feedback = Feedback.decode(curriculum, step, with_pending_ids(saved["cursor"], own_ids), in_force)
    return _at(step, counts, in_force, order, batcher, feedback, curriculum.messenger, strict)


def _with_ids_of_step(counts: Mapping[str, Any], order: Order) -> Mapping[str, Any]:
    """A state from inside a step may leave it to its order to recall that step."""
    if counts["kind"] != "fixed" or counts["samples"] or not counts["step_samples"]:
        return counts
    ids = cast(Recalling, order).last_taken(counts["step_size"]).tolist()
    left = counts["step_size"] - counts["step_samples"]
    return {**counts, "handed_out": ids[:-left], "samples": ids[-left:]}


def _grown(
    order: Order, counts: Mapping[str, Any], curriculum: Curriculum, step: int
) -> tuple[Order, Mapping[str, Any]]:
    """A pass that has ended with its epoch is not taken up again. The new samples come in the next."""
    has_ended = (
        order.epoch_is_a_pass and not counts["epoch_steps"] and (counts["kind"] == "fixed" or not order.left_in_pass)
    )
    has_waiting = counts["kind"] == "tokens" and len(counts["samples"]) > sum(counts["batch_sizes"])
    if has_ended and not has_waiting:
        order = order.begin_epoch()
        if counts["kind"] == "tokens":
            counts = {**counts, "waiting": {"pass_number": counts["epoch"]}}
    return kinds.grown(order, curriculum, step), counts


def taken_over(step: int, counts: Mapping[str, Any], order: Order, batcher: Batcher) -> Position:
    curriculum = order.curriculum
    feedback = Feedback.decode(curriculum, step, no_feedback(), {})
    counts = _with_ids_of_step(counts, order)
    return _at(step, counts, order.difficulties, order, batcher, feedback, curriculum.messenger, strict=True)


def _progress_in(step: int, counts: Mapping[str, Any]) -> Progress:
    return Progress(
        step=step,
        samples=counts["consumed_samples"],
        tokens=counts["consumed_tokens"],
        epoch=counts["epoch"],
        epoch_steps=counts["epoch_steps"],
        epoch_samples=counts["epoch_samples"],
        epoch_room=counts["epoch_room"],
        passed=counts["passed"],
        thrown=Thrown(*counts["thrown"]),
    )


def _at(
    number: int,
    counts: Mapping[str, Any],
    difficulties: Mapping[str, Any],
    order: Order,
    batcher: Batcher,
    feedback: Feedback | None,
    messenger: Messenger,
    strict: bool,
) -> Position:
    step = Step(difficulties, counts["scheduled_size"], counts["step_size"], counts["tokens_in_step"])
    loaded = batcher.decode(counts, Loaded(_progress_in(number, counts), step), order, messenger, strict)
    return Position(batcher, loaded.progress, order, loaded.waiting, feedback, loaded.step, loaded.done).in_its_epoch()


def restarted(
    like: Position, step: int, counts: Mapping[str, Any], rng_state: RngState, saved_feedback: Any
) -> Position:
    """Make a position after `step`, with every pass still to begin, in the config's order and at its weights."""
    curriculum = like.curriculum
    order = _new_order(curriculum, like.batcher, step, rng_state)
    without_samples = with_pending_ids(saved_feedback, lambda ids: [-1] * len(ids))
    feedback = Feedback.decode(curriculum, step, without_set_weights(without_samples), {})
    progress = _progress_in(step, counts)
    skipped = counts["step_size"] - counts["step_samples"] if counts["step_samples"] else 0
    progress = progress._replace(samples=progress.samples + skipped, epoch_samples=progress.epoch_samples + skipped)
    last = Step(order.difficulties, None, counts["step_size"], counts["tokens_in_step"])
    position = Position(like.batcher, progress, order, Waiting(), feedback, last)
    if counts["kind"] == "fixed" and budget_of(like.batcher) is None:
        if not order.epoch_is_a_pass:
            return position.in_its_epoch()
        saved_rule = SizeRule.of(curriculum, BatchShape(counts["global_batch_size"]))
        if saved_rule.steps_for(saved_rule.epoch_size - progress.epoch_samples) <= 0:
            progress = progress.in_next_epoch()
    progress = progress.in_next_epoch(0)
    return position._replace(progress=progress, waiting=Waiting(pass_number=progress.epoch))
