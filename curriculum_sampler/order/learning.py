"""What a source offers besides, where it learns from each sample's results."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

from curriculum_sampler.order.source import Source
from curriculum_sampler.support.files import Array

UNSEEN, FAILED, MIXED, SOLVED, EXCLUDED = range(5)
CLASS_NAMES = ("unseen", "failed", "mixed", "solved", "excluded")


class Verdicts(NamedTuple):
    """What was reported on one step."""

    step: int
    ids: Array  # ascending
    classes: Array  # of each of those
    excluded: Array


class Learning(Source, Protocol):
    def hearing(self, verdicts: Sequence[Verdicts], last_step: int) -> Source:
        """With the samples of the steps up to `last_step` back in their classes. The verdicts are on those steps."""

    def excluding(self, ids: Array) -> Source: ...

    def delivered_in(self, step: int) -> Array:
        """For a step whose results have yet to count."""

    @property
    def class_sizes(self) -> Array:
        """By `CLASS_NAMES`. A sample whose result is still to count is in the class that it would go back to."""

    @property
    def has_drawn_without_weight(self) -> bool:
        """In its last take."""


def as_learning(source: Source) -> Learning | None:
    return cast(Learning, source) if source.curriculum.order.learns_from_results else None


def sizes_by_class(source: Source) -> dict[str, int]:
    """Empty for a source that does not learn."""
    learning = as_learning(source)
    return {} if learning is None else dict(zip(CLASS_NAMES, learning.class_sizes.tolist(), strict=True))
