"""A filtering metric: from a threshold to a cut, the number of samples it admits from the front of its index."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from curriculum_sampler.config.schema import MetricConfig, Number
from curriculum_sampler.errors import ConfigError, IndexFileError
from curriculum_sampler.index.reader import Index, index_from_scores, open_index, open_with_siblings


@dataclass(frozen=True)
class Filter:
    name: str
    config: MetricConfig
    index: Index

    @property
    def by_value(self) -> bool:
        return self.config.difficulty_type == "value"

    def cut(self, threshold: Number) -> int:
        if self.by_value:
            return self.index.count_up_to(threshold)
        size = len(self.index)
        if threshold >= self.config.max_difficulty:
            return size
        level, top = _exact(threshold), _exact(self.config.max_difficulty)
        unit = size // top
        return max(0, int(unit * level if unit else size * level // top))

    def index_with_scores(self) -> Index:
        """For reports. A percentile metric opens no scores to sample, and may have none."""
        if self.index.values is not None:
            return self.index
        try:
            return open_with_siblings(self.index.source)
        except IndexFileError:
            return self.index

    def describe(self, threshold: Number) -> str:
        index = self.index_with_scores()
        lowest = "" if index.values is None else f" (its lowest score is {index.score_at(0)})"
        kind = self.config.difficulty_type
        return f"metric {self.name!r} admits {self.cut(threshold):,} samples at {kind} threshold {threshold}{lowest}"


def _exact(number: Number) -> int | Fraction:
    """The number as it was written, so that 0.29 of 100 is 29."""
    return number if isinstance(number, int) else Fraction(str(number))


def open_filter(name: str, config: MetricConfig, scores: Any, source: str) -> Filter:
    if scores is not None:
        return Filter(name, config, index_from_scores(scores, name))

    def path_under(key: str) -> str:
        path: str | None = getattr(config, key)
        if path is None:
            raise ConfigError(f"{source}: metric {name!r} has no {key}.", f"Add it, or pass scores={{{name!r}: ...}}.")
        return path

    sample_path = path_under("index_to_sample_path")
    metric_path = path_under("index_to_metric_path") if config.difficulty_type == "value" else None
    return Filter(name, config, open_index(sample_path, metric_path))
