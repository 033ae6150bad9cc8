"""Holds what a run knows of its samples: their number, scores, lengths and sources. It knows no steps."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from curriculum_sampler.config.settings import Settings
from curriculum_sampler.data.filters import Filter, open_filter
from curriculum_sampler.data.layout import Layout
from curriculum_sampler.data.weights import MAX_WEIGHTED_SAMPLES, Weights, open_weights
from curriculum_sampler.errors import ConfigError, IndexFileError, whole_number
from curriculum_sampler.index.digests import whole_fingerprint
from curriculum_sampler.index.equal_lengths import equal_lengths, windows_of
from curriculum_sampler.index.reader import Index
from curriculum_sampler.index.scored_windows import WindowsIdentity, check_scored
from curriculum_sampler.index.token_counts import TokenCounts, counts_from_array, open_counts
from curriculum_sampler.support.files import digest
from curriculum_sampler.support.limits import MAX_SAMPLES
from curriculum_sampler.support.watched import WatchedFile


class EachLength(NamedTuple):
    """Stands in for `lengths`, for a command that knows of the data only its windows' length."""

    tokens: int


class GivenData(NamedTuple):
    """The data as a caller gives it. What is None comes from the config, or from the other fields."""

    num_samples: int | None = None
    scores: Mapping[str, Any] | None = None
    lengths: Any = None
    sources: Any = None
    sample_weights: Any = None

    @property
    def windows(self) -> WindowsIdentity | None:
        """The token windows that the lengths are of."""
        return windows_of(self.lengths)

    @property
    def additions(self) -> list[str]:
        """List what this data has that DeepSpeed does not."""
        return [name for name in ("lengths", "sample_weights") if getattr(self, name) is not None]


@dataclass(frozen=True, eq=False)
class Data:
    num_samples: int
    indexes: Mapping[str, Index]  # by the name of their metric, in the order of those names
    lengths: TokenCounts | None
    layout: Layout | None  # of a mixture's sources
    files: tuple[WatchedFile, ...]  # those that all of this is mapped from
    additions: tuple[str, ...]
    # Both are worked out when the data is opened, so that a run whose files are harmed later can still save.
    index_fingerprint: str
    lengths_fingerprint: str
    whole_fingerprints: Mapping[str, str]  # of the indexes that the first covers in spots, by words that name each
    of_source: str = ""  # words that name it in a message, where it is one source of a mixture
    weights: Weights | None = None
    draws_per_epoch: int | None = None  # `samples_per_epoch`

    @property
    def given_indexes(self) -> Mapping[str, Index]:
        """Give the indexes whose scores the user gave."""
        return self.indexes

    @cached_property
    def whole_digest(self) -> str:
        """Digest every id in the indexes, where the fingerprint covers only spots."""
        return digest(self.num_samples, *(index.ids for index in self.indexes.values()))

    def to_portable(self, ids: list[int]) -> list[int]:
        """Ids as a state holds them."""
        return ids

    def from_portable(self, ids: list[int], saved_source: Mapping[str, Any]) -> list[int]:
        return ids


def open_data(
    settings: Settings, given: GivenData, source_name: str | None = None, windows: WindowsIdentity | None = None
) -> Data:
    """`windows` are those of one source, whose lengths are not given."""
    settings.refuse_under_deepspeed_order(settings.additions + given.additions)
    is_each = isinstance(given.lengths, EachLength)
    lengths = None if is_each else _open_lengths(settings, given.lengths)
    num_samples = given.num_samples
    if num_samples is not None:
        num_samples = whole_number("num_samples", num_samples, 1, MAX_SAMPLES)
    filters = _open_filters(settings, {} if given.scores is None else given.scores)
    if num_samples is None:
        num_samples = _size_in_files(settings, lengths, filters, given.sample_weights)
    if is_each:
        lengths = counts_from_array(equal_lengths(given.lengths.tokens, num_samples))

    of_source = "" if source_name is None else f" of source {source_name!r}"
    if lengths is not None:
        windows = lengths.windows
    for each in filters:
        if windows is not None and each.index.paths is not None:
            check_scored(each.index.origin, windows)
        if len(each.index) != num_samples:
            raise IndexFileError(
                f"Metric {each.name!r}: {each.index.origin} covers {len(each.index)} samples, but the dataset"
                f"{of_source} has {num_samples}.",
                "Score the dataset that you train on.",
            )
    files = [file for each in filters for file in each.index.files]
    if lengths is not None:
        lengths.check_size(num_samples)
        files += lengths.files

    # A state has fixed keys, so the metrics go into one JSON text.
    fingerprints = {each.name: each.index.fingerprint(each.by_value, each.goes_by_ties) for each in filters}
    whole = {each.name: whole_fingerprint(each.index, each.by_value, each.goes_by_ties) for each in filters}
    return Data(
        num_samples=num_samples,
        indexes={each.name: each.index for each in filters},
        lengths=lengths,
        layout=None,
        files=tuple(files),
        additions=tuple(given.additions),
        index_fingerprint=json.dumps(fingerprints, sort_keys=True),
        lengths_fingerprint="" if lengths is None else lengths.fingerprint,
        whole_fingerprints={f"{name!r}{of_source}": found for name, found in whole.items() if found},
        of_source=of_source,
        weights=None if given.sample_weights is None else open_weights(given.sample_weights, num_samples, of_source),
        draws_per_epoch=_draws_per_epoch(settings, given),
    )


def _draws_per_epoch(settings: Settings, given: GivenData) -> int | None:
    draws = settings.sampling.samples_per_epoch
    if draws is None:
        return None
    if given.sample_weights is None:
        raise ConfigError(
            f"{settings.origin} has samples_per_epoch, and there are no sample_weights to share those draws out.",
            "Give weights, which may all be 1, or end the run with total_steps.",
        )
    return whole_number("samples_per_epoch", draws, 1, MAX_WEIGHTED_SAMPLES)


def _open_lengths(settings: Settings, given: Any) -> TokenCounts | None:
    if given is not None:
        return counts_from_array(given)
    folder = settings.sampling.dynamic_batching.metrics_path
    return open_counts(folder) if folder else None


def _open_filters(settings: Settings, scores: Mapping[str, Any]) -> list[Filter]:
    """Open the filters by name, so that the order of the config's entries does not matter."""
    settings.check_metric_names("scores", scores)
    metrics = sorted(settings.learning.curriculum_metrics.items())
    return [open_filter(name, metric, scores.get(name), settings.origin) for name, metric in metrics if metric.filters]


def _size_in_files(settings: Settings, lengths: TokenCounts | None, filters: list[Filter], weights: Any) -> int:
    if lengths is not None:
        return len(lengths.values)
    if filters:
        return len(filters[0].index)
    if weights is not None:
        return len(open_weights(weights, None))
    raise ConfigError(f"{settings.origin} has no index to take the dataset's size from.", "Pass --num-samples.")
