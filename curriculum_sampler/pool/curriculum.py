"""A config joined to a dataset: the schedules, the indexes, and the fingerprint that identifies both."""

import copy
import heapq
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from curriculum_sampler.config.metric import SCHEDULE_KEYS, MetricConfig, ScheduleConfig, are_in_order
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.config.values import Number
from curriculum_sampler.errors import ConfigError, IndexFileError, mismatch_error, show, suggest, whole_number
from curriculum_sampler.index.token_counts import counts_from_array, open_counts
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters, Cuts, Grouping, OneMetric
from curriculum_sampler.pool.filters import Filter, open_filter
from curriculum_sampler.pool.intersection import Intersection, is_rising, within_cuts
from curriculum_sampler.pool.rules import Rules
from curriculum_sampler.pool.schedules import Adaptive, Ramp, Schedule, build_schedule, first_step_where
from curriculum_sampler.pool.truncation import LengthLimit, Truncation
from curriculum_sampler.support.cache import Cache
from curriculum_sampler.support.files import Array, digest
from curriculum_sampler.support.limits import MAX_SAMPLES, MAX_STEPS
from curriculum_sampler.support.messages import Messenger

if TYPE_CHECKING:
    from curriculum_sampler.pool.layout import Layout

LAST_STEP = 2**80  # beyond every step that a schedule can name, also as a share
MAX_PLANNED_CHANGES = 2**16

# By metric, in the config's order.
Difficulties: TypeAlias = Mapping[str, Number]
ScheduleFunctions: TypeAlias = Mapping[str, Callable[[int], Any]]


