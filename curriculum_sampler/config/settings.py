"""A validated config, and how one is made from what the user gave."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from curriculum_sampler.config.budget import DynamicBatching
from curriculum_sampler.config.faults import explain
from curriculum_sampler.config.file import read_config_file
from curriculum_sampler.config.metric import MetricConfig
from curriculum_sampler.config.mixture import MixtureConfig
from curriculum_sampler.config.orders import OrderKind
from curriculum_sampler.config.results import SampleResults
from curriculum_sampler.config.schema import CurriculumLearning, DataEfficiency, DataSampling, WholeConfig
from curriculum_sampler.config.sections import as_whole_config, refuse_top_level_sections, refuse_unmeant_shuffle
from curriculum_sampler.config.values import MAX_MAGNITUDE, MAX_SEED
from curriculum_sampler.errors import ConfigError, show, suggest, whole_number
from curriculum_sampler.support.files import PathLike


@dataclass(frozen=True)
class Settings:
    origin: str  # how messages name the config
    whole: WholeConfig
    is_frameworks_seed: bool = False

    @property
    def seed(self) -> int:
        return self.whole.data_efficiency.seed

    @property
    def has_own_seed(self) -> bool:
        """Tell whether the user has named a seed, in the config or as an argument."""
        return "seed" in self.whole.data_efficiency.model_fields_set and not self.is_frameworks_seed

    def with_frameworks_seed(self, seed: int) -> "Settings":
        return replace(self.overridden(seed=seed), is_frameworks_seed=True)

    @property
    def sampling(self) -> DataSampling:
        return self.whole.data_efficiency.data_sampling

    @property
    def learning(self) -> CurriculumLearning:
        return self.sampling.curriculum_learning

    @cached_property
    def metrics(self) -> dict[str, MetricConfig]:
        """Empty when the curriculum is off. A source's own go by "source/metric"."""
        return self.sampling.all_metrics()

    @property
    def mixture(self) -> MixtureConfig | None:
        mixture = self.sampling.mixture
        return mixture if mixture is not None and mixture.enabled else None

    def alone(self, metrics: dict[str, MetricConfig]) -> "Settings":
        """The settings of one source of a mixture: these metrics, under the config's order."""
        learning = self.learning.model_copy(update={"curriculum_metrics": metrics})
        sampling = DataSampling.model_construct(
            curriculum_learning=learning, sample_results=self.sampling.sample_results
        )
        section = DataEfficiency.model_construct(data_sampling=sampling)
        return Settings(self.origin, WholeConfig.model_construct(data_efficiency=section))

    @property
    def budget(self) -> DynamicBatching | None:
        return self.sampling.dynamic_batching if self.sampling.dynamic_batching.enabled else None

    @property
    def results(self) -> SampleResults | None:
        return self.sampling.sample_results if self.sampling.sample_results.enabled else None

    @cached_property
    def order_kind(self) -> OrderKind:
        return self.sampling.order_kind

    @property
    def has_uneven_batches(self) -> bool:
        """Tell whether micro-batches may differ in their number of samples."""
        return self.budget is not None or self.sampling.last_step == "short"

    @property
    def last_step(self) -> str:
        """The config's, or else "even" wherever a step may shrink."""
        keeps_full_steps = self.whole.dataloader_drop_last or self.order_kind.is_deepspeeds
        return self.sampling.last_step or ("fill" if keeps_full_steps else "even")

    @cached_property
    def batch_sizes(self) -> list[int]:
        """Give the sizes that `batch_schedule` names."""
        return [stage.batch_size for stage in self.sampling.batch_schedule or ()]

    @property
    def lr_scaling_method(self) -> str | None:
        """Give the method, or None where the learning rate is left alone."""
        method = self.sampling.lr_scaling_method or self.sampling.dynamic_batching.lr_scaling_method
        return None if method == "none" else method

    @property
    def additions(self) -> list[str]:
        """The settings that DeepSpeed does not have."""
        return list(self.sampling.additions())

    def refuse_under_deepspeed_order(self, additions: list[str]) -> None:
        if additions and self.order_kind.is_deepspeeds:
            raise ConfigError(
                f'{self.origin}: order is "deepspeed", which gives DeepSpeed\'s own batches and so has no '
                f"{', '.join(additions)}.",
                'Set order to "keyed", or do without.',
            )

    def check_metric_names(self, argument: str, by_metric: object) -> None:
        if not isinstance(by_metric, Mapping):
            raise ConfigError(f"{argument} is {show(by_metric)}.", "Give a dict with an entry per metric name.")
        if not self.metrics:  # they are ignored, so that one script also runs the baseline
            return
        for name in by_metric:
            if name not in self.metrics:
                raise ConfigError(
                    f"{argument} names {show(name)}, which is no metric of {self.origin}.", suggest(name, self.metrics)
                )

    def overridden(
        self,
        seed: int | None = None,
        num_epochs: int | None = None,
        drop_last: bool | None = None,
        total_steps: int | None = None,
    ) -> "Settings":
        """A copy with the given values in place of the config's."""
        sampling_keys = {}
        if num_epochs is not None:
            sampling_keys["num_epochs"] = whole_number("num_epochs", num_epochs, 1, MAX_MAGNITUDE)
        if total_steps is not None and self.sampling.total_tokens is not None:
            raise ConfigError(
                f"total_steps is {show(total_steps)}, and {self.origin} has total_tokens.", "Keep one of them."
            )
        if total_steps is not None:
            sampling_keys["total_steps"] = whole_number("total_steps", total_steps, 1, MAX_MAGNITUDE)
        section = self.whole.data_efficiency
        if sampling_keys:
            section = self._section_with(sampling_keys)
        if seed is not None:
            section = section.model_copy(update={"seed": whole_number("seed", seed, 0, MAX_SEED - 1)})
        if drop_last is None:
            drop_last = self.whole.dataloader_drop_last
        whole = self.whole.model_copy(update={"data_efficiency": section, "dataloader_drop_last": bool(drop_last)})
        return replace(self, whole=whole)

    def for_one_shape(self) -> "Settings":
        """Adapt the settings to a consumer whose batches must all have one shape.

        There `last_step` is "fill" by default.
        """
        return self._with_sampling({"last_step": self.sampling.last_step or "fill"})

    def for_a_copy(self, part: float) -> "Settings":
        """Adapt the settings to a scaled-down copy with this part of the samples.

        It may be too small for short steps.
        """
        draws = self.sampling.samples_per_epoch
        keys: dict[str, Any] = {
            "last_step": "fill" if self.last_step == "fill" else "even",
            "loss": None,
            "skip": [],
            "exclude": None,
            "samples_per_epoch": draws and max(1, round(draws * part)),
        }
        return self.for_other_sizes()._with_sampling(keys)

    def for_other_sizes(self) -> "Settings":
        """Give a copy that does not say how large the sources are."""
        if self.mixture is None:
            return self
        sources = {name: each.model_copy(update={"num_samples": None}) for name, each in self.mixture.sources.items()}
        return self._with_sampling({"mixture": self.mixture.model_copy(update={"sources": sources})})

    def excluding(self, ids: list[int]) -> "Settings":
        """Give a copy with these as its `exclude`."""
        return self._with_sampling({"exclude": ids})

    def padded_to(self, multiple: int) -> "Settings":
        """A copy with this as the budget's `pad_to_multiple_of`."""
        budget = self.sampling.dynamic_batching.model_copy(update={"pad_to_multiple_of": multiple})
        if not budget.usable_tokens:
            raise ConfigError(
                f"The collator pads a sample to at least {multiple:,} tokens, and max_tokens is {budget.max_tokens:,}.",
                "Raise max_tokens, or lower pad_to_multiple_of.",
            )
        return self.with_budget(budget)

    def with_budget(self, budget: DynamicBatching) -> "Settings":
        return self._with_sampling({"dynamic_batching": budget})

    def _with_sampling(self, keys: Mapping[str, Any]) -> "Settings":
        section = self._section_with(keys)
        return replace(self, whole=self.whole.model_copy(update={"data_efficiency": section}))

    def _section_with(self, sampling_keys: Mapping[str, Any]) -> DataEfficiency:
        sampling = self.sampling.model_copy(update=sampling_keys)
        return self.whole.data_efficiency.model_copy(update={"data_sampling": sampling})

    def warnings(self) -> list[str]:
        """List what is valid in the config, but unlikely to do what was meant."""
        found = list(self._flag_warnings())
        found += self._budget_warnings()
        for name, metric in self.metrics.items():
            found += _metric_warnings(name, metric)
        return [f"{self.origin}: {warning}" for warning in found]

    def _flag_warnings(self) -> Iterator[str]:
        switched_off = " and ".join(self.whole.data_efficiency.switched_off)
        inner = "curriculum_learning" if self.learning.enabled else "dynamic_batching"
        if switched_off and (self.learning.enabled or self.budget is not None):
            yield (
                f"enabled is false in {switched_off}, but true in {inner}. As in DeepSpeed, the inner flag decides, "
                "so that is on. Make the flags agree."
            )

    def _budget_warnings(self) -> Iterator[str]:
        if self.budget is not None and self.budget.sequence_picking_order == "seqlen":
            yield (
                'sequence_picking_order is "seqlen", but here the curriculum decides the order. For short samples '
                'first, add a metric of lengths under the "once" order.'
            )


