"""From paths and globs to token files."""

import glob
import os
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Any

from curriculum_sampler.errors import AnalysisError, ConfigError, show

_FORMS = 'Give a path, a glob, a list of those, or a dict such as {"web": "web/*.bin"}.'


def paths_by_source(paths: Any) -> dict[str | None, list[Path]]:
    """Without named sources, the one key is None."""
    if not isinstance(paths, Mapping):
        return {None: _find(paths, "paths")}
    if not paths or not all(isinstance(name, str) and name for name in paths):
        raise ConfigError(f"The sources' names are {show(list(paths))}.", _FORMS)
    return {name: _find(own, f"Source {name!r}") for name, own in paths.items()}


def _find(given: Any, what: str) -> list[Path]:
    has_an_order = isinstance(given, Iterable) and not isinstance(given, Set | Mapping)
    patterns = list(given) if has_an_order and not isinstance(given, str) else [given]
    if not patterns or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        raise ConfigError(f"{what} is {show(given)}.", _FORMS)
    names = [name for pattern in patterns for name in _matches(str(Path(pattern).expanduser()))]
    return [Path(name) for name in _without_tables(names)]


def _matches(pattern: str) -> list[str]:
    for literal in (pattern, f"{pattern}.idx"):  # Megatron names its pair by their prefix
        if Path(literal).is_file():
            return [literal]
    if Path(pattern).is_dir():
        raise AnalysisError(f"{pattern} is a folder.", f"Give a glob of its token files, such as {pattern}/*.bin.")
    names = sorted(set(glob.glob(pattern, recursive=True)))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    files = [name for name in names if not Path(name).is_dir()]
    if not files:
        raise AnalysisError(
            f"No file matches {pattern}.", "Check the path; a relative one starts from the working directory."
        )
    return files


def _without_tables(names: list[str]) -> Iterable[str]:
    """An `.idx` stands for its `.bin`, unless that is listed too."""
    listed = set(names)
    for name in names:
        if not name.endswith(".idx"):
            yield name
            continue
        tokens_name = name.removesuffix(".idx") + ".bin"
        if tokens_name not in listed:
            yield tokens_name
