"""Finding the `data_efficiency` section in what the user gave, and validating it."""

import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from curriculum_sampler.config.budget import DynamicBatching
from curriculum_sampler.config.file import read_config_file
from curriculum_sampler.config.metric import MetricConfig
from curriculum_sampler.config.mixture import MixtureConfig
from curriculum_sampler.config.schema import CurriculumLearning, DataEfficiency, DataSampling, WholeConfig, explain
from curriculum_sampler.config.values import MAX_MAGNITUDE, MAX_SEED
from curriculum_sampler.errors import ConfigError, show, whole_number
from curriculum_sampler.support.files import PathLike

_MAX_FURTHER_FAULTS = 5
_SECTIONS = ("data_efficiency", "data_sampling", "curriculum_learning", "curriculum_metrics")
_MAX_DEPTH = 6


@dataclass(frozen=True)
class Settings:
    origin: str  # how messages name the config
    whole: WholeConfig
    ignored: str = ""  # what the config holds that may have been meant as a curriculum

    @property
    def seed(self) -> int:
        return self.whole.data_efficiency.seed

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
        return self.sampling.mixture if self.sampling.mixture and self.sampling.mixture.enabled else None

    def alone(self, metrics: dict[str, MetricConfig]) -> "Settings":
        """For one source of a mixture."""
        learning = self.learning.model_copy(update={"curriculum_metrics": metrics})
        section = DataEfficiency.model_construct(
            data_sampling=DataSampling.model_construct(curriculum_learning=learning)
        )
        return Settings(self.origin, WholeConfig.model_construct(data_efficiency=section))

    @property
    def budget(self) -> DynamicBatching | None:
        return self.sampling.dynamic_batching if self.sampling.dynamic_batching.enabled else None

    @property
    def order(self) -> str:
        return self.learning.order if self.metrics else "keyed"

    @property
    def additions(self) -> list[str]:
        """The settings that DeepSpeed and format 1 do not have."""
        return list(self.sampling.additions())

    def refuse_under_deepspeed_order(self, additions: list[str]) -> None:
        if additions and self.order == "deepspeed":
            raise ConfigError(
                f'{self.origin}: order is "deepspeed", which gives DeepSpeed\'s own batches and so has no '
                f"{', '.join(additions)}.",
                'Set order to "keyed", or do without.',
            )

    def overridden(
        self,
        seed: int | None = None,
        num_epochs: int | None = None,
        drop_last: bool | None = None,
        total_steps: int | None = None,
    ) -> "Settings":
        """A copy with the given values in place of the config's."""
        whole, section = self.whole, self.whole.data_efficiency
        counts = {"num_epochs": num_epochs, "total_steps": total_steps}
        if counts := {key: whole_number(key, n, 1, MAX_MAGNITUDE) for key, n in counts.items() if n is not None}:
            section = section.model_copy(update={"data_sampling": self.sampling.model_copy(update=counts)})
        if seed is not None:
            section = section.model_copy(update={"seed": whole_number("seed", seed, 0, MAX_SEED - 1)})
        drop_last = whole.dataloader_drop_last if drop_last is None else bool(drop_last)
        return replace(
            self, whole=whole.model_copy(update={"data_efficiency": section, "dataloader_drop_last": drop_last})
        )

    def padded_to(self, multiple: int) -> "Settings":
        """A copy with this as the budget's `pad_to_multiple_of`."""
        keys = self.sampling.dynamic_batching.model_copy(update={"pad_to_multiple_of": multiple})
        if not keys.usable_tokens:
            raise ConfigError(
                f"The collator pads a sample to at least {multiple:,} tokens, and max_tokens is {keys.max_tokens:,}.",
                "Raise max_tokens, or lower pad_to_multiple_of.",
            )
        sampling = self.sampling.model_copy(update={"dynamic_batching": keys})
        section = self.whole.data_efficiency.model_copy(update={"data_sampling": sampling})
        return replace(self, whole=self.whole.model_copy(update={"data_efficiency": section}))

    def warnings(self) -> list[str]:
        found = [self.ignored] if self.ignored else []
        outer = {"data_efficiency": self.whole.data_efficiency.enabled, "data_sampling": self.sampling.enabled}
        if self.learning.enabled and (off := [name for name, enabled in outer.items() if not enabled]):
            found.append(
                f"enabled is not true in {' and '.join(off)}, but curriculum_learning.enabled is. As in DeepSpeed, the "
                "inner flag decides, so the curriculum is on. Make the flags agree."
            )
        if {"enabled", "curriculum_metrics"} & self.learning.model_fields_set == {"curriculum_metrics"}:
            found.append('curriculum_learning has metrics but no "enabled": true, so this is a plain shuffle.')
        if self.metrics and "enabled" in self.learning.model_fields_set and not self.learning.enabled:
            found.append(f"curriculum_learning is off, but the sources' own metrics {show(list(self.metrics))} apply.")
        if self.budget is None and self.sampling.dynamic_batching.max_tokens:
            found.append('dynamic_batching has max_tokens but no "enabled": true, so batches have a fixed size.')
        if self.budget is not None and self.budget.sequence_picking_order == "seqlen":
            found.append(
                'sequence_picking_order is "seqlen", but here the curriculum decides the order. For short samples '
                'first, add a metric of lengths under the "once" order.'
            )
        for name, metric in self.metrics.items():
            points = metric.schedule_values["difficulty"] if metric.schedule_type == "piecewise_linear" else []
            if beyond := [each for each in points if not metric.min_difficulty <= each <= metric.max_difficulty]:
                found.append(
                    f"metric {name!r} has points at {show(beyond)}, but its threshold stays between min_difficulty "
                    f"{metric.min_difficulty} and max_difficulty {metric.max_difficulty}. Widen those."
                )
            if metric.difficulty_type == "value":
                continue
            if not metric.filters:
                found.append(
                    f"metric {name!r} is a {metric.difficulty_type} with single_cluster, which filters nothing. Use "
                    "schedule_based to admit samples by difficulty."
                )
            elif metric.difficulty_type == "percentile" and metric.max_difficulty != 100:
                found.append(
                    f"metric {name!r} is a percentile with max_difficulty {metric.max_difficulty}, not 100. As in "
                    f"DeepSpeed, {metric.max_difficulty} then stands for all of the data."
                )
        return [f"{self.origin}: {warning}" for warning in found]


