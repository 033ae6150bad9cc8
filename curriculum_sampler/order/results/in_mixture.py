"""Results in a mixture, where each source learns from those of its own samples."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from curriculum_sampler.data.layout import Layout
from curriculum_sampler.order.learning import Learning, Outcomes
from curriculum_sampler.order.protocol import Order
from curriculum_sampler.support.files import Array


class Learners(NamedTuple):
    layout: Layout
    sources: Mapping[int, Order]  # by number

    def _each(self) -> Iterator[tuple[int, Learning]]:
        return ((number, cast(Learning, source)) for number, source in self.sources.items())

    def hearing(self, outcomes: Sequence[Outcomes], last_step: int) -> dict[int, Order]:
        located = [(each, self.layout.locate(each.ids), self.layout.locate(each.excluded)) for each in outcomes]
        heard = {}
        for number, source in self._each():
            own_outcomes = []
            for whole, (sources, local_ids), (sources_of_excluded, local_excluded) in located:
                is_own = sources == number
                own_excluded = local_excluded[sources_of_excluded == number]
                own_outcomes.append(Outcomes(whole.step, local_ids[is_own], whole.classes[is_own], own_excluded))
            heard[number] = source.hearing(own_outcomes, last_step)
        return heard

    def delivered_in(self, step: int) -> Array:
        by_source = {number: source.delivered_in(step) for number, source in self._each()}
        sources = np.repeat(list(by_source), [len(ids) for ids in by_source.values()])
        return self.layout.ids(sources, np.concatenate(list(by_source.values())))

    @property
    def class_sizes(self) -> Array:
        return np.asarray(np.sum([source.class_sizes for _, source in self._each()], axis=0))

    @property
    def has_drawn_without_weight(self) -> bool:
        return any(source.has_drawn_without_weight for _, source in self._each())
