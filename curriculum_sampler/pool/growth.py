"""A curriculum as it was before samples were added at the end of its data, or of its sources.

It is made from today's data. Whether that is what a saved run had, the state's fingerprints tell.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from curriculum_sampler.data.data import GivenData, open_data
from curriculum_sampler.data.mixture import MixedData
from curriculum_sampler.index.equal_lengths import equal_lengths, is_one_number
from curriculum_sampler.index.reader import Index
from curriculum_sampler.index.token_counts import TokenCounts
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.mixture import open_mixed_curriculum
from curriculum_sampler.pool.pool import Pool
from curriculum_sampler.support.files import Array


def with_first_samples(curriculum: Curriculum, size: int) -> Curriculum:
    """Cut one that is no mixture down to its first samples."""
    data = curriculum.data
    if size == data.num_samples:
        return curriculum
    scores = {name: _first_of(index, size) for name, index in data.indexes.items()}
    lengths = None if data.lengths is None else _lengths_of(data.lengths, slice(size), size)
    weights = None if data.weights is None else data.weights.values[:size]
    given = GivenData(size, scores, lengths, sample_weights=weights)
    smaller = replace(open_data(curriculum.settings, given), of_source=data.of_source)
    pool = Pool(smaller, curriculum.plan, curriculum.order_kind, curriculum.pool.cache)
    return _knowing_its_indexes(replace(curriculum, pool=pool))


def with_first_of_sources(curriculum: Curriculum, data: MixedData, sizes: Mapping[str, int]) -> Curriculum:
    """Cut a mixture down to the first samples of each source. `sizes` names every source, in the dataset's order."""
    layout = data.layout
    sources: Any = dict(sizes)
    kept: Any = None
    has_own_lengths = data.lengths is not None and (data.lengths.widths or not is_one_number(data.lengths.values))
    if layout.is_interleaved or data.indexes or has_own_lengths or data.weights is not None:
        kept = np.zeros(layout.size, bool)
        for number, name in enumerate(layout.names):
            kept[layout.ids(np.full(sizes[name], number), np.arange(sizes[name]))] = True
    if layout.is_interleaved:
        sources = layout.as_argument()[kept]

    scores = {name: index.only(kept, renumbered=kept.cumsum() - 1) for name, index in data.indexes.items()}
    for number, part in data.parts.items():
        if part.has_own_metrics:
            size = sizes[layout.names[number]]
            scores |= {name: _first_of(index, size) for name, index in part.data.indexes.items()}
    total = sum(sizes.values())
    lengths = None if data.lengths is None else _lengths_of(data.lengths, kept, total)
    settings = curriculum.settings.for_other_sizes()
    given = GivenData(total, scores, lengths, sources, None if data.weights is None else data.weights.values[kept])
    smaller = open_mixed_curriculum(settings, given, curriculum.pool.cache, curriculum.messenger)
    plan = replace(curriculum.plan, blend=smaller.plan.on(curriculum.plan.clock).blend)
    return _knowing_its_indexes(replace(curriculum, pool=smaller.pool.under(plan)))


def _knowing_its_indexes(curriculum: Curriculum) -> Curriculum:
    """The ids that the config excludes are those of today's data, so they are left out."""
    contents = replace(curriculum.contents, indexes=curriculum.data.whole_fingerprints)
    return replace(curriculum, contents=contents, excluded=curriculum.excluded[:0])


def _first_of(index: Index, size: int) -> Index:
    kept = np.zeros(len(index), bool)
    kept[:size] = True
    return index.only(kept)


def _lengths_of(lengths: TokenCounts, kept: Array | slice, count: int) -> Any:
    is_equal = is_one_number(lengths.values) and not lengths.widths
    return equal_lengths(lengths.longest, count) if is_equal else lengths.as_argument(kept)
