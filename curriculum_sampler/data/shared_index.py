"""An index that the sources of a mixture share, as one index for each source."""

import numpy as np

from curriculum_sampler.data.layout import Layout
from curriculum_sampler.index.binidx import SMALL, smallest_dtype
from curriculum_sampler.index.reader import Index
from curriculum_sampler.index.scores import run_starts
from curriculum_sampler.support.cache import Cache, default_folder
from curriculum_sampler.support.files import Array, digest, pieces


def by_source(index: Index, layout: Layout, cache: Cache) -> list[Index]:
    """Give each source an index over its local ids. Those of a large index are cached, so that ranks share them."""
    if len(index) <= SMALL or (cache.folder is None and index.paths is None):
        arrays = _split(index, layout)
    else:
        scores = () if index.values is None else (index.values.dtype.str, index.values)
        name = digest("by source", layout.fingerprint, index.ids.dtype.str, index.ids, index.offsets, *scores)
        own_cache = Cache(cache.folder or default_folder(), cache.messenger, cache.writable, cache.in_use)
        arrays = own_cache.fetch(name, lambda: _split(index, layout))
    ids, offsets, row_counts, *values = arrays
    own_ids = np.split(ids, layout.sizes.cumsum()[:-1])
    own_offsets = np.split(offsets, row_counts.cumsum()[:-1])
    own_values = np.split(values[0], row_counts.cumsum()[:-1]) if values else [None for _ in layout.names]
    origins = (f"source {name!r} of {index.origin}" for name in layout.names)
    return list(map(Index, origins, own_ids, own_values, own_offsets))


def _split(index: Index, layout: Layout) -> list[Array]:
    """Give the sources' ids in turn, the starts of their rows, their numbers of rows, and any scores of those."""
    index.check_all_ids()
    ids = np.empty(len(index), index.ids.dtype)
    row_sizes = np.diff(index.offsets // index.offset_scale, append=len(index))
    row_of_place = np.arange(len(row_sizes), dtype=smallest_dtype(0, len(row_sizes))).repeat(row_sizes)
    rows = np.empty_like(row_of_place)
    next_places = layout.sizes.cumsum() - layout.sizes
    for start, piece in pieces(index.ids):
        sources, local_ids = layout.locate(piece.astype(np.int64))
        in_turn = sources.argsort(kind="stable")
        counts = np.bincount(sources, minlength=len(layout.names))
        places = np.arange(len(piece)) + (next_places - counts.cumsum() + counts).repeat(counts)
        ids[places] = local_ids[in_turn]
        rows[places] = row_of_place[start + in_turn]
        next_places += counts

    own_rows = np.split(rows, layout.sizes.cumsum()[:-1])
    starts = [run_starts(each)[: len(each)] for each in own_rows]
    arrays = [ids, np.concatenate(starts), np.array([len(each) for each in starts])]
    if index.values is not None:
        arrays.append(np.concatenate([index.values[each[own]] for each, own in zip(own_rows, starts, strict=True)]))
    return arrays
