"""The batcher of `last_step: "short"`: a fixed size, but the step that ends an epoch or the data is not filled up.

A step's samples are dealt to its micro-batches in turn, as evenly as they go, the larger ones first. So the rest of a
step is dealt like the whole of it, and other ranks can take it over.
"""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import CheckpointError, ConfigError, wording_in_force
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.timetable import Rate
from curriculum_sampler.stream.batchers.batcher import Batcher, Counts, skip_by_drawing
from curriculum_sampler.stream.batchers.fixed_state import (
    check_fixed_size,
    check_rest_has_its_sources,
    fixed_size_state,
    note_skipped_rest,
    saved_step_ids,
    warn_of_another_size,
)
from curriculum_sampler.stream.sources.source import Source, Thresholds, delivered_lengths
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.numbers import divided_up


class _Step(NamedTuple):
    """The last that was begun."""

    size: int = 0
    tokens: int = 0
    # The others are empty once it is done.
    ids: Array = np.zeros(0, np.int64)
    lengths: Array = np.zeros(0, np.int64)
    handed_out: int = 0  # samples, by all ranks
    slots_done: int = 0  # what a full step would have handed out by now

    @property
    def rest(self) -> Array:
        return self.ids[self.handed_out :]


class ShortBatcher(NamedTuple):
    shape: BatchShape
    epoch_size: int
    left: int  # the samples that this epoch has still to draw
    epoch: int = 0
    in_epoch: int = 0
    consumed: int = 0
    consumed_tokens: int = 0
    step: _Step = _Step()

    @classmethod
    def new(cls, curriculum: Curriculum, shape: BatchShape) -> "ShortBatcher":
        if curriculum.settings.whole.dataloader_drop_last:
            raise ConfigError(
                f'{curriculum.settings.origin}: last_step is "short", which keeps the samples of an epoch\'s last '
                "step, and drop_last drops them.",
                "Leave one of the two out.",
            )
        return cls(shape, curriculum.pool.epoch_size, curriculum.pool.epoch_size).resized(shape)

    @property
    def in_step(self) -> int:
        return self.step.slots_done

    @property
    def counts(self) -> Counts:
        shape = self.shape
        steps_per_epoch = divided_up(self.epoch_size, shape.total)
        steps_left = divided_up(self.left, shape.total)
        steps_into_run = (self.epoch + 1) * steps_per_epoch - steps_left
        steps_done_in_epoch = divided_up(self.in_epoch - self.step.handed_out, shape.total)
        steps_done_in_run = steps_into_run - 1 if self.in_step else steps_into_run
        batches_done_in_step = self.in_step // shape.stride
        return Counts(
            consumed_samples=self.consumed,
            consumed_tokens=self.consumed_tokens,
            samples_in_step=self.step.size,
            tokens_in_step=self.step.tokens,
            samples_per_step=shape.total,
            steps_per_epoch=steps_per_epoch,
            steps_left_in_epoch=steps_left,
            steps_into_run=steps_into_run,
            batches_done_in_epoch=steps_done_in_epoch * shape.accumulation + batches_done_in_step,
            batches_left_in_step=shape.accumulation - batches_done_in_step if self.in_step else 0,
            seed_place=steps_done_in_run * shape.total + self.in_step + shape.rank * shape.micro,
        )

    @property
    def held(self) -> Array:
        return self.step.rest

    def rate(self, size: int | None, mean_length: int | Fraction) -> Rate:
        return Rate(self.shape.total, self.shape.total * mean_length)

    def can_draw(self, source: Source, thresholds: Thresholds) -> bool:
        return source.left_in_run(thresholds) >= self.shape.batches_per_step

    def draw(self, source: Source, thresholds: Thresholds) -> tuple["ShortBatcher", Source]:
        source = source if self.in_epoch else source.begin_epoch()
        size = self._next_size(source, thresholds)
        ids, source = source.take(thresholds, size, None)
        lengths = delivered_lengths(source, ids)
        is_last_in_epoch = self.left <= self.shape.total
        step = _Step(size, int(lengths.sum(dtype=np.int64)), ids, lengths)
        return self._replace(left=0 if is_last_in_epoch else self.left - size, step=step), source

    def _next_size(self, source: Source, thresholds: Thresholds) -> int:
        fewest = self.shape.batches_per_step
        size = self._first_of(self.left)
        if size < fewest:
            source.curriculum.messenger.info_once_in_run(
                f"Since the batch size changed, an epoch has {size} samples left for {fewest} micro-batches. So this "
                "once, its last step is filled up."
            )
            size = fewest
        if not source.curriculum.plan.may_run_dry:
            return size
        left_in_run = source.left_in_run(thresholds)
        return size if left_in_run >= size + fewest else self._first_of(left_in_run)

    def _first_of(self, left: int) -> int:
        """The size of the next step, where this many samples are left."""
        total = self.shape.total
        fewest = self.shape.batches_per_step
        must_share = total < left < total + fewest and left >= 2 * fewest
        return divided_up(left, 2) if must_share else min(left, total)

    def hand_out(self, batches: int) -> tuple[list[int], "ShortBatcher"]:
        shape = self.shape
        step = self.step
        smaller, larger_count = divmod(len(step.rest), (shape.total - step.slots_done) // shape.micro)

        def start_of(batch: int) -> int:
            return batch * smaller + min(batch, larger_count)

        own_ids: list[int] = []
        for batch in range(shape.rank, batches * shape.world_size, shape.world_size):
            own_ids += step.rest[start_of(batch) : start_of(batch + 1)].tolist()
        count = start_of(batches * shape.world_size)
        handed_out = step.handed_out + count
        slots_done = step.slots_done + batches * shape.stride
        tokens = int(step.lengths[step.handed_out : handed_out].sum(dtype=np.int64))
        step = step._replace(handed_out=handed_out, slots_done=slots_done)
        after = self._replace(
            in_epoch=self.in_epoch + count,
            consumed=self.consumed + count,
            consumed_tokens=self.consumed_tokens + tokens,
            step=step if slots_done < shape.total else _Step(step.size, step.tokens),
        )
        return own_ids, after._in_next_epoch_if_done()

    def _in_next_epoch_if_done(self) -> "ShortBatcher":
        if self.left or self.in_step:
            return self
        return self._replace(epoch=self.epoch + 1, in_epoch=0, left=self.epoch_size)

    def skip(self, source: Source, thresholds: Thresholds, steps: int) -> tuple[Batcher, Source]:
        if source.curriculum.data.lengths is not None:
            return skip_by_drawing(self, source, thresholds, steps)
        total = self.shape.total
        batcher = self
        while steps:
            passed = min(steps, batcher.left // total - 2)  # those are full for sure
            if passed > 0:
                source = source if batcher.in_epoch else source.begin_epoch()
                source = source.skip(thresholds, total, passed)
                batcher = batcher._after_full_steps(passed)
            else:
                passed = 1
                batcher, source = batcher.draw(source, thresholds)
                _, batcher = batcher.hand_out(self.shape.accumulation)
            thresholds = thresholds._replace(step=thresholds.step + passed)
            steps -= passed
        return batcher, source

    def _after_full_steps(self, steps: int) -> "ShortBatcher":
        samples = steps * self.shape.total
        return self._replace(
            left=self.left - samples,
            in_epoch=self.in_epoch + samples,
            consumed=self.consumed + samples,
            step=_Step(self.shape.total),
        )

    def resized(self, shape: BatchShape) -> "ShortBatcher":
        fewest = shape.batches_per_step
        rest = self.epoch_size % shape.total
        can_share = self.epoch_size > shape.total and shape.total + rest >= 2 * fewest
        if 0 < rest < fewest and not can_share:
            raise ConfigError(
                f'last_step is "short", but an epoch of {self.epoch_size:,} samples leaves {rest} for a last step of '
                f"{fewest} micro-batches (accumulation x ranks), and the step before has none to spare.",
                'Use a larger micro-batch or fewer of them, or set last_step to "fill".',
            )
        return self._replace(shape=shape)

    def replanned(self) -> "ShortBatcher":
        return self

    def encode(self) -> dict[str, Any]:
        """A fixed batcher's keys, so that either can go on from the other, and three of its own."""
        state = fixed_size_state(
            consumed_samples=self.consumed,
            consumed_tokens=self.consumed_tokens,
            tokens_in_step=self.step.tokens,
            epoch=self.epoch,
            epoch_samples=self.in_epoch,
            step_samples=self.step.handed_out,
            global_batch_size=self.shape.total,
            drop_last=False,
            step_ids=self.step.ids,
        )
        return state | {
            "step_size": self.step.size,
            "step_slots": self.in_step,
            "step_ends_epoch": bool(self.in_step) and not self.left,
        }

    def settled(self, saved: Mapping[str, Any], source: Source) -> Source:
        return source if saved["epoch_samples"] else source.begin_epoch()

    def decode(self, saved: Mapping[str, Any], source: Source, messenger: Messenger, strict: bool) -> "ShortBatcher":
        check_fixed_size(saved)
        after = self._after_step(saved, source)
        try:
            batcher = after._back_inside_step(saved, source) if saved["step_samples"] else after
        except CheckpointError:
            if strict:
                raise
            batcher = after
            note_skipped_rest(after.consumed - saved["consumed_samples"], messenger)
        warn_of_another_size(saved, self.shape.total, messenger)
        return batcher._in_next_epoch_if_done()

    def _after_step(self, saved: Mapping[str, Any], source: Source) -> "ShortBatcher":
        size = saved.get("step_size", saved["global_batch_size"] if saved["consumed_samples"] else 0)
        rest = size - saved["step_samples"] if saved["step_samples"] else 0
        in_epoch = saved["epoch_samples"] + rest
        left = 0 if saved.get("step_ends_epoch") else max(0, self.epoch_size - in_epoch)
        if source.epoch_is_a_pass and in_epoch:
            left = source.left_in_pass
        return self._replace(
            left=left,
            epoch=saved["epoch"],
            in_epoch=in_epoch,
            consumed=saved["consumed_samples"] + rest,
            consumed_tokens=saved["consumed_tokens"],
            step=_Step(size, saved.get("tokens_in_step", 0)),
        )

    def _back_inside_step(self, saved: Mapping[str, Any], source: Source) -> "ShortBatcher":
        shape = self.shape
        total = saved["global_batch_size"]
        slots_done = saved.get("step_slots", saved["step_samples"])
        count = self.step.size - saved["step_samples"]
        if total != shape.total or slots_done % shape.stride or count < (total - slots_done) // shape.micro:
            raise CheckpointError(
                f"The sampler state was saved in the middle of a step, with {count} samples left of a global batch of "
                f"{total}. This run has a global batch of {shape.total}, in micro-batches of {shape.micro} on "
                f"{shape.world_size} ranks, which cannot share those.",
                "Use the earlier sizes or a checkpoint from the end of a step, or "
                f"{wording_in_force().load_not_strictly} to skip those samples.",
            )
        check_rest_has_its_sources(saved)
        ids = saved_step_ids(saved, source)
        step = _Step(len(ids), self.step.tokens, ids, delivered_lengths(source, ids), saved["step_samples"], slots_done)
        return self._replace(in_epoch=saved["epoch_samples"], consumed=saved["consumed_samples"], step=step)

    def restart(self, saved: Mapping[str, Any], source: Source) -> "ShortBatcher":
        after = self._after_step(saved, source)
        if source.epoch_is_a_pass and after.in_epoch < self.epoch_size:
            return after._replace(in_epoch=0, left=self.epoch_size)
        return after._replace(left=max(0, self.epoch_size - after.in_epoch))._in_next_epoch_if_done()
