"""Reading a named column of a training set, so that what it says of each row follows that row."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from curriculum_sampler.config.settings import Settings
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
        lengths = lengths_in(dataset, lengths)
    if isinstance(column := sources, str):
        sources = _column(dataset, column, "curriculum_sources")
        names = getattr(dataset.features[column], "names", None) if is_hugging_face_dataset(dataset) else None
        if names is not None:  # a ClassLabel, in which -1 is no label
            sources = [names[label] if label >= 0 else None for label in sources.tolist()]
    return {"scores": scores, "lengths": lengths, "sources": sources}


def lengths_in(dataset: Any, column: str) -> Any:
    return _column(dataset, column, "curriculum_lengths", counts_tokens=True)


def check_rows_follow(move: str, is_packed: bool, settings: Settings, scores: Any, lengths: Any, sources: Any) -> None:
    """Once a trainer has moved rows, only a column still says what belongs to each. Packing keeps none of ours."""
    scores, budget = scores if isinstance(scores, Mapping) else {}, settings.budget
    given = {
        f'curriculum_scores={{{name!r}: "COLUMN"}}': (f"the scores of {name!r}", scores.get(name))
        for name, metric in settings.metrics.items()
        if metric.filters
    }
    if sources is not None or settings.mixture is not None:
        given['curriculum_sources="COLUMN"'] = "the sources", sources
    if not isinstance(lengths, str) and (lengths is not None or (budget and budget.metrics_path)):
        given['curriculum_lengths="input_ids"'] = "the lengths", lengths
    for keyword, (what, value) in given.items():
        if is_packed:
            raise ConfigError(
                f"{move}, so {what} belong to no row that is trained on.",
                'Turn packing off, and fill batches with our token budget: dynamic_batching with the cost "packed", '
                f"and padding_free=True. A column, as in {keyword}, then follows its rows.",
            )
        if not isinstance(value, str):
            raise ConfigError(
                f"{move}, and {what} go by row number, so they would land on other rows.",
                f"Put them into a column of the dataset, and pass {keyword}.",
            )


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
