"""From files of any format to rows, and from rows to chunks of records."""

from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from curriculum_sampler.analysis.readers import binary_files, csv_files, text_files
from curriculum_sampler.analysis.readers.columns import ABSENT, Wanted, lookup, paths_in
from curriculum_sampler.analysis.readers.csv_files import TableForm
from curriculum_sampler.analysis.readers.paths import Paths, find_files
from curriculum_sampler.analysis.readers.text_files import MAX_RECORD_SIZE, too_large
from curriculum_sampler.analysis.scoring import Chunk
from curriculum_sampler.errors import AnalysisError

_CHUNK_RECORDS, _CHUNK_SIZE = 4096, 2**22
# A JSON row may lack a key, so this many rows are looked at to choose a layout, and up to so many for a column.
HEAD_ROWS, _SEARCHED_ROWS = 32, 100_000


@dataclass(frozen=True)
class DataFile:
    path: Path
    kind: str
    wanted: Wanted
    encoding: str | None
    table_form: TableForm

    @cached_property
    def _is_array(self) -> bool:
        return self.kind in ("jsonl", "json") and text_files.is_json_array(self.path, self.encoding)

    @property
    def origin(self) -> str:
        return f"{self.path}, {'row' if self._is_array or self.kind in ('parquet', 'arrow', 'megatron') else 'line'}"

    def rows(self) -> Iterator[tuple[int, Any]]:
        """Each row's place, and a dict. In a format with no columns, the value itself."""
        if self.kind in ("parquet", "arrow"):
            return binary_files.read_arrow(self.path, self.wanted, self.kind == "parquet")
        if self.kind == "megatron":
            return binary_files.read_megatron(self.path)
        if self.kind == "csv":
            return csv_files.read_csv(self.path, self.wanted, self.encoding, self.table_form)
        if self.kind == "text":
            return text_files.read_text(self.path, self.encoding)
        return (text_files.read_json_array if self._is_array else text_files.read_json_lines)(self.path, self.encoding)

    @cached_property
    def _search(self) -> tuple[tuple[str, ...], set[str]]:
        wanted, found, seen = self.wanted, set[str](), dict[str, None]()
        names, count = {name for layout in wanted.layouts for name in layout}, 0
        if self.kind in ("text", "megatron"):
            return (), found
        with self._naming_the_file():
            for count, (_, row) in enumerate(islice(self.rows(), _SEARCHED_ROWS), 1):
                if not isinstance(row, Mapping):
                    return (), found
                found.update([name for name in names - found if lookup(row, name) is not ABSENT])
                layout = wanted.first(found.__contains__)
                if layout and (layout in wanted.layouts[:2] or count >= HEAD_ROWS):
                    break
                seen.update(dict.fromkeys(islice(paths_in(row), 50) if len(seen) < 50 else ()))
        if (layout := wanted.first(found.__contains__)) is None and count:
            raise wanted.not_found(str(self.path), seen, found)
        return layout or (), found

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except AnalysisError as error:
            named = error.cause if str(self.path) in error.cause else f"{self.path}: {error.cause}"
            raise AnalysisError(named, error.remedy) from None

    @property
    def columns(self) -> tuple[str, ...]:
        """Those to read. A row need not have them all."""
        return self._search[0]

    @property
    def found_columns(self) -> list[str]:
        return [name for name in self.columns if name in self._search[1]]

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

    def records(self, reading: Reading) -> Iterator[tuple[DataFile, int, Any]]:
        sample = 0
        for file in self.files:
            file.columns  # noqa: B018 (a fault here is the file's, and no row's)
            read = reading(file)
            for place, row in file.rows():
                try:
                    record = read(sample, row)
                except AnalysisError as error:
                    raise AnalysisError(
                        f"Cannot use sample {sample} ({file.origin} {place}): {error.cause}", error.remedy
                    ) from None
                yield file, place, record
                sample += 1

    def chunks(self, reading: Reading, most_records: int = _CHUNK_RECORDS) -> Iterator[Chunk]:
        """Of bounded size. None spans two files."""
        first, size, records, places, last = 0, 0, list[Any](), list[int](), self.files[0] if self.files else None
        for file, place, record in self.records(reading):
            if last and records and (file is not last or len(records) == most_records or size >= _CHUNK_SIZE):
                yield Chunk(range(first, first + len(records)), records, last.origin, places)
                first, size, records, places = first + len(records), 0, [], []
            if (length := len(record) if isinstance(record, Sized) else 1) > MAX_RECORD_SIZE:
                raise too_large(f"{file.origin} {place}")
            records.append(record)
            places.append(place)
            size, last = size + length, file
        if last and records:
            yield Chunk(range(first, first + len(records)), records, last.origin, places)


def records_of(chunk: Chunk, ids: range) -> list[Any]:
    return (chunk.records or [])[ids.start - chunk.ids.start : ids.stop - chunk.ids.start]


def open_corpus(
    data: Paths, wanted: Wanted, file_format: str | None, encoding: str | None, table_form: TableForm
) -> Corpus:
    return Corpus([DataFile(path, kind, wanted, encoding, table_form) for path, kind in find_files(data, file_format)])
