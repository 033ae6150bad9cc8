"""Holds what the "deepspeed" order records so that a load can replay it.

Each shuffle starts from the one before, so a cluster's order cannot be worked out from a few numbers. A state
therefore says where the run began, and at which steps the cuts or the global batch changed.
"""

import bisect
import json
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.errors import CheckpointError, IndexFileError
from curriculum_sampler.index.binidx import open_rows
from curriculum_sampler.order.shuffle.generator import RngState
from curriculum_sampler.pool.clusters import Cuts
from curriculum_sampler.support.files import Array, digest


@dataclass(frozen=True)
class Origin:
    """Says where a replay begins: the seed, a restart, or DeepSpeed's cluster files."""

    rng_state: RngState
    step: int = 0
    history: tuple[Cuts, ...] = ()
    files: tuple[str, ...] = ()
    file_digests: tuple[str, ...] = ()
    draws: tuple[int, ...] = ()
    pending: tuple[int, ...] = ()
    # Up to this step DeepSpeed itself ran, which wraps a cluster once at most and may leave a batch short.
    stock_until: int = 0  # the name is part of format 1


class Entry(NamedTuple):
    """Says what holds from a step on. The journal's text has it as a list."""

    first_step: int
    global_batch: int
    cuts: Cuts


@dataclass(frozen=True)
class Journal:
    origin: Origin
    entries: tuple[Entry, ...] = ()

    @cached_property
    def text(self) -> str:
        return json.dumps({"origin": vars(self.origin), "entries": self.entries}, sort_keys=True)

    @classmethod
    def parse(cls, text: str) -> "Journal":
        content = json.loads(text)
        origin = Origin(**{key: _as_tuples(value) for key, value in content["origin"].items()})
        return cls(origin, tuple(Entry(*fields) for fields in _as_tuples(content["entries"])))

    def noting(self, step: int, global_batch: int, cuts: Cuts) -> "Journal":
        """Add an entry for this step, unless the last one still holds."""
        if self.entries:
            last = self.entries[-1]
            if last.global_batch == global_batch and last.cuts == cuts:
                return self
        return replace(self, entries=(*self.entries, Entry(step, global_batch, cuts)))

    def entry_at(self, step: int) -> Entry:
        return self.entries[self._entries_by(step) - 1]

    def until(self, step: int) -> "Journal":
        """The journal as it was at this step."""
        return replace(self, entries=self.entries[: self._entries_by(step)])

    def _entries_by(self, step: int) -> int:
        return bisect.bisect_right(self.entries, step, key=attrgetter("first_step"))


def _as_tuples(value: Any) -> Any:
    """Put tuples in place of JSON's lists, at any depth."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def read_cluster_file(folder: Path | None, name: str) -> tuple[Array, str]:
    """A copy of one of DeepSpeed's cluster files, which a stock run may rewrite at any time, and its digest."""
    if folder is None:
        raise CheckpointError(
            f"This run needs DeepSpeed's cluster file {name}.", "Set data_cluster_path to its folder."
        )
    try:
        ids = np.array(open_rows(folder / name).data)
    except IndexFileError as error:
        raise CheckpointError(
            f"This run needs DeepSpeed's cluster file {folder / name}. {error.cause}",
            "Put it back as it was, or run `curriculum-sampler recover` on DeepSpeed's checkpoint, which needs no "
            "cluster files.",
        ) from None
    return ids, digest(ids.astype("<i8"))
