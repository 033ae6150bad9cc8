"""Reads rows from files of any format, and groups them into chunks of records."""

from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from curriculum_sampler.analysis.readers import binary_files, csv_files, json_files, text_files
from curriculum_sampler.analysis.readers.columns import ABSENT, MOST_LISTED, Wanted, lookup, paths_in
from curriculum_sampler.analysis.readers.csv_files import TableOptions
from curriculum_sampler.analysis.readers.paths import Paths, find_files
from curriculum_sampler.analysis.readers.text_files import MAX_RECORD_SIZE, too_large
from curriculum_sampler.analysis.scoring import Chunk
from curriculum_sampler.errors import AnalysisError

_CHUNK_RECORDS = 4096
_CHUNK_SIZE = 2**22
# A JSON row may lack a key, so this many rows are looked at to choose a form, and up to so many for a column.
HEAD_ROWS = 32
_SEARCHED_ROWS = 100_000


class _Search(NamedTuple):
    form: tuple[str, ...]  # empty where rows have no columns
    found: set[str]  # the wanted names that were seen


@dataclass(frozen=True)
class DataFile:
    path: Path
    kind: str
    wanted: Wanted
    encoding: str | None
    table_options: TableOptions

    @cached_property
    def _is_array(self) -> bool:
        return self.kind in ("jsonl", "json") and json_files.is_json_array(self.path, self.encoding)

    @property
    def origin(self) -> str:
        """Give what a message puts before a row's place."""
        has_no_lines = self._is_array or self.kind in ("parquet", "arrow", "megatron")
        return f"{self.path}, row" if has_no_lines else f"{self.path}, line"

    def rows(self) -> Iterator[tuple[int, Any]]:
        """Yield each row's place and its dict. In a format with no columns, the value itself stands for the dict."""
        if self.kind in ("parquet", "arrow"):
            return binary_files.read_arrow(self.path, self.wanted, self.kind == "parquet")
        if self.kind == "megatron":
            return binary_files.read_megatron(self.path)
        if self.kind == "csv":
            return csv_files.read_csv(self.path, self.wanted, self.encoding, self.table_options)
        if self.kind == "text":
            return text_files.read_text(self.path, self.encoding)
        if self._is_array:
            return json_files.read_json_array(self.path, self.encoding)
        return json_files.read_json_objects(self.path, self.encoding)

    @cached_property
    def _search(self) -> _Search:
        found: set[str] = set()
        if self.kind in ("text", "megatron"):
            return _Search((), found)
        names = {name for form in self.wanted.forms for name in form}
        foremost_forms = self.wanted.forms[:2]  # text and token ids, or what the user has named
        seen: dict[str, None] = {}
        form = None
        count = 0
        with self._naming_the_file():
            for _, row in islice(self.rows(), _SEARCHED_ROWS):
                count += 1
                if not isinstance(row, Mapping):
                    return _Search((), found)
                found |= {name for name in names - found if lookup(row, name) is not ABSENT}
                form = self.wanted.first(found.__contains__)
                if form and (form in foremost_forms or count >= HEAD_ROWS):
                    break
                if len(seen) < MOST_LISTED:
                    seen.update(dict.fromkeys(islice(paths_in(row), MOST_LISTED)))
        if form is None and count:
            raise self.wanted.not_found(str(self.path), seen, found)
        return _Search(form or (), found)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except AnalysisError as error:
            named = error.cause if str(self.path) in error.cause else f"{self.path}: {error.cause}"
            raise AnalysisError(named, error.remedy) from None

    @property
    def columns(self) -> tuple[str, ...]:
        """Give the columns to read. A row need not have them all."""
        return self._search.form

    @property
    def found_columns(self) -> list[str]:
        return [name for name in self.columns if name in self._search.found]

    def values_of(self, row: Any) -> list[Any]:
        """A key that is missing is a null."""
        if not isinstance(row, dict):
            return [row]
        values = [row[name] if name in row else lookup(row, name) for name in self.columns]
        return [None if value is ABSENT else value for value in values]


# For a file, a function from a sample's id and its row to its record. An AnalysisError gets the row's place in front.
Reading: TypeAlias = Callable[[DataFile], Callable[[int, Any], Any]]


@dataclass(frozen=True)
class Corpus:
    files: list[DataFile]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for file in self.files for name in file.found_columns))

    def records(self, reading: Reading) -> Iterator[Any]:
        sample = 0
        for file in self.files:
            for _, record in _placed_records(file, reading, sample):
                yield record
                sample += 1

    def chunks(self, reading: Reading, most_records: int = _CHUNK_RECORDS) -> Iterator[Chunk]:
        """Yield chunks of bounded size. None spans two files."""
        first = 0
        for file in self.files:
            placed = _placed_records(file, reading, first)
            while chunk := _next_chunk(file, islice(placed, most_records), first):
                yield chunk
                first = chunk.ids.stop


def _placed_records(file: DataFile, reading: Reading, first_sample: int) -> Iterator[tuple[int, Any]]:
    file.columns  # noqa: B018 (a fault here is the file's, and no row's)
    read = reading(file)
    for sample, (place, row) in enumerate(file.rows(), first_sample):
        try:
            record = read(sample, row)
        except AnalysisError as error:
            raise AnalysisError(
                f"Cannot use sample {sample} ({file.origin} {place}): {error.cause}", error.remedy
            ) from None
        yield place, record


def _next_chunk(file: DataFile, placed: Iterator[tuple[int, Any]], first_sample: int) -> Chunk | None:
    records = []
    places = []
    size = 0
    for place, record in placed:
        length = len(record) if isinstance(record, Sized) else 1
        if length > MAX_RECORD_SIZE:
            raise too_large(f"{file.origin} {place}")
        records.append(record)
        places.append(place)
        size += length
        if size >= _CHUNK_SIZE:
            break
    if not records:
        return None
    return Chunk(range(first_sample, first_sample + len(records)), records, file.origin, places)


def records_of(chunk: Chunk, ids: range) -> list[Any]:
    records = chunk.records or []
    return records[ids.start - chunk.ids.start : ids.stop - chunk.ids.start]


def open_corpus(
    data: Paths, wanted: Wanted, file_format: str | None, encoding: str | None, table_options: TableOptions
) -> Corpus:
    files = find_files(data, file_format)
    return Corpus([DataFile(path, kind, wanted, encoding, table_options) for path, kind in files])
