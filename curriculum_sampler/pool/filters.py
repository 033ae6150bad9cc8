"""A filtering metric: from a threshold to a cut, the number of samples that it admits from the easy end."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from curriculum_sampler.config.metric import MetricConfig
from curriculum_sampler.config.values import Number, exact
from curriculum_sampler.errors import ConfigError, IndexFileError, wording_in_force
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
        if (self.goes_by_ties or self.config.window is not None) and not self.index.knows_ties:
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
        """Each sample's place in the order."""
        self.index.check_all_ids()
        places = np.empty(len(self.index), smallest_dtype(0, len(self.index)))
        for start, piece in pieces(places):
            end = start + len(piece)
            places[self.easy_first[start:end].astype(np.intp)] = np.arange(start, end)
        return places

    def admits(self, ids: Array, threshold: Number) -> Array:
        """A flag for each. Unless all samples are admitted, the first call reads the whole index."""
        retired, cut = self.retired(threshold), self.cut(threshold)
        if not len(ids) or cut - retired == len(self.index):
            return np.ones(len(ids), bool)
        places = self._places.take(ids)
        return np.asarray((retired <= places) & (places < cut))

    def cut(self, threshold: Number | Fraction) -> int:
        size = len(self.index)
        if self.by_value:
            score = threshold if isinstance(threshold, int) else float(threshold)
            return size - self.index.count_below(score) if self.is_high_first else self.index.count_up_to(score)
        level = threshold if isinstance(threshold, Fraction) else exact(threshold)
        if self.config.difficulty_type == "quantile":
            return self._ties_at(math.ceil(size * level) - 1)[1] if level > 0 else 0
        if level >= (top := exact(self.config.max_difficulty)):
            return size
        unit = size // top
        return max(0, int(unit * level if unit else size * level // top))

    def retired(self, threshold: Number) -> int:
        """How many of the easiest the window has passed. The hardest admitted score always stays."""
        if self.config.window is None or not (cut := self.cut(threshold)):
            return 0
        easier = exact(threshold) - self.config.sign * exact(self.config.window)
        return min(self.cut(easier), self._ties_at(cut - 1)[0])

    def _ties_at(self, place: int) -> tuple[int, int]:
        if not self.is_high_first:
            return self.index.ties_at(place)
        size = len(self.index)
        start, end = self.index.ties_at(size - 1 - place)
        return size - end, size - start

    def score_at(self, place: int, index: Index) -> Number:
        """At a place from the easy end, in `index_with_scores`."""
        return index.score_at(len(index) - 1 - place if self.is_high_first else place)

    def index_with_scores(self) -> Index:
        """For reports. A percentile metric opens no scores to sample, and may have none."""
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
        kind, count = self.config.difficulty_type, self.cut(threshold) - self.retired(threshold)
        return f"metric {self.name!r} admits {count:,} samples at {kind} threshold {threshold}{easiest}"


def open_filter(name: str, config: MetricConfig, scores: Any, origin: str) -> Filter:
    if scores is not None:
        return Filter(name, config, scores if isinstance(scores, Index) else index_from_scores(scores, name))

    def path_under(key: str) -> str:
        path: str | None = getattr(config, key)
        if path is None:
            remedy = f"Add it, or pass {wording_in_force().scores_keyword}={{{name!r}: ...}}."
            raise ConfigError(f"{origin}: metric {name!r} has no {key}.", remedy)
        return path

    sample_path = path_under("index_to_sample_path")
    metric_path = path_under("index_to_metric_path") if config.difficulty_type == "value" else None
    return Filter(name, config, open_index(sample_path, metric_path))
