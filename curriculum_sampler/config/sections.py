"""Finding the `data_efficiency` section in what the user gave, and noticing sections that stand in the wrong place."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from curriculum_sampler.config.schema import DataEfficiency, WholeConfig
from curriculum_sampler.errors import ConfigError, show

_PATH_TO_METRICS = ("data_efficiency", "data_sampling", "curriculum_learning", "curriculum_metrics")
_MAX_DEPTH = 6
# Another tool's section may have the name of one of ours, so its keys decide.
_TELLING_KEYS = {
    "mixture": {"weights", "stages", "sources"},
    "dynamic_batching": {"max_tokens"},
    "sample_results": {"enabled", "failed_at", "solved_at", "weights"},
}


def as_whole_config(config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Tell a whole config from a bare section, and refuse what would silently become a plain shuffle."""
    others = {key: value for key, value in config.items() if key not in WholeConfig.model_fields}
    if "data_efficiency" in config:
        if "data_sampling" in others:
            raise ConfigError(f"{origin}: data_sampling stands beside data_efficiency.", "Move it inside.")
        return dict(config)
    for key, value in others.items():
        if _resembles(key, "data_efficiency"):
            raise ConfigError(f"{origin}: {show(key)} is not a known key.", "Did you mean 'data_efficiency'?")
        if key in ("curriculum_learning", "curriculum_metrics") and not _is_switched_off(value):
            raise ConfigError(
                f"{origin}: {key} stands at the top level.",
                "Metrics belong under data_efficiency.data_sampling.curriculum_learning.curriculum_metrics.",
            )
    if _is_bare_section(others):
        return {**config, "data_efficiency": others}
    return dict(config)


def refuse_top_level_sections(config: Mapping[str, Any], origin: str) -> None:
    for key, inner_keys in _TELLING_KEYS.items():
        section = config.get(key)
        if isinstance(section, Mapping) and section.keys() & inner_keys and not _is_switched_off(section):
            raise ConfigError(
                f"{origin}: {key} is not read at the top level.", "Move it into data_efficiency.data_sampling."
            )


def refuse_unmeant_shuffle(config: Mapping[str, Any], origin: str) -> None:
    """Refuse a config that gives a plain shuffle, if it seems to mean more."""
    stray = next(_stray_sections(config, (), set()), None)
    if stray:
        raise ConfigError(
            f"{origin}: {stray} is not read where it stands, so this would be a plain shuffle.",
            f"The metrics belong under {'.'.join(_PATH_TO_METRICS)}, from the top of the config that you pass.",
        )
    known_keys = {*WholeConfig.model_fields, *DataEfficiency.model_fields}
    if config and known_keys.isdisjoint(config):
        raise ConfigError(
            f"{origin}: none of its keys ({show(list(config))}) is known, so this would be a plain shuffle.",
            "Give a DeepSpeed config or its data_efficiency section, or None if a plain shuffle is meant.",
        )


def _is_bare_section(keys: Mapping[str, Any]) -> bool:
    if keys.keys() <= DataEfficiency.model_fields.keys():
        return True
    return "enabled" in keys or any(_resembles(key, "data_sampling") for key in keys)


def _stray_sections(node: object, path: tuple[str, ...], seen: set[int]) -> Iterator[str]:
    """The dotted path of each section that is switched on but stands where it is not read."""
    if not isinstance(node, Mapping | list) or id(node) in seen or len(path) > _MAX_DEPTH:
        return
    seen.add(id(node))
    entries = node.items() if isinstance(node, Mapping) else enumerate(node)
    for key, value in entries:
        inner_path = (*path, str(key)[:80])
        if key not in _PATH_TO_METRICS or _is_read(inner_path):
            yield from _stray_sections(value, inner_path, seen)
        elif isinstance(value, Mapping) and not _is_switched_off(value):
            yield ".".join(inner_path)


def _is_read(path: tuple[str, ...]) -> bool:
    in_whole_config = _PATH_TO_METRICS[: len(path)]
    in_bare_section = _PATH_TO_METRICS[1 : 1 + len(path)]
    return path in (in_whole_config, in_bare_section)


def _is_switched_off(section: object) -> bool:
    return isinstance(section, Mapping) and section.get("enabled") is False


def _resembles(key: object, known_key: str) -> bool:
    return bool(difflib.get_close_matches(str(key)[:200].lower(), [known_key], cutoff=0.8))
