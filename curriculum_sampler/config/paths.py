"""A config file's paths may be relative to its own folder, so that it can move together with its indexes."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from curriculum_sampler.support.files import PathLike
from curriculum_sampler.support.remote import is_url

FROM_CONFIG_FILE = "config_file"
_PATH_KEYS = ("index_to_sample_path", "index_to_metric_path", "data_cluster_path", "metrics_path", "exclude")
_DEEPEST_PATH = 6  # data_sampling.mixture.sources.NAME.curriculum_metrics.NAME holds it


def made_portable(config: Mapping[str, Any], file: PathLike) -> dict[str, Any]:
    """A whole config with absolute paths, as it is to be written to `file`."""
    folder = Path(file).resolve().parent

    def relative(path: str) -> str:
        return Path(os.path.relpath(Path(path).resolve(), folder)).as_posix()

    section = config["data_efficiency"]
    sampling = {"paths_from": FROM_CONFIG_FILE, **_with_paths(section["data_sampling"], relative)}
    return {**config, "data_efficiency": {**section, "data_sampling": sampling}}


def anchored(config: dict[str, Any], file: PathLike) -> dict[str, Any]:
    """Make the paths absolute, if the config that was read from `file` asks for that. It is not validated yet."""
    section = config.get("data_efficiency", config)
    sampling = section.get("data_sampling") if isinstance(section, dict) else None
    if not isinstance(sampling, dict) or sampling.get("paths_from") != FROM_CONFIG_FILE:
        return config
    folder = Path(file).resolve().parent
    changed = {**section, "data_sampling": _with_paths(sampling, lambda path: str(folder / path))}
    return changed if section is config else {**config, "data_efficiency": changed}


def _with_paths(section: Mapping[str, Any], change: Callable[[str], str], depth: int = 1) -> dict[str, Any]:
    changed = dict(section)
    for key, value in section.items():
        if key in _PATH_KEYS and isinstance(value, str) and value and not is_url(value):
            changed[key] = change(value)
        elif isinstance(value, Mapping) and depth < _DEEPEST_PATH:
            changed[key] = _with_paths(value, change, depth + 1)
    return changed
