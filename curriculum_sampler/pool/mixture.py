"""A curriculum made of sources. Its plan has every metric, and each source that filters has a curriculum too."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from curriculum_sampler.config.mixture import MixtureConfig
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.data.data import GivenData, open_data
from curriculum_sampler.data.layout import Layout
from curriculum_sampler.data.mixture import MixedData, open_mixed_data
from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.plans.blend import Blend
from curriculum_sampler.plans.clock import START, Clock
from curriculum_sampler.plans.plan import Difficulties, Plan
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.pool import Pool
from curriculum_sampler.support.cache import Cache
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger

MIXTURE = "mixture"  # the `order_name`


@dataclass(frozen=True, eq=False)
class MixedPool(Pool):
    data: MixedData

    @cached_property
    def members(self) -> Mapping[int, Pool]:
        """Give the pools of the sources that filter, by number."""
        return {
            number: Pool(part.data, self.plan.only(part.settings.metrics), self.order_kind, self.cache)
            for number, part in self.data.parts.items()
        }

    def as_saved(self, schedules: str) -> Pool:
        # Each source's state has its own schedules.
        return self

    def check_first(self, difficulties: Difficulties) -> None:
        shares = cast(Blend, self.plan.blend).shares_at(START)
        for number, member in self.members.items():
            if shares[number]:
                member.check_first(member.plan.as_listed(difficulties))

    def ever_admitted(self) -> Array | None:
        flags = np.ones(self.data.num_samples, bool)
        for number, member in self.members.items():
            own_flags = member.ever_admitted()
            if own_flags is not None:
                flags[self.data.layout.rows(number)] = own_flags
        return flags

    def admits(self, ids: Array, difficulties: Difficulties) -> Array:
        flags = np.ones(len(ids), bool)
        if not self.members or not len(ids):
            return flags
        sources, local_ids = self.data.layout.locate(ids)
        for number in self.members.keys() & set(sources.tolist()):
            is_own = sources == number
            flags[is_own] = self.members[number].admits(local_ids[is_own], difficulties)
        return flags


@dataclass(frozen=True, eq=False)
class MixedCurriculum(Curriculum):
    pool: MixedPool

    @property
    def order_name(self) -> str:
        return MIXTURE

    @cached_property
    def mean_lengths(self) -> Array:
        """Give that of each source's samples, at least 1."""
        return np.asarray(np.maximum(cast(Array, self.pool.data.tokens) / np.maximum(self.layout.sizes, 1), 1))

    @cached_property
    def layout(self) -> Layout:
        return self.pool.data.layout

    @cached_property
    def blend(self) -> Blend:
        return cast(Blend, self.plan.blend)

    @cached_property
    def members(self) -> Mapping[int, Curriculum]:
        """Give the curricula of the sources that filter, by number."""
        parts = self.pool.data.parts
        return {
            number: Curriculum(parts[number].settings, pool, self.messenger)
            for number, pool in self.pool.members.items()
        }

    def member(self, number: int) -> Curriculum:
        """Give that of any source that has samples. It is a plain shuffle for one that does not filter."""
        if number in self.members:
            return self.members[number]
        alone = self.settings.alone({})
        data = open_data(alone, GivenData(int(self.layout.sizes[number])), self.layout.names[number])
        return Curriculum(alone, Pool(data, self.plan.only(()), alone.order_kind, self.pool.cache), self.messenger)


def open_mixed_curriculum(settings: Settings, given: GivenData, cache: Cache, messenger: Messenger) -> Curriculum:
    data = open_mixed_data(settings, given, cache)
    config = settings.mixture or MixtureConfig()
    amounts = data.tokens if config.unit == "tokens" else data.layout.sizes
    if amounts is None:
        raise ConfigError(
            f'{settings.origin}: the mixture\'s unit is "tokens", but the samples of {show(list(data.layout.listed))} '
            "have no lengths.",
            lambda wording: f'Set the unit to "samples", or pass {wording.lengths_keyword}=.',
        )
    blend = Blend(settings.origin, config, data.layout, amounts, Clock())
    pool = MixedPool(data, Plan.of(settings, blend), settings.order_kind, cache)
    return MixedCurriculum(settings, pool, messenger)
