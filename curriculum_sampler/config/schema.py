"""The keys of the `data_efficiency` section, their types and DeepSpeed's defaults."""

import numbers
import os
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, PlainValidator, StrictBool, ValidationError, model_validator

from curriculum_sampler.errors import show, suggest

Number = int | float

MAX_MAGNITUDE = 2**63
MAX_SEED = 2**128
MAX_METRICS = 32


def plain_number(value: object) -> Number:
    """A Python int where the value is whole, else a float, so that 8 and 8.0 are the same setting."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not abs(value) <= MAX_MAGNITUDE:  # type: ignore[operator]
        raise ValueError("Give a finite number, without quotes.")
    if isinstance(value, numbers.Integral):
        return int(value)
    number = float(value)
    return int(number) if number.is_integer() else number


def _positive(value: object) -> Number:
    number = plain_number(value)
    if number < 1e-12:
        raise ValueError("Give a number above 0.")
    return number


def _whole(value: object, lowest: int) -> int:
    number = plain_number(value)
    if not isinstance(number, int) or number < lowest:
        raise ValueError(f"Give a whole number of {lowest} or more.")
    return number


def _seed(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 0 <= int(value) < MAX_SEED:
        raise ValueError("Give a whole number of 0 or more, without quotes.")
    return int(value)


def _path(value: object) -> str | None:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if path is not None and (not isinstance(path, str) or "\0" in path):
        raise ValueError("Give a path.")
    return path or None


def _batch_key(value: object) -> object:
    return value if value is None or value == "auto" else _whole(value, 1)


Difficulty = Annotated[Number, PlainValidator(plain_number)]
Positive = Annotated[Number, PlainValidator(_positive)]
Count = Annotated[int, PlainValidator(lambda value: _whole(value, 1))]
Natural = Annotated[int, PlainValidator(lambda value: _whole(value, 0))]
OptionalPath = Annotated[str | None, PlainValidator(_path)]
BatchKey = Annotated[int | Literal["auto"] | None, PlainValidator(_batch_key)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ScheduleConfig(_Section):
    total_curriculum_step: Count | None = None
    difficulty_step: Positive | None = None
    root_degree: Positive | None = None
    difficulty: list[Difficulty] | None = None
    max_step: list[Natural] | None = None


SCHEDULE_KEYS = {
    "fixed_linear": ("total_curriculum_step", "difficulty_step"),
    "fixed_root": ("total_curriculum_step", "difficulty_step", "root_degree"),
    "fixed_discrete": ("difficulty", "max_step"),
    "custom": (),
}


class MetricConfig(_Section):
    index_to_sample_path: OptionalPath = None
    index_to_metric_path: OptionalPath = None
    difficulty_type: Literal["value", "percentile"]
    clustering_type: Literal["schedule_based", "single_cluster"] = "schedule_based"
    min_difficulty: Difficulty
    max_difficulty: Difficulty
    schedule_type: Literal["fixed_linear", "fixed_root", "fixed_discrete", "custom"]
    schedule_config: ScheduleConfig = ScheduleConfig()

    @property
    def filters(self) -> bool:
        return self.clustering_type == "schedule_based"

    @property
    def schedule_values(self) -> dict[str, Any]:
        """The keys of `schedule_config` that this type of schedule reads."""
        return {key: getattr(self.schedule_config, key) for key in SCHEDULE_KEYS[self.schedule_type]}

    @model_validator(mode="before")
    @classmethod
    def _leave_custom_settings_to_their_function(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and raw.get("schedule_type") == "custom":
            return {key: value for key, value in raw.items() if key != "schedule_config"}
        return raw

    @model_validator(mode="after")
    def _check_schedule(self) -> "MetricConfig":
        if self.min_difficulty > self.max_difficulty:
            raise ValueError(
                f"min_difficulty {self.min_difficulty} is above max_difficulty {self.max_difficulty}.", "Lower it."
            )
        if self.difficulty_type == "percentile" and self.max_difficulty <= 0:
            raise ValueError(f"max_difficulty is {self.max_difficulty}.", "For percentiles, use 100.")
        values = self.schedule_values
        if missing := [key for key, value in values.items() if value is None]:
            raise ValueError(f"{self.schedule_type} needs {' and '.join(missing)}.", "Add to schedule_config.")
        if self.schedule_type == "fixed_discrete":
            stages, ends = values["difficulty"], values["max_step"]
            if len(stages) != len(ends) + 1:
                raise ValueError(
                    f"difficulty has {len(stages)} entries and max_step has {len(ends)}.",
                    "Give one max_step fewer than difficulties: the last difficulty has no end.",
                )
            if ends != sorted(ends):
                raise ValueError(f"max_step is {show(ends)}.", "Give the steps in rising order.")
        return self


class CurriculumLearning(_Section):
    enabled: StrictBool = False
    order: Literal["keyed", "deepspeed"] = "keyed"
    data_cluster_path: OptionalPath = None
    curriculum_metrics: dict[str, MetricConfig] = {}

    @model_validator(mode="before")
    @classmethod
    def _ignore_metrics_when_off(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and raw.get("enabled", False) is False and raw.get("curriculum_metrics"):
            return {**raw, "curriculum_metrics": {}}
        return raw

    @model_validator(mode="after")
    def _check_metric_count(self) -> "CurriculumLearning":
        if self.enabled and not 1 <= len(self.curriculum_metrics) <= MAX_METRICS:
            raise ValueError(
                f"curriculum_metrics has {len(self.curriculum_metrics)} entries.", f"Give 1 to {MAX_METRICS}."
            )
        return self


class DynamicBatching(BaseModel):
    enabled: bool = False

    @model_validator(mode="after")
    def _refuse(self) -> "DynamicBatching":
        if self.enabled:
            raise ValueError("not supported: every batch here has the same size.", 'Set its "enabled" to false.')
        return self


class DataSampling(_Section):
    enabled: StrictBool = False
    num_epochs: Count = 1000
    num_workers: Natural = 0
    pin_memory: StrictBool = False
    curriculum_learning: CurriculumLearning = CurriculumLearning()
    dynamic_batching: DynamicBatching = DynamicBatching()


class DataEfficiency(_Section):
    enabled: StrictBool = False
    seed: Annotated[int, PlainValidator(_seed)] = 1234
    data_sampling: DataSampling = DataSampling()
    data_routing: Any = None
    dynamic_batching: DynamicBatching = DynamicBatching()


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
}


def explain(failure: ValidationError) -> list[tuple[str, str]]:
    """Each fault's cause, with the key and the value, and its remedy. Misspelt keys come first: they cause others."""
    faults = []
    for error in sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden"):
        *parents, key = error["loc"]
        where, value = ".".join(str(part)[:80] for part in error["loc"]), error["input"]
        in_metric = parents[-2:-1] == ["curriculum_metrics"]
        section = MetricConfig if in_metric else _SECTION_UNDER.get(parents[-1] if parents else None, WholeConfig)
        if error["type"] == "extra_forbidden":
            faults.append((f"{where} is not a known key.", suggest(key, section.model_fields)))
        elif error["type"] == "missing":
            faults.append((f"{where} is missing.", "Add it."))
        elif error["type"] == "literal_error":
            choices = get_args(section.model_fields[str(key)].annotation)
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
    "model_type": "Give a section in braces.",
    "dict_type": "Give a section in braces.",
    "list_type": "Give a list in brackets.",
}
