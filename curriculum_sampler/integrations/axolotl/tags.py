"""Columns of ours that go through Axolotl's preparation with each row: its dataset's number, and its scores."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.settings import Settings
from curriculum_sampler.data.ids import Numbering
from curriculum_sampler.data.weights import open_weights
from curriculum_sampler.errors import ConfigError, IndexFileError, show, suggest
from curriculum_sampler.index.scores import checked_scores
from curriculum_sampler.integrations.axolotl.block import BY_DATASET, BY_LENGTH, ORIGIN
from curriculum_sampler.integrations.common.columns import lengths_in, weights_in, with_columns_read
from curriculum_sampler.support.files import Array

PREFIX = "curriculum_sampler/"
RAW_ROW = f"{PREFIX}row"
DATASET = f"{PREFIX}dataset"
_WEIGHT = f"{PREFIX}weight"
_SCORE = f"{PREFIX}score/"
# These two count the raw rows of all datasets in turn: those before a row, and those up to the end of its dataset.
_NUMBER = f"{PREFIX}number"
_END = f"{PREFIX}end"


class _Score(NamedTuple):
    metric: str
    column: str
    owner: str | None  # the source whose own metric it is


def source_names(listed: Sequence[Mapping[str, Any]], settings: Settings) -> list[str]:
    """Name each dataset as the mixture does: by its path, its file's name, its `name`, or its place from 0."""
    mixture = settings.mixture
    mentioned = set() if mixture is None else {*mixture.sources}
    for _, weights in () if mixture is None else mixture.all_weights():
        mentioned.update(weights)
    candidates = []
    for place, dataset in enumerate(listed):
        path = Path(str(dataset.get("path")))
        candidates.append([str(dataset.get("path")), path.name, path.stem, str(dataset.get("name")), str(place)])
    names = []
    for own in candidates:
        distinct = [name for name in own if sum(name in other for other in candidates) == 1 and name != "None"]
        names.append(next((name for name in distinct if name in mentioned), distinct[0] if distinct else own[-1]))
    return names


@dataclass(frozen=True)
class Tags:
    settings: Settings
    sources: list[str]  # by the datasets' numbers
    labels: list[str] | None = None  # that stand for the scores 0, 1, ...
    numbers_rows: bool = False
    weights_column: str | None = None

    @property
    def _scores(self) -> Iterator[_Score]:
        for name, metric in self.settings.learning.curriculum_metrics.items():
            if metric.filters:
                yield _Score(name, name, None)
        mixture = self.settings.mixture
        for source in () if mixture is None else mixture.sources:
            own = {} if mixture is None else mixture.own_metrics(source) or {}
            for name, metric in own.items():
                if metric.filters:
                    yield _Score(name, name.removeprefix(f"{source}/"), source)

    @property
    def needed_columns(self) -> list[list[str]]:
        """Give the columns that are needed of each dataset's raw rows."""
        of_columns = [score for score in self._scores if score.column not in (BY_DATASET, BY_LENGTH)]
        return [sorted({each.column for each in of_columns if each.owner in (None, name)}) for name in self.sources]

    def read(self, raw: Any, number: int, rows_before: int = 0) -> dict[str, Array]:
        """Our columns for the rows of one dataset, before they are tokenized. All datasets get the same ones."""
        columns = {DATASET: np.full(len(raw), number)}
        if self.numbers_rows:
            columns |= {_NUMBER: rows_before + np.arange(len(raw)), _END: np.full(len(raw), rows_before + len(raw))}
        if self.weights_column is not None:
            columns[_WEIGHT] = self._weights_in(raw, self.weights_column, number)
        for column in sorted({column for own in self.needed_columns for column in own}):
            is_needed = column in self.needed_columns[number]
            columns[_SCORE + column] = self._scores_in(raw, column, number) if is_needed else np.zeros(len(raw))
        return columns

    def _found(self, raw: Any, column: str, number: int) -> str:
        """Give words that name the column, which must be there."""
        where = f"column {column!r} of datasets[{number}] ({self.sources[number]})"
        if column not in raw.column_names:
            known = [*raw.column_names, BY_DATASET, BY_LENGTH]
            raise ConfigError(f"{ORIGIN}: curriculum needs {where}, which it lacks.", suggest(column, known))
        return where

    def _weights_in(self, raw: Any, column: str, number: int) -> Array:
        where = self._found(raw, column, number)
        values = weights_in(raw, column)
        if not np.array_equal(values, np.zeros(len(raw))):  # one of several datasets may well be left out
            open_weights(values, len(raw), f", in {where},")
        return np.asarray(values, np.float64)

    def _scores_in(self, raw: Any, column: str, number: int) -> Array:
        where = self._found(raw, column, number)
        values = list(raw[column])
        if self.labels is not None:
            values = [self._place_of(label, where, row) for row, label in enumerate(values)]
        try:
            return checked_scores(values, column).astype(np.float64)
        except IndexFileError as error:
            remedy = "Give every row a number. If they are named levels, list those in curriculum.labels."
            raise ConfigError(f"{ORIGIN}: curriculum reads {where}. {error.cause}", remedy) from None

    def _place_of(self, label: object, where: str, row: int) -> int:
        labels = self.labels or []
        if label not in labels:
            raise ConfigError(
                f"{ORIGIN}: row {row} of {where} is {show(label)}, which is not in curriculum.labels.",
                suggest(label, labels),
            )
        return labels.index(label)

    def numbering(self, prepared: Any) -> Numbering:
        if not self.numbers_rows:
            return Numbering(np.zeros(0, np.int64), len(prepared), "Axolotl's config has no curriculum.record")
        columns = prepared.with_format("arrow")
        return Numbering(columns[_NUMBER].to_numpy(), int(columns[_END].to_numpy().max()))

    def sampler_data(self, prepared: Any) -> dict[str, Any]:
        """The sampler's `scores`, `lengths` and `sources`, from the rows that Axolotl has kept."""
        names = {column: column for column in prepared.column_names if column.startswith(PREFIX)}
        ours = with_columns_read(prepared, names, None, None)["scores"]
        lengths = lengths_in(prepared, "input_ids")
        given = {_SCORE + BY_DATASET: ours[DATASET], _SCORE + BY_LENGTH: lengths, **ours}
        return {
            "scores": {score.metric: given[_SCORE + score.column] for score in self._scores},
            "lengths": lengths,
            "sample_weights": ours.get(_WEIGHT),
            "sources": None if self.settings.mixture is None else np.array(self.sources)[ours[DATASET]],
        }


