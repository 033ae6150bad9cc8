"""Feedback that came between a StatefulDataLoader's snapshot of the sampler and its save."""

from pydantic import FiniteFloat, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from curriculum_sampler.errors import damaged, show
from curriculum_sampler.stream.position import Position

_Reports = list[tuple[str, FiniteFloat, PositiveInt]]
_Shares = list[tuple[str, FiniteFloat]]
_Ids = list[NonNegativeInt]
_LATE_FEEDBACK = TypeAdapter(
    list[tuple[int, _Reports, _Shares] | tuple[int, _Reports, _Shares, _Ids, list[FiniteFloat], _Ids]]
)


def add_late_feedback(position: Position, entries: object) -> None:
    """torchdata takes a sampler's state when it asks for a batch. What came until it saved is kept beside that."""
    if position.feedback is None or not entries:
        return
    try:
        checked = _LATE_FEEDBACK.validate_python(entries)
    except ValidationError:
        raise damaged(f"late_feedback is {show(entries)}") from None
    layout = position.curriculum.data.layout
    known = () if layout is None else layout.numbers
    for step, reports, shares, *of_samples in checked:
        has_known_sources = all(name in known for name, _ in shares)
        position.feedback.log.restore([[step, reports, shares if has_known_sources else [], *of_samples]])
