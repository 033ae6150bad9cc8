"""The keys of the `data_efficiency` section, their types and DeepSpeed's defaults."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field, StrictBool, StrictStr, model_validator

from curriculum_sampler.config.batch_schedule import BatchSchedule

# Pickles of 5077cd1 look for DynamicBatching, MetricConfig and ScheduleConfig here.
from curriculum_sampler.config.budget import DynamicBatching, ScalingMethod
from curriculum_sampler.config.marks import Mark, TokenCount, is_at_start, is_in_tokens, tokens_of
from curriculum_sampler.config.metric import MetricConfig, ScheduleConfig  # noqa: F401
from curriculum_sampler.config.mixture import MixtureConfig
from curriculum_sampler.config.orders import BY_RESULTS, KEYED, ONCE, ORDERS, OrderKind
from curriculum_sampler.config.repairs import Exclude, Skips
from curriculum_sampler.config.results import SampleResults
from curriculum_sampler.config.values import (
    BatchKey,
    Count,
    Natural,
    OptionalPath,
    Section,
    Seed,
    refuse_missing_switch,
)
from curriculum_sampler.errors import show, suggest

if TYPE_CHECKING:
    OrderName = str
else:
    OrderName = Literal[tuple(ORDERS)]

MAX_METRICS = 32
MAX_FEEDBACK_DELAY = 10_000


class CurriculumLearning(Section):
    enabled: StrictBool = False
    order: OrderName = KEYED.name
    data_cluster_path: OptionalPath = None
    curriculum_metrics: dict[str, MetricConfig] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _ignore_metrics_when_off(cls, raw: Any) -> Any:
        is_off = isinstance(raw, dict) and raw.get("enabled") is False
        if is_off and raw.get("curriculum_metrics"):
            return {**raw, "curriculum_metrics": {}}
        return raw

    @model_validator(mode="after")
    def _check_switch(self) -> "CurriculumLearning":
        if self.curriculum_metrics:
            refuse_missing_switch(self, {"curriculum_metrics"})
        return self


class DataSampling(Section):
    enabled: StrictBool = False
    num_epochs: Count = 1000
    total_steps: Count | None = None
    total_tokens: TokenCount | None = None
    samples_per_epoch: Count | None = None
    batch_schedule: BatchSchedule | None = None
    batch_schedule_grows: Literal["micro_batch", "accumulation"] = "micro_batch"
    lr_scaling_method: ScalingMethod | None = None
    paths_from: Literal["working_directory", "config_file"] = "working_directory"  # config/paths.py applies it
    last_step: Literal["fill", "even", "short"] | None = None
    loss: Literal["rows", "tokens", "weighted"] | None = None
    truncated_by: StrictStr | None = None
    feedback_delay: Count = 2
    skip: Skips = Field(default_factory=list)
    exclude: Exclude = None
    num_workers: Natural = 0
    pin_memory: StrictBool = False
    curriculum_learning: CurriculumLearning = CurriculumLearning()
    dynamic_batching: DynamicBatching = DynamicBatching()
    mixture: MixtureConfig | None = None
    sample_results: SampleResults = SampleResults()

    def own_metrics(self) -> list[dict[str, MetricConfig]]:
        """Give each source's own metrics, which may be none."""
        if self.mixture is None or not self.mixture.enabled:
            return []
        return [self.mixture.own_metrics(source) or {} for source in self.mixture.sources]

    def all_metrics(self) -> dict[str, MetricConfig]:
        metrics = dict(self.curriculum_learning.curriculum_metrics)
        for own in self.own_metrics():
            metrics |= own
        return metrics

    @property
    def has_given_epochs(self) -> bool:
        return "num_epochs" in self.model_fields_set

    @property
    def order_kind(self) -> OrderKind:
        return BY_RESULTS if self.sample_results.enabled else self._named_order

    @property
    def _named_order(self) -> OrderKind:
        """A plain shuffle is keyed, whatever the config names."""
        return ORDERS[self.curriculum_learning.order] if self.all_metrics() else KEYED

    @property
    def order_of_first_visits(self) -> OrderKind:
        """Give the order in which unseen samples come under `sample_results`."""
        return self._named_order if self._named_order.is_sorted else ONCE

    def marks(self) -> Iterator[tuple[str, Mark]]:
        """Yield each mark, after words that name its key."""
        for name, metric in self.all_metrics().items():
            for mark in metric.marks:
                yield f"{metric.mark_key} of metric {name!r}", mark
        if self.mixture is not None and self.mixture.enabled:
            for key, mark in self.mixture.marks():
                yield f"mixture.{key}", mark
        for stage in self.batch_schedule or ():
            yield "a mark of batch_schedule", stage.from_step

    def uses_of_tokens(self) -> Iterator[str]:
        """The settings that count tokens, in words."""
        if self.total_tokens is not None:
            yield f"total_tokens is {self.total_tokens:,}"
        for key, mark in self.marks():
            if is_in_tokens(mark) and tokens_of(mark):
                yield f"{key} is {show(mark)}"

    @property
    def has_tight_epochs(self) -> bool:
        """Tell whether an epoch under a budget takes just the steps that its samples need, and no fixed number."""
        budget = self.dynamic_batching
        return budget.enabled and (self.order_kind.is_sorted if budget.tight_epochs is None else budget.tight_epochs)

    @property
    def has_uneven_epochs(self) -> bool:
        """Tell whether epochs may differ in their number of steps."""
        return self.batch_schedule is not None or self.has_tight_epochs

    @property
    def varies_accumulation(self) -> bool:
        """Tell whether steps may differ in their number of micro-batches."""
        return self.batch_schedule is not None and self.batch_schedule_grows == "accumulation"

    @property
    def sets_every_accumulation(self) -> bool:
        """Tell whether `batch_schedule` gives each step its accumulation, from the first on."""
        return self.varies_accumulation and any(is_at_start(stage.from_step) for stage in self.batch_schedule or ())

    @property
    def has_clock(self) -> bool:
        """Tell whether anything goes by the tokens or samples consumed, and not by the step alone."""
        has_token_marks = any(is_in_tokens(mark) for _, mark in self.marks())
        return has_token_marks or self.total_tokens is not None or self.has_uneven_epochs

    @model_validator(mode="before")
    @classmethod
    def _take_scaling_from_an_idle_budget(cls, raw: Any) -> Any:
        """DeepSpeed has that key in `dynamic_batching`, whose keys are ignored while it is off."""
        if not isinstance(raw, dict) or raw.get("batch_schedule") is None:
            return raw
        budget = raw.get("dynamic_batching")
        method = budget.get("lr_scaling_method") if isinstance(budget, dict) else None
        return raw if method in (None, "None") else {"lr_scaling_method": method, **raw}

    @model_validator(mode="after")
    def _check_length_and_scaling(self) -> "DataSampling":
        if self.total_steps is not None and self.total_tokens is not None:
            raise ValueError(
                f"total_steps is {self.total_steps:,}, and total_tokens is {self.total_tokens:,}.", "Keep one of them."
            )
        if self.lr_scaling_method is not None and self.batch_schedule is None:
            raise ValueError(
                f'lr_scaling_method is "{self.lr_scaling_method}", and there is no batch_schedule.',
                "Leave it out. For a token budget, it stands inside dynamic_batching.",
            )
        return self

    @model_validator(mode="after")
    def _check_metric_count(self) -> "DataSampling":
        learning = self.curriculum_learning
        counts = [len(metrics) for metrics in (learning.curriculum_metrics, *self.own_metrics())]
        lacks_metrics = learning.enabled and not any(counts)
        if lacks_metrics or max(counts) > MAX_METRICS:
            raise ValueError(f"curriculum_metrics has {max(counts)} entries.", f"Give 1 to {MAX_METRICS}.")
        if any(counts) and "enabled" in learning.model_fields_set and not learning.enabled:
            raise ValueError(
                f"curriculum_learning is off, but the sources have the metrics {show(list(self.all_metrics()))}.",
                "Switch it on, or take those out for a baseline.",
            )
        if len(self.all_metrics()) < sum(counts):
            raise ValueError('two metrics go by one name of the form "source/metric".', "Rename one of them.")
        return self

    @model_validator(mode="after")
    def _check_delay(self) -> "DataSampling":
        if self.feedback_delay > MAX_FEEDBACK_DELAY:
            raise ValueError(f"feedback_delay is {self.feedback_delay}.", f"Give 1 to {MAX_FEEDBACK_DELAY:,} steps.")
        return self

    @model_validator(mode="after")
    def _check_that_results_suit_the_rest(self) -> "DataSampling":
        if not self.sample_results.enabled:
            return self
        clash = "sample_results is enabled, and"
        if self._named_order.is_deepspeeds:
            raise ValueError(f'{clash} order is "deepspeed", which gives DeepSpeed\'s own batches.', "Leave order out.")
        if self.last_step == "short":
            raise ValueError(
                f'{clash} last_step is "short". No step is filled with repeats here, and an epoch is no pass.',
                "Leave last_step out.",
            )
        for name, metric in self.all_metrics().items():
            if metric.schedule_type == "adaptive":
                raise ValueError(
                    f"{clash} metric {name!r} is adaptive. Both would hold back what the model fails at, and with "
                    "poor scores that does harm.",
                    "Keep the adaptive level if the scores are good, and else sample_results.",
                )
            if metric.can_exclude or not metric.is_foreseeable:
                raise ValueError(
                    f"{clash} metric {name!r} has a fall, a window or a custom schedule. A curriculum decides only "
                    "first visits here, so it cannot shut a sample out again.",
                    "Use a fixed schedule that rises, and call exclude for samples that must not come again.",
                )
        return self

    @model_validator(mode="after")
    def _check_truncating_metric(self) -> "DataSampling":
        metrics = self.all_metrics()
        # With the curriculum off it is ignored, so that one config also runs the baseline.
        if metrics and self.truncated_by not in (None, *metrics):
            raise ValueError(
                f"truncated_by is {show(self.truncated_by)}, which is no metric.", suggest(self.truncated_by, metrics)
            )
        return self

    def additions(self) -> Iterator[str]:
        """The settings that DeepSpeed does not have."""
        if self.sample_results.enabled:
            yield "sample_results"
        elif not self.order_kind.is_in_deepspeed_configs:
            yield f'order "{self.order_kind.name}"'
        for name, metric in self.curriculum_learning.curriculum_metrics.items():
            for addition in metric.additions():
                yield f"{addition} (metric {name!r})"
        for key in ("total_steps", "total_tokens", "samples_per_epoch", "batch_schedule", "truncated_by", "loss"):
            if getattr(self, key) is not None:
                yield key
        for key in ("skip", "exclude"):
            if getattr(self, key):
                yield key
        if self.dynamic_batching.enabled:
            yield "dynamic_batching"
        if self.mixture is not None and self.mixture.enabled:
            yield "mixture"
        if self.last_step not in (None, "fill"):
            yield f'last_step "{self.last_step}"'
        if any(is_in_tokens(mark) for _, mark in self.marks()):
            yield "marks in tokens"


