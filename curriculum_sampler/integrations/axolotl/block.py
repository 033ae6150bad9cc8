"""The `curriculum` block of Axolotl's YAML, and the config that it stands for."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainValidator, StrictBool, StrictStr, ValidationError, model_validator

from curriculum_sampler.config.faults import explain
from curriculum_sampler.config.marks import Step
from curriculum_sampler.config.presets import one_pass, sorted_pass
from curriculum_sampler.config.repairs import Exclude, Skips
from curriculum_sampler.config.settings import Settings, load_settings
from curriculum_sampler.config.values import Count, Number, OptionalPath, Positive, Section, Seed, plain_number
from curriculum_sampler.errors import ConfigError, Wording, show

BY_DATASET = "dataset"
BY_LENGTH = "length"
ORIGIN = "Axolotl's config"

AXOLOTL_WORDING = Wording(
    strict_keyword="curriculum.strict",
    load_not_strictly="set curriculum.strict to false",
    load_allowing="list in curriculum.allow_changes: ",
    give_feedback="Set curriculum.signal to loss",
)
_EXAMPLE = "Write, for one, `curriculum: {by: dataset}`. It may also go by length or by a column, or hold a config."
_OF_A_RAMP = ("start", "ramp")
_OF_A_PRESET = ("sorted", "easy", "seed", "exclude", "skip", "samples_per_epoch", *_OF_A_RAMP)


class CurriculumArgs(BaseModel):
    """Adds our key to Axolotl's own. Axolotl would word our errors in its way, so `read_block` checks the block."""

    curriculum: Any = None


def _start(value: object) -> Number:
    number = plain_number(value)
    if not 0 < number <= 1:
        raise ValueError("Give the part of the data that is admitted at first: above 0, and at most 1.")
    return number


class Block(Section):
    by: StrictStr | None = None
    sorted: StrictBool | None = None
    easy: Literal["low", "high"] = "low"
    start: Annotated[Number, PlainValidator(_start)] | None = None
    ramp: Step | None = None
    seed: Seed | None = None
    num_epochs: Positive | None = None
    labels: list[StrictStr] | None = None
    config: Any = None
    signal: Literal["loss"] | None = None
    sample_weights: StrictStr | None = None
    samples_per_epoch: Count | None = None
    record: OptionalPath = None
    exclude: Exclude = None
    skip: Skips = Field(default_factory=list)
    strict: StrictBool = True
    allow_changes: list[Literal["schedule", "mixture", "content", "grow", "format"]] = Field(default_factory=list)

    @property
    def is_sorted(self) -> bool:
        return self.by == BY_DATASET if self.sorted is None else self.sorted

    @model_validator(mode="after")
    def _check(self) -> "Block":
        goes_by_weights_alone = self.by is None and self.config is None and self.sample_weights is not None
        if (self.by is None) == (self.config is None) and not goes_by_weights_alone:
            raise ValueError("it needs one of by and config.", _EXAMPLE)
        for key in self.model_fields_set:
            if self.config is not None and key in _OF_A_PRESET:
                raise ValueError(f"{key} goes with by, and here config says it all.", "Move it into config.")
            if goes_by_weights_alone and key in ("sorted", "easy", "labels", *_OF_A_RAMP):
                raise ValueError(f"{key} goes with by, which is missing.", "Add by, or drop it.")
            if self.is_sorted and key in _OF_A_RAMP:
                raise ValueError(f"{key} is of a ramp, and sorted rows have none.", "Add `sorted: false`, or drop it.")
        if self.labels is not None and self.by in (BY_DATASET, BY_LENGTH):
            raise ValueError(f"labels are a column's values, and by is {self.by}.", "Leave labels out.")
        return self

    def settings(self) -> Settings:
        if self.config is not None:
            return load_settings(self.config, "curriculum.config")
        keys = {"exclude": self.exclude, "skip": self.skip, "samples_per_epoch": self.samples_per_epoch}
        if self.by is None:
            return load_settings({"data_sampling": keys}, "curriculum").overridden(seed=self.seed)
        ramp = {key: getattr(self, key) for key in _OF_A_RAMP if getattr(self, key) is not None}
        preset = sorted_pass if self.is_sorted else one_pass
        config = preset(self.by, easy=self.easy, seed=self.seed, **ramp)
        config["data_efficiency"]["data_sampling"] |= keys
        return load_settings(config, "curriculum")


class _Holder(BaseModel):
    block: Block = Field(alias="curriculum")  # so that errors name the whole key


def read_block(yaml: Mapping[str, Any]) -> Block:
    given = yaml.get("curriculum")
    if not isinstance(given, Mapping):
        found = "missing" if given is None else show(given)
        raise ConfigError(f"{ORIGIN} lists CurriculumPlugin, and its key curriculum is {found}.", _EXAMPLE)
    try:
        block = _Holder.model_validate({"curriculum": given}).block
    except ValidationError as failure:
        raise explain(failure, ORIGIN, {"curriculum": Block}) from None
    if block.num_epochs not in (None, yaml.get("num_epochs", 1)):
        raise ConfigError(
            f"{ORIGIN}: curriculum.num_epochs is {block.num_epochs}, and Axolotl's own num_epochs decides the length.",
            "Move it out of the block.",
        )
    _check_settings(block, block.settings())
    return block


def _check_settings(block: Block, settings: Settings) -> None:
    if settings.results is not None:
        raise ConfigError(f"{settings.origin} has sample_results, and Axolotl reports none.", "Leave it out.")
    is_adaptive = False
    for name, metric in settings.metrics.items():
        is_adaptive = is_adaptive or metric.schedule_type == "adaptive"
        if metric.index_to_sample_path is not None:
            raise ConfigError(
                f"{settings.origin}: metric {name!r} has an index_to_sample_path. An index goes by row number, and "
                "Axolotl drops and shuffles rows.",
                "Leave the paths out, and put the scores into a column that has the metric's name.",
            )
        if metric.schedule_type == "custom":
            raise ConfigError(f"{settings.origin}: metric {name!r} is custom, which needs Python.", "Use a fixed one.")
    if settings.sampling.dynamic_batching.metrics_path is not None:
        raise ConfigError(f"{settings.origin} has a metrics_path.", "Leave it out: Axolotl's own rows are measured.")
    if settings.sampling.truncated_by is not None:
        raise ConfigError(f"{settings.origin} has truncated_by, and Axolotl cuts no batch.", "Leave it out.")
    if is_adaptive != (block.signal is not None):
        raise ConfigError(
            f"{ORIGIN}: curriculum.signal and an adaptive metric go together.",
            "Give both, with `signal: loss` and a gain below 0, or neither.",
        )
