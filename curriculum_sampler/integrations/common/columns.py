"""Reading a named column of a training set, so that what it says of each row follows that row."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.settings import Settings
from curriculum_sampler.errors import ConfigError, show, suggest
from curriculum_sampler.index.token_counts import StoredRows
from curriculum_sampler.support.dataset import is_hugging_face_dataset

_ROWS_AT_ONCE = 4096
_IGNORED_LABEL = -100


def with_columns_read(dataset: Any, scores: Any, lengths: Any, sources: Any) -> dict[str, Any]:
    """The sampler's arguments, with what each column holds in place of its name."""
    if isinstance(scores, Mapping):
        scores = {name: _scores_in(dataset, given) for name, given in scores.items()}
    if are_columns(lengths):
        lengths = _stored_rows(dataset, [lengths] if isinstance(lengths, str) else list(lengths))
    if isinstance(sources, str):
        sources = _labels_in(dataset, sources)
    return {"scores": scores, "lengths": lengths, "sources": sources}


def are_columns(lengths: Any) -> bool:
    """Tell whether it is the name of a column, or the names of an encoder's and a decoder's."""
    is_a_pair = isinstance(lengths, tuple | list) and len(lengths) == 2
    return isinstance(lengths, str) or (is_a_pair and all(isinstance(name, str) for name in lengths))


def column_names(dataset: Any) -> list[str]:
    if is_hugging_face_dataset(dataset):
        return list(dataset.column_names)
    first = dataset[0] if len(dataset) else None
    return [str(name) for name in first] if isinstance(first, Mapping) else []


def _stored_rows(dataset: Any, columns: list[str]) -> Any:
    """Rows may be stored padded. That takes room in a batch, but is no token."""
    widths = tuple(np.asarray(lengths_in(dataset, column)) for column in columns)
    tokens = []
    for column, width in zip(columns, widths, strict=True):
        mask = column.replace("input_ids", "attention_mask")
        if column == "labels" and len(columns) > 1:
            tokens.append(_count_in_rows(dataset, column, unless=_IGNORED_LABEL))
        elif mask != column and mask in column_names(dataset):
            tokens.append(_count_in_rows(dataset, mask, unless=0))
        else:
            tokens.append(width)
    if len(columns) == 1 and np.array_equal(tokens[0], widths[0]):
        return widths[0]
    return StoredRows(np.sum(tokens, axis=0), widths)


def _count_in_rows(dataset: Any, column: str, unless: int) -> Any:
    """Count the entries of each row's list that are not `unless`."""
    if not is_hugging_face_dataset(dataset):
        rows = (np.asarray(dataset[number][column]) for number in range(len(dataset)))
        return np.array([np.count_nonzero(row != unless) for row in rows])
    import pyarrow.compute

    parts = []
    for table in dataset.with_format("arrow").select_columns(column).iter(_ROWS_AT_ONCE):
        lists = table[column].combine_chunks()
        counts = pyarrow.compute.list_flatten(lists).to_numpy(zero_copy_only=False) != unless
        row_numbers = pyarrow.compute.list_parent_indices(lists).to_numpy()
        parts.append(np.bincount(row_numbers[counts], minlength=len(lists)))
    return np.concatenate(parts)


def _scores_in(dataset: Any, given: Any) -> Any:
    """A column of tokens stands for their number."""
    if not isinstance(given, str):
        return given
    _check_name(given, "curriculum_scores", column_names(dataset), "the training set")
    stored = dataset.with_format(None) if is_hugging_face_dataset(dataset) else dataset
    first = np.asarray(stored[0][given])
    if first.ndim == 1 and first.dtype.kind in "iu":
        rows = _stored_rows(dataset, [given])
        counts = rows.tokens if isinstance(rows, StoredRows) else rows
        if (counts != 1).any():  # else each row holds its one score in a list
            return counts
    return _column(dataset, given, "curriculum_scores")


def _labels_in(dataset: Any, column: str) -> Any:
    labels = _column(dataset, column, "curriculum_sources")
    names = getattr(dataset.features[column], "names", None) if is_hugging_face_dataset(dataset) else None
    if names is None:
        return labels
    return [names[label] if label >= 0 else None for label in labels.tolist()]  # in a ClassLabel, -1 is no label


def weights_in(dataset: Any, given: Any) -> Any:
    return _column(dataset, given, "curriculum_sample_weights") if _names_a_column(given) else given


def _names_a_column(weights: Any) -> bool:
    return isinstance(weights, str) and not weights.endswith(".npy")


def lengths_in(dataset: Any, column: str) -> Any:
    return _column(dataset, column, "curriculum_lengths", counts_tokens=True)


class MovedRows(NamedTuple):
    """Describes what a trainer has done to the rows of the training set."""

    how: str
    is_packed: bool = False


class _PerRow(NamedTuple):
    """Something that the sampler is told of each row."""

    what: str
    given: Any
    as_column: str  # the keyword that would name a column for it


def check_rows_follow(
    moved: MovedRows, settings: Settings, scores: Any, lengths: Any, sources: Any, weights: Any
) -> None:
    """Refuse what is not a column once a trainer has moved rows, since nothing else follows them.

    Packing keeps none.
    """
    for what, given, as_column in _told_per_row(settings, scores, lengths, sources, weights):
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


def _told_per_row(settings: Settings, scores: Any, lengths: Any, sources: Any, weights: Any) -> Iterator[_PerRow]:
    for name, metric in settings.metrics.items():
        if metric.filters:
            given = scores.get(name) if isinstance(scores, Mapping) else None
            yield _PerRow(f"the scores of {name!r}", given, f'curriculum_scores={{{name!r}: "COLUMN"}}')
    if sources is not None or settings.mixture is not None:
        yield _PerRow("the sources", sources, 'curriculum_sources="COLUMN"')
    if weights is not None:
        column = weights if _names_a_column(weights) else None
        yield _PerRow("the sample weights", column, 'curriculum_sample_weights="COLUMN"')
    has_lengths_file = settings.budget is not None and settings.budget.metrics_path
    if not are_columns(lengths) and (lengths is not None or has_lengths_file):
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
