"""Filling a budget one step at a time, for a source whose next samples depend on the results of the last ones.

No sample waits: a step takes as many as it can pack. That packs less tightly than a window would.
"""

import numpy as np

from curriculum_sampler.batching.budget.delivery_order import shuffled_within_steps
from curriculum_sampler.batching.budget.packing import Batches
from curriculum_sampler.batching.budget.queue import Queue, Sizing, Stock
from curriculum_sampler.order.shuffle.generator import first_draw
from curriculum_sampler.order.source import Source, Thresholds
from curriculum_sampler.plans.schedules import first_step_where
from curriculum_sampler.support.files import Array


def stocked_for_one_step(stock: Stock, source: Source, thresholds: Thresholds) -> tuple[Stock, Source]:
    """Without a step, if the source has too few samples for one."""
    sizing = stock.sizing
    packer = sizing.budget.packer
    fewest = sizing.per_step * packer.fewest
    most = min(sizing.per_step * packer.most, source.left_in_run(thresholds))
    empty = stock._replace(queue=Queue.empty(), first=0)
    if most < fewest:
        return empty, source

    def is_too_many(count: int) -> bool:
        return _packed(sizing, *source.take(thresholds._replace(is_trial=True), count)) is None

    count = first_step_where(is_too_many, fewest + 1, most) - 1
    ids, source = source.take(thresholds, count)
    batches = _packed(sizing, ids, source) or ids.reshape(sizing.per_step, packer.fewest).tolist()  # those always fit
    batches = shuffled_within_steps(batches, sizing.per_step, first_draw(source.rng_state))
    limit = source.curriculum.length_limit(source.difficulties)
    return empty._replace(queue=empty.queue.holding(batches, sizing.budget, limit)), source


def _packed(sizing: Sizing, ids: Array, source: Source) -> Batches | None:
    """None if these do not make one step."""
    budget = sizing.budget.cut_to(source.curriculum.length_limit(source.difficulties))
    batches, left_over = budget.packer.pack_all(budget.costs(ids), sizing.per_step)
    if left_over or len(batches) != sizing.per_step:
        return None
    return [np.take(ids, places).tolist() for places in batches]
