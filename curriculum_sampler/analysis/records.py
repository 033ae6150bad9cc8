"""From paths and globs to chunks of records, whatever the format."""

import glob
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from curriculum_sampler.analysis import text_files
from curriculum_sampler.analysis.scoring import Chunk
from curriculum_sampler.analysis.text_files import MAX_RECORD_SIZE, Wanted, choose_column, too_large
from curriculum_sampler.errors import AnalysisError, require, show, suggest
from curriculum_sampler.index.binidx import open_rows, prefix_of
from curriculum_sampler.support.files import PathLike
from curriculum_sampler.support.messages import Messenger

_CHUNK_RECORDS = 4096
_CHUNK_SIZE = 2**22
_ARROW_BATCH = 256


def _read_arrow(path: Path, column: Wanted, is_parquet: bool) -> Iterator[tuple[int, Any]]:
    arrow, number = require("pyarrow", "arrow", f"Reading {path}"), 0
    try:
        with arrow.OSFile(str(path)) as source:
            if is_parquet:
                parquet = require("pyarrow.parquet", "arrow", f"Reading {path}")
                file = parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
                name = choose_column(file.schema_arrow.names, column, str(path))
                batches = file.iter_batches(_ARROW_BATCH, columns=[name], use_threads=False)
            else:
                batches = arrow.ipc.open_stream(source)
                name = choose_column(batches.schema.names, column, str(path))
            for batch in batches:
                for start in range(0, len(batch), _ARROW_BATCH):
                    for value in batch.column(name).slice(start, _ARROW_BATCH).to_pylist():
                        number += 1
                        yield number, value
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise AnalysisError(
            f"Cannot read {path} after row {number}: {error}.", "Check that the file is whole."
        ) from None


def _read_megatron(path: Path, column: Wanted, encoding: str | None) -> Iterator[tuple[int, Any]]:
    rows = open_rows(path)
    rows.check_table(whole=True)
    return ((number + 1, rows.row(number)) for number in range(len(rows)))


FORMATS: dict[str, Callable[[Path, Wanted, str | None], Iterator[tuple[int, Any]]]] = {
    "jsonl": text_files.read_json_lines,
    "text": text_files.read_text,
    "csv": text_files.read_csv,
    "parquet": lambda path, column, _: _read_arrow(path, column, is_parquet=True),
    "arrow": lambda path, column, _: _read_arrow(path, column, is_parquet=False),
    "megatron": _read_megatron,
}
_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "jsonl"),
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".bin", ".idx"), "megatron"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}


@dataclass(frozen=True)
class Corpus:
    files: list[tuple[Path, str]]  # with their formats
    column: Wanted
    encoding: str | None

    def chunks(self, most_records: int = _CHUNK_RECORDS) -> Iterator[Chunk]:
        """Chunks of bounded size, none of which spans two files."""
        first, empty, first_empty = 0, 0, ""
        for path, kind in self.files:
            origin = f"{path}, {'line' if kind in ('jsonl', 'text', 'csv') else 'row'}"
            records: list[Any] = []
            places: list[int] = []
            size = 0
            for place, record in FORMATS[kind](path, self.column, self.encoding):
                length = len(record) if isinstance(record, str | list | np.ndarray) else 1
                if length > MAX_RECORD_SIZE:
                    raise too_large(f"{origin} {place}")
                if record is None or length == 0 or (isinstance(record, str) and record.isspace()):
                    empty, first_empty = empty + 1, first_empty or f"{origin} {place}"
                records.append(record)
                places.append(place)
                size += length
                if len(records) == most_records or size >= _CHUNK_SIZE:
                    yield Chunk(range(first, first + len(records)), records, origin, places)
                    first, records, places, size = first + len(records), [], [], 0
            if records:
                yield Chunk(range(first, first + len(records)), records, origin, places)
                first += len(records)
        if empty:
            Messenger().warn_once(
                f"{empty:,} of {first:,} samples are blank or empty (the first: {first_empty}). They keep their ids, "
                "as in datasets.load_dataset, and count as easiest. Remove them from the data if they are no samples."
            )


def records_of(chunk: Chunk, ids: range) -> list[Any]:
    return (chunk.records or [])[ids.start - chunk.ids.start : ids.stop - chunk.ids.start]


def open_corpus(
    data: PathLike | Sequence[PathLike], column: Wanted, file_format: str | None, encoding: str | None
) -> Corpus:
    if file_format is not None and file_format not in FORMATS:
        raise AnalysisError(f"The format is {show(file_format)}.", suggest(file_format, FORMATS))
    files: list[tuple[Path, str]] = []
    for pattern in [data] if isinstance(data, str | os.PathLike) else data:
        for path in _expand(os.fspath(pattern)):
            if path.is_dir():
                files += [(shard, "arrow") for shard in _saved_shards(path)]
            elif not path.is_file():
                raise AnalysisError(f"{path} is not a regular file, and data may be read twice.", "Save it to one.")
            elif (kind := file_format or _format_of(path)) != "megatron":
                files.append((path, kind))
            elif (pair := (Path(prefix_of(path)), kind)) not in files:  # a glob matches both halves
                files.append(pair)
    return Corpus(files, column, encoding)


def _expand(pattern: str) -> list[Path]:
    for literal in (pattern, f"{pattern}.idx"):
        if Path(literal).exists():
            return [Path(literal)]
    if matches := sorted(glob.glob(pattern, recursive=True)):  # noqa: PTH207 (Path.glob takes no absolute pattern)
        return [Path(match) for match in matches]
    raise AnalysisError(f"No file matches {pattern}.", "Check the path.")


def _format_of(path: Path) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _FORMAT_OF_SUFFIX:
        raise AnalysisError(f"Cannot tell the format of {path} from its name.", f"Pass --format: {', '.join(FORMATS)}.")
    return _FORMAT_OF_SUFFIX[suffix]


def _saved_shards(folder: Path) -> list[Path]:
    """The Arrow files of a `save_to_disk` folder, in order."""
    if splits := sorted(state.parent.name for state in folder.glob("*/state.json")):
        raise AnalysisError(f"{folder} holds the splits {', '.join(splits)}.", "Give the folder of one.")
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError):
        raise AnalysisError(
            f"{folder} is not a save_to_disk folder: it has no valid state.json.", "Name its files, or use a glob."
        ) from None