def without_tags(dataset: Any) -> Any:
    return dataset.remove_columns([column for column in dataset.column_names if column.startswith(PREFIX)])


def tagged(tokenized: Any, columns: Mapping[str, Array], what: str) -> Any:
    """Tokenizing may drop a raw row or cut it into several. Each gets the columns of the raw row that it came from."""
    raw_size = len(columns[DATASET])
    if RAW_ROW in tokenized.column_names:
        raw_rows = np.array(tokenized[RAW_ROW], np.int64)
        tokenized = tokenized.remove_columns(RAW_ROW)
    elif len(tokenized) == raw_size:  # no scores were read, or the strategy has mapped the whole dataset by itself
        raw_rows = np.arange(raw_size)
    elif all(np.ptp(values) == 0 for values in columns.values()):  # all rows have the same
        raw_rows = np.zeros(len(tokenized), np.int64)
    else:
        raise ConfigError(
            f"{ORIGIN}: {what} makes {len(tokenized):,} rows of {raw_size:,}, and does not say which come from which.",
            "Use another type, or go by dataset or by length.",
        )
    for name, values in columns.items():
        tokenized = tokenized.add_column(name, values[raw_rows])
    return tokenized


class KeepingRawRow:
    """Wraps one of Axolotl's strategies of tokenizing, whose rows also say which raw row they came from."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self.supports_batched = strategy.supports_batched
        self.filter_rows = getattr(strategy, "filter_rows", None)

    def tokenize_prompt(self, given: Mapping[str, Any]) -> dict[str, Any]:
        prompt = {key: value for key, value in given.items() if key != RAW_ROW}
        if not self.supports_batched:
            return {**self._strategy.tokenize_prompt(prompt), RAW_ROW: given[RAW_ROW]}
        joined: dict[str, list[Any]] = {}
        for place, raw_row in enumerate(given[RAW_ROW]):
            rows = self._strategy.tokenize_prompt({key: [values[place]] for key, values in prompt.items()})
            count = len(next(iter(rows.values()), ()))
            for key, values in {**rows, RAW_ROW: [raw_row] * count}.items():
                joined.setdefault(key, []).extend(values)
        return joined


class BlindToTags:
    """A dataset for Axolotl's search for duplicates. Rows that differ only in our columns are still duplicates."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        yield from without_tags(self._dataset)

    def select(self, rows: list[int]) -> Any:
        return self._dataset.select(rows)
