"""The kinds of value that a config holds. A validator's ValueError is the remedy."""

import math
import numbers
import os
from fractions import Fraction
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, PlainValidator

Number = int | float

MAX_MAGNITUDE = 2**63
MAX_SEED = 2**128


def plain_number(value: object) -> Number:
    """A Python int where the value is whole, else a float, so that 8 and 8.0 are the same setting."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not _is_finite(value):
        raise ValueError("Give a finite number, without quotes.")
    if not abs(value) <= MAX_MAGNITUDE:  # type: ignore[operator]
        raise ValueError(f"Give a number of at most {MAX_MAGNITUDE:.1e} in size.")
    if isinstance(value, numbers.Integral):
        return int(value)
    number = float(value)
    return int(number) if number.is_integer() else number


def _is_finite(number: object) -> bool:
    """`math.isfinite` would fail on a huge integer."""
    is_nan = number != number
    return not is_nan and number not in (math.inf, -math.inf)


@lru_cache(maxsize=4096, typed=True)  # parsing is slow, and many sources ask for the same threshold
def exact(number: Number) -> int | Fraction:
    """The number as it was written, so that 0.29 of 100 is 29."""
    return number if isinstance(number, int) else Fraction(str(number))


def _positive(value: object) -> Number:
    number = plain_number(value)
    if number <= 0:
        raise ValueError("Give a number above 0.")
    if number < 1e-12:
        raise ValueError("Give a number of 1e-12 or more.")
    return number


def _weight(value: object) -> Number:
    number = plain_number(value)
    if number < 0:
        raise ValueError("Give a weight of 0 or more.")
    return number


def whole(value: object, lowest: int) -> int:
    number = plain_number(value)
    if not isinstance(number, int) or number < lowest:
        raise ValueError(f"Give a whole number of {lowest} or more.")
    return number


def _seed(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 0 <= int(value) < MAX_SEED:
        raise ValueError("Give a whole number of 0 or more, without quotes.")
    return int(value)


def plain_path(value: object) -> str | None:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if path is None:
        return None
    if not isinstance(path, str) or "\0" in path:
        raise ValueError("Give a path.")
    return path or None


def _batch_key(value: object) -> object:
    return value if value is None or value == "auto" else whole(value, 1)


Difficulty = Annotated[Number, PlainValidator(plain_number)]
Positive = Annotated[Number, PlainValidator(_positive)]
Weight = Annotated[Number, PlainValidator(_weight)]
Count = Annotated[int, PlainValidator(lambda value: whole(value, 1))]
Natural = Annotated[int, PlainValidator(lambda value: whole(value, 0))]
Seed = Annotated[int, PlainValidator(_seed)]
OptionalPath = Annotated[str | None, PlainValidator(plain_path)]
BatchKey = Annotated[int | Literal["auto"] | None, PlainValidator(_batch_key)]


class Section(BaseModel):
    """A validator of a whole section raises ValueError(cause, remedy)."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def refuse_missing_switch(section: Section, settings: set[str]) -> None:
    """Refuse a section that has some of these `settings` and does not say whether it is on."""
    written = section.model_fields_set
    if written & settings and "enabled" not in written:
        raise ValueError(
            f'there is {min(written & settings)} but no "enabled", so it would be ignored.',
            'Add "enabled": true, or false for a baseline.',
        )
