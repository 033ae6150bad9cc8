"""The keys of `mixture`: sources, and their weights over the run."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from curriculum_sampler.config.marks import Mark, Step, StepOrZero, are_rising
from curriculum_sampler.config.metric import MetricConfig
from curriculum_sampler.config.values import Natural, Number, Positive, Section, Weight
from curriculum_sampler.errors import show

MAX_SOURCES = 2**16


def source_name(label: object) -> Any:
    """An integer goes by its digits, as it must in JSON."""
    return str(int(label)) if isinstance(label, numbers.Integral) else label


def _by_name(raw: object) -> object:
    if not isinstance(raw, Mapping):
        return raw
    return {source_name(label): value for label, value in raw.items()}


Weights = Annotated[dict[str, Weight], BeforeValidator(_by_name)]


class SourceConfig(Section):
    num_samples: Natural | None = None
    max_epochs: Positive | None = None
    curriculum_metrics: dict[str, MetricConfig] | None = None  # None takes the config's; {} has no metric


class StageConfig(Section):
    from_step: Step
    ramp_steps: StepOrZero = 0
    weights: Weights


class MixtureConfig(Section):
    enabled: StrictBool = True
    unit: Literal["samples", "tokens"] = "samples"
    batches: Literal["mixed", "one_source"] = "mixed"
    sources: Annotated[dict[str, SourceConfig], BeforeValidator(_by_name)] = Field(default_factory=dict)
    weights: Weights | None = None
    stages: list[StageConfig] = Field(default_factory=list)

    def all_weights(self) -> Iterator[tuple[str, dict[str, Number]]]:
        """Yield each set of weights, after the key that holds it."""
        if self.weights is not None:
            yield "weights", self.weights
        for number, stage in enumerate(self.stages):
            yield f"stages.{number}.weights", stage.weights

    @property
    def names(self) -> list[str]:
        """The sources that the config names anywhere."""
        weighted = (name for _, weights in self.all_weights() for name in weights)
        return list(dict.fromkeys([*self.sources, *weighted]))

    def marks(self) -> Iterator[tuple[str, Mark]]:
        """Yield each mark, after the key that holds it."""
        for number, stage in enumerate(self.stages):
            yield f"stages.{number}.from_step", stage.from_step
            yield f"stages.{number}.ramp_steps", stage.ramp_steps

    def own_metrics(self, source: str) -> dict[str, MetricConfig] | None:
        """A source's own metrics, each named "source/metric". None if it takes the config's."""
        if source not in self.sources:
            return None
        metrics = self.sources[source].curriculum_metrics
        if metrics is None:
            return None
        return {f"{source}/{name}": metric for name, metric in metrics.items()}

    @model_validator(mode="after")
    def _check(self) -> "MixtureConfig":
        for key, weights in self.all_weights():
            if not any(weights.values()):
                raise ValueError(f"{key} is {show(weights)}, so all weights are 0.", "Give a source a weight above 0.")
        steps = [stage.from_step for stage in self.stages]
        if not are_rising(steps, strictly=True):
            raise ValueError(f"the stages' from_step is {show(steps)}.", "Give the stages in rising order.")
        return self
