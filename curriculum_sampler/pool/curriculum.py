"""A config joined to a dataset: the frozen parts that a stream of batches is made from."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from curriculum_sampler.config.orders import OrderKind
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.data.contents import Contents
from curriculum_sampler.data.data import Data
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.plans.clock import END
from curriculum_sampler.plans.plan import Difficulties, Plan
from curriculum_sampler.plans.truncation import LengthLimit, Truncation, limited, no_length_error
from curriculum_sampler.pool.fingerprint import fingerprint_of
from curriculum_sampler.pool.pool import Pool
from curriculum_sampler.pool.rules import Rules
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.numbers import divided_up


@dataclass(frozen=True, eq=False)
class Curriculum:
    settings: Settings
    pool: Pool
    messenger: Messenger
    rules: Rules = Rules()  # noqa: RUF009
    is_frameworks_run: bool = False  # a framework gave the length that the plan's shares are of
    is_resized: bool = False  # a resume has brought further samples or exclusions
    contents: Contents = field(default_factory=Contents)
    excluded: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # by the config, ascending

    @cached_property
    def data(self) -> Data:
        return self.pool.data

    @cached_property
    def plan(self) -> Plan:
        return self.pool.plan

    @cached_property
    def order_kind(self) -> OrderKind:
        return self.pool.order_kind

    @property
    def order_name(self) -> str:
        """The name of what gives its ids, which a state holds as its `order`."""
        return self.order_kind.name

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return fingerprint_of(self.settings.seed, self.data, self.plan)

    @cached_property
    def epoch_size(self) -> int:
        """Count the samples that an epoch is measured by. Those that the config excludes are not among them."""
        left_out = self.excluded
        if len(left_out) and self.data.weights is not None and self.pool.epoch_is_a_pass:
            return self.draws_without(left_out)
        if self.data.draws_per_epoch is not None:
            return self.data.draws_per_epoch
        if len(left_out) and self.pool.runs_ahead:
            left_out = left_out[self.pool.admits(left_out, self.plan.fixed_difficulties(END))]
        return self.pool.epoch_size - len(left_out)

    def draws_without(self, excluded: Array) -> int:
        """Give the expected size of a weighted pass, rounded up, that loses the draws of these samples."""
        weights = self.pool.weights_in_a_pass
        return divided_up(self.pool.epoch_size * (weights.total - int(weights.units(excluded).sum())), weights.total)

    def check_leaves_samples(self, excluded: Array) -> None:
        """Refuse to exclude all samples of the data, or of a source that has a weight. `excluded` has each id once."""
        layout = self.data.layout
        if len(excluded) == self.data.num_samples:
            raise ConfigError(f"exclude would leave none of the {len(excluded):,} samples.", "Exclude fewer.")
        weights = self.data.weights
        if weights is not None and weights.units(excluded).sum() == weights.total:
            raise ConfigError("exclude would leave only samples whose weight is 0.", "Exclude fewer.")
        if layout is None or self.plan.blend is None or self.settings.results is not None:
            return
        is_emptied = np.bincount(layout.sources_of(excluded), minlength=len(layout.names)) == layout.sizes
        for number in np.flatnonzero(is_emptied & self.plan.blend.ever_has_a_share).tolist():
            raise ConfigError(
                f"exclude would leave no sample of source {layout.names[number]!r}.", "Give it a weight of 0 instead."
            )

    @cached_property
    def additions(self) -> list[str]:
        """List what this run has that DeepSpeed does not."""
        found = [*self.settings.additions, *self.data.additions]
        if self.rules.generations is not None:
            found.append("groups of generations")
        return found

    @cached_property
    def last_step(self) -> str:
        """The rule in force. "even" only takes repeats off a pass, so in a run without passes it is "fill"."""
        last_step = self.settings.last_step
        return "fill" if last_step == "even" and not self.pool.epoch_is_a_pass else last_step

    @cached_property
    def has_uneven_steps(self) -> bool:
        """Tell whether steps may differ in their number of samples."""
        return self.settings.budget is not None or self.last_step != "fill" or bool(self.settings.batch_sizes)

    @cached_property
    def has_one_length(self) -> bool:
        """Tell whether a step's tokens follow from its number of samples and its thresholds."""
        return self.data.lengths is None or self.data.lengths.are_all_equal

    def under(self, rules: Rules) -> "Curriculum":
        return self if rules == self.rules else replace(self, rules=rules)

    def knowing(self, contents: Contents) -> "Curriculum":
        return self if contents == self.contents else replace(self, contents=contents)

    def with_seed(self, seed: int) -> "Curriculum":
        """Take a seed that the user did not name."""
        return replace(self, settings=self.settings.with_frameworks_seed(seed))

    def with_plan(self, plan: Plan) -> "Curriculum":
        return replace(self, pool=self.pool.under(plan))

    def without_weights(self) -> "Curriculum":
        data = replace(self.data, weights=None, draws_per_epoch=None)
        return replace(self, pool=replace(self.pool, data=data))

    def as_saved(self, schedules: str) -> "Curriculum":
        """Give the curriculum under the schedules in a state's fingerprint."""
        return replace(self, pool=self.pool.as_saved(schedules))

    @cached_property
    def of_first_visits(self) -> "Curriculum":
        """Give the same curriculum in the order that unseen samples come in under `sample_results`."""
        return replace(self, pool=replace(self.pool, order_kind=self.settings.sampling.order_of_first_visits))

    def check_files(self) -> None:
        """Call it before anything that reads an index."""
        for file in (*self.data.files, *self.pool.cache.in_use):
            file.check()

    def length_limit(self, difficulties: Difficulties) -> LengthLimit | None:
        truncation = self.rules.truncation
        if truncation is None:
            return None
        return LengthLimit.at(difficulties[truncation.metric], truncation.is_reshaped)

    def lengths_of(self, ids: Array, difficulties: Difficulties) -> Array:
        """Give the lengths that a step delivers under these thresholds. Without lengths, each is 0."""
        if self.data.lengths is None:
            return np.zeros(len(ids), np.int64)
        return limited(self.data.lengths.values[ids], self.length_limit(difficulties))

    def longest_limit(self) -> LengthLimit | None:
        """Give what a budget can count on at every step."""
        truncation = self.rules.truncation
        if truncation is None or truncation.is_reshaped:
            return None
        bounds = self.plan.bounds(truncation.metric)
        return None if bounds is None else LengthLimit.at(bounds.highest)

    def if_it_cuts(self, truncation: Truncation | None) -> Truncation | None:
        """Give the truncation, or None if it can change no count of tokens."""
        lengths = self.data.lengths
        if truncation is None or lengths is None or truncation.metric not in self.plan.metrics:
            return None
        bounds = self.plan.bounds(truncation.metric)
        if bounds is not None and bounds.lowest < 1:
            raise no_length_error(truncation.metric, bounds.lowest)
        return truncation if bounds is None or bounds.lowest < lengths.longest else None

    @property
    def configured_truncation(self) -> Truncation | None:
        metric = self.settings.sampling.truncated_by
        return None if metric is None else self.if_it_cuts(Truncation(metric))