class DataEfficiency(Section):
    enabled: StrictBool = False
    seed: Seed = 1234
    data_sampling: DataSampling = DataSampling()
    data_routing: Any = None
    dynamic_batching: DynamicBatching = DynamicBatching()

    @property
    def switched_off(self) -> list[str]:
        """The outer sections that say "enabled": false. One that leaves its flag out says nothing."""
        sections: dict[str, DataEfficiency | DataSampling] = {
            "data_efficiency": self,
            "data_sampling": self.data_sampling,
        }
        return [name for name, each in sections.items() if "enabled" in each.model_fields_set and not each.enabled]

    @model_validator(mode="after")
    def _check_switches(self) -> "DataEfficiency":
        sampling = self.data_sampling
        for key, section in (("mixture", sampling.mixture), ("sample_results", sampling.sample_results)):
            if self.switched_off and section is not None and section.enabled:
                raise ValueError(
                    f"enabled is false in {' and '.join(self.switched_off)}, but {key} is on.",
                    f'Set it to true, or give {key} "enabled": false too.',
                )
        return self

    @model_validator(mode="after")
    def _check_place_of_budget(self) -> "DataEfficiency":
        if self.dynamic_batching.enabled:
            raise ValueError("dynamic_batching stands beside data_sampling, where it is not read.", "Move it inside.")
        return self


class WholeConfig(BaseModel):
    """The keys that we read from a DeepSpeed config. All others are left alone."""

    train_batch_size: BatchKey = None
    train_micro_batch_size_per_gpu: BatchKey = None
    gradient_accumulation_steps: BatchKey = None
    dataloader_drop_last: StrictBool = False
    data_efficiency: DataEfficiency = DataEfficiency()
