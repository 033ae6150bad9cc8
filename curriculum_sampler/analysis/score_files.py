"""Indexes from scores that were computed elsewhere."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.analysis.notices import IndexField
from curriculum_sampler.analysis.readers.csv_files import has_decimal_commas
from curriculum_sampler.analysis.readers.records import Corpus, DataFile
from curriculum_sampler.analysis.scoring import Chunk
from curriculum_sampler.analysis.totals import TotalsRow
from curriculum_sampler.errors import AnalysisError, ConfigError, IndexFileError, show, suggest
from curriculum_sampler.index.score_text import (
    ScoreParser,
    has_doubtful_point,
    is_a_gap,
    shows_decimal_points,
    whole_number_in,
)
from curriculum_sampler.index.scores import checked_scores
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger

MISSING = ("easiest", "hardest")
_PLACE_THEM = "Give it one, or place such samples with --missing easiest or --missing hardest."
_ROWS_FOR_ADVICE = 10_000
_MOST_LABELS = 20
_CHUNK_SCORES = 2**16
# Row numbers that are sparser than this are more likely keys.
_SPARSEST = 1000


def gap_filler(missing: str | None, easy: str) -> Callable[..., Any] | None:
    """`min` or `max`, to be taken of the scores that are there."""
    if missing not in (None, *MISSING):
        raise ConfigError(f"--missing is {show(missing)}.", suggest(missing, MISSING))
    if easy not in ("low", "high"):
        raise ConfigError(f"easy is {show(easy)}.", suggest(easy, ("low", "high")))
    if missing is None:
        return None
    easiest, hardest = (min, max) if easy == "low" else (max, min)
    return easiest if missing == "easiest" else hardest


class _Survey(NamedTuple):
    ends: tuple[int | float, ...]  # the lowest and highest score, if there is any
    names: list[str]  # what stands where there is none


class ScoreColumn:
    """The first wanted column of a corpus, as numbers. The files are read a second time only if they have a gap."""

    def __init__(self, corpus: Corpus, labels: Sequence[str] | None, fill: Callable[..., Any] | None) -> None:
        self.corpus = corpus
        self._fill = fill
        self._parse = ScoreParser(labels)
        self._has_labels = labels is not None
        self._with_decimal_points: set[Path] = set()

    def chunks(self) -> Iterator[Chunk]:
        """The scores, where each row is the sample of its number."""
        watched: list[TotalsRow] = []

        def reading(file: DataFile) -> Callable[[int, Any], int | float]:
            index_field = IndexField(" To go by that field, pass --id-column index.")
            totals = TotalsRow(file.path)
            if not self._has_labels:  # "average" may well be one
                watched.append(totals)

            def read(sample: int, row: Any) -> int | float:
                index_field.check(sample, row)
                number = self._number_in(file, row)
                totals.see(sample, row, number)
                return self._for_gap_in(file, row) if number is None else number

            return read

        yield from self.corpus.chunks(reading, _CHUNK_SCORES)
        for totals in watched:
            totals.check()

    def score_in(self, file: DataFile, row: Any) -> int | float:
        number = self._number_in(file, row)
        return self._for_gap_in(file, row) if number is None else number

    def _number_in(self, file: DataFile, row: Any) -> int | float | None:
        cell = _score_cell(file, row)
        if has_decimal_commas(row) and not self._has_labels and has_doubtful_point(cell):
            self._check_writes_decimal_points(file, cell)
        return self._parse(cell, has_decimal_commas(row))

    def _check_writes_decimal_points(self, file: DataFile, cell: str) -> None:
        """Refuse "1.250" beside semicolons, where it is as a rule 1250, unless other numbers show otherwise."""
        if file.path in self._with_decimal_points:
            return
        cells = [cell for _, row in islice(file.rows(), _ROWS_FOR_ADVICE) for cell in row.cells]
        if not shows_decimal_points(cells):
            raise AnalysisError(
                f"the point in {show(cell)} may mark thousands or decimals, since the file has semicolons.",
                "Write no separator of thousands. If it is a decimal point, save the file with commas.",
            )
        self._with_decimal_points.add(file.path)

    def _for_gap_in(self, file: DataFile, row: Any) -> int | float:
        return self.for_gap(f"it has no score, but {show(_score_cell(file, row))}.")

    def for_gap(self, cause: str) -> int | float:
        survey = self._survey
        if not survey.ends and survey.names:
            raise AnalysisError(
                f"the column holds names, and no numbers: {', '.join(map(show, survey.names))}.",
                "Order them from easy to hard with --labels, as in --labels easy,medium,hard.",
            )
        if not survey.ends:
            raise AnalysisError(cause, "No sample has a score: check --column.")
        if self._fill is None:
            raise AnalysisError(cause, _PLACE_THEM)
        score: int | float = self._fill(survey.ends)
        return score

    @cached_property
    def _survey(self) -> _Survey:
        def reading(file: DataFile) -> Callable[[int, Any], Any]:
            def read(_: int, row: Any) -> tuple[Any, Any]:
                try:
                    return self._number_in(file, row), _score_cell(file, row)
                except AnalysisError:  # which is raised when its turn comes
                    return None, None

            return read

        ends: tuple[int | float, ...] = ()
        names: dict[str, str] = {}  # by their folded spelling
        gaps = 0
        most_rows = None if self._fill else _ROWS_FOR_ADVICE
        for number, value in islice(self.corpus.records(reading), most_rows):
            if number is not None:
                candidates = (number, *ends)
                ends = (min(candidates), max(candidates))
                continue
            gaps += 1
            if not is_a_gap(value) and len(names) < _MOST_LABELS:
                name = str(value).strip()
                names.setdefault(name.casefold(), name)
        if self._fill and ends and names:
            Messenger().warn_once(
                f"--missing places {gaps:,} of the samples. It takes {show([*names.values()])} for gaps."
            )
        return _Survey(ends, list(names.values()))


def _score_cell(file: DataFile, row: Any) -> Any:
    return file.values_of(row)[0]


def _id_cell(file: DataFile, row: Any) -> Any:
    return file.values_of(row)[-1]


def joined_scores(column: ScoreColumn, data: Corpus | None, num_samples: int | None) -> Array:
    """Give a score for each sample, joined by the last wanted column: a row number, or a key that `data` has too."""
    by_key = _scores_by_key(column, data is None, num_samples)
    keys = _row_numbers(by_key, num_samples) if data is None else _keys_of(data, by_key)
    scores = []
    for sample, key in enumerate(keys):
        if key in by_key:
            scores.append(by_key[key])
        else:
            scores.append(column.for_gap(f"Sample {sample}, with the id {show(key)}, has no score."))
    return np.array(scores)


def _scores_by_key(column: ScoreColumn, are_row_numbers: bool, num_samples: int | None) -> dict[Any, int | float]:
    scores: dict[Any, int | float] = {}

    def reading(file: DataFile) -> Callable[[int, Any], Any]:
        if not file.columns and next(file.rows(), None):
            raise AnalysisError(f"{file.path} has no columns.", "Leave --id-column out.")

        def read(_: int, row: Any) -> tuple[Any, int | float]:
            given = _id_cell(file, row)
            key = _row_number(given, num_samples) if are_row_numbers else _key(given)
            if key in scores:
                raise AnalysisError(f"the id {show(given)} has come before.", "Give each sample one score.")
            return key, column.score_in(file, row)

        return read

    for key, score in column.corpus.records(reading):
        scores[key] = score
    if not scores:
        raise AnalysisError("The data has no samples.", "Check the path.")
    return scores


def _row_number(value: Any, num_samples: int | None) -> int:
    number = whole_number_in(value)
    if number is None or number < 0 or (num_samples is not None and number >= num_samples):
        raise AnalysisError(
            f"the id {show(value)} is no row number of the dataset.",
            "Give numbers from 0, or name the dataset with --data, to join by its column of that name.",
        )
    return number


def _key(value: Any) -> int | str:
    """7, 7.0 and "7" are one key. "007" and "7e3" are names."""
    text = str(value).strip()
    if value is None or not text:
        raise AnalysisError("it has no id.", "Give it one.")
    has_leading_zero = isinstance(value, str) and text.startswith("0") and text not in ("0", "0.0")
    if has_leading_zero or "e" in text.lower():
        return text
    number = whole_number_in(value)
    return text if number is None else number


def _row_numbers(scores: dict[Any, int | float], num_samples: int | None) -> range:
    size = num_samples or max(scores) + 1
    if size > _SPARSEST * max(len(scores), _SPARSEST):
        raise AnalysisError(
            f"The ids run up to {size - 1:,}, and only {len(scores):,} have a score, so they are no row numbers.",
            "Name the dataset with --data, to join by its column of that name.",
        )
    if 0 not in scores and len(scores) == max(scores) and num_samples is None:
        raise AnalysisError(
            f"The ids run from 1 to {len(scores):,}, but row numbers count from 0.",
            f"Subtract 1 from each. If only sample 0 has no score, pass --num-samples {size} and --missing.",
        )
    return range(size)


def _keys_of(data: Corpus, scores: dict[Any, int | float]) -> list[int | str]:
    def reading(file: DataFile) -> Callable[[int, Any], int | str]:
        return lambda _, row: _key(_id_cell(file, row))

    keys = list(data.records(reading))
    unused = scores.keys() - keys
    if unused:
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
    if fill is not None and array.dtype.kind == "f":
        is_gap = np.isnan(array)
        if is_gap.any() and not is_gap.all():
            array = np.where(is_gap, fill(np.nanmin(array), np.nanmax(array)), array)
    try:
        return checked_scores(array, name)
    except IndexFileError as error:
        remedy = _PLACE_THEM if "NaN" in error.cause else error.remedy
        raise AnalysisError(f"{path}: {error.cause}", remedy) from None
