"""A config joined to a dataset: the schedules, the indexes, and the fingerprint that identifies both."""

import json
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any, TypeAlias

from curriculum_sampler.config.schema import Number
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.errors import ConfigError, IndexFileError, show, suggest, whole_number
from curriculum_sampler.pool.clusters import Cuts, Grouping, OneMetric
from curriculum_sampler.pool.filters import open_filter
from curriculum_sampler.pool.intersection import Intersection, is_rising
from curriculum_sampler.pool.schedules import Custom, build_schedule
from curriculum_sampler.support.cache import Cache
from curriculum_sampler.support.messages import Messenger

MAX_SAMPLES = 2**48
MAX_STEPS = 2**62
MAX_PLANNED_CHANGES = 2**16

# One per metric, in the config's order.
Difficulties: TypeAlias = tuple[Number, ...]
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
        self._filter_places = [list(self.metrics).index(each.name) for each in self.filters]
        self._schedules = {
            undershoot: {name: build_schedule(name, metric, undershoot) for name, metric in self.metrics.items()}
            for undershoot in (False, True)
        }
        folder = settings.learning.data_cluster_path
        self.cache = Cache(None if folder is None else Path(folder).absolute(), messenger)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "grouping"}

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
        for schedules in self._schedules.values():
            schedules.update({name: Custom(name, function) for name, function in functions.items()})

    def difficulties(self, step: int, undershoot: bool = False) -> Difficulties:
        return tuple([schedule(step) for schedule in self._schedules[undershoot].values()])

    def fixed_difficulties(self, step: int, undershoot: bool = False) -> Difficulties:
        """As `difficulties`, but calls no function of the user's: a custom schedule reports its minimum."""
        return tuple(
            self.metrics[name].min_difficulty if isinstance(schedule, Custom) else schedule(step)
            for name, schedule in self._schedules[undershoot].items()
        )

    def by_name(self, difficulties: Difficulties) -> dict[str, Number]:
        return dict(zip(self.metrics, difficulties, strict=True))

    def cuts(self, difficulties: Difficulties) -> Cuts:
        places = zip(self.filters, self._filter_places, strict=True)
        return tuple(each.cut(difficulties[place]) for each, place in places) or (self.num_samples,)

    def change_steps(self, last_step: int) -> list[int]:
        """Step 1, and the later ones at which any difficulty may change."""
        return sorted({1}.union(*(schedule.change_steps(last_step) for schedule in self._schedules[False].values())))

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
        steps = {1}
        for each in self.filters:
            steps.update(islice(self._schedules[False][each.name].change_steps(MAX_STEPS), MAX_PLANNED_CHANGES))
            if len(steps) > MAX_PLANNED_CHANGES:
                return []
        course = [cuts for cuts, _ in groupby(self.cuts(self.fixed_difficulties(step)) for step in sorted(steps))]
        return course if is_rising(course) else []

    def empty_pool_error(self, step: int, difficulties: Difficulties) -> ConfigError:
        named = self.by_name(difficulties)
        reasons = "; ".join(each.describe(named[each.name]) for each in self.filters)
        overlap = ", and no sample passes all of them" if len(self.filters) > 1 else ""
        return ConfigError(
            f"The pool is empty at step {step}: {reasons}{overlap}.",
            "Raise min_difficulty, or the schedule at that step.",
        )

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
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
