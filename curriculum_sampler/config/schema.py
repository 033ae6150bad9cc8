"""The keys of the `data_efficiency` section, their types and DeepSpeed's defaults."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field, StrictBool, StrictStr, ValidationError, model_validator

# Pickles of 5077cd1 look for these three classes here.
from curriculum_sampler.config.budget import DynamicBatching
from curriculum_sampler.config.metric import MetricConfig, ScheduleConfig
from curriculum_sampler.config.mixture import MixtureConfig, SourceConfig, StageConfig
from curriculum_sampler.config.values import BatchKey, Count, Natural, OptionalPath, Section, Seed
from curriculum_sampler.errors import show, suggest

MAX_METRICS = 32
MAX_FEEDBACK_DELAY = 10_000


class CurriculumLearning(Section):
    enabled: StrictBool = False
    order: Literal["keyed", "once", "deepspeed"] = "keyed"
    data_cluster_path: OptionalPath = None
    curriculum_metrics: dict[str, MetricConfig] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _ignore_metrics_when_off(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and raw.get("enabled", False) is False and raw.get("curriculum_metrics"):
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
        """Of each source that has some."""
        mixture = self.mixture
        return [mixture.own_metrics(name) or {} for name in mixture.sources] if mixture and mixture.enabled else []

    def all_metrics(self) -> dict[str, MetricConfig]:
        own = {name: metric for each in self.own_metrics() for name, metric in each.items()}
        return self.curriculum_learning.curriculum_metrics | own

    @model_validator(mode="after")
    def _check_metric_count(self) -> "DataSampling":
        learning = self.curriculum_learning
        counts = [len(each) for each in (learning.curriculum_metrics, *self.own_metrics())]
        if max(counts) > MAX_METRICS or (learning.enabled and not any(counts)):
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
        for name, metric in self.all_metrics().items() if self.curriculum_learning.order == "once" else ():
            if not metric.is_foreseeable:
                raise ValueError(
                    f'order is "once", and metric {name!r} has schedule_type "{metric.schedule_type}". To know what '
                    "it has seen, that order must know the thresholds ahead.",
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
        if self.last_step == "short":
            yield 'last_step "short"'
        if self.truncated_by is not None and self.all_metrics():
            yield "truncated_by"
        if self.dynamic_batching.pad_to_multiple_of > 1:
            yield "pad_to_multiple_of"
        for name, metric in self.all_metrics().items() if self.curriculum_learning.order == "once" else ():
            if metric.falls or metric.window is not None:
                yield f'a fall or a window under order "once" (metric {name!r})'

    def additions(self) -> Iterator[str]:
        """The settings that DeepSpeed and format 1 do not have."""
        metrics = self.curriculum_learning.curriculum_metrics
        if metrics and self.curriculum_learning.order == "once":
            yield 'order "once"'
        for name, metric in metrics.items():
            yield from (f"{each} (metric {name!r})" for each in metric.additions())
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


_SECTION_UNDER: dict[object, type[BaseModel]] = {
    "data_efficiency": DataEfficiency,
    "data_sampling": DataSampling,
    "curriculum_learning": CurriculumLearning,
    "schedule_config": ScheduleConfig,
    "dynamic_batching": DynamicBatching,
    "mixture": MixtureConfig,
}
# Their entries go by the user's names, or by number.
_SECTIONS_IN: dict[object, type[BaseModel]] = {
    "curriculum_metrics": MetricConfig,
    "sources": SourceConfig,
    "stages": StageConfig,
}


def explain(failure: ValidationError) -> list[tuple[str, str]]:
    """Each fault's cause, with the key and the value, and its remedy. Misspelt keys come first: they cause others."""
    faults = []
    for error in sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden"):
        *parents, key = error["loc"]
        where, value = ".".join(str(part)[:80] for part in error["loc"]), error["input"]
        *_, outer, inner = None, None, *parents
        section = _SECTIONS_IN.get(outer) or _SECTION_UNDER.get(inner, WholeConfig)
        if error["type"] == "extra_forbidden":
            faults.append((f"{where} is not a known key.", suggest(key, section.model_fields)))
        elif error["type"] == "missing":
            faults.append((f"{where} is missing.", "Add it."))
        elif error["type"] == "literal_error":
            choices = re.findall(r"'(\w+)'", error["ctx"]["expected"])
            faults.append((f"{where} is {show(value)}.", suggest(value, choices)))
        elif error["type"] == "value_error" and len(reasons := error["ctx"]["error"].args) == 2:  # from a whole section
            faults.append((f"{where}: {reasons[0]}", reasons[1]))
        else:
            remedy = error["ctx"]["error"] if error["type"] == "value_error" else _REMEDIES.get(error["type"])
            placeholder = isinstance(value, str) and value[:2].isupper()
            hint = " Is it an unfilled placeholder?" if placeholder else ""
            faults.append((f"{where} is {show(value)}.", f"{remedy or error['msg'] + '.'}{hint}"))
    return faults


_REMEDIES = {
    "bool_type": "Give true or false, without quotes.",
    "string_type": "Give a name, in quotes.",
    "model_type": "Give a section in braces.",
    "dict_type": "Give a section in braces.",
    "list_type": "Give a list in brackets.",
}
