"""Keeping a token budget's queue true to the plan of each step.

When the plan shuts out a sample that waits, moves the mix or changes the length that samples are cut to, the queue is
dissolved. Its samples go to a reserve, and the next window takes from that first, as far as the new plan wants them. So
a sample that is shut out is neither lost nor counted. A rise shuts nothing out: it shows because windows are short
while one is near, as `spans` decides.
"""

import numpy as np

from curriculum_sampler.batching.budget.queue import Steering, Stock
from curriculum_sampler.batching.budget.steered_refill import SteeredRefill
from curriculum_sampler.order.blended import as_blended
from curriculum_sampler.order.source import Source, Thresholds, reporting
from curriculum_sampler.support.files import Array

# A ramp moves the shares at every step. The queue may lag by this much, so that not each step is packed anew.
_SHARE_TOLERANCE = 0.005


def steered(stock: Stock, source: Source, thresholds: Thresholds) -> tuple[Stock, Source]:
    """A stock whose next step is what these thresholds ask for, and the source with what is then in force."""
    earlier_difficulties = source.difficulties
    if stock.queue.steering.is_outdated:
        stock = _with_steering(stock, stock.queue.steering._replace(ran_ahead=[]))
    source = _in_force(stock, source, thresholds)
    given_back = 0
    if _is_off_plan(stock, source, thresholds, has_moved=source.difficulties != earlier_difficulties):
        given_back = 0 if stock.queue.steering.is_outdated else len(stock.queue.ids_from(stock.first))
        stock, source = _dissolved(stock, source, thresholds)
    if stock.queue.steering.is_outdated:
        stock = _with_steering(stock, stock.queue.steering._replace(is_outdated=False))
    if stock.has_a_step:
        return stock, source
    stock, source = SteeredRefill(stock, source, thresholds, given_back).result()
    return stock, _in_force(stock, source, thresholds)


def _with_steering(stock: Stock, steering: Steering) -> Stock:
    return stock._replace(queue=stock.queue._replace(steering=steering))


def _in_force(stock: Stock, source: Source, thresholds: Thresholds) -> Source:
    """The source with the thresholds and the shares that hold for what is delivered."""
    steering = stock.queue.steering
    blended = as_blended(source)
    if blended is None:
        source = source.at(thresholds)
    else:
        may_run_dry = source.curriculum.plan.may_run_dry
        held = [*stock.queue.ids_from(stock.first), *steering.reserve] if may_run_dry else []
        source = blended.delivering(thresholds, np.array(held, np.int64), steering.is_outdated)
    return reporting(source, steering.ran_ahead)


def _is_off_plan(stock: Stock, source: Source, thresholds: Thresholds, has_moved: bool) -> bool:
    queue = stock.queue
    curriculum = source.curriculum
    blended = as_blended(source)
    # A pass has its number of steps, so it is packed for the longest limit.
    if not source.epoch_is_a_pass:
        if queue.steering.is_outdated or queue.limit != curriculum.length_limit(source.difficulties):
            return True
        if blended is not None and _has_another_mix(queue.steering.shares, blended.planned_shares(thresholds)):
            return True
    if queue.steering.is_outdated or (has_moved and curriculum.plan.can_exclude):
        return not curriculum.pool.admits(stock.undelivered, source.difficulties).all()
    return False


def _has_another_mix(drawn_under: list[float], shares: Array) -> bool:
    if len(drawn_under) != len(shares):
        return True
    before = np.array(drawn_under)
    is_paused_or_resumed = (before > 0) != (shares > 0)
    return bool(is_paused_or_resumed.any() or np.abs(shares - before).max() > _SHARE_TOLERANCE)


def _dissolved(stock: Stock, source: Source, thresholds: Thresholds) -> tuple[Stock, Source]:
    queue = stock.queue
    budget = stock.sizing.budget
    ids = stock.undelivered
    steering = queue.steering
    progress = queue.progress
    blended = as_blended(source)
    if blended is not None:
        is_known = not steering.is_outdated and bool(steering.shares)
        drawn_under = np.array(steering.shares) if is_known else None
        source = blended.given_back(ids, drawn_under, queue.limit)
    if source.epoch_is_a_pass:
        samples = max(0, progress.samples - len(ids))
        tokens = max(0, progress.tokens - int(budget.costs(ids).sum()))
        progress = progress._replace(samples=samples, tokens=tokens, is_over=False)
    steering = steering._replace(reserve=[*ids.tolist(), *steering.reserve])
    emptied = queue.holding([], budget, queue.limit)._replace(waiting=[], progress=progress, steering=steering)
    return stock._replace(queue=emptied, first=0), source
