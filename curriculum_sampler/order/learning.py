"""Defines what an order offers besides, where it learns from each sample's results."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

from curriculum_sampler.order.protocol import Order
from curriculum_sampler.support.files import Array

UNSEEN, FAILED, MIXED, SOLVED, EXCLUDED = range(5)
CLASS_NAMES = ("unseen", "failed", "mixed", "solved", "excluded")


class Outcomes(NamedTuple):
    """Holds what was reported on one step."""

    step: int
    ids: Array  # ascending
    classes: Array  # of each of those
    excluded: Array


class Learning(Order, Protocol):
    def hearing(self, outcomes: Sequence[Outcomes], last_step: int) -> Order:
        """Put the samples of the steps up to `last_step` back in their classes. The outcomes are on those steps."""

    def delivered_in(self, step: int) -> Array:
        """Give the ids of a step whose results have yet to count."""

    @property
    def class_sizes(self) -> Array:
        """Count by `CLASS_NAMES`. A sample whose result is still to count is in the class that it would go back to."""

    @property
    def has_drawn_without_weight(self) -> bool:
        """Tell whether the last take drew from a class with no weight."""


def as_learning(order: Order) -> Learning | None:
    return cast(Learning, order) if order.curriculum.order_kind.learns_from_results else None


def sizes_by_class(order: Order) -> dict[str, int]:
    """Count the samples in each class. The dict is empty for an order that does not learn."""
    learning = as_learning(order)
    return {} if learning is None else dict(zip(CLASS_NAMES, learning.class_sizes.tolist(), strict=True))
