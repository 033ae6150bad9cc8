"""The batcher of `last_step: "short"`: a fixed size, but the step that ends an epoch or the data is not filled up.

A step's samples are dealt to its micro-batches in turn, as evenly as they go, the larger ones first. So the rest of a
step is dealt like the whole of it, and other ranks can take it over.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import CheckpointError, ConfigError, wording_in_force
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.batchers.batcher import Batcher, skip_by_drawing
from curriculum_sampler.stream.batchers.fixed import (
    check_fixed_size,
    check_rest_has_its_sources,
    delivered_lengths,
    fixed_size_state,
    saved_step_ids,
    warn_of_another_size,
)
from curriculum_sampler.stream.sources.source import Blended, Source, Thresholds, as_blended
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
        return cls(shape, curriculum.epoch_size, curriculum.epoch_size).resized(shape)

    def at_start(self) -> "ShortBatcher":
        return ShortBatcher(self.shape, self.epoch_size, self.epoch_size)

    @property
    def in_step(self) -> int:
        return self.step.slots_done

    @property
    def samples_in_step(self) -> int:
        return self.step.size

    @property
    def tokens_in_step(self) -> int:
        return self.step.tokens

    @property
    def samples_per_step(self) -> int:
        return self.shape.total

    @property
    def steps_per_epoch(self) -> int:
        return divided_up(self.epoch_size, self.shape.total)

    @property
    def steps_left_in_epoch(self) -> int:
        return divided_up(self.left, self.shape.total)

    @property
    def steps_into_run(self) -> int:
        return (self.epoch + 1) * self.steps_per_epoch - self.steps_left_in_epoch

    @property
    def batches_done_in_epoch(self) -> int:
        steps_done = divided_up(self.in_epoch - self.step.handed_out, self.shape.total)
        return steps_done * self.shape.accumulation + self.in_step // self.shape.stride

    @property
    def batches_left_in_step(self) -> int:
        return -self.in_step % self.shape.total // self.shape.stride

    @property
    def seed_place(self) -> int:
        steps_done = self.steps_into_run - bool(self.in_step)
        return steps_done * self.shape.total + self.in_step + self.shape.rank * self.shape.micro

    @property
    def most_skipped_samples(self) -> int:
        return 10**9

    @property
    def held(self) -> Array:
        return self.step.rest

    @property
    def _batches_per_step(self) -> int:
        return self.shape.accumulation * self.shape.world_size

    def can_draw(self, source: Blended, thresholds: Thresholds) -> bool:
        return source.left_in_run(thresholds) >= self._batches_per_step

    def draw(self, source: Source, thresholds: Thresholds) -> tuple["ShortBatcher", Source]:
        source = source if self.in_epoch else source.begin_epoch()
        size = self._next_size(source, thresholds)
        ids, source = source.take(thresholds, size, None)
        lengths = delivered_lengths(source, ids)
        is_last_in_epoch = self.left <= self.shape.total
        step = _Step(size, int(lengths.sum(dtype=np.int64)), ids, lengths)
        return self._replace(left=0 if is_last_in_epoch else self.left - size, step=step), source

    def _next_size(self, source: Source, thresholds: Thresholds) -> int:
        blended, fewest = as_blended(source), self._batches_per_step
        size = self._first_of(self.left)
        if size < fewest:
            source.curriculum.warn_once(
                f"Since the batch size changed, an epoch has {size} samples left for {fewest} micro-batches. So this "
                "once, its last step is filled up."
            )
            size = fewest
        if blended is None or not source.curriculum.may_run_dry:
            return size
        left_in_run = blended.left_in_run(thresholds)
        return size if left_in_run >= size + fewest else self._first_of(left_in_run)

    def _first_of(self, left: int) -> int:
        """The size of the next step, where this many samples are left."""
        total, fewest = self.shape.total, self._batches_per_step
        must_share = total < left < total + fewest and left >= 2 * fewest
        return divided_up(left, 2) if must_share else min(left, total)

    def hand_out(self, batches: int) -> tuple[list[int], "ShortBatcher"]:
        shape, step = self.shape, self.step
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
        if source.curriculum.lengths is not None:
            return skip_by_drawing(self, source, thresholds, steps)
        total, end = self.shape.total, thresholds.step + steps
        while thresholds.step < end:
            passed = min(end - thresholds.step, self.left // total - 2)  # those are full for sure
            if passed > 0:
                source = (source if self.in_epoch else source.begin_epoch()).skip(thresholds, total, passed)
                count = passed * total
                self = self._replace(
                    left=self.left - count,
                    in_epoch=self.in_epoch + count,
                    consumed=self.consumed + count,
                    step=_Step(total),
                )
            else:
                self, source = self.draw(source, thresholds)
                self = self.hand_out(self.shape.accumulation)[1]
            thresholds = thresholds._replace(step=thresholds.step + max(1, passed))
        return self, source

    def resized(self, shape: BatchShape) -> "ShortBatcher":
        resized = self._replace(shape=shape)
        fewest, rest = resized._batches_per_step, self.epoch_size % shape.total
        can_share = self.epoch_size > shape.total and shape.total + rest >= 2 * fewest
        if 0 < rest < fewest and not can_share:
            raise ConfigError(
                f'last_step is "short", but an epoch of {self.epoch_size:,} samples leaves {rest} for a last step of '
                f"{fewest} micro-batches (accumulation x ranks), and the step before has none to spare.",
                'Use a larger micro-batch or fewer of them, or set last_step to "fill".',
            )
        return resized

    def replanned(self) -> "ShortBatcher":
        return self

    def encode(self) -> dict[str, Any]:
        """A fixed batcher's keys, so that either can go on from the other, and three of its own."""
        return fixed_size_state(self, self.in_epoch, self.step.handed_out, False, self.step.ids) | {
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
            skipped = after.consumed - saved["consumed_samples"]
            keyword = messenger.wording.strict_keyword
            messenger.warn(f"{keyword}=False: the last {skipped} samples of the saved step are skipped.")
        warn_of_another_size(saved, self.shape.total, messenger)
        return batcher._in_next_epoch_if_done()

    def _after_step(self, saved: Mapping[str, Any], source: Source) -> "ShortBatcher":
        size = saved.get("step_size", saved["global_batch_size"] if saved["consumed_samples"] else 0)
        rest = size - saved["step_samples"] if saved["step_samples"] else 0
        in_epoch = saved["epoch_samples"] + rest
        left = 0 if saved.get("step_ends_epoch") else max(0, self.epoch_size - in_epoch)
        if source.epoch_is_a_pass and in_epoch:
            left = source.left_in_pass
        step = _Step(size, saved.get("tokens_in_step", 0))
        consumed = saved["consumed_samples"] + rest
        return ShortBatcher(
            self.shape, self.epoch_size, left, saved["epoch"], in_epoch, consumed, saved["consumed_tokens"], step
        )

    def _back_inside_step(self, saved: Mapping[str, Any], source: Source) -> "ShortBatcher":
        shape, total = self.shape, saved["global_batch_size"]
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
