"""Scores as people write them: "2.5", "2,5", "Level 3", named levels, and gaps."""

import math
import numbers
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from curriculum_sampler.errors import AnalysisError, ConfigError, show

# No two ways through these match the same text, so a failure takes linear time.
_PLAIN = re.compile(r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?)", re.IGNORECASE)
_WITH_COMMA = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+),\d+(?:e[-+]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_IN_WORDS = re.compile(
    r"(?P<name>(?:[^\W\d]\D*?)?)"  # the "Level " of "Level 3"
    r"(?P<number>(?:(?<!\w)[-+])?\d+(?:[.,]\d+)?)"
    r"(?P<unit>\D*)"
)
_DIGIT = re.compile(r"\d")
_GAPS = {"", "?", "-", "na", "n/a", "#n/a", "#div/0!", "<na>", "nan", "-nan", "+nan", "null", "none"}
_LONGEST_INTEGER = 20


def whole_number_in(value: Any) -> int | None:
    """Read an id, which may be written as 3, 3.0, "3" or [3]."""
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, str) and len(value) < 2 * _LONGEST_INTEGER and _PLAIN.fullmatch(value.strip()):
        value = Decimal(value.strip())
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return None
    is_whole = -1e30 < value < 1e30 and value == int(value)
    return int(value) if is_whole else None


class ScoreParser:
    """Parses one column. It remembers how that writes its numbers, and refuses a second way that could mislead."""

    def __init__(self, labels: Sequence[str] | None = None) -> None:
        self._labels = None if labels is None else _ranks_of(labels)
        self._examples: dict[str, tuple[str, str]] = {}  # by aspect: the first spelling, and the text that had it

    def __call__(self, value: Any, has_decimal_commas: bool = False) -> int | float | None:
        """Give a cell's number, or None for a gap, which is whatever has no digit."""
        if isinstance(value, list | np.ndarray) and len(value) == 1:
            value = value[0].item() if isinstance(value, np.ndarray) else value[0]
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return None
        if self._labels is not None:
            return self._rank(value, self._labels)
        if isinstance(value, int | float):
            return value
        if not isinstance(value, str | Decimal | numbers.Real):
            raise AnalysisError(f"{show(value)} is not a number.", "Give one score per row; --column may be a path.")
        text = str(value).strip().replace("\u2212", "-")
        number = self._number(text, has_decimal_commas)
        if number is not None:
            self._check_like("unit", "", text)
            return number
        if not _DIGIT.search(text) or is_a_gap(text):
            return None
        return self._number_in_words(text, has_decimal_commas)

    def _number_in_words(self, text: str, has_decimal_commas: bool) -> int | float:
        match = _IN_WORDS.fullmatch(text)
        number = self._number(match["number"], has_decimal_commas) if match else None
        if match and number is not None:
            self._check_like("unit", _folded(match["unit"]), text)
            self._check_like("name", _folded(match["name"]).rstrip(" _-:#"), text)
            return number
        raise AnalysisError(
            f"{show(text)} is not a number.", "Write one number with no separators, or order such names with --labels."
        )

    def _rank(self, value: Any, labels: dict[str, int]) -> int | None:
        label = _folded(value)
        if label not in labels and label not in _GAPS:
            raise AnalysisError(f"{show(value)} is none of the labels {show(list(labels))}.", "Add it to --labels.")
        return labels.get(label)

    def _number(self, text: str, has_decimal_commas: bool) -> int | float | None:
        if _PLAIN.fullmatch(text):
            if "." in text and _MAYBE_THOUSANDS.fullmatch(text):
                self._check_like("mark", ".", text)
            is_whole = len(text) <= _LONGEST_INTEGER and text.lstrip("+-").isdecimal() and int(text) < 2**64
            return int(text) if is_whole else float(text)
        if not _WITH_COMMA.fullmatch(text):
            return None
        if _MAYBE_THOUSANDS.fullmatch(text) and not has_decimal_commas:
            raise AnalysisError(
                f"the comma in {show(text)} may mark thousands or decimals.",
                "Write a decimal point and no separators, or save the file with semicolons.",
            )
        self._check_like("mark", ",", text)
        return float(text.replace(".", "").replace(",", "."))

    def _check_like(self, aspect: str, spelling: str, text: str) -> None:
        first_spelling, first_text = self._examples.setdefault(aspect, (spelling, text))
        if spelling != first_spelling:
            raise AnalysisError(
                f"{show(text)} is written in another way than {show(first_text)}, so their numbers may not compare.",
                "Write all scores in one way, or order them with --labels.",
            )


def has_doubtful_point(text: object) -> bool:
    """Tell whether it is like "1.250", also among words."""
    match = _IN_WORDS.fullmatch(str(text).strip())
    return match is not None and "." in match["number"] and _MAYBE_THOUSANDS.fullmatch(match["number"]) is not None


def shows_decimal_points(cells: Sequence[str]) -> bool:
    """Tell whether some of these numbers can only have a decimal point, and none has a decimal comma."""
    texts = [cell.strip() for cell in cells]
    has_point = any("." in text and _PLAIN.fullmatch(text) and not has_doubtful_point(text) for text in texts)
    return has_point and not any(map(_WITH_COMMA.fullmatch, texts))


def _ranks_of(labels: Sequence[str]) -> dict[str, int]:
    ranks = {_folded(label): rank for rank, label in enumerate(labels)}
    if not ranks or len(ranks) < len(labels) or "" in ranks:
        raise ConfigError(f"--labels is {show(list(labels))}.", "Give each name once, from easy to hard.")
    return ranks


def is_a_gap(text: object) -> bool:
    return _folded(text) in _GAPS


def _folded(label: object) -> str:
    return " ".join(str(label).casefold().split())
