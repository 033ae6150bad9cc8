"""The source of each order that a config can name."""

from collections.abc import Mapping
from typing import Any, Protocol

from curriculum_sampler.config.orders import BY_RESULTS, DEEPSPEED, KEYED, ONCE, SORTED
from curriculum_sampler.order.deepspeed import DeepSpeedSource
from curriculum_sampler.order.falling import FallingSource
from curriculum_sampler.order.keyed import KeyedSource
from curriculum_sampler.order.once import OnceSource
from curriculum_sampler.order.results.source import ResultsSource
from curriculum_sampler.order.shuffle.generator import RngState
from curriculum_sampler.order.sorted import SortedSource
from curriculum_sampler.order.source import Source
from curriculum_sampler.pool.curriculum import Curriculum


class Maker(Protocol):
    """What makes a source. Most sources' classes do that themselves."""

    def start(self, curriculum: Curriculum, step: int, rng_state: RngState) -> Source: ...

    def decode(self, curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> Source: ...


class _Once:
    """It has one source for thresholds that only rise, and one for the others."""

    def start(self, curriculum: Curriculum, step: int, rng_state: RngState) -> Source:
        return (FallingSource if curriculum.plan.can_exclude else OnceSource).start(curriculum, step, rng_state)

    def decode(self, curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> Source:
        has_fallen = isinstance(saved["legs"], str)
        return (FallingSource if has_fallen else OnceSource).decode(curriculum, step, saved)


MAKERS: dict[str, Maker] = {
    KEYED.name: KeyedSource,
    ONCE.name: _Once(),
    DEEPSPEED.name: DeepSpeedSource,
    SORTED.name: SortedSource,
    BY_RESULTS.name: ResultsSource,
}


def rescheduled(source: Source, curriculum: Curriculum, step: int) -> Source:
    """As `Source.rescheduled`, also where the new schedules need another kind of source."""
    if curriculum.plan.can_exclude and source.epoch_is_a_pass:
        rising: Any = source
        return FallingSource.taking_over(rising, curriculum, step)
    return source.rescheduled(curriculum, step)
