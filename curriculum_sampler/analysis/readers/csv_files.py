"""Rows of CSV and TSV, as (line, row). Quotes and blank lines are read as `datasets.load_dataset` reads them."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from curriculum_sampler.analysis.readers.columns import Wanted
from curriculum_sampler.analysis.readers.text_files import MAX_ROW_SIZE, lines, row_too_large
from curriculum_sampler.errors import AnalysisError, show
from curriculum_sampler.support.messages import Messenger

_DELIMITERS = ",;\t|"
_DELIMITER_HINT = re.compile(r"sep=(?P<delimiter>.)(?P=delimiter)*", re.IGNORECASE)
_MOST_TITLE_LINES = 10
_BLANKS = " \t\n"  # a line of any other spaces is a row
_NO_QUOTING = "If the file's quotes are plain text, pass --no-quoting."


class CsvRow(dict[str, str]):
    """The wanted cells by their columns' names."""

    __slots__ = ("cells", "delimiter")
    cells: list[str]  # all of them
    delimiter: str


def has_decimal_commas(row: Any) -> bool:
    """Spreadsheets write semicolons where the comma is the decimal mark."""
    return isinstance(row, CsvRow) and row.delimiter == ";"


class TableOptions(NamedTuple):
    """Holds what the user has said of the files."""

    quoting: bool | None = None  # None reads quotes, unless a tab-separated file may well have none
    header: bool = True  # without one, the columns go by their numbers from 0


class _Start(NamedTuple):
    """Says where a table begins, and how it is written."""

    line: int
    delimiter: str


def read_csv(path: Path, wanted: Wanted, encoding: str | None, options: TableOptions) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE + 2))
    start = _find_start(path, wanted, encoding, options.header)
    if start is None:
        return
    table_lines = islice(lines(path, encoding), start.line - 1, None)
    rows = _rows(path, table_lines, start.delimiter, options.quoting)
    number, header = next(rows, (0, None))
    if header is None:
        return
    if not options.header:
        rows = chain([(number, header)], rows)
        header = [str(place) for place in range(len(header))]
    keys = wanted.keys_among(header, text_columns=header)
    if keys is None:
        role = "the header" if options.header else "no header"
        raise wanted.not_found(f"{path}, line {number} ({role})", header)
    places = [(key, header.index(key)) for key in keys]
    for number, cells in rows:
        if len(cells) != len(header):
            raise AnalysisError(
                f"{path}, line {number} has {len(cells)} fields, but the header has {len(header)}.",
                f"Put quotes around a field that holds a line break or the delimiter {start.delimiter!r}. "
                f"{_NO_QUOTING}",
            )
        row = CsvRow([(key, cells[place]) for key, place in places])
        row.cells = cells
        row.delimiter = start.delimiter
        yield number, row


def _find_start(path: Path, wanted: Wanted, encoding: str | None, has_header: bool) -> _Start | None:
    """Excel's `sep=` line and a title may stand above the header. None for a blank file."""
    is_tsv = ".tsv" in [suffix.lower() for suffix in path.suffixes]
    delimiters = "\t" + _DELIMITERS if is_tsv else _DELIMITERS
    filled_lines = ((number, line) for number, line in lines(path, encoding) if line.strip(_BLANKS))
    first = None
    first_text = ""
    are_titles = True
    for number, line in islice(filled_lines, _MOST_TITLE_LINES):
        hint = _DELIMITER_HINT.fullmatch(line.strip('"\n '))
        if hint and first is None:
            delimiters = hint["delimiter"]
            continue
        if not has_header:
            has_expected_tab = delimiters[0] == "\t" and "\t" in line
            return _Start(number, "\t" if has_expected_tab else _commonest(delimiters, line))
        revealing = [each for each in delimiters if wanted.keys_among(_cells(line, each)) is not None]
        start = _Start(number, _commonest(revealing or delimiters, line))
        cells = _cells(line, start.delimiter)
        if first is None:
            if revealing:
                return start
            first = start
            first_text = line.strip()
        if not revealing:
            filled_cells = [cell for cell in cells if cell]
            are_titles &= line.startswith("#") or len(filled_cells) <= 1
        elif are_titles and len(cells) > 1:
            Messenger().info(
                f"{path}: the header is on line {number}, and what stands above it is left out. To get the same ids "
                "from datasets.load_dataset, give it skiprows."
            )
            return start
        else:
            raise AnalysisError(
                f"{path}, line {first.line} ({show(first_text)}) lacks the column, but line {number} has it.",
                "If a title stands above the header, delete it. Else choose a --column of the first line.",
            )
    return first


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _commonest(delimiters: Iterable[str], line: str) -> str:
    return max(delimiters, key=lambda delimiter: len(_cells(line, delimiter)))


def _rows(
    path: Path, numbered: Iterator[tuple[int, str]], delimiter: str, quoting: bool | None
) -> Iterator[tuple[int, list[str]]]:
    """A stray quote is let pass within one line. Across lines it would swallow rows, so there it is an error."""
    taken: list[str] = []  # the lines of the row that is being read
    start = 0
    ends_in_a_quote = False

    def feed() -> Iterator[str]:
        nonlocal start, ends_in_a_quote
        size = 0
        for number, line in numbered:
            if not taken:
                if not line.strip(_BLANKS) and delimiter not in line:
                    continue
                start = number
                size = 0
            size += len(line)
            if size > MAX_ROW_SIZE + 1:
                raise row_too_large(f"{path}, line {start} (is a quote left open?)")
            taken.append(line)
            yield line
        ends_in_a_quote = bool(taken)

    reader = csv.reader(feed(), delimiter=delimiter, quoting=csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL)
    try:
        for row in reader:
            if ends_in_a_quote or len(taken) > 1:
                list(csv.reader(taken, delimiter=delimiter, strict=True))  # which raises on a stray quote
                if quoting is None and delimiter == "\t" and _are_whole_rows(taken, len(row)):
                    raise _may_be_unquoted(path, start, len(taken))
            taken.clear()
            yield start, row
    except csv.Error as error:
        raise AnalysisError(
            f"{path}, line {start} is not valid CSV ({error}).", f"Check its quotes. {_NO_QUOTING}"
        ) from None


def _are_whole_rows(taken: list[str], fields: int) -> bool:
    """Tell whether the lines that quotes have joined would each be a row of the table, if read without quotes."""
    counts = {line.count("\t") + 1 for line in taken}
    return len(counts) == 1 and counts.pop() >= max(2, fields)


def _may_be_unquoted(path: Path, first_line: int, line_count: int) -> AnalysisError:
    return AnalysisError(
        f"{path}, line {first_line}: a quote joins {line_count} lines into one row, but each looks like a whole row.",
        f"{_NO_QUOTING} If they are one row, pass --quoting.",
    )
