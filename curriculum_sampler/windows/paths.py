"""Finds token files from paths, URLs and globs."""

import glob
import os
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Any, TypeAlias

from curriculum_sampler.errors import AnalysisError, ConfigError, show
from curriculum_sampler.support.remote import RemotePath, is_url

AnyPath: TypeAlias = Path | RemotePath

_FORMS = 'Give a path, a glob, a list of those, or a dict such as {"web": "web/*.bin"}.'


def paths_by_source(paths: Any, storage_options: Mapping[str, Any]) -> dict[str | None, list[AnyPath]]:
    """Give each source's paths. Without named sources, the one key is None."""
    if not isinstance(paths, Mapping):
        return {None: _find(paths, "paths", storage_options)}
    if not paths or not all(isinstance(name, str) and name for name in paths):
        raise ConfigError(f"The sources' names are {show(list(paths))}.", _FORMS)
    return {name: _find(own, f"Source {name!r}", storage_options) for name, own in paths.items()}


def _find(given: Any, what: str, storage_options: Mapping[str, Any]) -> list[AnyPath]:
    has_an_order = isinstance(given, Iterable) and not isinstance(given, Set | Mapping)
    patterns = list(given) if has_an_order and not isinstance(given, str) else [given]
    if not patterns or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        raise ConfigError(f"{what} is {show(given)}.", _FORMS)
    found: list[AnyPath] = []
    for pattern in patterns:
        if is_url(pattern):
            found += _remote_matches(RemotePath(pattern, storage_options))
        else:
            found += map(Path, _matches(str(Path(pattern).expanduser())))
    return list(_without_tables(found))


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


def _remote_matches(pattern: RemotePath) -> list[RemotePath]:
    try:
        files = pattern.matches() or pattern.with_name(f"{pattern.name}.idx").matches()
    except OSError as error:
        raise AnalysisError(f"Cannot list {pattern}: {error.strerror}.", "Check the URL and storage_options.") from None
    if not files:
        raise AnalysisError(f"No file matches {pattern}.", "Check the URL and storage_options. A folder needs a glob.")
    return files


def _without_tables(paths: list[AnyPath]) -> Iterable[AnyPath]:
    """An `.idx` stands for its `.bin`, unless that is listed too."""
    listed = set(paths)
    for path in paths:
        if path.suffix != ".idx":
            yield path
        elif path.with_suffix(".bin") not in listed:
            yield path.with_suffix(".bin")
