"""Rows of JSON, as (place, row): one array, or objects one after another, usually one to a line.

Python's own decoder reads each value, because `json.dump` writes NaN, which stricter parsers refuse.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from curriculum_sampler.analysis.readers.text_files import MAX_ROW_SIZE, check_decoded, opened, row_too_large
from curriculum_sampler.errors import AnalysisError, show

_BLOCK = 2**20
# A number, a keyword or an escape that the buffer's end has cut shows within this many characters of that end.
_MARGIN = 16
_FILLED = re.compile(r"\S")
# pandas holds a missing value as NaN, in a column of text too.
_CONSTANTS = {"NaN": None, "Infinity": float("inf"), "-Infinity": float("-inf")}
_DECODER = json.JSONDecoder(parse_constant=_CONSTANTS.__getitem__)


class _NotJsonError(Exception):
    """Says what is wrong with a text. The reader adds where."""


class _Scanner:
    """Takes values and punctuation from a file, and holds little more than one value at a time."""

    def __init__(self, path: Path, text: TextIO) -> None:
        self._path = path
        self._text = text
        self._buffer = ""
        self._at = 0
        self._has_read_all = False
        self.line = 1  # of the next character

    def peek(self) -> str:
        """Skip spaces, and give the character after them. Empty at the end of the file."""
        while True:
            filled = _FILLED.search(self._buffer, self._at)
            if filled:
                self._move_to(filled.start())
                return filled[0]
            self._move_to(len(self._buffer))
            if self._has_read_all:
                return ""
            self._read_more()

    def take(self, mark: str) -> bool:
        """Step over this punctuation, if it comes next."""
        is_next = self.peek() == mark
        if is_next:
            self._at += 1
        return is_next

    def value(self) -> Any:
        """The one that begins where `peek` has stopped."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                is_in_a_string = error.msg.startswith("Unterminated string")
                if not self._may_be_cut(len(self._buffer) if is_in_a_string else error.pos):
                    raise _NotJsonError(error.msg) from None
            except (ValueError, RecursionError):
                raise _NotJsonError("a number is too long, or the nesting too deep") from None
            else:
                if not self._may_be_cut(end):
                    self._move_to(end)
                    return value
            self._read_more()

    def rest_of_line(self) -> str:
        return self._buffer[self._at :].partition("\n")[0].strip()

    def _may_be_cut(self, place: int) -> bool:
        return place > len(self._buffer) - _MARGIN and not self._has_read_all

    def _move_to(self, place: int) -> None:
        self.line += self._buffer.count("\n", self._at, place)
        self._at = place

    def _read_more(self) -> None:
        unread = self._buffer[self._at :]
        room = MAX_ROW_SIZE + _MARGIN - len(unread)
        if room <= 0:
            raise row_too_large(f"{self._path}, line {self.line}")
        doubling = max(_BLOCK, len(unread))  # so that all tries at a long value take linear time
        block = self._text.read(min(doubling, room))
        check_decoded(block, self._path, self.line + unread.count("\n"), self._text.encoding)
        self._buffer = unread + block
        self._at = 0
        self._has_read_all = not block


def is_json_array(path: Path, encoding: str | None) -> bool:
    with opened(path, encoding) as text:
        return _Scanner(path, text).peek() == "["


def read_json_objects(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """An object's place is the line on which it begins."""
    with opened(path, encoding) as text:
        scanner = _Scanner(path, text)
        while opening := scanner.peek():
            line = scanner.line
            try:
                if opening != "{":
                    raise _NotJsonError("it holds no object")
                row = scanner.value()
            except _NotJsonError as error:
                raise AnalysisError(
                    f"{path}, line {line} is not a JSON object ({error}): {show(scanner.rest_of_line())}.",
                    "Give one whole object on each line, or one array of them.",
                ) from None
            yield line, row


def read_json_array(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """An item's place is its number from 1."""
    with opened(path, encoding) as text:
        scanner = _Scanner(path, text)
        scanner.take("[")
        number = 0
        try:
            while not scanner.take("]"):
                if number and not scanner.take(","):
                    raise _NotJsonError("Expecting ',' or ']'")
                scanner.peek()
                item = scanner.value()
                number += 1
                yield number, item
            if scanner.peek():
                raise _NotJsonError("more follows the array's end")
        except _NotJsonError as error:
            raise AnalysisError(
                f"{path} is not a valid JSON array after row {number} ({error}): line {scanner.line} goes on with "
                f"{show(scanner.rest_of_line())}.",
                "Check that the file is whole, and holds one array.",
            ) from None
