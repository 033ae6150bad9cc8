"""The functions of `orders`, for a run that may be a mixture."""

from collections.abc import Mapping
from typing import Any

from curriculum_sampler.order import orders
from curriculum_sampler.order.mixture import MixtureOrder, as_mixture
from curriculum_sampler.order.protocol import Order
from curriculum_sampler.order.shuffle.generator import RngState
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.mixture import MIXTURE
from curriculum_sampler.support.files import Array


def start(curriculum: Curriculum, step: int, rng_state: RngState) -> Order:
    start_one = MixtureOrder.start if curriculum.order_name == MIXTURE else orders.start
    return start_one(curriculum, step, rng_state)


def decode(curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> Order:
    decode_one = MixtureOrder.decode if saved["order"] == MIXTURE else orders.decode
    return decode_one(curriculum, step, saved)


def excluding(order: Order, ids: Array) -> Order:
    if not len(ids):
        return order
    mixture = as_mixture(order)
    return orders.excluding(order, ids) if mixture is None else mixture._replace(members=mixture.members.excluding(ids))


def excluded_ids(order: Order) -> Array:
    mixture = as_mixture(order)
    return orders.excluded_ids(order) if mixture is None else mixture.members.excluded_ids


def grown(order: Order, curriculum: Curriculum, step: int) -> Order:
    mixture = as_mixture(order)
    return orders.grown(order, curriculum, step) if mixture is None else mixture.grown(curriculum, step)


def not_counting(order: Order, ids: Array) -> Order:
    """Note that these were drawn, and will not be delivered."""
    return order._replace(members=order.members.not_counting(ids)) if isinstance(order, MixtureOrder) else order
