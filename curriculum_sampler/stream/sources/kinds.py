"""What makes a run's source, by the name that a state holds as its `order`."""

from curriculum_sampler.pool.mixture.curriculum import MIXTURE
from curriculum_sampler.stream.sources.mixture import MixtureSource
from curriculum_sampler.stream.sources.orders import MAKERS, Maker

SOURCES: dict[str, Maker] = {**MAKERS, MIXTURE: MixtureSource}
