"""Rows of CSV and TSV, as (line, row). Quotes and blank lines are read as `datasets.load_dataset` reads them."""

import csv
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

from curriculum_sampler.analysis.readers.columns import Wanted
from curriculum_sampler.analysis.readers.text_files import MAX_ROW_SIZE, lines, row_too_large
from curriculum_sampler.errors import AnalysisError, show
from curriculum_sampler.support.messages import Messenger

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 10
_BLANKS = " \t\n"  # a line of any other spaces is a row
_NO_QUOTING = "If the file's quotes are plain text, pass --no-quoting."


class SemicolonRow(dict[str, str]):
    """Spreadsheets write semicolons where the comma is the decimal mark."""


class TableForm(NamedTuple):
    """What the user has said of the files."""

    quoting: bool | None = None  # None reads quotes, unless a tab-separated file may well have none
    header: bool = True  # without one, the columns go by their numbers from 0


def read_csv(path: Path, wanted: Wanted, encoding: str | None, form: TableForm) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE + 2))
    start, delimiter = _find_header(path, wanted, encoding, form.header)
    rows = _rows(path, dropwhile(lambda line: line[0] < start, lines(path, encoding)), delimiter, form.quoting)
    number, header = next(rows, (0, None))
    if header is None:
        return
    if not form.header:
        rows = chain([(number, header)], rows)
        header = [str(place) for place in range(len(header))]
    if (keys := wanted.keys_among(header)) is None:
        raise wanted.not_found(f"{path}, line {number} ({'the header' if form.header else 'no header'})", header)
    places, kind = [(key, header.index(key)) for key in keys], SemicolonRow if delimiter == ";" else dict
    for number, row in rows:
        if len(row) != len(header):
            raise AnalysisError(
                f"{path}, line {number} has {len(row)} fields, but the header has {len(header)}.",
                f"Put quotes around a field that holds a line break or the delimiter {delimiter!r}. {_NO_QUOTING}",
            )
        yield number, kind([(key, row[place]) for key, place in places])


def _find_header(path: Path, wanted: Wanted, encoding: str | None, has_header: bool) -> tuple[int, str]:
    """Its line and its delimiter. Excel's `sep=` line and a title may stand above it."""
    choices = "\t" + _DELIMITERS if ".tsv" in [suffix.lower() for suffix in path.suffixes] else _DELIMITERS
    first, are_titles = None, True
    for number, line in islice((each for each in lines(path, encoding) if each[1].strip(_BLANKS)), _MOST_TITLE_LINES):
        hint = line.strip('"\n ')
        if first is None and hint.lower().startswith("sep=") and hint[4:] and len(set(hint[4:])) == 1:
            choices = hint[4]
            continue
        split = {choice: next(csv.reader([line], delimiter=choice), []) for choice in choices}
        delimiter = max(split, key=lambda choice: len(split[choice]))
        cells, first = split[delimiter], first or (number, delimiter, line.strip())
        if not has_header:
            return number, "\t" if choices[0] == "\t" and "\t" in line else delimiter
        if wanted.keys_among(cells) is None:
            are_titles &= line.startswith("#") or sum(map(bool, cells)) <= 1
        elif number == first[0]:
            return number, delimiter
        elif are_titles and len(cells) > 1:
            Messenger().warn_once(
                f"{path}: the header is on line {number}, and what stands above it is left out. To get the same ids "
                "from datasets.load_dataset, give it skiprows."
            )
            return number, delimiter
        else:
            raise AnalysisError(
                f"{path}, line {first[0]} ({show(first[2])}) lacks the column, but line {number} has it.",
                "If a title stands above the header, delete it. Else choose a --column of the first line.",
            )
    return first[:2] if first else (0, ",")


def _rows(
    path: Path, numbered: Iterator[tuple[int, str]], delimiter: str, quoting: bool | None
) -> Iterator[tuple[int, list[str]]]:
    """A stray quote is let pass within one line. Across lines it would swallow rows, so there it is an error."""
    start, size, taken, is_open = 0, 0, list[str](), False

    def feed() -> Iterator[str]:
        nonlocal start, size, is_open
        for number, line in numbered:
            if not taken:
                if not line.strip(_BLANKS) and delimiter not in line:
                    continue
                start, size = number, 0
            if (size := size + len(line)) > MAX_ROW_SIZE + 1:
                raise row_too_large(f"{path}, line {start} (is a quote left open?)")
            taken.append(line)
            yield line
        is_open = bool(taken)

    try:
        for row in csv.reader(
            feed(), delimiter=delimiter, quoting=csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL
        ):
            if is_open or len(taken) > 1:
                list(csv.reader(taken, delimiter=delimiter, strict=True))
                if quoting is None and delimiter == "\t" and _are_whole_rows(taken, len(row)):
                    raise _may_be_unquoted(path, start, len(taken))
            taken.clear()
            yield start, row
    except csv.Error as error:
        raise AnalysisError(
            f"{path}, line {start} is not valid CSV ({error}).", f"Check its quotes. {_NO_QUOTING}"
        ) from None


def _are_whole_rows(taken: list[str], fields: int) -> bool:
    """Whether each of the lines that quotes have joined has as many fields as the others, and no fewer than all."""
    counts = {line.count("\t") + 1 for line in taken}
    return len(counts) == 1 and counts.pop() >= max(2, fields)


def _may_be_unquoted(path: Path, first_line: int, line_count: int) -> AnalysisError:
    return AnalysisError(
        f"{path}, line {first_line}: a quote joins {line_count} lines into one row, but each looks like a whole row.",
        f"{_NO_QUOTING} If they are one row, pass --quoting.",
    )