class Curriculum:
    """Its shares are those of an endless run, until `in_run` gives a copy that knows better."""

    layout: "Layout | None" = None  # of a mixture's sources
    may_run_dry = False  # whether the samples can run out before the run's end
    rules = Rules()
    shift = 0  # the steps by which a change of batch size has moved the config's shares of the run

    def __init__(
        self,
        settings: Settings,
        num_samples: int | None,
        scores: Mapping[str, Any] | None,
        messenger: Messenger,
        lengths: Any = None,
        source_name: str | None = None,
    ) -> None:
        """With `num_samples` None, the dataset's size is taken from the index."""
        self.settings = settings
        self.messenger = messenger
        self.metrics, self.order = settings.metrics, settings.order
        self.is_plain = not self.metrics
        self.shares = [
            f"metric {name!r} has {key} {show(share)}"
            for name, metric in self.metrics.items()
            for key, share in metric.shares.items()
        ]
        self._of_source, self._said = "" if source_name is None else f" of source {source_name!r}", set[str]()
        self.additions = settings.additions + ["lengths"] * (lengths is not None)
        settings.refuse_under_deepspeed_order(self.additions)
        folder = settings.budget and settings.budget.metrics_path
        self.lengths = counts_from_array(lengths) if lengths is not None else open_counts(folder) if folder else None
        self.lengths_fingerprint = self.lengths.fingerprint if self.lengths else ""
        if num_samples is not None:
            num_samples = whole_number("num_samples", num_samples, 1, MAX_SAMPLES)
        scores = {} if scores is None else scores
        self._check_metric_names("scores", scores)
        # By name, so that the order of the config's entries does not matter.
        self.filters = [
            open_filter(name, metric, scores.get(name), settings.origin)
            for name, metric in sorted(settings.learning.curriculum_metrics.items())
            if metric.filters
        ]
        self.given_filters = self.filters  # those whose scores the user gave
        if num_samples is None and self.lengths is not None:
            num_samples = len(self.lengths.values)
        if num_samples is None and not self.filters:
            raise ConfigError(f"{settings.origin} has no index to take the dataset's size from.", "Pass --num-samples.")
        self.num_samples = len(self.filters[0].index) if num_samples is None else num_samples
        for each in self.filters:
            if len(each.index) != self.num_samples:
                raise IndexFileError(
                    f"Metric {each.name!r}: {each.index.origin} covers {len(each.index)} samples, but the dataset"
                    f"{self._of_source} has {self.num_samples}.",
                    "Score the dataset that you train on.",
                )
        if self.lengths is not None:
            self.lengths.check_size(self.num_samples)
        self.custom_functions: dict[str, Callable[[int], Any]] = {}
        folder = settings.learning.data_cluster_path
        self.cache = Cache(None if folder is None else Path(folder).absolute(), messenger)
        self.index_files = [file for each in self.filters for file in each.index.files]
        self.index_files += self.lengths.files if self.lengths else ()
        # Now, so that a run whose index is later harmed can still save. The keys are fixed, so metrics are JSON text.
        indexes = {each.name: each.index.fingerprint(each.by_value, each.goes_by_ties) for each in self.filters}
        self.fingerprint: dict[str, Any] = {"seed": settings.seed, "num_samples": self.num_samples, "schedules": ""}
        self.fingerprint["indexes"] = json.dumps(indexes, sort_keys=True)
        self.run_steps, self.is_frameworks_run = MAX_STEPS, False
        self._schedule({name: metric.in_run(MAX_STEPS) for name, metric in self.metrics.items()})
        self.rules = Rules(truncation=self.configured_truncation)

    @property
    def configured_truncation(self) -> Truncation | None:
        metric = self.settings.sampling.truncated_by
        return None if metric is None else self.if_it_cuts(Truncation(metric))

    @property
    def has_shares(self) -> bool:
        return bool(self.shares)

    def warn_once(self, message: str) -> None:
        """For what a loader that reads ahead may come upon twice."""
        if message not in self._said:
            self._said.add(message)
            self.messenger.warn(message)

    def _schedule(self, metrics: dict[str, MetricConfig]) -> None:
        self.metrics, functions = metrics, self.custom_functions
        self.filters = [replace(each, config=metrics[each.name]) for each in self.filters]
        self.has_window = any(each.config.window is not None for each in self.filters)
        self.can_exclude = any(metric.can_exclude for metric in metrics.values())
        self._falling = {name for name, metric in metrics.items() if metric.falls}
        self._timed, self._schedules = dict(metrics), dict[str, Schedule]()
        for name, metric in metrics.items():
            shift = self.shift if self.shift and self.settings.metrics[name].shares else 0
            if shift:
                self._timed[name] = metric.shifted(self.settings.metrics[name], shift)
            self._schedules[name] = build_schedule(name, self._timed[name], functions.get(name), shift)
        self.ramps = {name: schedule for name, schedule in self._schedules.items() if isinstance(schedule, Ramp)}
        self.adaptive = {name: each for name, each in self._schedules.items() if isinstance(each, Adaptive)}
        schedules = {
            name: {**metric.model_dump(include=_FINGERPRINTED_KEYS), **metric.schedule_values}
            | metric.model_dump(include={"easy", "window"}, exclude_defaults=True)  # format 1 has neither
            for name, metric in metrics.items()
        }
        self.fingerprint = {**self.fingerprint, "schedules": json.dumps(schedules, sort_keys=True)}

    def with_schedules(
        self, metrics: Mapping[str, MetricConfig], functions: ScheduleFunctions, shift: int = 0
    ) -> "Curriculum":
        """A copy, under those of `metrics` that it has."""
        other = copy.copy(self)
        vars(other).pop("grouping", None)
        other.custom_functions = dict(functions)
        other.shift = shift
        other._schedule({name: metrics.get(name, own) for name, own in self.metrics.items()})
        return other

    def under(self, rules: Rules) -> "Curriculum":
        if rules == self.rules:
            return self
        other = copy.copy(self)
        other.rules = rules
        return other

    def in_run(self, run_steps: int, is_frameworks: bool, shift: int = 0) -> "Curriculum":
        """With the config's shares as steps of a run of this length, moved by `shift`."""
        if (run_steps, shift) == (self.run_steps, self.shift):
            self.is_frameworks_run = is_frameworks
            return self
        metrics = {name: metric.in_run(run_steps) for name, metric in self.settings.metrics.items()}
        for name, metric in self.settings.metrics.items():
            for key, written in metric.shares.items():
                if isinstance(written, list) and not are_in_order(steps := metrics[name].schedule_values[key], False):
                    raise ConfigError(
                        f"{self.settings.origin}: metric {name!r} has {key} {show(written)}, which is {show(steps)} in "
                        f"this run of {run_steps:,} steps.",
                        "Give the steps in rising order.",
                    )
        other = self.with_schedules(metrics, self.custom_functions, shift)
        other.run_steps, other.is_frameworks_run = run_steps, is_frameworks
        return other

    def as_saved(self, schedules: str) -> "Curriculum":
        """Under the schedules in a state's fingerprint."""
        metrics = {}
        for name, keys in json.loads(schedules).items():
            schedule_config = {key: keys.pop(key) for key in SCHEDULE_KEYS[keys["schedule_type"]]}
            # Shares of a short run may have become equal steps, which nobody may write.
            metrics[name] = MetricConfig.model_construct(**keys, schedule_config=ScheduleConfig(**schedule_config))
        other = self.with_schedules(metrics, self.custom_functions)
        vars(other).pop("epoch_size", None)
        return other

    def check_files(self) -> None:
        """Call it before anything that reads an index."""
        for file in self.index_files + self.cache.in_use:
            file.check()

    def _check_metric_names(self, argument: str, by_metric: object) -> None:
        if not isinstance(by_metric, Mapping):
            raise ConfigError(f"{argument} is {show(by_metric)}.", "Give a dict with an entry per metric name.")
        for name in by_metric:
            # With the curriculum off they are ignored, so that one script also runs the baseline.
            if name not in self.metrics and self.metrics:
                raise ConfigError(
                    f"{argument} names {show(name)}, which is no metric of {self.settings.origin}.",
                    suggest(name, self.metrics),
                )

    def set_custom_schedules(self, functions: ScheduleFunctions) -> None:
        self._check_metric_names("The custom schedule", functions)
        if not self.metrics:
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
        self._schedule(self.metrics)

    def difficulties(self, step: int) -> Difficulties:
        """An adaptive metric is at its start here. The cursor knows its level."""
        return {name: schedule(step) for name, schedule in self._schedules.items()}

    def fixed_difficulties(self, step: int) -> Difficulties:
        """As `difficulties`, but calls no function of the user's: a custom schedule reports its easy end."""
        return {
            name: metric.easiest if metric.schedule_type == "custom" else self._schedules[name](step)
            for name, metric in self.metrics.items()
        }

    def in_order(self, difficulties: Difficulties) -> Difficulties:
        return {name: difficulties[name] for name in self.metrics}

    def cuts(self, difficulties: Difficulties) -> Cuts:
        cuts = [each.cut(difficulties[each.name]) for each in self.filters]
        if self.has_window:
            cuts += [self.num_samples - each.retired(difficulties[each.name]) for each in self.filters]
        return tuple(cuts) or (self.num_samples,)

    @property
    def runs_ahead(self) -> bool:
        """Whether an epoch visits each sample that is ever admitted, and hurries the schedules if it has to."""
        return self.order == "once" and not self.can_exclude

    @cached_property
    def epoch_size(self) -> int:
        """The samples that an epoch is measured by: where it runs ahead, those that are ever admitted, else all."""
        if not self.runs_ahead:
            return self.num_samples
        cuts = self.cuts(final := self.difficulties(LAST_STEP))
        is_simple = sum(cut < self.num_samples for cut in cuts) <= 1
        if size := min(cuts) if is_simple else Intersection(self.filters, [], self.cache).count(cuts):
            return size
        raise self._empty_pool("to the end of the schedules", final, "Raise max_difficulty.")

    def schedule_of(self, name: str) -> Schedule:
        return self._schedules[name]

    def threshold_bounds(self, name: str) -> tuple[Number, Number] | None:
        """The lowest and the highest that a schedule may give. None for a custom one."""
        metric = self._timed[name]
        if metric.schedule_type == "custom":
            return None
        if name in self.adaptive:
            return metric.min_difficulty, metric.max_difficulty
        corners = [1, LAST_STEP, *metric.schedule_values.get("step", ()), *metric.schedule_values.get("max_step", ())]
        thresholds = list(map(self._schedules[name], corners))
        return min(thresholds), max(thresholds)

    def last_change(self, name: str) -> int:
        """A step from which a fixed schedule stands still."""
        values = self._timed[name].schedule_values
        ends = [values.get("total_curriculum_step", 0), *values.get("step", ()), *values.get("max_step", ())]
        return int(max(ends)) + 1

    def widest_cut(self, metric: Filter) -> int:
        """The most that a metric's schedule may admit."""
        bounds = self.threshold_bounds(metric.name)
        return self.num_samples if bounds is None else max(map(metric.cut, bounds))

    def admits(self, ids: Array, difficulties: Difficulties) -> Array:
        """A flag for each."""
        flags = np.ones(len(ids), bool)
        for each in self.filters:
            flags &= each.admits(ids, difficulties[each.name])
        return flags

    def hardest(self, first: Difficulties, *others: Difficulties) -> Difficulties:
        """For each metric, its hardest threshold among these. One that falls keeps its first."""
        hardest = dict(first)
        for difficulties in others:
            for name, value in difficulties.items():
                if value != hardest[name] and name not in self._falling:
                    hardest[name] = (max if self.metrics[name].sign > 0 else min)(value, hardest[name])
        return hardest

    def length_limit(self, difficulties: Difficulties) -> LengthLimit | None:
        truncation = self.rules.truncation
        if truncation is None:
            return None
        return LengthLimit(max(1, int(difficulties[truncation.metric])), truncation.is_reshaped)

    def longest_limit(self) -> LengthLimit | None:
        """What a budget can count on at every step."""
        truncation = self.rules.truncation
        if truncation is None or truncation.is_reshaped or not self.rules.is_corrected:
            return None
        bounds = self.threshold_bounds(truncation.metric)
        return None if bounds is None else LengthLimit(max(1, int(bounds[1])))

    def if_it_cuts(self, truncation: Truncation | None) -> Truncation | None:
        """None for a truncation that can change no count of tokens."""
        if truncation is None or self.lengths is None or truncation.metric not in self.metrics:
            return None
        bounds = self.threshold_bounds(truncation.metric)
        return truncation if bounds is None or bounds[0] < self.lengths.longest else None

    def ever_admitted(self) -> Array | None:
        """Flags for the samples within every metric's widest cut, or None for all."""
        limits = [(each, cut) for each in self.filters if (cut := self.widest_cut(each)) < self.num_samples]
        for each, _ in limits:
            each.index.check_all_ids()
        return within_cuts([each.easy_first[:] for each, _ in limits], [cut for _, cut in limits]) if limits else None

    def stretches(self, first: int, last: int) -> Iterator[tuple[int, int, Difficulties]]:
        """The steps from `first` to `last`, in runs of (first, last, difficulties) over which no schedule moves."""
        starts = self._change_steps(self.metrics, first, last) if first <= last else ()
        for start, following in pairwise(chain(starts, [last + 1])):
            yield start, following - 1, self.difficulties(start)

    def _change_steps(self, names: Iterable[str], first: int, last: int) -> Iterator[int]:
        changes = (self._schedules[name].change_steps(first, last) for name in names)
        return (step for step, _ in groupby(heapq.merge([first], *changes)))

    @property
    def has_foreseeable_pool(self) -> bool:
        return all(each.config.is_foreseeable for each in self.filters)

    @cached_property
    def grouping(self) -> Grouping:
        if len(self.filters) > 1:
            return Intersection(self.filters, self._rising_course(), self.cache)
        return OneMetric(self.filters[0] if self.filters else None)

    def grouping_without(self, excluded: Array) -> Grouping:
        """For a pass that has seen these samples already."""
        return Intersection(self.filters, self._rising_course(), self.cache, excluded)

    def _rising_course(self) -> list[Cuts]:
        if not self.has_foreseeable_pool or self.has_window:
            return []
        course = self.course(1, MAX_PLANNED_CHANGES) or []
        return course if is_rising(course) else []

    def course(self, first: int, most_changes: int) -> list[Cuts] | None:
        """The cuts of fixed schedules in turn, from a step on. None if they change too often."""
        changes = self._change_steps([each.name for each in self.filters], first, MAX_STEPS)
        steps = list(islice(changes, most_changes + 1))
        if len(steps) > most_changes:
            return None
        return [cuts for cuts, _ in groupby(self.cuts(self.fixed_difficulties(step)) for step in steps)]

    def admit(self, before: Clusters, step: int, difficulties: Difficulties) -> Clusters:
        """The clusters under new thresholds: `before` itself, if they make the same cuts. An empty pool is an error."""
        cuts = self.cuts(difficulties)
        cuts += (self.num_samples,) * (len(before.cuts or cuts) - len(cuts))  # the run has had a window
        clusters = before if cuts == before.cuts else self.grouping.refine(before, cuts)
        if clusters.pool_size:
            return clusters
        raise self.empty_pool_at(step, difficulties)

    def empty_pool_at(self, step: int, difficulties: Difficulties) -> ConfigError:
        is_turned = all(each.config.sign < 0 for each in self.filters)
        remedy = "Lower max_difficulty" if is_turned else "Raise min_difficulty"
        widen = " Or widen the window." * self.has_window
        return self._empty_pool(f"at step {step}", difficulties, f"{remedy}, or the schedule at that step.{widen}")

    def warn_of_another_pass(self) -> None:
        self.warn_once(
            f"Every sample{self._of_source} that the thresholds admit has been seen, so those start another pass. To "
            "repeat none, admit more of them, or end the run sooner."
        )

    def check_first_pool(self, difficulties: Difficulties) -> None:
        """So that an empty pool fails before the first batch."""
        if self.runs_ahead:
            self.epoch_size  # noqa: B018
        elif all(each.config.schedule_type != "custom" for each in self.filters):
            self.admit(NO_CLUSTERS, 1, difficulties)

    def to_portable(self, ids: list[int]) -> list[int]:
        """Ids as a state holds them."""
        return ids

    def from_portable(self, ids: list[int], saved_source: Mapping[str, Any]) -> list[int]:
        return ids

    def _empty_pool(self, when: str, difficulties: Difficulties, remedy: str) -> ConfigError:
        reasons = "; ".join(each.describe(difficulties[each.name]) for each in self.filters)
        overlap = ", and no sample passes all of them" if len(self.filters) > 1 else ""
        return ConfigError(f"The pool{self._of_source} is empty {when}: {reasons}{overlap}.", remedy)

    def check_clusters(self, rebuilt: Clusters, cuts: Cuts, saved_sizes: list[int]) -> Clusters:
        """Clusters rebuilt from a state's history, under its last cuts, which need not have made a difference."""
        if len(rebuilt) and rebuilt.cuts != cuts:
            rebuilt = self.grouping.refine(rebuilt, cuts)
        if rebuilt.sizes.tolist() != saved_sizes or (len(rebuilt) and not rebuilt.pool_size):
            raise mismatch_error(["the index gives clusters of other sizes"])
        return rebuilt

    def first_step_admitting(self, count: int, step: int, grouping: Grouping) -> int:
        """From `step` on, under schedules that never fall and do admit that many."""
        sizes: dict[tuple[Number, ...], int] = {}

        def admits_enough(step: int) -> bool:
            difficulties = self.difficulties(step)
            if (key := tuple(difficulties.values())) not in sizes:
                sizes[key] = grouping.count(self.cuts(difficulties))
            return sizes[key] >= count

        return first_step_where(admits_enough, step, LAST_STEP)

    @cached_property
    def whole_digest(self) -> str:
        """Of every id in the indexes, where the fingerprint covers spots."""
        return digest(self.num_samples, *(each.index.ids for each in self.filters))


_FINGERPRINTED_KEYS = {"difficulty_type", "clustering_type", "min_difficulty", "max_difficulty", "schedule_type"}