def _metric_warnings(name: str, metric: MetricConfig) -> Iterator[str]:
    if metric.schedule_type == "piecewise_linear":
        points = metric.schedule_values["difficulty"]
        beyond = [point for point in points if not metric.min_difficulty <= point <= metric.max_difficulty]
        if beyond:
            yield (
                f"metric {name!r} has points at {show(beyond)}, but its threshold stays between min_difficulty "
                f"{metric.min_difficulty} and max_difficulty {metric.max_difficulty}. Widen those."
            )
    if metric.difficulty_type == "value":
        return
    if not metric.filters:
        yield (
            f"metric {name!r} is a {metric.difficulty_type} with single_cluster, which filters nothing. Use "
            "schedule_based to admit samples by difficulty."
        )
    elif metric.difficulty_type == "percentile" and metric.max_difficulty != 100:
        yield (
            f"metric {name!r} is a percentile with max_difficulty {metric.max_difficulty}, not 100. As in "
            f"DeepSpeed, {metric.max_difficulty} then stands for all of the data."
        )


ConfigLike: TypeAlias = Settings | Mapping[str, Any] | PathLike | None


def load_settings(config: ConfigLike, origin: str = "config") -> Settings:
    if isinstance(config, Settings):
        return config
    if isinstance(config, str | os.PathLike):
        origin = os.fspath(config)
        config = read_config_file(Path(config))
    elif config is None:
        config = {}
    elif not isinstance(config, Mapping):
        raise ConfigError(f"config is {show(config)}.", "Give a path, a dict, or None for a plain shuffle.")
    try:
        whole = WholeConfig.model_validate(as_whole_config(config, origin))
    except ValidationError as failure:
        raise explain(failure, origin) from None
    settings = Settings(origin, whole)
    refuse_top_level_sections(config, origin)
    if not (settings.metrics or settings.mixture or settings.results):
        refuse_unmeant_shuffle(config, origin)
    return settings
