"""Rows of Parquet, Arrow and Megatron files, as (row number from 1, row)."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from curriculum_sampler.analysis.readers.columns import Wanted
from curriculum_sampler.errors import AnalysisError, require
from curriculum_sampler.index.binidx import open_rows

_BATCH = 256
_JSON = "arrow.json"
_TEXT_TYPES = ("string", "large_string", "string_view")


def read_arrow(path: Path, wanted: Wanted, is_parquet: bool) -> Iterator[tuple[int, Any]]:
    arrow = require("pyarrow", "arrow", f"Reading {path}")
    batches = _parquet_batches(arrow, path, wanted) if is_parquet else _arrow_batches(arrow, path, wanted)
    number = 0
    try:
        for batch in batches:
            for row in _rows_of(batch):
                number += 1
                yield number, row
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise AnalysisError(
            f"Cannot read {path} after row {number}: {error}.", "Check that the file is whole."
        ) from None


def _parquet_batches(arrow: Any, path: Path, wanted: Wanted) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "arrow", f"Reading {path}")
    with arrow.OSFile(str(path)) as stream:
        file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        keys = _keys_to_read(file.schema_arrow, path, wanted)
        for batch in file.iter_batches(_BATCH, columns=keys, use_threads=False):
            yield batch.select(keys)


def _arrow_batches(arrow: Any, path: Path, wanted: Wanted) -> Iterator[Any]:
    """The file may be one batch, so it is mapped and cut up, to keep memory flat."""
    with arrow.memory_map(str(path)) as mapped:
        if mapped.read_at(6, 0) == b"ARROW1":
            reader = arrow.ipc.open_file(mapped)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = arrow.ipc.open_stream(mapped)
            batches = reader
        keys = _keys_to_read(reader.schema, path, wanted)
        for batch in batches:
            for start in range(0, len(batch), _BATCH):
                yield batch.select(keys).slice(start, _BATCH)


def _keys_to_read(schema: Any, path: Path, wanted: Wanted) -> list[str]:
    text_columns = [field.name for field in schema if _holds_text(field.type)]
    keys = wanted.keys_among(schema.names, text_columns)
    if keys is None:
        raise wanted.not_found(str(path), schema.names)
    return keys


def _holds_text(kind: Any) -> bool:
    """Lists of texts count, and so does a dictionary's type."""
    return _holds_text(kind.value_type) if hasattr(kind, "value_type") else str(kind) in _TEXT_TYPES


def _rows_of(batch: Any) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = batch.to_pylist()
    for field in batch.schema:
        if _JSON in str(field.type):
            for row in rows:
                row[field.name] = _with_json_read(row[field.name], field.type)
    return rows


def _with_json_read(value: Any, kind: Any) -> Any:
    """Arrow gives its JSON type, which is the Json feature of `datasets`, as text."""
    if getattr(kind, "extension_name", None) == _JSON:
        return json.loads(value) if isinstance(value, str) else value
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_read(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {key: _with_json_read(item, kind.field(key).type) for key, item in value.items()}
    return value


def read_megatron(path: Path) -> Iterator[tuple[int, Any]]:
    rows = open_rows(path, may_hold_floats=True)
    rows.check_table(whole=True)
    return ((number + 1, rows.row(number)) for number in range(len(rows)))
