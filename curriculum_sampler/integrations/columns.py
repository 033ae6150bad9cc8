"""Reading a named column of a training set, so that what it says of each row follows that row."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.settings import Settings
from curriculum_sampler.errors import ConfigError, show, suggest
from curriculum_sampler.support.dataset import is_hugging_face_dataset

_ROWS_AT_ONCE = 4096


def with_columns_read(dataset: Any, scores: Any, lengths: Any, sources: Any) -> dict[str, Any]:
    """The sampler's arguments, with what each column holds in place of its name."""
    if isinstance(scores, Mapping):
        scores = {name: _scores_in(dataset, given) for name, given in scores.items()}
    if isinstance(lengths, str):
        lengths = lengths_in(dataset, lengths)
    if isinstance(sources, str):
        sources = _labels_in(dataset, sources)
    return {"scores": scores, "lengths": lengths, "sources": sources}


def _scores_in(dataset: Any, given: Any) -> Any:
    return _column(dataset, given, "curriculum_scores") if isinstance(given, str) else given


def _labels_in(dataset: Any, column: str) -> Any:
    labels = _column(dataset, column, "curriculum_sources")
    names = getattr(dataset.features[column], "names", None) if is_hugging_face_dataset(dataset) else None
    if names is None:
        return labels
    return [names[label] if label >= 0 else None for label in labels.tolist()]  # in a ClassLabel, -1 is no label


def lengths_in(dataset: Any, column: str) -> Any:
    return _column(dataset, column, "curriculum_lengths", counts_tokens=True)


class MovedRows(NamedTuple):
    """What a trainer has done to the rows of the training set."""

    how: str
    is_packed: bool = False


class _PerRow(NamedTuple):
    """Something that the sampler is told of each row."""

    what: str
    given: Any
    as_column: str  # the keyword that would name a column for it


def check_rows_follow(moved: MovedRows, settings: Settings, scores: Any, lengths: Any, sources: Any) -> None:
    """Once a trainer has moved rows, only a column still says what belongs to each. Packing keeps none of ours."""
    for what, given, as_column in _told_per_row(settings, scores, lengths, sources):
        if moved.is_packed:
            raise ConfigError(
                f"{moved.how}, so {what} belong to no row that is trained on.",
                'Turn packing off, and fill batches with our token budget: dynamic_batching with the cost "packed", '
                f"and padding_free=True. A column, as in {as_column}, then follows its rows.",
            )
        if not isinstance(given, str):
            raise ConfigError(
                f"{moved.how}, and {what} go by row number, so they would land on other rows.",
                f"Put them into a column of the dataset, and pass {as_column}.",
            )


def _told_per_row(settings: Settings, scores: Any, lengths: Any, sources: Any) -> Iterator[_PerRow]:
    for name, metric in settings.metrics.items():
        if metric.filters:
            given = scores.get(name) if isinstance(scores, Mapping) else None
            yield _PerRow(f"the scores of {name!r}", given, f'curriculum_scores={{{name!r}: "COLUMN"}}')
    if sources is not None or settings.mixture is not None:
        yield _PerRow("the sources", sources, 'curriculum_sources="COLUMN"')
    has_lengths_file = settings.budget is not None and settings.budget.metrics_path
    if not isinstance(lengths, str) and (lengths is not None or has_lengths_file):
        yield _PerRow("the lengths", lengths, 'curriculum_lengths="input_ids"')


def _column(dataset: Any, column: str, keyword: str, counts_tokens: bool = False) -> Any:
    read = _arrow_column if is_hugging_face_dataset(dataset) else _column_row_by_row
    return read(dataset, column, keyword, counts_tokens)


def _column_row_by_row(dataset: Any, column: str, keyword: str, counts_tokens: bool) -> Any:
    values = []
    for number in range(len(dataset)):
        row = dataset[number]
        known = [str(name) for name in row] if isinstance(row, Mapping) else []
        _check_name(column, keyword, known, f"row {number}")
        value = row[column]
        if getattr(value, "ndim", None) == 0:  # a tensor of one number
            value = value.tolist()
        if counts_tokens and np.ndim(value):
            value = np.shape(value)[-1]
        values.append(value)
    return values


def _arrow_column(dataset: Any, column: str, keyword: str, counts_tokens: bool) -> Any:
    import pyarrow.compute

    _check_name(column, keyword, dataset.column_names, "the training set")
    parts = []
    for table in dataset.with_format("arrow").select_columns(column).iter(_ROWS_AT_ONCE):
        values = table[column]
        holds_lists = hasattr(values.type, "value_field")
        if counts_tokens and holds_lists:
            values = pyarrow.compute.list_value_length(values)
        parts.append(values.to_numpy())
    return np.concatenate(parts)


def _check_name(column: str, keyword: str, known: list[str], where: str) -> None:
    if column not in known:
        remedy = suggest(column, known) if known else "Give one value per sample in its place."
        raise ConfigError(f"{keyword} has {show(column)}, which is no column of {where}.", remedy)
