"""Samples' ids as people give them: in a list, an array or a file."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.index.scores import to_numbers
from curriculum_sampler.support.files import Array

MAX_FILE_BYTES = 2**30
_FILE_FORMS = "Give a text file in UTF-8 with one id on each line, a JSON list, or an .npy file."


def checked_ids(given: object, size: int, where: str) -> Array:
    """`where` names the call or the key."""
    if isinstance(given, set | frozenset):
        given = list(given)
    remedy = "Give a list of the samples' numbers in the dataset, as the sampler gave them."
    try:
        ids = to_numbers(given)
    except ValueError as error:
        raise ConfigError(f"The ids for {where} have {error}.", remedy) from None
    if len(ids) and _is_a_mask(given):
        raise ConfigError(f"The ids for {where} are true or false: {show(given)}.", remedy)
    is_whole = np.floor(ids) == ids
    if not is_whole.all():
        raise ConfigError(f"{where} got the id {ids[is_whole.argmin()]}, which is no whole number.", remedy)
    is_in_range = (ids >= 0) & (ids < size)
    if not is_in_range.all():
        raise ConfigError(
            f"{where} got the id {ids[is_in_range.argmin()]:.0f}, and ids go from 0 to {size - 1:,}.", remedy
        )
    return ids.astype(np.int64)


def distinct(ids: Array) -> Array:
    """Give each id once, ascending. `np.unique` takes 50 times as long for a million, since it hashes them."""
    ascending = np.sort(ids).astype(np.int64, copy=False)
    return ascending[np.diff(ascending, prepend=-1) > 0]


def _is_a_mask(given: Any) -> bool:
    kind = given.dtype if hasattr(given, "dtype") else type(given[0])
    return "bool" in str(kind)


def configured_ids(given: list[int] | str | None, size: int, origin: str) -> Array:
    """Give the ids of a config's `exclude`, each once and ascending."""
    if isinstance(given, str):
        return distinct(checked_ids(_read_ids(Path(given)), size, f"exclude ({given})"))
    return distinct(checked_ids(given or [], size, f"exclude (in {origin})"))


def _read_ids(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"exclude is {path}, which is over {MAX_FILE_BYTES:,} bytes.", "Check the path.")
        if path.suffix.lower() == ".npy":
            return np.load(path, allow_pickle=False)
        text = path.read_text(encoding="utf-8-sig")
        if text.lstrip().startswith("["):
            return json.loads(text)
        return np.array([float(line) for line in text.splitlines() if line.strip()])
    except OSError as error:
        raise ConfigError(f"Cannot read {path}, which exclude names: {error.strerror}.", "Check the path.") from None
    except (ValueError, EOFError, RecursionError) as error:
        raise ConfigError(f"exclude is {path}, which is no list of ids ({error!s:.120}).", _FILE_FORMS) from None


class Numbering(NamedTuple):
    """The user's own row numbers, where a trainer has dropped, shuffled or split the rows."""

    rows: Array  # for each sample, the user's row that it came from
    size: int  # of the user's dataset
    lost_by: str = ""  # what has moved the rows, where it is not known which went where

    def check(self) -> None:
        if self.lost_by:
            raise ConfigError(
                f"{self.lost_by}, so ids cannot be told as row numbers of your dataset.",
                "Prepare the rows before you give them to the trainer, or do without exclude, record and step_ids.",
            )

    def rows_of(self, samples: Array) -> Array:
        self.check()
        return np.asarray(self.rows[samples])

    def samples_of(self, rows: Array) -> Array:
        self.check()
        return np.flatnonzero(np.isin(self.rows, rows))
