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


def read_arrow(path: Path, wanted: Wanted, is_parquet: bool) -> Iterator[tuple[int, Any]]:
    arrow, number = require("pyarrow", "arrow", f"Reading {path}"), 0

    def keys_in(schema: Any) -> list[str]:
        if (keys := wanted.keys_among(schema.names)) is None:
            raise wanted.not_found(str(path), schema.names)
        return keys

    try:
        # An Arrow file may be one batch, which is mapped so that memory stays flat.
        with (arrow.OSFile if is_parquet else arrow.memory_map)(str(path)) as source:
            if is_parquet:
                parquet = require("pyarrow.parquet", "arrow", f"Reading {path}")
                file = parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
                keys = keys_in(file.schema_arrow)
                batches = file.iter_batches(_BATCH, columns=keys, use_threads=False)
            elif source.read_at(6, 0) == b"ARROW1":
                keys = keys_in((file := arrow.ipc.open_file(source)).schema)
                batches = map(file.get_batch, range(file.num_record_batches))
            else:
                keys = keys_in((batches := arrow.ipc.open_stream(source)).schema)
            for batch in batches:
                holding_json = [key for key in keys if _JSON in str(batch.schema.field(key).type)]
                for start in range(0, len(batch), _BATCH):
                    for row in batch.select(keys).slice(start, _BATCH).to_pylist():
                        row |= {key: _with_json_read(row[key], batch.schema.field(key).type) for key in holding_json}
                        number += 1
                        yield number, row
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise AnalysisError(
            f"Cannot read {path} after row {number}: {error}.", "Check that the file is whole."
        ) from None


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
