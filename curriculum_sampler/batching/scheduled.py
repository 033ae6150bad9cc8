"""The batcher of `batch_schedule`: another batcher does the work, and is replaced where the size changes.

The new one goes on from the state of the old one, as after a resume under another batch size. That happens as soon as
a step ends, so that a position between steps knows whether its epoch is over.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from curriculum_sampler.batching.batcher import Batcher, Counts, skip_by_drawing
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.order.source import Source, Thresholds
from curriculum_sampler.plans.timetable import Rate, Reading, size_at
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import SILENT, Messenger

# From the run's shape and a global batch to a new batcher. None is the size that the shape has.
BatcherOfSize = Callable[[BatchShape, int | None], Batcher]


def shape_of_size(settings: Settings, shape: BatchShape, size: int) -> BatchShape:
    batches = shape.batches_per_step
    if size % batches:
        raise ConfigError(
            f"{settings.origin}: batch_schedule has a size of {size:,}, which is no multiple of {batches} "
            f"({shape.world_size} ranks x an accumulation of {shape.accumulation}).",
            "Change that size, or the accumulation.",
        )
    if size > shape.total:
        raise ConfigError(
            f"{settings.origin}: batch_schedule has a size of {size:,}, which needs micro-batches of "
            f"{size // batches:,}, and micro_batch_size is {shape.micro:,}.",
            "Raise micro_batch_size or the accumulation, or lower that size.",
        )
    return replace(shape, micro=size // batches)


class _Tally(NamedTuple):
    """What the inner batcher would lose when it is replaced. A state holds it under "scheduled"."""

    size: int | None = None  # that the inner batcher is made for
    samples_in_step: int = 0  # of the last step that is done
    steps_in_epoch: int = 0  # those that are done


class ScheduledBatcher(NamedTuple):
    shape: BatchShape  # the largest that a step may have
    of_size: BatcherOfSize
    full: Counts  # of a new batcher of that shape
    inner: Batcher
    step: int = 0
    tally: _Tally = _Tally()
    source: Source | None = None  # after the draw of a step that is not done

    @classmethod
    def new(cls, settings: Settings, shape: BatchShape, of_size: BatcherOfSize) -> "ScheduledBatcher":
        """To hand out batches, it must `decode` first."""
        inner = of_size(shape, None)
        for size in settings.batch_sizes:  # so that no size is refused in the middle of a run
            of_size(shape, size)
        return cls(shape, of_size, inner.counts, inner)

    @property
    def epoch(self) -> int:
        return self.inner.epoch

    @property
    def in_step(self) -> int:
        return self.inner.in_step

    @property
    def counts(self) -> Counts:
        inner = self.inner.counts
        accumulation = self.shape.accumulation
        batches_done_in_step = -inner.batches_left_in_step % accumulation
        return inner._replace(
            samples_in_step=inner.samples_in_step if self.in_step else self.tally.samples_in_step,
            samples_per_step=self.full.samples_per_step,
            steps_per_epoch=self.full.steps_per_epoch,
            steps_into_run=self.step,
            batches_done_in_epoch=self.tally.steps_in_epoch * accumulation + batches_done_in_step,
        )

    @property
    def held(self) -> Array:
        return self.inner.held

    def rate(self, size: int | None, mean_length: int | Fraction) -> Rate:
        return self.of_size(self.shape, size).rate(None, mean_length)

    def can_draw(self, source: Source, thresholds: Thresholds) -> bool:
        return self.inner.can_draw(source, thresholds)

    def draw(self, source: Source, thresholds: Thresholds) -> tuple["ScheduledBatcher", Source]:
        inner, source = self.inner.draw(source, thresholds)
        return self._replace(inner=inner, step=thresholds.step, source=source), source

    def hand_out(self, batches: int) -> tuple[list[int], "ScheduledBatcher"]:
        ids, inner = self.inner.hand_out(batches)
        if inner.in_step or self.source is None:
            return ids, self._replace(inner=inner)

        counts = inner.counts
        next_step = Reading(self.step + 1, counts.consumed_samples, counts.consumed_tokens)
        size = size_at(self.source.curriculum.plan.size_changes, next_step)
        if size != self.tally.size:
            inner = self.of_size(self.shape, size).decode(inner.encode(), self.source, SILENT, strict=True)
        steps_in_epoch = self.tally.steps_in_epoch + 1 if inner.epoch == self.epoch else 0
        tally = _Tally(size, counts.samples_in_step, steps_in_epoch)
        return ids, self._replace(inner=inner, tally=tally, source=None)

    def skip(self, source: Source, thresholds: Thresholds, steps: int) -> tuple[Batcher, Source]:
        return skip_by_drawing(self, source, thresholds, steps)

    def resized(self, shape: BatchShape) -> "ScheduledBatcher":
        inner = self.inner.resized(self.of_size(shape, self.tally.size).shape)
        return self._replace(shape=shape, full=self.of_size(shape, None).counts, inner=inner)

    def replanned(self) -> "ScheduledBatcher":
        return self._replace(inner=self.inner.replanned())

    def encode(self) -> dict[str, Any]:
        return {**self.inner.encode(), "scheduled": {"step": self.step, **self.tally._asdict()}}

    def settled(self, saved: Mapping[str, Any], source: Source) -> Source:
        return self.inner.settled(saved, source)

    def decode(
        self, saved: Mapping[str, Any], source: Source, messenger: Messenger, strict: bool
    ) -> "ScheduledBatcher":
        """A step that is not done keeps its size."""
        scheduled = saved["scheduled"]
        is_inside_step = saved["step_samples"] > 0
        size = scheduled.get("size") if is_inside_step else _next_size(saved, source)
        inner = self.of_size(self.shape, size).decode(saved, source, messenger, strict)
        if is_inside_step and not inner.in_step:  # its rest was given up
            return self.decode({**inner.encode(), "scheduled": scheduled}, source, SILENT, strict)
        return self._at(saved, inner, size, source)

    def restart(self, saved: Mapping[str, Any], source: Source) -> "ScheduledBatcher":
        size = _next_size(saved, source)
        scheduled = {"step": saved["scheduled"]["step"]}
        return self._at({**saved, "scheduled": scheduled}, self.of_size(self.shape, size).restart(saved, source), size)

    def _at(
        self, saved: Mapping[str, Any], inner: Batcher, size: int | None, source: Source | None = None
    ) -> "ScheduledBatcher":
        """A state from a run without a schedule has only the step. Its other counts are the inner batcher's."""
        scheduled = saved["scheduled"]
        counts = inner.counts
        steps_in_epoch = scheduled.get("steps_in_epoch", counts.batches_done_in_epoch // self.shape.accumulation)
        tally = _Tally(
            size=size,
            samples_in_step=scheduled.get("samples_in_step", counts.samples_in_step),
            steps_in_epoch=steps_in_epoch if inner.epoch == saved["epoch"] else 0,
        )
        return self._replace(inner=inner, step=scheduled["step"], tally=tally, source=source if inner.in_step else None)


def at_step(saved: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Any batcher's state, with what this one needs to go on from it."""
    return {**saved, "scheduled": saved.get("scheduled") or {"step": step}}


def _next_size(saved: Mapping[str, Any], source: Source) -> int | None:
    next_step = Reading(saved["scheduled"]["step"] + 1, saved["consumed_samples"], saved["consumed_tokens"])
    return size_at(source.curriculum.plan.size_changes, next_step)
