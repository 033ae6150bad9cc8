"""What makes a run's order, by the name that a state holds."""

from curriculum_sampler.order.mixture import MixtureOrder
from curriculum_sampler.order.orders import MAKERS, Maker
from curriculum_sampler.pool.mixture import MIXTURE

ALL_MAKERS: dict[str, Maker] = {**MAKERS, MIXTURE: MixtureOrder}
