"""Opening a text file, packed or not, and reading its lines."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from xopen import xopen

from curriculum_sampler.errors import AnalysisError, show

# Characters of text, or tokens.
MAX_RECORD_SIZE = 2**24
# Characters of a row as it is written, with its markup and its other columns.
MAX_ROW_SIZE = 2**28
# xopen takes any "BZh" for bzip2. A real stream goes on with its level, and the mark of a block or of its end.
_ONLY_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](?:1AY&SY|\x17rE8P\x90))")


def too_large(where: str) -> AnalysisError:
    return AnalysisError(
        f"{where}: the record is over the limit of {MAX_RECORD_SIZE:,} characters or tokens.", "Split it."
    )


def row_too_large(where: str) -> AnalysisError:
    return AnalysisError(f"{where}: the row is written in over {MAX_ROW_SIZE:,} characters, the limit.", "Split it.")


@contextmanager
def opened(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Bytes that do not decode become surrogates, so that `check_decoded` can tell where they are."""
    try:
        with _unpacked(path) as binary:
            by_bom = json.detect_encoding(binary.peek(4)[:4])
            has_bom = by_bom in ("utf-8-sig", "utf-16", "utf-32")
            encoding = by_bom if has_bom else encoding or "utf-8"
            yield io.TextIOWrapper(binary, encoding, errors="surrogateescape")
    except AnalysisError:
        raise
    except UnicodeError:
        raise _not_decoded(str(path), encoding) from None
    except LookupError:
        raise AnalysisError(f"--encoding is {show(encoding)}.", "Give a text encoding, such as cp1252.") from None
    except Exception as error:  # each decompressor has a class of its own
        raise AnalysisError(f"Cannot read {path}: {error}.", "Check that the file is whole.") from None


@contextmanager
def _unpacked(path: Path) -> Iterator[Any]:
    # With no name to go by, xopen looks at the content: a download may be unpacked and keep its ".gz".
    with open(os.open(path, os.O_RDONLY), "rb") as raw:  # noqa: PTH123
        is_plain = _ONLY_LIKE_BZIP2.match(raw.peek(10))
        with nullcontext(raw) if is_plain else xopen(raw, "rb", threads=0) as binary:
            yield binary


def _not_decoded(where: str, encoding: str | None) -> AnalysisError:
    return AnalysisError(f"{where}: not valid {encoding}.", "Save it as UTF-8, or pass --encoding.")


def check_decoded(text: str, path: Path, first_line: int, encoding: str) -> None:
    if first_line == 1 and "\0" in text.partition("\n")[0]:
        raise AnalysisError(
            f"{path}, line 1 holds NUL bytes: the file is binary, or UTF-16 without a BOM.",
            "Save it as UTF-8, or pass --encoding.",
        )
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise _not_decoded(f"{path}, line {line}", encoding) from None


def lines(path: Path, encoding: str | None, longest: int = MAX_ROW_SIZE) -> Iterator[tuple[int, str]]:
    """Lines with their end, which is always a plain newline."""
    with opened(path, encoding) as text:
        read_line = partial(text.readline, longest + 2)
        for number, line in enumerate(iter(read_line, ""), 1):
            if len(line) > longest + 1:
                where = f"{path}, line {number}"
                raise row_too_large(where) if longest == MAX_ROW_SIZE else too_large(where)
            check_decoded(line, path, number, text.encoding)
            yield number, line


def read_text(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Every line is a sample, a blank one too."""
    return ((number, line.removesuffix("\n")) for number, line in lines(path, encoding, MAX_RECORD_SIZE))
