"""Starting, decoding and changing the order of a run without a mixture, or of one source."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from curriculum_sampler.config.orders import BY_RESULTS, DEEPSPEED, KEYED, ONCE, SORTED
from curriculum_sampler.errors import CheckpointError, mismatch_error
from curriculum_sampler.order.deepspeed import DeepSpeedOrder
from curriculum_sampler.order.earlier import DONE, UNSEEN, Earlier
from curriculum_sampler.order.falling import FallingOrder
from curriculum_sampler.order.id_set import EMPTY
from curriculum_sampler.order.keyed import KeyedOrder
from curriculum_sampler.order.once import OnceOrder
from curriculum_sampler.order.plain import PLAIN, PlainOrder
from curriculum_sampler.order.protocol import Order, Tracing, given_flags
from curriculum_sampler.order.results.order import ResultsOrder
from curriculum_sampler.order.shuffle.generator import RngState, seed_state
from curriculum_sampler.order.sieve import Sieve, unsieved
from curriculum_sampler.order.sorted import SortedOrder
from curriculum_sampler.order.weighted.visits import Visits, Weighted, times_given_to_each, visits_of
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
    if _has_weighted_passes(curriculum):
        return cast(Order, _weighted_class(curriculum).start(curriculum, step, rng_state))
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

    weights = curriculum.data.weights
    if weights is not None and "segments" in saved:
        raise mismatch_error(["its schedules have fallen, and such a run takes no sample_weights"])
    has_other_weights = weights is not None and saved.get("visits", {}).get("weights") != weights.fingerprint
    if has_other_weights and _has_weighted_passes(curriculum):
        return _with_rest_dealt_anew(curriculum, step, saved)

    earlier = _decoded_earlier(curriculum, step, saved["earlier"]) if "earlier" in saved else None
    order: Order
    if "visits" in saved:
        visits = Visits(curriculum.pool, saved["visits"]["key"], saved["visits"]["draws"], earlier)
        order = _weighted_class(curriculum).decode(curriculum, step, saved, visits)
        earlier = None
    elif "segments" in saved:
        order = FallingOrder.decode(curriculum, saved, earlier)
        earlier = None
    else:
        order = _CLASSES[saved["order"]].decode(curriculum, step, saved)
    return Sieve.decode_around(order, saved["sieve"], earlier) if "sieve" in saved else order


def _has_weighted_passes(curriculum: Curriculum) -> bool:
    return curriculum.data.weights is not None and curriculum.pool.epoch_is_a_pass


def _weighted_class(curriculum: Curriculum) -> Any:
    """Choose the order's class under weights. Where nothing filters, "once" is a plain shuffle."""
    return SortedOrder if curriculum.order_kind.is_sorted and curriculum.pool.filters else OnceOrder


def _with_rest_dealt_anew(curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> Order:
    """A state does not hold the earlier weights. So the new ones share out the draws that its pass had left."""
    if "visits" in saved:
        left = saved["visits"]["left"]
    else:
        left = unsieved(decode(curriculum.without_weights(), step, saved)).left_in_pass
    rng_state = saved.get("np_rng_state") or seed_state(saved["key"])
    visits = Visits.of_a_pass(curriculum.pool, rng_state, left)
    order: Order = _weighted_class(curriculum).start(curriculum, step, rng_state, visits)
    sieve = {"excluded": EMPTY.text, "pass_number": 0, **saved.get("sieve", {}), "pending": None, "is_changed": True}
    return Sieve.decode_around(order, sieve, None)


def _with_visits_left(order: Order, visits: Visits, curriculum: Curriculum, step: int) -> Order:
    """Give each sample the visits of a pass in this curriculum, less those that it has had."""
    earlier = _as_earlier(order, curriculum)
    _check_depth(earlier, curriculum)
    draws = visits.draws * curriculum.pool.epoch_size // visits.pool.epoch_size
    left = Visits(curriculum.pool, visits.key, draws, earlier if earlier.standings.any() else None)
    fresh = _weighted_class(curriculum).start(curriculum, step, order.rng_state, left)
    return Sieve.around(order).going_on_in(fresh, None)


def _decoded_earlier(curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> Earlier:
    then = with_first_samples(curriculum, saved["num_samples"]).as_saved(saved["schedules"])
    return _as_earlier(decode(then, step, saved), curriculum)._replace(saved=saved)


def _as_earlier(order: Order, curriculum: Curriculum) -> Earlier:
    """Give what the order has seen, for one that takes its place in this curriculum."""
    order = order.without_exclusions() if isinstance(order, Sieve) else order
    own = unsieved(order)
    visits = visits_of(own)
    if isinstance(own, FallingOrder):
        standings = own.standings()
    elif visits is not None:
        standings = times_given_to_each(cast(Weighted, own), visits)
    else:
        standings = np.where(given_flags(cast(Tracing, order)), np.uint8(DONE), np.uint8(UNSEEN))
    return Earlier.of(order, standings, curriculum.data.num_samples)


def rescheduled(order: Order, curriculum: Curriculum, step: int) -> Order:
    """Do as `Order.rescheduled`, also where the new schedules need another class."""
    visits = visits_of(unsieved(order))
    if visits is not None:
        return _with_visits_left(order, visits, curriculum, step) if visits.pool.filters else order.rebound(curriculum)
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
    visits = visits_of(sieve.order)
    if visits is not None:
        return _with_visits_left(order, visits, curriculum, step)
    if curriculum.data.weights is not None:  # it draws by weight, and owes no sample a visit
        return sieve.going_on_in(start(curriculum, step, order.rng_state), None)
    earlier = _as_earlier(order, curriculum)
    _check_depth(earlier, curriculum)
    if isinstance(sieve.order, FallingOrder):
        return sieve.going_on_in(FallingOrder.taking_over(order, earlier, curriculum), None)
    fresh: Order = _CLASSES[earlier.saved["order"]].start(curriculum, 0, order.rng_state)
    if not fresh.epoch_is_a_pass and sieve.order.pool_size:  # so that all that was admitted is one cluster
        fresh = fresh.at(Targets(Reading.of_step(max(1, step)), order.difficulties))
    return sieve.going_on_in(fresh, earlier)


def _check_depth(earlier: Earlier, curriculum: Curriculum) -> None:
    if earlier.depth > MOST_GROWTHS:
        raise CheckpointError(
            f"The data{curriculum.data.of_source} has grown {MOST_GROWTHS} times in this pass, which is the limit.",
            "Go on with the checkpoint's data until the pass ends, and add the samples then.",
        )
