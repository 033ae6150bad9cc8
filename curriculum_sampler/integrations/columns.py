"""Reading a named column of a training set, so that what it says of each row follows that row."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from curriculum_sampler.errors import ConfigError, show, suggest

_ROWS_AT_ONCE = 4096


def is_hugging_face_dataset(dataset: object) -> bool:
    return "datasets" in sys.modules and isinstance(dataset, getattr(sys.modules["datasets"], "Dataset", ()))


def with_columns_read(dataset: Any, scores: Any, lengths: Any, sources: Any) -> dict[str, Any]:
    """The sampler's arguments, with what each column holds in place of its name."""
    if isinstance(scores, Mapping):
        scores = {
            name: _column(dataset, given, "curriculum_scores") if isinstance(given, str) else given
            for name, given in scores.items()
        }
    if isinstance(lengths, str):
        lengths = _column(dataset, lengths, "curriculum_lengths", counts_tokens=True)
    if isinstance(column := sources, str):
        sources = _column(dataset, column, "curriculum_sources")
        names = getattr(dataset.features[column], "names", None) if is_hugging_face_dataset(dataset) else None
        if names is not None:  # a ClassLabel, in which -1 is no label
            sources = [names[label] if label >= 0 else None for label in sources.tolist()]
    return {"scores": scores, "lengths": lengths, "sources": sources}


def _column(dataset: Any, column: str, keyword: str, counts_tokens: bool = False) -> Any:
    if not is_hugging_face_dataset(dataset):
        values = []
        for number in range(len(dataset)):
            row = dataset[number]
            _check_name(column, keyword, list(map(str, row)) if isinstance(row, Mapping) else [], f"row {number}")
            value = row[column].tolist() if getattr(row[column], "ndim", None) == 0 else row[column]
            values.append(np.shape(value)[-1] if counts_tokens and np.ndim(value) else value)
        return values
    _check_name(column, keyword, dataset.column_names, "the training set")
    import pyarrow.compute

    parts = []
    for table in dataset.with_format("arrow").select_columns(column).iter(_ROWS_AT_ONCE):
        is_list = counts_tokens and hasattr(table[column].type, "value_field")
        parts.append((pyarrow.compute.list_value_length(table[column]) if is_list else table[column]).to_numpy())
    return np.concatenate(parts)


def _check_name(column: str, keyword: str, known: list[str], where: str) -> None:
    if column not in known:
        remedy = suggest(column, known) if known else "Give one value per sample in its place."
        raise ConfigError(f"{keyword} has {show(column)}, which is no column of {where}.", remedy)
