"""What every batcher offers."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Protocol

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.stream.sources.source import Blended, Source, Thresholds
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger


class Batcher(Protocol):
    """From a source to each step's micro-batches, and this rank's share of them. Immutable, as a source is.

    It counts over all ranks, so that its state fits any other split.
    """

    @property
    def shape(self) -> BatchShape: ...

    @property
    def epoch(self) -> int: ...

    @property
    def consumed(self) -> int:
        """Samples."""

    @property
    def consumed_tokens(self) -> int: ...

    @property
    def in_step(self) -> int:
        """0 between steps."""

    @property
    def samples_in_step(self) -> int:
        """Of the last step that was begun."""

    @property
    def tokens_in_step(self) -> int: ...

    @property
    def samples_per_step(self) -> int | Fraction:
        """On average."""

    @property
    def steps_per_epoch(self) -> int: ...

    @property
    def steps_left_in_epoch(self) -> int:
        """Those that have not begun."""

    @property
    def steps_into_run(self) -> int:
        """The steps that would have led to this place in the data, had all of them been of today's size."""

    @property
    def batches_done_in_epoch(self) -> int: ...

    @property
    def batches_left_in_step(self) -> int: ...

    @property
    def seed_place(self) -> int:
        """A number for this rank's next micro-batch, which is the same on any ranks that make the same step."""

    @property
    def most_skipped_samples(self) -> int:
        """What `skip` passes over in minutes."""

    @property
    def held(self) -> Array:
        """Under a mixture, the ids that it has taken and not handed out, for all ranks."""

    def can_draw(self, source: Blended, thresholds: Thresholds) -> bool:
        """Whether a source that may run dry has enough for a step."""

    def at_start(self) -> "Batcher": ...

    def draw(self, source: Source, thresholds: Thresholds) -> tuple["Batcher", Source]:
        """Begin a step."""

    def hand_out(self, batches: int) -> tuple[list[int], "Batcher"]:
        """This rank's next micro-batches of this step, end to end."""

    def skip(self, source: Source, thresholds: Thresholds, steps: int) -> tuple["Batcher", Source]:
        """Pass over whole steps that share their thresholds."""

    def resized(self, shape: BatchShape) -> "Batcher":
        """The same counts under another split. To hand out batches, it must `decode` first."""

    def replanned(self) -> "Batcher":
        """For when the plan is no longer the one under which it has drawn what it holds."""

    def encode(self) -> dict[str, Any]:
        """Its `kind`, the batcher's keys in `format_2.SUMMARY`, the ids that it keeps as `samples`, and its own."""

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
        batcher = batcher.hand_out(batcher.shape.accumulation)[1]
    return batcher, source
