"""Rows of plain text and JSON, as (place, row), numbered as `datasets.load_dataset` does."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import ijson
from xopen import xopen

from curriculum_sampler.errors import AnalysisError, show

# Characters of text, or tokens.
MAX_RECORD_SIZE = 2**24
# Characters of a row as it is written, with its markup and its other columns.
MAX_ROW_SIZE = 2**28
_BLOCK = 2**18


def too_large(where: str) -> AnalysisError:
    return AnalysisError(
        f"{where}: the record is over the limit of {MAX_RECORD_SIZE:,} characters or tokens.", "Split it."
    )


def row_too_large(where: str) -> AnalysisError:
    return AnalysisError(f"{where}: the row is written in over {MAX_ROW_SIZE:,} characters, the limit.", "Split it.")


@contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Bytes that do not decode become surrogates, so that the reader can tell where they are."""
    try:
        # With no name to go by, xopen looks at the content: a download may be unpacked and keep its ".gz".
        with open(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as binary:  # noqa: PTH123
            by_bom = json.detect_encoding(binary.peek(4)[:4])  # type: ignore[attr-defined]
            encoding = by_bom if by_bom in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"
            yield io.TextIOWrapper(binary, encoding, errors="surrogateescape")
    except AnalysisError:
        raise
    except UnicodeError:
        raise _not_decoded(str(path), encoding) from None
    except LookupError:
        raise AnalysisError(f"--encoding is {show(encoding)}.", "Give a text encoding, such as cp1252.") from None
    except Exception as error:  # each decompressor has a class of its own
        raise AnalysisError(f"Cannot read {path}: {error}.", "Check that the file is whole.") from None


def _not_decoded(where: str, encoding: str | None) -> AnalysisError:
    return AnalysisError(f"{where}: not valid {encoding}.", "Save it as UTF-8, or pass --encoding.")


def lines(path: Path, encoding: str | None, longest: int = MAX_ROW_SIZE) -> Iterator[tuple[int, str]]:
    """Lines with their end, which is always a plain newline."""
    with _opened(path, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(longest + 2), ""), 1):
            if len(line) > longest + 1:
                raise (row_too_large if longest == MAX_ROW_SIZE else too_large)(f"{path}, line {number}")
            if number == 1 and "\0" in line:
                raise AnalysisError(
                    f"{path}, line 1 holds NUL bytes: the file is binary, or UTF-16 without a BOM.",
                    "Save it as UTF-8, or pass --encoding.",
                )
            if not line.isascii():
                try:
                    line.encode()
                except UnicodeError:
                    raise _not_decoded(f"{path}, line {number}", text.encoding) from None
            yield number, line


def read_text(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Every line is a sample, a blank one too."""
    return ((number, line.removesuffix("\n")) for number, line in lines(path, encoding, MAX_RECORD_SIZE))


def is_json_array(path: Path, encoding: str | None) -> bool:
    with _opened(path, encoding) as text:
        return text.read(4096).lstrip().startswith("[")


def read_json_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    for number, line in lines(path, encoding):
        if line.isspace():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            row = error
        if not isinstance(row, dict):
            raise AnalysisError(
                f"{path}, line {number} is not a JSON object ({getattr(row, 'msg', 'it holds no object')}): "
                f"{show(line.strip())}.",
                "Give one whole object on each line, or one array of them.",
            )
        yield number, row


def read_json_array(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    rows, number, size = ijson.sendable_list(), 0, 0
    parser = ijson.items_coro(rows, "item")
    with _opened(path, encoding) as text:
        while block := text.read(_BLOCK):
            data, fault = block.encode(), None
            try:
                parser.send(data)
            except (ijson.JSONError, ValueError, ArithmeticError) as error:
                fault = error
            if fault is not None:
                raise _not_json(path, number + len(rows), fault)
            if (size := 0 if rows else size + len(block)) > MAX_ROW_SIZE:
                raise row_too_large(f"{path}, row {number + 1}")
            yield from enumerate(rows, number + 1)
            number += len(rows)
            rows.clear()
        try:
            parser.close()
        except ijson.JSONError as error:
            raise _not_json(path, number, error) from None


def _not_json(path: Path, rows: int, error: Exception) -> AnalysisError:
    return AnalysisError(
        f"{path} is not a valid JSON array after row {rows}: {' '.join(str(error).split())[:200]}",
        "Check that the file is whole, and write null for NaN.",
    )
