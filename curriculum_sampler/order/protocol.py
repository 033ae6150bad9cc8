"""Defines what every order offers."""

from typing import Any, Protocol

import numpy as np

from curriculum_sampler.order.shuffle.generator import RngState
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array, pieces

ENDLESS = 2**63  # what an order has left that never runs dry


class Order(Protocol):
    """An order of ids, at one place in it. It is immutable: a move returns the order at its new place."""

    def encode(self) -> dict[str, Any]: ...

    def rebound(self, curriculum: Curriculum) -> "Order":
        """The same place, in a curriculum under which it would have come the same way."""

    def rescheduled(self, curriculum: Curriculum, step: int) -> "Order":
        """The same place, after `step`, in a curriculum that differs only in its schedules."""

    @property
    def curriculum(self) -> Curriculum: ...

    @property
    def difficulties(self) -> Difficulties:
        """The thresholds that were in force at the last move."""

    @property
    def epoch_is_a_pass(self) -> bool:
        """Tell whether each epoch visits the samples anew. If not, an epoch is only a stretch of the stream."""

    @property
    def left_in_pass(self) -> int:
        """Count the ids that a pass has still to give, where an epoch is one.

        Further ids are repeats from its start.
        """

    @property
    def left_before_repeats(self) -> int | None:
        """The admitted samples that it has yet to give, if it gives those before any repeat."""

    @property
    def pool_size(self) -> int:
        """The samples that the thresholds in force admit."""

    @property
    def ever_admitted(self) -> int:
        """The samples that any thresholds so far have admitted."""

    @property
    def rng_state(self) -> RngState: ...

    def left_in_run(self, targets: Targets) -> int:
        """The ids that it may still give under these thresholds."""

    def begin_epoch(self) -> "Order": ...

    def at(self, targets: Targets) -> "Order":
        """Give the order under these thresholds, for a step that takes no ids."""

    def take(self, targets: Targets, count: int) -> tuple[Array, "Order"]:
        """Move on by `count` ids, and give them."""

    def skip(self, targets: Targets, count: int, steps: int) -> "Order":
        """Move as `steps` takes would under these thresholds, reading nothing."""


class Tracing(Order, Protocol):
    """The orders that can tell how far their passes have come."""

    def has_given(self, ids: Array) -> Array:
        """Flag those that the pass under way has given."""


def given_flags(order: Tracing) -> Array:
    """Ask `has_given` of every sample."""
    flags = np.empty(order.curriculum.data.num_samples, bool)
    for start, piece in pieces(flags):
        piece[:] = order.has_given(np.arange(start, start + len(piece)))
    return flags


class Recalling(Protocol):
    """The orders whose saved states may be from inside a step, and not hold its ids."""

    def last_taken(self, count: int) -> Array:
        """Give the ids of the take that led here."""