ConfigLike: TypeAlias = Settings | Mapping[str, Any] | PathLike | None


def load_settings(config: ConfigLike, origin: str = "config") -> Settings:
    if isinstance(config, Settings):
        return config
    if isinstance(config, str | os.PathLike):
        origin, config = os.fspath(config), read_config_file(Path(config))
    elif config is not None and not isinstance(config, Mapping):
        raise ConfigError(f"config is {show(config)}.", "Give a path, a dict, or None for a plain shuffle.")
    try:
        settings = Settings(origin, WholeConfig.model_validate(_as_whole_config(config or {}, origin)))
    except ValidationError as failure:
        (cause, remedy), *others = explain(failure)
        further = [" ".join(fault) for fault in others[:_MAX_FURTHER_FAULTS]]
        further += [f"({len(others) - len(further)} more faults follow.)"] * (len(others) > len(further))
        raise ConfigError(f"{origin}: {cause}", " ".join([remedy, *further])) from None
    if key := next((key for key in ("mixture", "dynamic_batching") if _is_ours((config or {}).get(key))), None):
        return replace(
            settings, ignored=f"{key} is not read at the top level. Move it into data_efficiency.data_sampling."
        )
    return settings if settings.metrics or settings.mixture else replace(settings, ignored=_ignored(config or {}))


def _as_whole_config(config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Tell a whole config from a bare section, and refuse what would silently become a plain shuffle."""
    others = {key: value for key, value in config.items() if key not in WholeConfig.model_fields}
    if "data_efficiency" in config:
        if "data_sampling" in others:
            raise ConfigError(f"{origin}: data_sampling stands beside data_efficiency.", "Move it inside.")
        return dict(config)
    for key, value in others.items():
        if _resembles(key, "data_efficiency"):
            raise ConfigError(f"{origin}: {show(key)} is not a known key.", "Did you mean 'data_efficiency'?")
        switched_off = isinstance(value, Mapping) and value.get("enabled") is False
        if key in ("curriculum_learning", "curriculum_metrics") and not switched_off:
            raise ConfigError(
                f"{origin}: {key} stands at the top level.",
                "Metrics belong under data_efficiency.data_sampling.curriculum_learning.curriculum_metrics.",
            )
    is_section = others.keys() <= DataEfficiency.model_fields.keys() or any(
        key == "enabled" or _resembles(key, "data_sampling") for key in others
    )
    return {**config, "data_efficiency": others} if is_section else dict(config)


def _is_ours(section: object) -> bool:
    """Whether it has the keys of a mixture or a budget."""
    return isinstance(section, Mapping) and bool(section.keys() & {"weights", "stages", "max_tokens"})


def _ignored(config: Mapping[str, Any]) -> str:
    if where := next(_stray_sections(config, (), set()), None):
        return (
            f"{where} is not read where it stands, so this is a plain shuffle. The metrics belong under "
            f"{'.'.join(_SECTIONS)}, from the top of the config that you pass."
        )
    if config and not config.keys() & {*WholeConfig.model_fields, *DataEfficiency.model_fields}:
        return (
            f"none of its keys ({show(list(config))}) is known, so this is a plain shuffle. Give a DeepSpeed config or "
            "its data_efficiency section, or None if a plain shuffle is meant."
        )
    return ""


def _stray_sections(node: object, path: tuple[str, ...], seen: set[int]) -> Iterator[str]:
    """Where sections stand that are not switched off, and not on the one path that is read."""
    if not isinstance(node, Mapping | list) or id(node) in seen or len(path) > _MAX_DEPTH:
        return
    seen.add(id(node))
    for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
        inner = (*path, str(key)[:80])
        is_read = inner in (_SECTIONS[: len(inner)], _SECTIONS[1 : 1 + len(inner)])
        if is_read or key not in _SECTIONS:
            yield from _stray_sections(value, inner, seen)
        elif isinstance(value, Mapping) and value.get("enabled") is not False:
            yield ".".join(inner)


def _resembles(key: object, right: str) -> bool:
    return bool(difflib.get_close_matches(str(key)[:200].lower(), [right], cutoff=0.8))
