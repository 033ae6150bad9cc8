"""Records of plain text, JSON Lines and CSV, as (line number, value), numbered as `datasets.load_dataset` does."""

import codecs
import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from curriculum_sampler.errors import AnalysisError, show

# Characters of text, or tokens.
MAX_RECORD_SIZE = 2**24

_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
_DELIMITERS = ",;\t|"

# Names to look for, the preferred one first.
Wanted: TypeAlias = tuple[str, ...]


def too_large(where: str) -> AnalysisError:
    return AnalysisError(
        f"{where}: the record is over the limit of {MAX_RECORD_SIZE:,} characters or tokens.", "Split it."
    )


def choose_column(columns: Sequence[str], wanted: Wanted, where: str) -> str:
    """The first wanted column that is there, whatever its case."""
    for name in wanted:
        matches = [column for column in columns if column == name] or [
            column for column in columns if column.strip().casefold() == name.strip().casefold()
        ]
        if len(matches) > 1:
            raise AnalysisError(f"{where}: {len(matches)} columns are named {name!r}.", "Rename all but one.")
        if matches:
            return matches[0]
    listed = ", ".join(map(show, columns[:50]))
    missing = "no column named " + " or ".join(map(repr, wanted))
    raise AnalysisError(f"{where} has {missing}. Its columns are: {listed}.", "Choose one with --column.")


def _lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Lines with their end, which is always a plain newline."""
    number = 0
    try:
        with path.open("rb") as raw:
            binary: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            start = binary.peek(4)
            encoding = next((name for bom, name in _BOMS if start.startswith(bom)), encoding or "utf-8")
            text = io.TextIOWrapper(binary, encoding, errors="surrogateescape")
            while line := text.readline(MAX_RECORD_SIZE + 2):
                number += 1
                if len(line) > MAX_RECORD_SIZE + 1:
                    raise too_large(f"{path}, line {number}")
                if "\0" in line and number == 1:
                    raise AnalysisError(
                        f"{path}, line 1 holds NUL bytes: the file is binary, or UTF-16 without a BOM.",
                        "Save it as UTF-8, or pass --encoding.",
                    )
                if not line.isascii():
                    line.encode()  # fails on the bytes that did not decode
                yield number, line
    except UnicodeError as error:
        place = f"line {number}" if isinstance(error, UnicodeEncodeError) else f"after line {number}"
        raise AnalysisError(
            f"{path}, {place}: not valid {encoding}.", "Save it as UTF-8, or pass --encoding."
        ) from None
    except LookupError:
        raise AnalysisError(f"--encoding is {show(encoding)}.", "Give a text encoding, such as cp1252.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise AnalysisError(
            f"Cannot read {path} after line {number}: {error}.", "Check that the file is whole."
        ) from None


def read_text(path: Path, column: Wanted, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Every line is a sample, a blank one too."""
    return ((number, line.removesuffix("\n")) for number, line in _lines(path, encoding))


def read_json_lines(path: Path, column: Wanted, encoding: str | None) -> Iterator[tuple[int, Any]]:
    key = None
    for number, line in _lines(path, encoding):
        if line.isspace():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            record = error
        if not isinstance(record, dict):
            cause = getattr(record, "msg", "it holds no object")
            raise AnalysisError(
                f"{path}, line {number} is not a JSON object ({cause}): {show(line.strip())}.",
                "JSON Lines has one whole object on each line.",
            )
        if key not in record:
            key = choose_column(list(record), column if key is None else (key,), f"{path}, line {number}")
        yield number, record[key]


def read_csv(path: Path, column: Wanted, encoding: str | None) -> Iterator[tuple[int, Any]]:
    rows = _csv_rows(path, encoding)
    number, header = next(rows, (0, None))
    if header is None:
        return
    place = header.index(choose_column(header, column, f"{path}, line {number} (the header)"))
    for number, row in rows:
        if len(row) != len(header):
            raise AnalysisError(
                f"{path}, line {number} has {len(row)} fields, but the header has {len(header)}.",
                "Put quotes around a text that holds the delimiter or a line break.",
            )
        yield number, row[place]


def _csv_rows(path: Path, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE + 2))
    first = next((line for _, line in _lines(path, encoding) if not line.isspace()), "")
    choices = "\t" + _DELIMITERS if ".tsv" in [suffix.lower() for suffix in path.suffixes] else _DELIMITERS
    delimiter = max(choices, key=lambda choice: len(next(csv.reader([first], delimiter=choice), [])))
    start = size = 0

    def feed() -> Iterator[str]:
        nonlocal start, size
        for number, line in _lines(path, encoding):
            if size == 0:
                if line.isspace() and delimiter not in line:
                    continue
                start = number
            size += len(line)
            if size > MAX_RECORD_SIZE + 1:
                raise too_large(f"{path}, line {start} (is a quote left open?)")
            yield line

    try:
        for row in csv.reader(feed(), delimiter=delimiter, strict=True):
            size = 0
            yield start, row
    except csv.Error as error:
        raise AnalysisError(f"{path}, line {start} is not valid CSV ({error}).", "Check its quotes.") from None
