"""A config joined to a dataset: the schedules, the indexes, and the fingerprint that identifies both."""

import heapq
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import Any, TypeAlias

from curriculum_sampler.config.schema import Number
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.errors import ConfigError, IndexFileError, mismatch_error, show, suggest, whole_number
from curriculum_sampler.pool.clusters import Clusters, Cuts, Grouping, OneMetric
from curriculum_sampler.pool.filters import open_filter
from curriculum_sampler.pool.intersection import Intersection, is_rising
from curriculum_sampler.pool.schedules import Custom, Ramp, build_schedule
from curriculum_sampler.support.cache import Cache
from curriculum_sampler.support.files import digest
from curriculum_sampler.support.messages import Messenger

MAX_SAMPLES = 2**48
MAX_STEPS = 2**62
MAX_PLANNED_CHANGES = 2**16

# By metric, in the config's order.
Difficulties: TypeAlias = Mapping[str, Number]
ScheduleFunctions: TypeAlias = Mapping[str, Callable[[int], Any]]


class Curriculum:
    def __init__(
        self, settings: Settings, num_samples: int | None, scores: Mapping[str, Any] | None, messenger: Messenger
    ) -> None:
        """With `num_samples` None, the dataset's size is taken from the index."""
        self.settings = settings
        self.messenger = messenger
        self.metrics = settings.metrics
        self.is_plain = not self.metrics
        self.order = "keyed" if self.is_plain else settings.learning.order
        if num_samples is not None:
            num_samples = whole_number("num_samples", num_samples, 1, MAX_SAMPLES)
        scores = {} if scores is None else scores
        self._check_metric_names("scores", scores)
        # By name, so that the order of the config's entries does not matter.
        self.filters = [
            open_filter(name, metric, scores.get(name), settings.source)
            for name, metric in sorted(self.metrics.items())
            if metric.filters
        ]
        if num_samples is None and not self.filters:
            raise ConfigError(f"{settings.source} has no index to take the dataset's size from.", "Pass --num-samples.")
        self.num_samples = len(self.filters[0].index) if num_samples is None else num_samples
        for each in self.filters:
            if len(each.index) != self.num_samples:
                raise IndexFileError(
                    f"Metric {each.name!r}: {each.index.source} covers {len(each.index)} samples, but the dataset has "
                    f"{self.num_samples}.",
                    "Score the dataset that you train on.",
                )
        self._schedules = {name: build_schedule(name, metric) for name, metric in self.metrics.items()}
        self.ramps = {name: schedule for name, schedule in self._schedules.items() if isinstance(schedule, Ramp)}
        self.custom_functions: ScheduleFunctions = {}
        folder = settings.learning.data_cluster_path
        self.cache = Cache(None if folder is None else Path(folder).absolute(), messenger)
        self._index_files = [file for each in self.filters for file in each.index.files]
        self.fingerprint = self._fingerprint()  # now, so that a run whose index is later harmed can still save

    def check_files(self) -> None:
        """Call it before anything that reads an index."""
        for file in self._index_files + self.cache.in_use:
            file.check()

    def _check_metric_names(self, argument: str, by_metric: object) -> None:
        if not isinstance(by_metric, Mapping):
            raise ConfigError(f"{argument} is {show(by_metric)}.", "Give a dict with an entry per metric name.")
        for name in by_metric:
            # With the curriculum off they are ignored, so that one script also runs the baseline.
            if name not in self.metrics and not self.is_plain:
                raise ConfigError(
                    f"{argument} names {show(name)}, which is no metric of {self.settings.source}.",
                    suggest(name, self.metrics),
                )

    def set_custom_schedules(self, functions: ScheduleFunctions) -> None:
        self._check_metric_names("The custom schedule", functions)
        if self.is_plain:
            return
        for name, function in functions.items():
            if not callable(function):
                raise ConfigError(
                    f"The custom schedule of {name!r} is {show(function)}.", "Give a function of the step."
                )
            if (kind := self.metrics[name].schedule_type) != "custom":
                raise ConfigError(
                    f'Metric {name!r} has schedule_type "{kind}".', 'Set it to "custom" to use a function.'
                )
        self.custom_functions = {**self.custom_functions, **functions}
        self._schedules.update({name: Custom(name, function) for name, function in functions.items()})

    def difficulties(self, step: int) -> Difficulties:
        return {name: schedule(step) for name, schedule in self._schedules.items()}

    def fixed_difficulties(self, step: int) -> Difficulties:
        """As `difficulties`, but calls no function of the user's: a custom schedule reports its minimum."""
        return {
            name: self.metrics[name].min_difficulty if isinstance(schedule, Custom) else schedule(step)
            for name, schedule in self._schedules.items()
        }

    def in_order(self, difficulties: Difficulties) -> Difficulties:
        return {name: difficulties[name] for name in self.metrics}

    def cuts(self, difficulties: Difficulties) -> Cuts:
        return tuple([each.cut(difficulties[each.name]) for each in self.filters]) or (self.num_samples,)

    def stretches(self, first: int, last: int) -> Iterator[tuple[int, int, Difficulties]]:
        """The steps from `first` to `last`, in runs of (first, last, difficulties) over which no schedule moves."""
        starts = self._change_steps(self.metrics, first, last) if first <= last else ()
        for start, following in pairwise(chain(starts, [last + 1])):
            yield start, following - 1, self.difficulties(start)

    def _change_steps(self, names: Iterable[str], first: int, last: int) -> Iterator[int]:
        changes = (self._schedules[name].change_steps(first, last) for name in names)
        return (step for step, _ in groupby(heapq.merge([first], *changes)))

    @property
    def filters_by_custom_schedule(self) -> bool:
        return any(each.config.schedule_type == "custom" for each in self.filters)

    @cached_property
    def grouping(self) -> Grouping:
        if len(self.filters) > 1:
            return Intersection([each.index for each in self.filters], self._rising_course(), self.cache)
        return OneMetric(self.filters[0].index if self.filters else None)

    def _rising_course(self) -> list[Cuts]:
        if self.filters_by_custom_schedule:
            return []
        changes = self._change_steps([each.name for each in self.filters], 1, MAX_STEPS)
        if len(steps := list(islice(changes, MAX_PLANNED_CHANGES + 1))) > MAX_PLANNED_CHANGES:
            return []
        course = [cuts for cuts, _ in groupby(self.cuts(self.fixed_difficulties(step)) for step in steps)]
        return course if is_rising(course) else []

    def admit(self, before: Clusters, step: int, difficulties: Difficulties) -> Clusters:
        """The clusters under new thresholds: `before` itself, if they make the same cuts. An empty pool is an error."""
        cuts = self.cuts(difficulties)
        clusters = before if cuts == before.cuts else self.grouping.refine(before, cuts)
        if clusters.pool_size:
            return clusters
        reasons = "; ".join(each.describe(difficulties[each.name]) for each in self.filters)
        overlap = ", and no sample passes all of them" if len(self.filters) > 1 else ""
        raise ConfigError(
            f"The pool is empty at step {step}: {reasons}{overlap}.",
            "Raise min_difficulty, or the schedule at that step.",
        )

    def check_clusters(self, rebuilt: Clusters, difficulties: Difficulties, saved_sizes: list[int]) -> Clusters:
        """Clusters rebuilt from a state's history, under its last thresholds, which need not have made a difference."""
        if len(rebuilt) and rebuilt.cuts != (cuts := self.cuts(difficulties)):
            rebuilt = self.grouping.refine(rebuilt, cuts)
        if rebuilt.sizes.tolist() != saved_sizes or (len(rebuilt) and not rebuilt.pool_size):
            raise mismatch_error(["the index gives clusters of other sizes"])
        return rebuilt

    @cached_property
    def whole_digest(self) -> str:
        """Of every id in the indexes, where the fingerprint covers spots."""
        return digest(self.num_samples, *(each.index.ids for each in self.filters))

    def _fingerprint(self) -> dict[str, Any]:
        """What a state must share with this run. The keys are fixed, so the parts per metric are JSON text."""
        schedules = {
            name: {**metric.model_dump(include=_FINGERPRINTED_KEYS), **metric.schedule_values}
            for name, metric in self.metrics.items()
        }
        indexes = {each.name: each.index.fingerprint(each.by_value) for each in self.filters}
        return {
            "seed": self.settings.seed,
            "num_samples": self.num_samples,
            "schedules": json.dumps(schedules, sort_keys=True),
            "indexes": json.dumps(indexes, sort_keys=True),
        }


_FINGERPRINTED_KEYS = {"difficulty_type", "clustering_type", "min_difficulty", "max_difficulty", "schedule_type"}
