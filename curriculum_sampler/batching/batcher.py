"""What every batcher offers."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.order.source import Source, Thresholds
from curriculum_sampler.plans.timetable import Rate
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger


class Counts(NamedTuple):
    """Samples and tokens are those of all ranks. Micro-batches are this rank's."""

    consumed_samples: int
    consumed_tokens: int
    samples_in_step: int  # of the last step that was begun
    tokens_in_step: int
    samples_per_step: int | Fraction  # on average
    steps_per_epoch: int
    steps_left_in_epoch: int  # those that have not begun
    steps_into_run: int  # those that would have led to this place in the data, had all been of today's size
    batches_done_in_epoch: int
    batches_left_in_step: int
    seed_place: int  # a number for this rank's next micro-batch, the same on any ranks that make the same step


class Batcher(Protocol):
    """From a source to each step's micro-batches, and this rank's slice of them. Immutable, as a source is.

    It counts over all ranks, so that its state fits any other split.
    """

    @property
    def shape(self) -> BatchShape: ...

    # These two stand apart from the counts, since every micro-batch asks for them.

    @property
    def epoch(self) -> int: ...

    @property
    def in_step(self) -> int:
        """0 between steps."""

    @property
    def counts(self) -> Counts: ...

    @property
    def held(self) -> Array:
        """The ids that it has taken and not handed out, for all ranks."""

    def rate(self, size: int | None, mean_length: int | Fraction) -> Rate:
        """What a step is expected to consume, at a size of the batch schedule or with None at the shape's own."""

    def can_draw(self, source: Source, thresholds: Thresholds) -> bool:
        """Whether a source that may run dry has enough for a step."""

    def draw(self, source: Source, thresholds: Thresholds) -> tuple["Batcher", Source]:
        """Begin a step."""

    def hand_out(self, batches: int) -> tuple[list[int], "Batcher"]:
        """This rank's next micro-batches of this step, end to end."""

    def skip(self, source: Source, thresholds: Thresholds, steps: int) -> tuple["Batcher", Source]:
        """Pass over whole steps that have the same thresholds."""

    def resized(self, shape: BatchShape) -> "Batcher":
        """The same counts under another split. To hand out batches, it must `decode` first."""

    def replanned(self) -> "Batcher":
        """For when the plan is no longer the one under which it has drawn what it holds."""

    def encode(self) -> dict[str, Any]:
        """Its `kind`, the batcher's keys of a state's summary, the ids that it keeps as `samples`, and its own."""

    def settled(self, saved: Mapping[str, Any], source: Source) -> Source:
        """The source without what this batcher, at the saved place, has given up on."""

    def decode(self, saved: Mapping[str, Any], source: Source, messenger: Messenger, strict: bool) -> "Batcher":
        """A batcher like this one at the saved place, where `source` stands already. An id of -1 is gone."""

    def restart(self, saved: Mapping[str, Any], source: Source) -> "Batcher":
        """At the end of a step that any batcher has saved, for a source that starts new passes."""


def skip_by_drawing(batcher: Batcher, source: Source, thresholds: Thresholds, steps: int) -> tuple[Batcher, Source]:
    """For a batcher that has to know the ids."""
    for step in range(thresholds.step, thresholds.step + steps):
        batcher, source = batcher.draw(source, thresholds._replace(step=step))
        _, batcher = batcher.hand_out(batcher.shape.accumulation)
    return batcher, source
