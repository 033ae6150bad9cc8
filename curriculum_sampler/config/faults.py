"""Turns what pydantic found wrong with a config into an error that names each key, its value and a remedy."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from curriculum_sampler.config.batch_schedule import BatchStage
from curriculum_sampler.config.budget import DynamicBatching
from curriculum_sampler.config.metric import MetricConfig, ScheduleConfig
from curriculum_sampler.config.mixture import MixtureConfig, SourceConfig, StageConfig
from curriculum_sampler.config.results import ClassWeights, SampleResults
from curriculum_sampler.config.schema import CurriculumLearning, DataEfficiency, DataSampling, WholeConfig
from curriculum_sampler.errors import ConfigError, show, suggest

_MAX_FURTHER_FAULTS = 5

Sections = Mapping[object, type[BaseModel]]  # by the key that holds each

# Keys that hold one section.
_SECTION_UNDER: dict[object, type[BaseModel]] = {
    "data_efficiency": DataEfficiency,
    "data_sampling": DataSampling,
    "curriculum_learning": CurriculumLearning,
    "schedule_config": ScheduleConfig,
    "dynamic_batching": DynamicBatching,
    "mixture": MixtureConfig,
    "sample_results": SampleResults,
    "weights": ClassWeights,  # a mixture's weights may have any keys
}
# Keys that hold several sections of one kind, under the user's names or by number.
_SECTIONS_IN: dict[object, type[BaseModel]] = {
    "curriculum_metrics": MetricConfig,
    "sources": SourceConfig,
    "stages": StageConfig,
    "batch_schedule": BatchStage,
}
_REMEDIES = {
    "bool_type": "Give true or false, without quotes.",
    "string_type": "Give a name, in quotes.",
    "model_type": "Give a section in braces.",
    "dict_type": "Give a section in braces.",
    "list_type": "Give a list in brackets.",
}


class _Fault(NamedTuple):
    cause: str
    remedy: str


def explain(failure: ValidationError, origin: str, further_sections: Sections | None = None) -> ConfigError:
    """Make one error for all faults. Misspelt keys come first, since they cause others."""
    errors = sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    first, *further = (_fault(error, {**_SECTION_UNDER, **(further_sections or {})}) for error in errors)
    sentences = [first.remedy]
    for fault in further[:_MAX_FURTHER_FAULTS]:
        sentences += [fault.cause, fault.remedy]
    if len(further) > _MAX_FURTHER_FAULTS:
        sentences.append(f"({len(further) - _MAX_FURTHER_FAULTS} more faults follow.)")
    return ConfigError(f"{origin}: {first.cause}", " ".join(sentences))


def _fault(error: Mapping[str, Any], sections: Sections) -> _Fault:
    kind = error["type"]
    value = error["input"]
    where = ".".join(str(part)[:80] for part in error["loc"])
    if kind == "extra_forbidden":
        *parents, key = error["loc"]
        return _Fault(f"{where} is not a known key.", suggest(key, _section_at(parents, sections).model_fields))
    if kind == "missing":
        return _Fault(f"{where} is missing.", "Add it.")
    if kind == "literal_error":
        choices = re.findall(r"'(\w+)'", error["ctx"]["expected"])
        return _Fault(f"{where} is {show(value)}.", suggest(value, choices))
    if kind == "value_error":
        raised = error["ctx"]["error"]
        is_from_a_section = len(raised.args) == 2
        if is_from_a_section:
            cause, remedy = raised.args
            return _Fault(f"{where}: {cause}", remedy)
        remedy = str(raised)
    else:
        remedy = _REMEDIES.get(kind, f"{error['msg']}.")
    if isinstance(value, str) and value[:2].isupper():
        remedy += " Is it an unfilled placeholder?"
    return _Fault(f"{where} is {show(value)}.", remedy)


def _section_at(path: Sequence[object], sections: Sections) -> type[BaseModel]:
    """The kind of section that these keys lead to."""
    if len(path) >= 2 and path[-2] in _SECTIONS_IN:
        return _SECTIONS_IN[path[-2]]
    if path and path[-1] in sections:
        return sections[path[-1]]
    return WholeConfig
