"""The keys of the `data_efficiency` section, their types and DeepSpeed's defaults."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field, StrictBool, StrictStr, model_validator

# Pickles of 5077cd1 look for DynamicBatching, MetricConfig and ScheduleConfig here.
from curriculum_sampler.config.budget import DynamicBatching
from curriculum_sampler.config.metric import MetricConfig, ScheduleConfig  # noqa: F401
from curriculum_sampler.config.mixture import MixtureConfig
from curriculum_sampler.config.orders import KEYED, ORDERS, Order
from curriculum_sampler.config.values import BatchKey, Count, Natural, OptionalPath, Section, Seed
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
        is_off = isinstance(raw, dict) and raw.get("enabled", False) is False
        if is_off and raw.get("curriculum_metrics"):
            return {**raw, "curriculum_metrics": {}}
        return raw


class DataSampling(Section):
    enabled: StrictBool = False
    num_epochs: Count = 1000
    total_steps: Count | None = None
    last_step: Literal["fill", "short"] = "fill"
    truncated_by: StrictStr | None = None
    feedback_delay: Count = 2
    num_workers: Natural = 0
    pin_memory: StrictBool = False
    curriculum_learning: CurriculumLearning = CurriculumLearning()
    dynamic_batching: DynamicBatching = DynamicBatching()
    mixture: MixtureConfig | None = None

    def own_metrics(self) -> list[dict[str, MetricConfig]]:
        """Each source's own metrics, which may be none."""
        if self.mixture is None or not self.mixture.enabled:
            return []
        return [self.mixture.own_metrics(source) or {} for source in self.mixture.sources]

    def all_metrics(self) -> dict[str, MetricConfig]:
        metrics = dict(self.curriculum_learning.curriculum_metrics)
        for own in self.own_metrics():
            metrics |= own
        return metrics

    @property
    def order(self) -> Order:
        """A plain shuffle is keyed, whatever the config names."""
        return ORDERS[self.curriculum_learning.order] if self.all_metrics() else KEYED

    def _metrics_if_unseen_come_first(self) -> dict[str, MetricConfig]:
        return self.all_metrics() if self.order.gives_unseen_first else {}

    @model_validator(mode="after")
    def _check_metric_count(self) -> "DataSampling":
        learning = self.curriculum_learning
        counts = [len(metrics) for metrics in (learning.curriculum_metrics, *self.own_metrics())]
        lacks_metrics = learning.enabled and not any(counts)
        if lacks_metrics or max(counts) > MAX_METRICS:
            raise ValueError(f"curriculum_metrics has {max(counts)} entries.", f"Give 1 to {MAX_METRICS}.")
        if len(self.all_metrics()) < sum(counts):
            raise ValueError('two metrics go by one name of the form "source/metric".', "Rename one of them.")
        return self

    @model_validator(mode="after")
    def _check_delay(self) -> "DataSampling":
        if self.feedback_delay > MAX_FEEDBACK_DELAY:
            raise ValueError(f"feedback_delay is {self.feedback_delay}.", f"Give 1 to {MAX_FEEDBACK_DELAY:,} steps.")
        return self

    @model_validator(mode="after")
    def _check_that_once_knows_its_thresholds(self) -> "DataSampling":
        for name, metric in self._metrics_if_unseen_come_first().items():
            if not metric.is_foreseeable:
                raise ValueError(
                    f'order is "{self.order.name}", and metric {name!r} has schedule_type "{metric.schedule_type}". '
                    "To know what it has seen, that order must know the thresholds ahead.",
                    'Use a fixed schedule, or set order to "keyed".',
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

    def newer_than_format_2(self) -> Iterator[str]:
        if self.order.first_format > 2:
            yield f'order "{self.order.name}"'
        if self.last_step == "short":
            yield 'last_step "short"'
        if self.truncated_by is not None and self.all_metrics():
            yield "truncated_by"
        if self.dynamic_batching.pad_to_multiple_of > 1:
            yield "pad_to_multiple_of"
        for name, metric in self._metrics_if_unseen_come_first().items():
            if metric.falls or metric.window is not None:
                yield f'a fall or a window under order "{self.order.name}" (metric {name!r})'

    def additions(self) -> Iterator[str]:
        """The settings that DeepSpeed and format 1 do not have."""
        metrics = self.curriculum_learning.curriculum_metrics
        if metrics and self.order.first_format == 2:
            yield f'order "{self.order.name}"'
        for name, metric in metrics.items():
            for addition in metric.additions():
                yield f"{addition} (metric {name!r})"
        if self.total_steps is not None:
            yield "total_steps"
        if self.dynamic_batching.enabled:
            yield "dynamic_batching"
        if self.mixture is not None and self.mixture.enabled:
            yield "mixture"
        yield from self.newer_than_format_2()


class DataEfficiency(Section):
    enabled: StrictBool = False
    seed: Seed = 1234
    data_sampling: DataSampling = DataSampling()
    data_routing: Any = None
    dynamic_batching: DynamicBatching = DynamicBatching()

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
