"""Starting, decoding and changing the order of a run without a mixture, or of one source."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from curriculum_sampler.config.orders import BY_RESULTS, DEEPSPEED, KEYED, ONCE, SORTED
from curriculum_sampler.errors import CheckpointError, mismatch_error
from curriculum_sampler.order.deepspeed import DeepSpeedOrder
from curriculum_sampler.order.earlier import DONE, UNSEEN, Earlier
from curriculum_sampler.order.falling import FallingOrder
from curriculum_sampler.order.keyed import KeyedOrder
from curriculum_sampler.order.once import OnceOrder
from curriculum_sampler.order.plain import PLAIN, PlainOrder
from curriculum_sampler.order.protocol import Order, Tracing, given_flags
from curriculum_sampler.order.results.order import ResultsOrder
from curriculum_sampler.order.shuffle.generator import RngState
from curriculum_sampler.order.sieve import Sieve, unsieved
from curriculum_sampler.order.sorted import SortedOrder
from curriculum_sampler.plans.clock import Reading
from curriculum_sampler.plans.plan import Targets
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.growth import with_first_samples
from curriculum_sampler.support.files import Array

MOST_GROWTHS = 128  # in one pass, since a load works each of them out again

# Each has the class methods `start(curriculum, step, rng_state)` and `decode(curriculum, step, saved)`.
_CLASSES: dict[str, Any] = {
    KEYED.name: KeyedOrder,
    ONCE.name: OnceOrder,
    DEEPSPEED.name: DeepSpeedOrder,
    SORTED.name: SortedOrder,
    PLAIN: PlainOrder,
}


def start(curriculum: Curriculum, step: int, rng_state: RngState) -> Order:
    """Give the order after `step`, with every pass still to begin."""
    if curriculum.order_kind == BY_RESULTS:
        return ResultsOrder.start(curriculum, Sieve(start(curriculum.of_first_visits, step, rng_state)), rng_state)
    may_fall = curriculum.order_kind == ONCE and curriculum.plan.can_exclude
    order: Order = (FallingOrder if may_fall else _CLASSES[curriculum.order_name]).start(curriculum, step, rng_state)
    return order


def decode(curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> Order:
    """Rebuild what `encode` gave after `step`. It is a CheckpointError if that does not fit the curriculum."""
    if "first_visits" in saved:
        saved_name = saved["first_visits"]["order"]
        own_name = curriculum.of_first_visits.order_name
        if saved_name != own_name:
            raise mismatch_error([f'first visits are "{saved_name}" in the checkpoint and "{own_name}" here'])
        unseen = Sieve.around(decode(curriculum.of_first_visits, step, saved["first_visits"]))
        return ResultsOrder.decode(curriculum, unseen, saved)

    earlier = _decoded_earlier(curriculum, step, saved["earlier"]) if "earlier" in saved else None
    if "segments" in saved:
        order: Order = FallingOrder.decode(curriculum, saved, earlier)
        earlier = None
    else:
        order = _CLASSES[saved["order"]].decode(curriculum, step, saved)
    return Sieve.decode_around(order, saved["sieve"], earlier) if "sieve" in saved else order


def _decoded_earlier(curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> Earlier:
    then = with_first_samples(curriculum, saved["num_samples"]).as_saved(saved["schedules"])
    return _as_earlier(decode(then, step, saved), curriculum)._replace(saved=saved)


def _as_earlier(order: Order, curriculum: Curriculum) -> Earlier:
    """Give what the order has seen, for one that takes its place in this curriculum."""
    order = order.without_exclusions() if isinstance(order, Sieve) else order
    own = unsieved(order)
    if isinstance(own, FallingOrder):
        standings = own.standings()
    else:
        standings = np.where(given_flags(cast(Tracing, order)), np.uint8(DONE), np.uint8(UNSEEN))
    return Earlier.of(order, standings, curriculum.data.num_samples)


def rescheduled(order: Order, curriculum: Curriculum, step: int) -> Order:
    """As `Order.rescheduled`, also where the new schedules need another class."""
    if not (curriculum.plan.can_exclude and order.epoch_is_a_pass):
        return order.rescheduled(curriculum, step)
    falling = FallingOrder.taking_over(order, _as_earlier(order, curriculum), curriculum)
    return order.going_on_in(falling, None) if isinstance(order, Sieve) else falling


def excluding(order: Order, ids: Array) -> Order:
    """Give the same place, from which these samples never come."""
    return order.excluding(ids) if isinstance(order, ResultsOrder) else Sieve.around(order).excluding(ids)


def excluded_ids(order: Order) -> Array:
    return Sieve.around(order.unseen if isinstance(order, ResultsOrder) else order).excluded.ids


def grown(order: Order, curriculum: Curriculum, step: int) -> Order:
    """Give the same place in a curriculum that has further samples. The running pass has not seen those."""
    if isinstance(order, ResultsOrder):
        unseen = grown(order.unseen, curriculum.of_first_visits, step)
        return order._replace(curriculum=curriculum, unseen=Sieve.around(unseen))
    sieve = Sieve.around(order)
    earlier = _as_earlier(order, curriculum)
    if earlier.depth > MOST_GROWTHS:
        raise CheckpointError(
            f"The data{curriculum.data.of_source} has grown {MOST_GROWTHS} times in this pass, which is the limit.",
            "Go on with the checkpoint's data until the pass ends, and add the samples then.",
        )
    if isinstance(sieve.order, FallingOrder):
        return sieve.going_on_in(FallingOrder.taking_over(order, earlier, curriculum), None)
    fresh: Order = _CLASSES[earlier.saved["order"]].start(curriculum, 0, order.rng_state)
    if not fresh.epoch_is_a_pass and sieve.order.pool_size:  # so that all that was admitted is one cluster
        fresh = fresh.at(Targets(Reading.of_step(max(1, step)), order.difficulties))
    return sieve.going_on_in(fresh, earlier)
