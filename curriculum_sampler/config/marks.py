"""Marks: points in a run, written as a step, as a percentage of the run, or as an amount of tokens."""

import math
import operator
import re
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Annotated, Any, TypeAlias

from pydantic import PlainValidator

from curriculum_sampler.config.values import MAX_MAGNITUDE, whole

Mark: TypeAlias = int | str

_PERCENTAGE = re.compile(r"\s*(?P<percent>[0-9]{1,6}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*%\s*")
_TOKENS = re.compile(r"\s*(?P<number>.{1,60}?)\s*tokens?\s*", re.IGNORECASE)
_SHORT_NUMBER = re.compile(
    r"\s*(?P<digits>(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(?:e\+?[0-9]{1,2})?)\s*(?P<suffix>[kmbt]?)\s*",
    re.IGNORECASE,
)
_FACTORS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def short_number(text: str) -> Fraction | None:
    """Read a text such as "1.5B", or give None if it is no such number."""
    found = _SHORT_NUMBER.fullmatch(text.replace("_", ""))
    if found is None:
        return None
    number = Fraction(found["digits"]) * _FACTORS[found["suffix"].upper()]
    return number if number <= MAX_MAGNITUDE else None


def is_relative(mark: object) -> bool:
    return isinstance(mark, str) and mark.endswith("%")


def is_in_tokens(mark: object) -> bool:
    return isinstance(mark, str) and mark.endswith(" tokens")


def fraction_of_run(mark: Mark) -> Fraction:
    return Fraction(str(mark).removesuffix("%")) / 100


def tokens_of(mark: Mark) -> int:
    return math.ceil(short_number(str(mark).removesuffix(" tokens")) or 0)


def is_at_start(mark: Mark) -> bool:
    if isinstance(mark, int):
        return mark <= 1
    return not (tokens_of(mark) if is_in_tokens(mark) else fraction_of_run(mark))


def are_rising(marks: Sequence[Mark], strictly: bool) -> bool:
    """Tell whether the marks of each kind rise among themselves. The kinds meet only in a run."""
    steps = [mark for mark in marks if isinstance(mark, int)]
    fractions = [fraction_of_run(mark) for mark in marks if is_relative(mark)]
    tokens = [tokens_of(mark) for mark in marks if is_in_tokens(mark)]
    precedes = operator.lt if strictly else operator.le
    neighbours: list[tuple[Any, Any]] = [*pairwise(steps), *pairwise(fractions), *pairwise(tokens)]
    return all(precedes(early, late) for early, late in neighbours)


def _mark(value: object, lowest: int) -> Mark:
    text = value if isinstance(value, str) else ""
    percentage = _PERCENTAGE.fullmatch(text)
    if percentage:
        return f"{percentage['percent']}%"
    tokens = _TOKENS.fullmatch(text)
    if tokens and short_number(tokens["number"]) is not None:
        return f"{tokens['number']} tokens"
    try:
        return whole(value, lowest)
    except ValueError as error:
        raise ValueError(f'{error} Or give a share of the run, such as "40%", or tokens: "250M tokens".') from None


def _token_count(value: object) -> int:
    if not isinstance(value, str):
        return whole(value, 1)
    with_unit = _TOKENS.fullmatch(value)
    number = short_number(with_unit["number"] if with_unit else value)
    if not number:
        raise ValueError('Give a number of tokens above 0, such as 5000000 or "5M". The suffixes are K, M, B and T.')
    return math.ceil(number)


Step = Annotated[Mark, PlainValidator(lambda value: _mark(value, 1))]
StepOrZero = Annotated[Mark, PlainValidator(lambda value: _mark(value, 0))]
TokenCount = Annotated[int, PlainValidator(_token_count)]
