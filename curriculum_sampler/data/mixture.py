"""The data of a mixture. Each source has its own identity, so that the others may change around it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.mixture import MixtureConfig
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.data.data import Data, GivenData, open_data
from curriculum_sampler.data.layout import Layout, open_layout
from curriculum_sampler.data.shared_index import by_source
from curriculum_sampler.errors import whole_number
from curriculum_sampler.index.reader import Index
from curriculum_sampler.index.token_counts import digest_of_counts, total_of_counts
from curriculum_sampler.support.cache import Cache
from curriculum_sampler.support.files import Array, digest
from curriculum_sampler.support.limits import MAX_SAMPLES

_DIGEST_LENGTH = 16


class Part(NamedTuple):
    """A source that has samples, and weights or a metric that filters them. Its ids count from 0."""

    settings: Settings
    data: Data
    has_own_metrics: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedData(Data):
    """Holds a mixture's data. Its arrays and lists have an entry per source, by number."""

    layout: Layout
    parts: Mapping[int, Part]
    tokens: Array | None
    length_digests: list[str]
    score_digests: list[str]

    @property
    def given_indexes(self) -> Mapping[str, Index]:
        indexes = dict(self.indexes)
        for part in self.parts.values():
            if part.has_own_metrics:
                indexes |= part.data.indexes
        return indexes

    def to_portable(self, ids: list[int]) -> list[int]:
        return self.layout.portable(ids) if ids else ids

    def from_portable(self, ids: list[int], saved_source: Mapping[str, Any]) -> list[int]:
        return self.layout.from_portable(ids, saved_source["names"], saved_source["sizes"]) if ids else ids


def open_mixed_data(settings: Settings, given: GivenData, cache: Cache) -> MixedData:
    settings.refuse_under_deepspeed_order(["mixture"])
    num_samples = given.num_samples
    if num_samples is not None:
        num_samples = whole_number("num_samples", num_samples, 1, MAX_SAMPLES)
    sources = given.sources
    if sources is None and given.windows is not None and settings.mixture is not None:
        sources = given.windows.sizes_of(settings.mixture.names)
    layout = open_layout(settings, sources, num_samples)
    whole = open_data(settings, given._replace(num_samples=layout.size))
    parts = _open_parts(settings, layout, whole, given.scores or {}, cache)

    score_digests = ["" for _ in layout.names]
    files = list(whole.files)
    whole_fingerprints: dict[str, str] = {}
    for number, part in parts.items():
        if part.data.indexes or settings.results is not None:
            score_digests[number] = digest(part.data.index_fingerprint, part.settings.order_kind.name)[:_DIGEST_LENGTH]
        files += part.data.files
        whole_fingerprints |= part.data.whole_fingerprints

    tokens = None
    length_digests = ["" for _ in layout.names]
    if whole.lengths is not None:
        rows = [layout.rows(number) for number in range(len(layout.names))]
        tokens = np.array([total_of_counts(whole.lengths.values[own]) for own in rows], np.int64)
        length_digests = [digest_of_counts(whole.lengths.of_inputs[own])[:_DIGEST_LENGTH] for own in rows]

    return MixedData(
        num_samples=layout.size,
        indexes=whole.indexes,
        lengths=whole.lengths,
        layout=layout,
        files=tuple(files),
        additions=whole.additions if settings.mixture else (*whole.additions, "sources"),
        index_fingerprint="{}",
        lengths_fingerprint="",
        whole_fingerprints=whole_fingerprints,
        weights=whole.weights,
        draws_per_epoch=whole.draws_per_epoch,
        parts=parts,
        tokens=tokens,
        length_digests=length_digests,
        score_digests=score_digests,
    )


def _open_parts(
    settings: Settings, layout: Layout, whole: Data, scores: Mapping[str, Any], cache: Cache
) -> dict[int, Part]:
    config = settings.mixture or MixtureConfig()
    shared_indexes = {name: by_source(index, layout, cache) for name, index in whole.indexes.items()}
    windows = None if whole.lengths is None else whole.lengths.windows
    parts = {}
    for number, name in enumerate(layout.names):
        own_metrics = config.own_metrics(name)
        metrics = settings.learning.curriculum_metrics if own_metrics is None else own_metrics
        size = layout.listed[name]
        needs_own_source = settings.results is not None or any(metric.filters for metric in metrics.values())
        if not size or not (needs_own_source or whole.weights is not None):
            continue
        if not needs_own_source:
            metrics, own_scores = {}, {}
        elif own_metrics is None:
            own_scores = {metric: own[number] for metric, own in shared_indexes.items()}
        else:
            own_scores = {metric: _rows_of(layout, number, scores[metric]) for metric in metrics if metric in scores}
        alone = settings.alone(metrics)
        own_windows = None if windows is None else windows.of_source(name)
        own_weights = None if whole.weights is None else whole.weights.values[layout.rows(number)]
        data = open_data(alone, GivenData(size, own_scores, sample_weights=own_weights), name, own_windows)
        parts[number] = Part(alone, data, has_own_metrics=own_metrics is not None)
    return parts


def _rows_of(layout: Layout, source: int, scores: Any) -> Any:
    """A source's own scores may also be given for the whole dataset, as a column is."""
    rows = layout.rows(source)
    if isinstance(scores, np.ndarray) and scores.shape == (layout.size,):
        return scores[rows]
    if isinstance(scores, list) and len(scores) == layout.size:
        return [scores[row] for row in np.arange(layout.size)[rows]]
    return scores
