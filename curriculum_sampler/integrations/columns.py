"""Reading a named column of a training set, so that what it says of each row follows that row."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from curriculum_sampler.errors import ConfigError, show, suggest

_ROWS_AT_ONCE = 4096


def is_hugging_face_dataset(dataset: object) -> bool:
    return "datasets" in sys.modules and isinstance(dataset, getattr(sys.modules["datasets"], "Dataset", ()))


def column_lengths(dataset: Any, column: str) -> Any:
    """The column's numbers, or the length of each of its lists of tokens."""
    if not is_hugging_face_dataset(dataset):
        return [_length(dataset[number], column, number) for number in range(len(dataset))]
    _check_name(column, dataset.column_names)
    import pyarrow.compute

    parts = []
    for table in dataset.with_format("arrow").select_columns(column).iter(_ROWS_AT_ONCE):
        values = table[column]
        values = pyarrow.compute.list_value_length(values) if hasattr(values.type, "value_field") else values
        parts.append(values.to_numpy())
    return np.concatenate(parts)


def _length(row: object, column: str, number: int) -> Any:
    _check_name(column, list(map(str, row)) if isinstance(row, Mapping) else [], f"row {number}")
    value = row[column]  # type: ignore[index]
    value = value.tolist() if getattr(value, "ndim", None) == 0 else value
    return np.shape(value)[-1] if isinstance(value, list | tuple) or hasattr(value, "ndim") else value


def _check_name(column: str, known: list[str], where: str = "the training set") -> None:
    if column not in known:
        remedy = suggest(column, known) if known else "Give one number per sample in its place."
        raise ConfigError(f"curriculum_lengths is {show(column)}, which is no column of {where}.", remedy)
