"""Indexes from scores that were computed elsewhere."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from curriculum_sampler.analysis.readers.csv_files import SemicolonRow
from curriculum_sampler.analysis.readers.records import Corpus, DataFile
from curriculum_sampler.analysis.samples import IndexField
from curriculum_sampler.errors import AnalysisError, ConfigError, IndexFileError, show, suggest
from curriculum_sampler.index.score_text import ScoreParser, is_a_gap, whole_number_in
from curriculum_sampler.index.scores import checked_scores
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger

MISSING = ("easiest", "hardest")
_PLACE_THEM = "Give it one, or place such samples with --missing easiest or --missing hardest."
_ROWS_FOR_ADVICE, _MOST_LABELS = 10_000, 20
# Row numbers that are sparser than this are more likely keys.
_SPARSEST = 1000


def gap_filler(missing: str | None, easy: str) -> Callable[..., Any] | None:
    """`min` or `max`, to be taken of the scores that are there."""
    if missing not in (None, *MISSING):
        raise ConfigError(f"--missing is {show(missing)}.", suggest(missing, MISSING))
    if easy not in ("low", "high"):
        raise ConfigError(f"easy is {show(easy)}.", suggest(easy, ("low", "high")))
    return None if missing is None else min if (missing == "easiest") == (easy == "low") else max


class ScoreColumn:
    """The first wanted column of a corpus, as numbers. The files are read a second time only if they have a gap."""

    def __init__(self, corpus: Corpus, labels: Sequence[str] | None, fill: Callable[..., Any] | None) -> None:
        self.corpus, self._fill, self._parse = corpus, fill, ScoreParser(labels)

    def reading(self, file: DataFile) -> Callable[[int, Any], int | float]:
        index_field = IndexField(" To go by that field, pass --id-column index.")

        def read(sample: int, row: Any) -> int | float:
            if len(file.columns) == 1:
                index_field.check(sample, row)
            value = file.values_of(row)[0]
            number = self._parse(value, isinstance(row, SemicolonRow))
            return self.for_gap(f"it has no score, but {show(value)}.") if number is None else number

        return read

    def for_gap(self, cause: str) -> int | float:
        ends, names = self._survey
        if not ends and names:
            raise AnalysisError(
                f"the column holds names, and no numbers: {', '.join(map(show, names))}.",
                "Order them from easy to hard with --labels, as in --labels easy,medium,hard.",
            )
        if self._fill is None or not ends:
            raise AnalysisError(cause, _PLACE_THEM if ends else "No sample has a score: check --column.")
        return self._fill(ends)  # type: ignore[no-any-return]

    @cached_property
    def _survey(self) -> tuple[list[int | float], list[str]]:
        """The lowest and highest score, and the names that stand where there is none."""

        def reading(file: DataFile) -> Callable[[int, Any], Any]:
            def read(_: int, row: Any) -> tuple[Any, Any]:
                value = file.values_of(row)[0]
                try:
                    return self._parse(value, isinstance(row, SemicolonRow)), value
                except AnalysisError:  # which is raised when its turn comes
                    return None, None

            return read

        ends, names, gaps = list[int | float](), dict[str, str](), 0
        for _, _, (number, value) in islice(self.corpus.records(reading), None if self._fill else _ROWS_FOR_ADVICE):
            if number is not None:
                ends = [min(number, *ends), max(number, *ends)] if ends else [number, number]
                continue
            gaps += 1
            if not is_a_gap(value) and len(names) < _MOST_LABELS:
                names.setdefault(str(value).strip().casefold(), str(value).strip())
        if self._fill and ends and names:
            Messenger().warn_once(
                f"--missing places {gaps:,} of the samples. It takes {show([*names.values()])} for gaps."
            )
        return ends, list(names.values())


def joined_scores(column: ScoreColumn, data: Corpus | None, num_samples: int | None) -> Array:
    """In the dataset's order, by the second wanted column: a row number, or a key that `data` has too."""

    def reading(file: DataFile) -> Callable[[int, Any], Any]:
        read_score = column.reading(file)
        if not file.columns and next(file.rows(), None):
            raise AnalysisError(f"{file.path} has no columns.", "Leave --id-column out.")

        def read(sample: int, row: Any) -> None:
            given = file.values_of(row)[-1]
            if (key := _key(given) if data else whole_number_in(given)) in scores:
                raise AnalysisError(f"the id {show(given)} has come before.", "Give each sample one score.")
            if data is None and not (isinstance(key, int) and 0 <= key < (num_samples or key + 1)):
                raise AnalysisError(
                    f"the id {show(given)} is no row number of the dataset.",
                    "Give numbers from 0, or name the dataset with --data, to join by its column of that name.",
                )
            scores[key] = read_score(sample, row)

        return read

    scores: dict[Any, int | float] = {}
    for _ in column.corpus.records(reading):
        pass
    if not scores:
        raise AnalysisError("The data has no samples.", "Check the path.")
    keys = _row_numbers(scores, num_samples) if data is None else _keys_of(data, scores)
    return np.array(
        [
            scores[key] if key in scores else column.for_gap(f"Sample {sample}, with the id {show(key)}, has no score.")
            for sample, key in enumerate(keys)
        ]
    )


def _key(value: Any) -> int | str:
    if value is None or not str(value).strip():
        raise AnalysisError("it has no id.", "Give it one.")
    is_number = not isinstance(value, str) or not value.strip().startswith("0") or value.strip() in ("0", "0.0")
    number = whole_number_in(value) if is_number and "e" not in str(value).lower() else None
    return str(value).strip() if number is None else number


def _row_numbers(scores: dict[Any, int | float], num_samples: int | None) -> range:
    size = num_samples or max(scores) + 1
    if size > _SPARSEST * max(len(scores), _SPARSEST):
        raise AnalysisError(
            f"The ids run up to {size - 1:,}, and only {len(scores):,} have a score, so they are no row numbers.",
            "Name the dataset with --data, to join by its column of that name.",
        )
    if 0 not in scores and len(scores) == max(scores):
        Messenger().warn_once(f"The ids run from 1 to {len(scores):,}, but row numbers count from 0.")
    return range(size)


def _keys_of(data: Corpus, scores: dict[Any, int | float]) -> list[int | str]:
    keys = [key for _, _, key in data.records(lambda file: lambda _, row: _key(file.values_of(row)[0]))]
    if unused := scores.keys() - keys:
        example = show(min(map(str, unused)))
        cause = f"{len(unused):,} of {len(scores):,} scores have ids that the data lacks, such as {example}."
        if len(unused) == len(scores):
            raise AnalysisError(cause, "Check --id-column and --data.")
        Messenger().warn_once(cause)
    return keys


def read_npy(path: Path, name: str, fill: Callable[..., Any] | None) -> Array:
    try:
        array: Array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # NumPy's header parser raises many kinds
        raise AnalysisError(f"Cannot read {path} ({error}).", "Save an array of numbers with numpy.save.") from None
    if fill is not None and array.dtype.kind == "f" and not (is_gap := np.isnan(array)).all() and is_gap.any():
        array = np.where(is_gap, fill(np.nanmin(array), np.nanmax(array)), array)
    try:
        return checked_scores(array, name)
    except IndexFileError as error:
        raise AnalysisError(f"{path}: {error.cause}", _PLACE_THEM if "NaN" in error.cause else error.remedy) from None
