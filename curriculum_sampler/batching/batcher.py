"""Defines what every batcher offers. A batcher has no state: it follows from a curriculum and a shape."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

from curriculum_sampler.batching.budget.waiting import Waiting
from curriculum_sampler.batching.step import Progress, Step
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.order.protocol import Order
from curriculum_sampler.plans.plan import Targets
from curriculum_sampler.support.messages import Messenger


class Place(Protocol):
    """Holds what a batcher sees of a position."""

    @property
    def progress(self) -> Progress: ...

    @property
    def order(self) -> Order: ...

    @property
    def waiting(self) -> Waiting: ...

    @property
    def current(self) -> Step: ...

    @property
    def done(self) -> int:
        """Count the current step's micro-batches that are handed out, on all ranks."""

    @property
    def batches_left(self) -> int: ...

    @property
    def next_size(self) -> int | None:
        """Give the size that `batch_schedule` has for the next step, or None for a full one."""


class Drawn(NamedTuple):
    step: Step
    order: Order
    waiting: Waiting


class Loaded(NamedTuple):
    progress: Progress
    step: Step
    done: int = 0
    waiting: Waiting = Waiting()


class Batcher(Protocol):
    @property
    def shape(self) -> BatchShape:
        """Give the shape of a full step."""

    @property
    def steps_per_epoch(self) -> int:
        """Count an epoch's steps, if all are full."""

    @property
    def samples_per_step(self) -> int | Fraction:
        """Give the average number of samples in a full step."""

    def shape_at(self, size: int | None) -> BatchShape:
        """Give the shape of a step at a size of the batch schedule."""

    def room_at(self, size: int | None) -> int:
        """Give the room in a step of that size: samples, or tokens under a budget."""

    def can_draw(self, place: Place, order: Order, targets: Targets) -> bool:
        """Tell whether an order that may run dry has enough for a step."""

    def draw(self, place: Place, order: Order, targets: Targets) -> Drawn:
        """Make the next step. `order` is the place's, with the results that count by now."""

    def is_epoch_over(self, place: Place) -> bool:
        """Tell whether the epoch is over. Ask it between two steps."""

    def steps_left_in_epoch(self, place: Place) -> int:
        """Count the epoch's steps that have not begun, as if all were full."""

    def steps_begun_in_epoch(self, place: Place) -> int:
        """Count the epoch's steps that have begun, as if all had been of today's size."""

    def encode(self, place: Place) -> dict[str, Any]:
        """Give its `kind`, the ids that are drawn and not handed out as `samples`, and its own keys."""

    def decode(self, saved: Mapping[str, Any], at: Loaded, order: Order, messenger: Messenger, strict: bool) -> Loaded:
        """Add this batcher's part of a state to `at`. A saved id of -1 stands for a sample whose source is gone."""


def shape_of_size(settings: Settings, shape: BatchShape, size: int) -> BatchShape:
    """Give the shape of a step of that many samples, which is a size of `batch_schedule`."""
    found = f"{settings.origin}: batch_schedule has a size of {size:,}"
    if settings.sampling.varies_accumulation:
        if size % shape.stride:
            raise ConfigError(
                f"{found}, which is no multiple of {shape.stride} ({shape.world_size} ranks x a micro-batch of "
                f"{shape.micro}).",
                "Change that size, or the micro-batch.",
            )
        if size > shape.total:
            raise ConfigError(
                f"{found}, and the full batch, which holds before its first mark, is {shape.total:,}.",
                "Begin the schedule at step 1, or raise the accumulation.",
            )
        return replace(shape, accumulation=size // shape.stride)
    batches = shape.batches_per_step
    if size % batches:
        can_accumulate = size % shape.stride == 0
        raise ConfigError(
            f"{found}, which is no multiple of {batches} ({shape.world_size} ranks x an accumulation of "
            f"{shape.accumulation}).",
            'Set batch_schedule_grows to "accumulation".'
            if can_accumulate
            else "Change that size, or the accumulation.",
        )
    if size > shape.total:
        raise ConfigError(
            f"{found}, which needs micro-batches of {size // batches:,}, and micro_batch_size is {shape.micro:,}.",
            'Raise micro_batch_size, lower that size, or set batch_schedule_grows to "accumulation".',
        )
    return replace(shape, micro=size // batches)
