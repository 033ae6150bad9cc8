"""The record: a line of JSON for each step that was delivered. It is only ever appended to."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from curriculum_sampler.data.ids import Numbering
from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.files import Array

OPENING = b'{"step":'  # of every line


def ids_of_step(position: Position, numbering: Numbering | None) -> list[int]:
    ids = position.current.ids
    listed: list[int] = (ids if numbering is None else numbering.rows_of(ids)).tolist()
    return listed


class Record:
    """Appends the steps to a file. One process of a job writes it."""

    def __init__(self, path: object) -> None:
        if not isinstance(path, str | os.PathLike) or "\0" in str(path) or not str(path):
            raise ConfigError(f"record is {show(path)}.", 'Give the path of a file, such as "steps.jsonl".')
        self.path = Path(path).absolute()
        self.is_deferred = False  # an adapter calls `write`, since it knows when a step is trained on
        self._last_ids: Array | None = None
        self._has_written = False
        self._check_is_ours()

    def _check_is_ours(self) -> None:
        try:
            with self.path.open("rb") as file:
                opening = file.read(len(OPENING)).partition(b"\n")[0]
        except FileNotFoundError:
            return
        except OSError as error:
            raise self._unwritable(error) from None
        if not OPENING.startswith(opening):
            raise ConfigError(f"record is {self.path}, which holds something else than steps.", "Name another file.")

    def write(self, position: Position, numbering: Numbering | None, **further: Any) -> None:
        """Append the position's step, unless that was the last to be written."""
        step = position.current
        if step.ids is self._last_ids or not len(step.ids) or not position.curriculum.messenger.speaks:
            return
        line = _line_of(position, numbering) | further
        if not self._has_written:
            line["data"] = _data_of(position, numbering)
        self._append(json.dumps(line, separators=(",", ":")).encode() + b"\n")
        self._last_ids = step.ids
        self._has_written = True

    def _append(self, line: bytes) -> None:
        try:
            if not self._has_written:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab+") as file:
                if file.tell():
                    file.seek(-1, os.SEEK_END)
                    line = line if file.read(1) == b"\n" else b"\n" + line  # a kill may have cut the last one
                file.write(line)
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> ConfigError:
        return ConfigError(
            f"Cannot write the record {self.path}: {error.strerror}.", "Free some space or choose another path."
        )


def _line_of(position: Position, numbering: Numbering | None) -> dict[str, Any]:
    step = position.current
    curriculum = position.curriculum
    has_lengths = curriculum.data.lengths is not None
    line = {
        "step": position.step,
        "ids": ids_of_step(position, numbering),
        "tokens": step.tokens if has_lengths else None,
        "difficulties": dict(step.difficulties),
    }
    layout = curriculum.data.layout
    if layout is None:
        return line
    sources = layout.sources_of(step.ids)
    present, places, counts = np.unique(sources, return_inverse=True, return_counts=True)
    names = [layout.names[number] for number in present.tolist()]
    line["samples_by_source"] = dict(zip(names, counts.tolist(), strict=True))
    if has_lengths:
        tokens = np.bincount(places, curriculum.lengths_of(step.ids, step.difficulties))
        line["tokens_by_source"] = dict(zip(names, map(int, tokens), strict=True))
    return line


def _data_of(position: Position, numbering: Numbering | None) -> dict[str, Any]:
    """Describe the data that the ids are of, from this line on."""
    data = position.curriculum.data
    described: dict[str, Any] = {"num_samples": data.num_samples if numbering is None else numbering.size}
    if data.layout is not None:
        described["sources"] = data.layout.listed
        described["sources_are_in_turn"] = numbering is None and not data.layout.is_interleaved
    return described
