"""Results in a mixture, where each source learns from those of its own samples."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from curriculum_sampler.data.layout import Layout
from curriculum_sampler.order.learning import Learning, Verdicts
from curriculum_sampler.order.source import Source
from curriculum_sampler.support.files import Array


class Learners(NamedTuple):
    layout: Layout
    sources: Mapping[int, Source]  # by number

    def _each(self) -> Iterator[tuple[int, Learning]]:
        return ((number, cast(Learning, source)) for number, source in self.sources.items())

    def hearing(self, verdicts: Sequence[Verdicts], last_step: int) -> dict[int, Source]:
        located = [(each, self.layout.locate(each.ids), self.layout.locate(each.excluded)) for each in verdicts]
        heard = {}
        for number, source in self._each():
            own_verdicts = []
            for whole, (sources, local_ids), (sources_of_excluded, local_excluded) in located:
                is_own = sources == number
                own_excluded = local_excluded[sources_of_excluded == number]
                own_verdicts.append(Verdicts(whole.step, local_ids[is_own], whole.classes[is_own], own_excluded))
            heard[number] = source.hearing(own_verdicts, last_step)
        return heard

    def excluding(self, ids: Array) -> dict[int, Source]:
        sources, local_ids = self.layout.locate(ids)
        return {number: source.excluding(local_ids[sources == number]) for number, source in self._each()}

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
