"""Data under a plan: which samples each set of thresholds admits, and the clusters that this makes of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, islice
from typing import cast

import numpy as np

from curriculum_sampler.config.orders import OrderKind
from curriculum_sampler.config.values import Number
from curriculum_sampler.data.data import Data
from curriculum_sampler.data.filters import Filter
from curriculum_sampler.data.weights import Weights, open_weights
from curriculum_sampler.errors import ConfigError, mismatch_error
from curriculum_sampler.plans.clock import END, Reading
from curriculum_sampler.plans.plan import Difficulties, Plan
from curriculum_sampler.plans.schedules import first_step_where
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters, Cuts, Grouping, OneMetric
from curriculum_sampler.pool.intersection import Intersection, is_rising, within_cuts
from curriculum_sampler.support.cache import Cache
from curriculum_sampler.support.files import Array

MAX_PLANNED_CHANGES = 2**16
_MOST_KNOWN_CUTS = 128


@dataclass(frozen=True, eq=False)
class Pool:
    data: Data
    plan: Plan
    order_kind: OrderKind
    cache: Cache
    # Counting under several metrics reads their whole indexes, so the pools of one run share the results.
    _counted: dict[Cuts, int] = field(default_factory=dict)

    def under(self, plan: Plan) -> "Pool":
        return replace(self, plan=plan)

    def as_saved(self, schedules: str) -> "Pool":
        """Give the pool under the schedules in a state's fingerprint."""
        return self.under(self.plan.as_saved(schedules))

    @cached_property
    def filters(self) -> list[Filter]:
        return [Filter(name, self.plan.metrics[name], index) for name, index in self.data.indexes.items()]

    @property
    def members(self) -> Mapping[int, "Pool"]:
        """Give the pools of the sources that may filter, by number. Without a mixture, this is the only one."""
        return {0: self}

    @cached_property
    def has_window(self) -> bool:
        return any(each.config.window is not None for each in self.filters)

    @cached_property
    def is_plain(self) -> bool:
        """Tell whether the run is a plain shuffle."""
        return not self.plan.metrics and self.data.layout is None and not self.order_kind.learns_from_results

    @property
    def is_foreseeable(self) -> bool:
        return all(each.config.is_foreseeable for each in self.filters)

    @cached_property
    def runs_ahead(self) -> bool:
        """Tell whether an epoch visits each sample that is ever admitted, and hurries the schedules if it has to."""
        return self.order_kind.gives_unseen_first and not self.plan.can_exclude and self.data.layout is None

    @cached_property
    def epoch_size(self) -> int:
        """The draws that an epoch is measured by. By default there is one for each sample that a pass may hold."""
        if not self.runs_ahead:
            return self.data.draws_per_epoch or self.data.num_samples
        final = self.plan.fixed_difficulties(END)
        size = self._count(self.cuts(final))
        if not size:
            raise self._empty("to the end of the schedules", final, "Raise max_difficulty.")
        return self.data.draws_per_epoch or size

    @property
    def epoch_is_a_pass(self) -> bool:
        return self.is_plain or self.runs_ahead

    @cached_property
    def weights_in_a_pass(self) -> Weights:
        """Give the weights, with 0 for each sample that is never admitted."""
        weights = cast(Weights, self.data.weights)
        final = self.plan.fixed_difficulties(END)
        if not self.runs_ahead or min(self.cuts(final)) == self.data.num_samples:
            return weights

        def only_admitted() -> Weights:
            values = weights.values * self.admits(np.arange(len(weights)), final)
            if not values.any():
                raise self.weightless_error("that the schedules admit")
            return open_weights(values, None)

        return cast(Weights, weights.derived(self.cuts(final), only_admitted))

    def weightless_error(self, which: str) -> ConfigError:
        return ConfigError(
            f"Every sample{self.data.of_source} {which} has a weight of 0.",
            "Let the schedule admit more, or give some of those a weight.",
        )

    def _count(self, cuts: Cuts) -> int:
        limiting = [cut for cut in cuts if cut < self.data.num_samples]
        if len(limiting) <= 1:
            return min(cuts)
        if cuts not in self._counted:
            self._counted[cuts] = Intersection(self.filters, [], self.cache).count(cuts)
        return self._counted[cuts]

    def cuts(self, difficulties: Difficulties) -> Cuts:
        thresholds = tuple(difficulties[each.name] for each in self.filters)
        cuts = self._known_cuts.get(thresholds)
        if cuts is None:
            if len(self._known_cuts) >= _MOST_KNOWN_CUTS:
                self._known_cuts.clear()
            cuts = self._known_cuts[thresholds] = self._looked_up_cuts(difficulties)
        return cuts

    @cached_property
    def _known_cuts(self) -> dict[tuple[Number, ...], Cuts]:
        """A small source asks for the same ones in each of its passes."""
        return {}

    def _looked_up_cuts(self, difficulties: Difficulties) -> Cuts:
        size = self.data.num_samples
        cuts = [each.cut(difficulties[each.name]) for each in self.filters]
        if self.has_window:
            cuts += [size - each.retired(difficulties[each.name]) for each in self.filters]
        return tuple(cuts) or (size,)

    def widest_cut(self, metric: Filter) -> int:
        """The most that a metric's schedule may admit."""
        bounds = self.plan.bounds(metric.name)
        return self.data.num_samples if bounds is None else max(map(metric.cut, bounds))

    def admits(self, ids: Array, difficulties: Difficulties) -> Array:
        """A flag for each."""
        flags = np.ones(len(ids), bool)
        for each in self.filters:
            flags &= each.admits(ids, difficulties[each.name])
        return flags

    def ever_admitted(self) -> Array | None:
        """Flags for the samples within every metric's widest cut, or None for all."""
        limiting = [each for each in self.filters if self.widest_cut(each) < self.data.num_samples]
        if not limiting:
            return None
        for each in limiting:
            each.index.check_all_ids()
        orderings = [each.easy_first[:] for each in limiting]
        return within_cuts(orderings, [self.widest_cut(each) for each in limiting])

    @cached_property
    def grouping(self) -> Grouping:
        if len(self.filters) > 1:
            return Intersection(self.filters, self._rising_sequence(), self.cache)
        return OneMetric(self.filters[0] if self.filters else None)

    def grouping_without(self, excluded: Array) -> Grouping:
        """Give the grouping for a pass that has seen these samples already."""
        return Intersection(self.filters, self._rising_sequence(), self.cache, excluded)

    def _rising_sequence(self) -> list[Cuts]:
        if not self.is_foreseeable or self.has_window:
            return []
        sequence = self.sequence(MAX_PLANNED_CHANGES) or []
        return sequence if is_rising(sequence) else []

    def sequence(self, most_changes: int, is_by_single_tokens: bool = False) -> list[Cuts] | None:
        """Give the cuts of fixed schedules in turn. None if they change too often."""
        tokens_per_step = 1 if is_by_single_tokens else self.plan.clock.tokens_per_step
        in_turn = list(islice(self.plan.thresholds_in_turn(self.data.indexes, tokens_per_step), most_changes + 1))
        if len(in_turn) > most_changes:
            return None
        return [cuts for cuts, _ in groupby(map(self.cuts, in_turn))]

    def first_admitting(self, count: int, reading: Reading, grouping: Grouping) -> Difficulties:
        """Give the first thresholds from here on that admit that many. The schedules must rise, and get there."""
        sizes: dict[Cuts, int] = {}

        def admits_enough(steps_ahead: int) -> bool:
            cuts = self.cuts(self.plan.fixed_difficulties(reading.later(steps_ahead)))
            if cuts not in sizes:
                sizes[cuts] = grouping.count(cuts)
            return sizes[cuts] >= count

        return self.plan.fixed_difficulties(reading.later(first_step_where(admits_enough, 0, END.step)))

    def admit(self, before: Clusters, step: int, difficulties: Difficulties) -> Clusters:
        """The clusters under new thresholds: `before` itself, if they make the same cuts. An empty pool is an error."""
        cuts = self.cuts(difficulties)
        if before.cuts is not None and len(before.cuts) > len(cuts):  # the run has had a window
            cuts += tuple(self.data.num_samples for _ in before.cuts[len(cuts) :])
        clusters = before if cuts == before.cuts else self.grouping.refine(before, cuts)
        if not clusters.pool_size:
            raise self.empty_at(step, difficulties)
        return clusters

    def check_first(self, difficulties: Difficulties) -> None:
        """Check the first step's pool, so that an empty one fails before the first batch."""
        if self.runs_ahead:
            self.epoch_size  # noqa: B018
        elif all(each.config.schedule_type != "custom" for each in self.filters):
            self.admit(NO_CLUSTERS, 1, difficulties)

    def check_clusters(self, rebuilt: Clusters, cuts: Cuts, saved_sizes: list[int]) -> Clusters:
        """Clusters rebuilt from a state's history, under its last cuts, which need not have made a difference."""
        if len(rebuilt) and rebuilt.cuts != cuts:
            rebuilt = self.grouping.refine(rebuilt, cuts)
        admits_nothing = len(rebuilt) and not rebuilt.pool_size
        if rebuilt.sizes.tolist() != saved_sizes or admits_nothing:
            raise mismatch_error(["the index gives clusters of other sizes"])
        return rebuilt

    def empty_at(self, step: int, difficulties: Difficulties) -> ConfigError:
        is_turned = all(each.config.sign < 0 for each in self.filters)
        widen = "Lower max_difficulty" if is_turned else "Raise min_difficulty"
        remedy = f"{widen}, or the schedule at that step."
        if self.has_window:
            remedy += " Or widen the window."
        return self._empty(f"at step {step}", difficulties, remedy)

    def _empty(self, when: str, difficulties: Difficulties, remedy: str) -> ConfigError:
        reasons = "; ".join(each.describe(difficulties[each.name]) for each in self.filters)
        overlap = ", and no sample passes all of them" if len(self.filters) > 1 else ""
        return ConfigError(f"The pool{self.data.of_source} is empty {when}: {reasons}{overlap}.", remedy)
