"""A filtering metric: from a threshold to a cut, the number of samples that it admits from the easy end."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from curriculum_sampler.config.metric import MetricConfig
from curriculum_sampler.config.values import Number, exact
from curriculum_sampler.errors import ConfigError, IndexFileError
from curriculum_sampler.index.binidx import smallest_dtype
from curriculum_sampler.index.high_first import HighFirst
from curriculum_sampler.index.reader import Index, index_from_scores, open_index, open_with_siblings
from curriculum_sampler.support.files import Array, pieces


@dataclass(frozen=True)
class Filter:
    name: str
    config: MetricConfig
    index: Index

    def __post_init__(self) -> None:
        needs_ties = self.goes_by_ties or self.config.window is not None
        if needs_ties and not self.index.knows_ties:
            raise IndexFileError(
                f"Metric {self.name!r}: {self.index.origin} is a percentile_merged file, whose rows mix scores. A "
                'quantile, a window and "easy": "high" must know which samples tie.',
                f"Use {self.index.origin.removesuffix('_percentile_merged')}.",
            )

    @property
    def by_value(self) -> bool:
        return self.config.difficulty_type == "value"

    @property
    def is_high_first(self) -> bool:
        return self.config.easy == "high"

    @property
    def goes_by_ties(self) -> bool:
        return self.is_high_first or self.config.difficulty_type == "quantile"

    @cached_property
    def easy_first(self) -> Array | HighFirst:
        """The ids from easy to hard."""
        return HighFirst(self.index) if self.is_high_first else self.index.ids

    @cached_property
    def _places(self) -> Array:
        """Give each sample's place in `easy_first`."""
        self.index.check_all_ids()
        places = np.empty(len(self.index), smallest_dtype(0, len(self.index)))
        for start, piece in pieces(places):
            end = start + len(piece)
            places[self.easy_first[start:end].astype(np.intp)] = np.arange(start, end)
        return places

    def places_of(self, ids: Array) -> Array:
        """The first call reads the whole index."""
        return self._places.take(ids)

    def admits(self, ids: Array, threshold: Number) -> Array:
        """A flag for each id. Unless all samples are admitted, the first call reads the whole index."""
        retired = self.retired(threshold)
        cut = self.cut(threshold)
        if not len(ids) or cut - retired == len(self.index):
            return np.ones(len(ids), bool)
        places = self.places_of(ids)
        return np.asarray((retired <= places) & (places < cut))

    def cut(self, threshold: Number | Fraction) -> int:
        """Count the samples that are no harder than the threshold."""
        if self.by_value:
            return self._value_cut(threshold if isinstance(threshold, int) else float(threshold))
        level = threshold if isinstance(threshold, Fraction) else exact(threshold)
        if self.config.difficulty_type == "quantile":
            return self._quantile_cut(level)
        return self._percentile_cut(level)

    def _value_cut(self, score: Number) -> int:
        if self.is_high_first:
            return len(self.index) - self.index.count_below(score)
        return self.index.count_up_to(score)

    def _quantile_cut(self, quantile: int | Fraction) -> int:
        """Samples that tie are admitted together."""
        if quantile <= 0:
            return 0
        last_place = math.ceil(len(self.index) * quantile) - 1
        _, end_of_ties = self.ties_at(last_place)
        return end_of_ties

    def _percentile_cut(self, percentile: int | Fraction) -> int:
        """Count as DeepSpeed does: `max_difficulty` stands for all samples, and each point for a whole number."""
        size = len(self.index)
        top = exact(self.config.max_difficulty)
        if percentile >= top:
            return size
        samples_per_point = size // top
        cut = samples_per_point * percentile if samples_per_point else size * percentile // top
        return max(0, int(cut))

    def retired(self, threshold: Number) -> int:
        """Count the easiest samples that the window has passed. The hardest admitted score always stays."""
        if self.config.window is None:
            return 0
        cut = self.cut(threshold)
        if not cut:
            return 0
        easy_end = exact(threshold) - self.config.sign * exact(self.config.window)
        start_of_hardest, _ = self.ties_at(cut - 1)
        return min(self.cut(easy_end), start_of_hardest)

    def ties_at(self, place: int) -> tuple[int, int]:
        """The start and end, in `easy_first`, of the samples that have the score at this place."""
        if not self.is_high_first:
            return self.index.ties_at(place)
        size = len(self.index)
        start, end = self.index.ties_at(size - 1 - place)
        return size - end, size - start

    def score_at(self, place: int, index: Index) -> Number:
        """The score at a place from the easy end. `index` is what `index_with_scores` gave."""
        return index.score_at(len(index) - 1 - place if self.is_high_first else place)

    def index_with_scores(self) -> Index:
        """Give the index with its scores, for reports.

        A percentile metric samples without them, so they are opened here.
        """
        if self.index.values is not None:
            return self.index
        try:
            return open_with_siblings(self.index.origin)
        except IndexFileError:
            return self.index

    def describe(self, threshold: Number) -> str:
        index = self.index_with_scores()
        end = "highest" if self.is_high_first else "lowest"
        easiest = "" if index.values is None else f" (its {end} score is {self.score_at(0, index)})"
        kind = self.config.difficulty_type
        count = self.cut(threshold) - self.retired(threshold)
        return f"metric {self.name!r} admits {count:,} samples at {kind} threshold {threshold}{easiest}"


def open_filter(name: str, config: MetricConfig, scores: Any, origin: str) -> Filter:
    if scores is not None:
        index = scores if isinstance(scores, Index) else index_from_scores(scores, name)
        return Filter(name, config, index)

    def path_under(key: str) -> str:
        path: str | None = getattr(config, key)
        if path is None:
            raise ConfigError(
                f"{origin}: metric {name!r} has no {key}.",
                lambda wording: f"Add it, or pass {wording.scores_keyword}={{{name!r}: ...}}.",
            )
        return path

    sample_path = path_under("index_to_sample_path")
    metric_path = path_under("index_to_metric_path") if config.difficulty_type == "value" else None
    return Filter(name, config, open_index(sample_path, metric_path))
