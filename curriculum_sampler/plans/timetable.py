"""Amounts of data as a clock, and the steps at which a run expects them.

Where every sample has one length and the batch is as it began, these steps are the true ones. Elsewhere they are only
a scale to draw the schedules on, and `warp.py` ties that scale to what was really consumed.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

from curriculum_sampler.config.marks import Mark

Unit: TypeAlias = Literal["tokens", "samples"]


class Amount(NamedTuple):
    """As a point in a run, it is the first step that begins with at least this much consumed."""

    number: int
    unit: Unit

    def __str__(self) -> str:
        return f"{self.number} {self.unit}"


Point: TypeAlias = int | Amount  # a mark, once the run's length is known


def described(point: Point) -> Mark:
    return point if isinstance(point, int) else str(point)


def is_start(point: Point) -> bool:
    return point <= 1 if isinstance(point, int) else point.number == 0


class Reading(NamedTuple):
    """A step, and what all ranks have consumed before it."""

    step: int
    samples: int | Fraction
    tokens: int | Fraction

    def amount(self, unit: Unit) -> int | Fraction:
        return self.tokens if unit == "tokens" else self.samples

    def has_reached(self, point: Point) -> bool:
        if isinstance(point, int):
            return self.step >= point
        return self.step >= 1 and self.amount(point.unit) >= point.number


START = Reading(step=1, samples=0, tokens=0)


class Rate(NamedTuple):
    """What one step consumes."""

    samples: int | Fraction
    tokens: int | Fraction

    def amount(self, unit: Unit) -> int | Fraction:
        return self.tokens if unit == "tokens" else self.samples


class Span(NamedTuple):
    """Steps of one batch size."""

    first: Reading
    rate: Rate

    def reading_at(self, step: int) -> Reading:
        steps = step - self.first.step
        samples = self.first.samples + steps * self.rate.samples
        tokens = self.first.tokens + steps * self.rate.tokens
        return Reading(step, samples, tokens)

    def step_of(self, point: Point) -> int:
        """If the span went on for ever."""
        if self.first.has_reached(point):
            return self.first.step
        if isinstance(point, int):
            return point
        missing = point.number - self.first.amount(point.unit)
        steps, rest = divmod(missing, self.rate.amount(point.unit))
        return self.first.step + steps + (1 if rest else 0)


class SizeChange(NamedTuple):
    point: Point
    size: int  # of the global batch, from there on


def size_at(changes: Sequence[SizeChange], reading: Reading) -> int | None:
    """None before the first change."""
    return next((change.size for change in reversed(changes) if reading.has_reached(change.point)), None)


class Timetable(NamedTuple):
    spans: tuple[Span, ...]
    is_exact: bool = False  # each step consumes just what its span says

    @classmethod
    def ahead_of(
        cls, reading: Reading, changes: Sequence[SizeChange], rate_of: Callable[[int | None], Rate], is_exact: bool
    ) -> "Timetable":
        spans = []
        while True:
            span = Span(reading, rate_of(size_at(changes, reading)))
            spans.append(span)
            coming = [span.step_of(change.point) for change in changes if not reading.has_reached(change.point)]
            if not coming:
                return cls(tuple(spans), is_exact)
            reading = span.reading_at(min(coming))

    def step_of(self, point: Point) -> int:
        if isinstance(point, int):
            return point
        amount: int | Fraction = point.number
        following = bisect_left(self.spans, amount, key=lambda span: span.first.amount(point.unit))
        return self.spans[max(0, following - 1)].step_of(point)

    def reading_at(self, step: int) -> Reading:
        following = bisect_right(self.spans, step, key=lambda span: span.first.step)
        return self.spans[max(0, following - 1)].reading_at(step)

    def last_step_within(self, amount: int | Fraction, unit: Unit) -> int:
        """The last that begins with no more than this consumed."""
        following = bisect_right(self.spans, amount, key=lambda span: span.first.amount(unit))
        span = self.spans[max(0, following - 1)]
        return span.first.step + (amount - span.first.amount(unit)) // span.rate.amount(unit)

    def encode(self) -> dict[str, Any]:
        spans = [[str(number) for number in (*span.first, *span.rate)] for span in self.spans]
        return {"spans": spans, "is_exact": self.is_exact}

    @classmethod
    def decode(cls, saved: dict[str, Any]) -> "Timetable":
        spans = []
        for numbers in saved["spans"]:
            step, samples, tokens, samples_per_step, tokens_per_step = map(Fraction, numbers)
            spans.append(Span(Reading(int(step), samples, tokens), Rate(samples_per_step, tokens_per_step)))
        return cls(tuple(spans), saved["is_exact"])


# For a plan whose batch size is not known yet.
PROVISIONAL = Timetable((Span(START, Rate(samples=1, tokens=1)),))
