"""Scores as people write them: "2.5", "2,5", "Level 3", named levels, and gaps."""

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
_IN_WORDS = re.compile(r"((?:[^\W\d]\D*?)?)((?:(?<!\w)[-+])?\d+(?:[.,]\d+)?)(\D*)")
_DIGIT = re.compile(r"\d")
_GAPS = {"", "?", "-", "na", "n/a", "#n/a", "#div/0!", "<na>", "nan", "-nan", "+nan", "null", "none"}
_LONGEST_INTEGER = 20


def whole_number_in(value: Any) -> int | None:
    """Of an id, which may be written as 3, 3.0, "3" or [3]."""
    value = value[0] if isinstance(value, list) and value else value
    if isinstance(value, str) and len(value) < 2 * _LONGEST_INTEGER and _PLAIN.fullmatch(value.strip()):
        value = Decimal(value.strip())
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    return int(value) if is_number and -1e30 < value < 1e30 and value == int(value) else None


class ScoreParser:
    """For one column. It remembers how the column writes its numbers, and refuses a second way that could mislead."""

    def __init__(self, labels: Sequence[str] | None = None) -> None:
        self._labels = None if labels is None else {_folded(label): rank for rank, label in enumerate(labels)}
        if labels is not None and (len(self._labels or ()) < max(1, len(labels)) or "" in (self._labels or ())):
            raise ConfigError(f"--labels is {show(list(labels))}.", "Give each name once, from easy to hard.")
        self._examples: dict[str, tuple[object, str]] = {}

    def __call__(self, value: Any, has_decimal_commas: bool = False) -> int | float | None:
        """None for a gap, which is whatever has no digit."""
        if isinstance(value, list | np.ndarray) and len(value) == 1:
            value = value[0].item() if isinstance(value, np.ndarray) else value[0]
        if value is None or (isinstance(value, float) and value != value):
            return None
        if self._labels is not None:
            return self._rank(value, self._labels)
        if isinstance(value, int | float):
            return value
        if not isinstance(value, str | Decimal | numbers.Real):
            raise AnalysisError(f"{show(value)} is not a number.", "Give one score per row; --column may be a path.")
        text = str(value).strip().replace("\u2212", "-")
        if (number := self._number(text, has_decimal_commas)) is not None:
            self._check_like("unit", "", text)
            return number
        if not _DIGIT.search(text) or is_a_gap(text):
            return None
        if (match := _IN_WORDS.fullmatch(text)) and (number := self._number(match[2], has_decimal_commas)) is not None:
            self._check_like("unit", _folded(match[3]), text)
            self._check_like("name", _folded(match[1]).rstrip(" _-:#"), text)
            return number
        raise AnalysisError(
            f"{show(text)} is not a number.", "Write one number with no separators, or order such names with --labels."
        )

    def _rank(self, value: Any, labels: dict[str, int]) -> int | None:
        if (label := _folded(value)) not in labels and label not in _GAPS:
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

    def _check_like(self, aspect: str, form: object, text: str) -> None:
        first_form, first_text = self._examples.setdefault(aspect, (form, text))
        if form != first_form:
            raise AnalysisError(
                f"{show(text)} is written in another way than {show(first_text)}, so their numbers may not compare.",
                "Write all scores in one way, or order them with --labels.",
            )


def is_a_gap(text: object) -> bool:
    return _folded(text) in _GAPS


def _folded(label: object) -> str:
    return " ".join(str(label).casefold().split())
