"""The mean length of what a step draws, for estimates. Scores often go with length, so it moves with the thresholds."""

from functools import cache, cached_property

import numpy as np

from curriculum_sampler.config.values import Number
from curriculum_sampler.data.filters import Filter
from curriculum_sampler.plans.blend import normalised
from curriculum_sampler.plans.plan import LAST_STEP, Difficulties
from curriculum_sampler.plans.truncation import LengthLimit, limited
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array

_MEASURED_SAMPLES = 2**14  # over all sources
_FEWEST_PER_SOURCE = 64
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class MeanLengths:
    """After truncation. A run without a mixture counts as one source."""

    def __init__(self, curriculum: Curriculum, lengths: Array) -> None:
        self._curriculum = curriculum
        self._lengths = lengths
        self._layout = curriculum.data.layout
        self._sizes = [len(lengths)] if self._layout is None else self._layout.sizes.tolist()
        self._most_measured = max(_FEWEST_PER_SOURCE, _MEASURED_SAMPLES // len(self._sizes))
        self._known: dict[tuple[Number, ...], Array] = {}
        self._of_whole_source = cache(self._measure_whole_source)

    def by_source(self, difficulties: Difficulties) -> Array:
        key = tuple(difficulties.values())
        if key not in self._known:
            limit = self._curriculum.length_limit(difficulties)
            means = [self._of_source(number, difficulties, limit) for number in range(len(self._sizes))]
            self._known[key] = np.maximum(1, means)
        return self._known[key]

    def of_step(self, difficulties: Difficulties, shares: Array | None) -> float:
        """`shares` are those of a mixture, in its unit."""
        means = self.by_source(difficulties)
        blend = self._curriculum.plan.blend
        if blend is None or shares is None:
            return float(means[0])
        in_samples = normalised(shares / means) if blend.by_tokens else shares
        return float(in_samples @ means)

    def _of_source(self, number: int, difficulties: Difficulties, limit: LengthLimit | None) -> float:
        """Of several metrics, the one that moves the mean most stands for all, which spares a scan of the data."""
        whole = self._of_whole_source(number, limit)
        pool = self._curriculum.pool.members.get(number)
        if pool is None:
            return whole
        if pool.runs_ahead and self._may_draw_most:  # a whole pass gives all that is ever admitted
            difficulties = pool.plan.fixed_difficulties(LAST_STEP)
        means = [whole]
        for metric in pool.filters:
            if metric.config.is_foreseeable:
                local_ids = self._admitted_by(metric, difficulties[metric.name])
                means.append(self._mean(number, local_ids, limit) if len(local_ids) else whole)
        return max(means, key=lambda mean: abs(mean - whole))

    def _measure_whole_source(self, number: int, limit: LengthLimit | None) -> float:
        return self._mean(number, self._spread(self._sizes[number]), limit)

    @cached_property
    def _may_draw_most(self) -> bool:
        """Of the data."""
        total_tokens = self._curriculum.settings.sampling.total_tokens
        size = len(self._lengths)
        data_tokens = size * self._lengths.take(self._spread(size)).mean()
        return total_tokens is None or bool(2 * total_tokens > data_tokens)

    def _admitted_by(self, metric: Filter, threshold: Number) -> Array:
        retired = metric.retired(threshold)
        local_ids: Array = metric.easy_first.take(retired + self._spread(metric.cut(threshold) - retired))
        metric.index.check_range(local_ids)
        return local_ids

    def _spread(self, size: int) -> Array:
        """Places below `size`, evenly but at no fixed distance, which could fall in with a pattern of the data."""
        if size <= self._most_measured:
            return np.arange(size)
        fractions = np.arange(self._most_measured) * _GOLDEN_RATIO % 1
        return np.asarray((fractions * size).astype(np.int64))

    def _mean(self, number: int, local_ids: Array, limit: LengthLimit | None) -> float:
        if not len(local_ids):
            return 0
        ids = local_ids.astype(np.int64)
        if self._layout is not None:
            ids = self._layout.ids(np.full(len(ids), number), ids)
        return float(limited(self._lengths.take(ids), limit).mean())
