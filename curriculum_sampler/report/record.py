"""Reading a record. A step's last whole line counts."""

import codecs
import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from curriculum_sampler.data.layout import Layout
from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.stream.record import OPENING
from curriculum_sampler.support.limits import MAX_SAMPLES

_STEP = re.compile(re.escape(OPENING) + rb"\s*(\d{1,18})\s*,")
_MOST_LINE_BYTES = 2**28
_USE_THE_ORIGINAL = "Use the file as the run wrote it."


class RecordedData(BaseModel):
    num_samples: PositiveInt
    sources: dict[str, NonNegativeInt] = {}
    sources_are_in_turn: bool = False


class Line(BaseModel):
    step: PositiveInt
    ids: list[NonNegativeInt]
    tokens: NonNegativeInt | None = None
    difficulties: dict[str, int | float] = {}
    samples_by_source: dict[str, NonNegativeInt] | None = None
    tokens_by_source: dict[str, NonNegativeInt] | None = None
    losses: list[float | None] | None = None
    data: RecordedData | None = None


def is_record(path: object) -> bool:
    if not isinstance(path, str | os.PathLike) or not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        opening = file.read(len(codecs.BOM_UTF8) + len(OPENING)).removeprefix(codecs.BOM_UTF8)
    return opening.startswith(OPENING) and Path(path).suffix != ".json"


class RecordFile:
    """Notes where each line lies, and reads a step when that is asked for."""

    def __init__(self, path: Any) -> None:
        self.path = Path(path)
        self._offsets: dict[int, list[int]] = {}  # of each step's lines
        self._data_from: dict[int, RecordedData] = {}  # by the offset of the line that describes it
        self.last_written = 0  # the step of the last line
        with self.path.open("rb") as file:
            self._find_lines(file)
        self.data = next(reversed(self._data_from.values()), None)

    def _find_lines(self, file: BinaryIO) -> None:
        offset = len(codecs.BOM_UTF8) if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8 else 0
        file.seek(offset)
        for number, text in enumerate(iter(lambda: file.readline(_MOST_LINE_BYTES), b""), 1):
            opening = _STEP.match(text)
            if opening is not None:
                self.last_written = int(opening[1])
                self._offsets.setdefault(self.last_written, []).append(offset)
            elif not OPENING.startswith(text.strip(b"\0 \r\n").rstrip(b"0123456789")):  # a crash may leave zeros
                raise ConfigError(f"{self.path}, line {number:,}, is no step: {show(text)}.", _USE_THE_ORIGINAL)
            line = self._parsed(text) if opening is not None and b'"data":' in text else None
            if line is not None and line.data is not None:
                self._data_from[offset] = line.data
            offset += len(text)

    def _parsed(self, text: bytes) -> Line | None:
        """Parse a line, or give None if a kill has cut it."""
        try:
            return Line.model_validate_json(text.rstrip())
        except ValidationError as failure:
            fault = failure.errors()[0]
            if fault["type"] == "json_invalid":
                if "EOF" in fault["msg"] or b"\0" in text:
                    return None
                raise ConfigError(
                    f"{self.path} has a line that is no JSON: {show(text)}. {fault['msg']}.", _USE_THE_ORIGINAL
                ) from None
            key = ".".join(map(str, fault["loc"]))
            raise ConfigError(
                f"{self.path} has a line whose {key} is {show(fault['input'])}.", _USE_THE_ORIGINAL
            ) from None

    def lines(self, first: int = 1, last: int | None = None) -> Iterator[Line]:
        """Give the steps in their order. Ids are those of the last data, where a source's growth has moved them."""
        steps = sorted(step for step in self._offsets if first <= step and (last is None or step <= last))
        with self.path.open("rb") as file:
            for step in steps:
                for offset in reversed(self._offsets[step]):
                    file.seek(offset)
                    line = self._parsed(file.readline(_MOST_LINE_BYTES))
                    if line is not None:
                        yield self._in_last_data(line, offset)
                        break

    def _in_last_data(self, line: Line, offset: int) -> Line:
        known_from = list(self._data_from)
        then = self._data_from[known_from[max(0, bisect_right(known_from, offset) - 1)]] if known_from else None
        size = MAX_SAMPLES if then is None else then.num_samples
        if max(line.ids, default=0) >= size or len(line.losses or line.ids) != len(line.ids):
            raise ConfigError(f"{self.path}: the ids of step {line.step:,} do not fit its data.", _USE_THE_ORIGINAL)
        now = self.data
        if then is None or now is None or then == now or not (then.sources_are_in_turn and now.sources_are_in_turn):
            return line
        layout = Layout(then.sources)
        line.ids = Layout(now.sources).from_portable(layout.portable(line.ids), layout.names, layout.sizes.tolist())
        return line


def recorded_batches(path: Any, first: int, last: int | None, sample: int | None) -> Iterator[dict[str, Any]]:
    record = RecordFile(path)
    has_any = False
    for line in record.lines(first, last):
        has_any = True
        if sample is None or sample in line.ids:
            further = line.model_dump(exclude={"step", "ids", "data", "losses"}, exclude_none=True)
            losses = {} if line.losses is None else {"losses": list(map(as_json, line.losses))}
            yield {"step": line.step, "indices": line.ids, **further, **losses}
    if not has_any:
        raise ConfigError(
            f"{record.path} has no such step. Its last line is of step {record.last_written:,}.", "Ask for other steps."
        )


def as_json(loss: float | None) -> float | str | None:
    """JSON has no NaN and no infinity, so those are text."""
    return loss if loss is None or np.isfinite(loss) else str(loss)
