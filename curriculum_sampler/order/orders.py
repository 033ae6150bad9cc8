"""What makes each order that a config can name."""

from collections.abc import Mapping
from typing import Any, Protocol

from curriculum_sampler.config.orders import BY_RESULTS, DEEPSPEED, KEYED, ONCE, SORTED
from curriculum_sampler.order.deepspeed import DeepSpeedOrder
from curriculum_sampler.order.falling import FallingOrder
from curriculum_sampler.order.keyed import KeyedOrder
from curriculum_sampler.order.once import OnceOrder
from curriculum_sampler.order.protocol import Order
from curriculum_sampler.order.results.order import ResultsOrder
from curriculum_sampler.order.shuffle.generator import RngState
from curriculum_sampler.order.sorted import SortedOrder
from curriculum_sampler.pool.curriculum import Curriculum


class Maker(Protocol):
    """It makes an order. Most orders' classes do that themselves."""

    def start(self, curriculum: Curriculum, step: int, rng_state: RngState) -> Order: ...

    def decode(self, curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> Order: ...


class _Once:
    """It has one class for thresholds that only rise, and one for the others."""

    def start(self, curriculum: Curriculum, step: int, rng_state: RngState) -> Order:
        return (FallingOrder if curriculum.plan.can_exclude else OnceOrder).start(curriculum, step, rng_state)

    def decode(self, curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> Order:
        has_fallen = isinstance(saved["legs"], str)
        return (FallingOrder if has_fallen else OnceOrder).decode(curriculum, step, saved)


MAKERS: dict[str, Maker] = {
    KEYED.name: KeyedOrder,
    ONCE.name: _Once(),
    DEEPSPEED.name: DeepSpeedOrder,
    SORTED.name: SortedOrder,
    BY_RESULTS.name: ResultsOrder,
}


def rescheduled(order: Order, curriculum: Curriculum, step: int) -> Order:
    """As `Order.rescheduled`, also where the new schedules need another class."""
    if curriculum.plan.can_exclude and order.epoch_is_a_pass:
        rising: Any = order
        return FallingOrder.taking_over(rising, curriculum, step)
    return order.rescheduled(curriculum, step)
