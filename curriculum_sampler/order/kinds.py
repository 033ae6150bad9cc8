"""What makes a run's source, by the name that a state holds as its `order`."""

from curriculum_sampler.order.mixture import MixtureSource
from curriculum_sampler.order.orders import MAKERS, Maker
from curriculum_sampler.pool.mixture import MIXTURE

SOURCES: dict[str, Maker] = {**MAKERS, MIXTURE: MixtureSource}
