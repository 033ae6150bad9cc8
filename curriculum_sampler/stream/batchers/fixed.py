"""The batcher of a fixed size: a step takes one global batch from its source, and each rank hands out its slice."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import CheckpointError, wording_in_force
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

_NOTHING = np.zeros(0, np.int64)


class Sizes:
    """What stays the same from step to step. An epoch is measured by `num_samples`."""

    def __init__(self, shape: BatchShape, num_samples: int, drop_last: bool, counts_tokens: bool = False) -> None:
        self.shape = shape
        self.num_samples = num_samples
        self.drop_last = drop_last
        self.counts_tokens = counts_tokens
        self.total = shape.total
        self.stride = shape.stride
        self.own_slots = None if shape.world_size == 1 else shape.own_slots()
        self.most_dropped = shape.total - 1 if drop_last else 0
        # An epoch ends with the step that brings it to this many samples.
        self.epoch_goal = max(1, num_samples - self.most_dropped)
        self.steps_per_epoch = divided_up(self.epoch_goal, shape.total)


class Place(NamedTuple):
    """In samples that all ranks have handed out."""

    consumed: int = 0
    epoch: int = 0
    in_epoch: int = 0
    in_step: int = 0
    surplus: int = 0  # what this epoch's pass has more than others, since a change of schedule

    def after(self, samples: int, sizes: Sizes) -> "Place":
        consumed = self.consumed + samples
        in_epoch = self.in_epoch + samples
        in_step = (self.in_step + samples) % sizes.total
        if in_step == 0 and in_epoch >= sizes.epoch_goal + self.surplus:
            return Place(consumed, self.epoch + 1)
        return Place(consumed, self.epoch, in_epoch, in_step, self.surplus)

    def left_in_step(self, sizes: Sizes) -> int:
        return sizes.total - self.in_step if self.in_step else 0

    def steps_left_in_epoch(self, sizes: Sizes) -> int:
        begun = self.in_epoch + self.left_in_step(sizes)
        return max(0, divided_up(sizes.epoch_goal + self.surplus - begun, sizes.total))

    def after_steps(self, steps: int, sizes: Sizes) -> "Place":
        """From the end of a step."""
        samples = steps * sizes.total
        steps_beyond_epoch = steps - self.steps_left_in_epoch(sizes)
        if steps_beyond_epoch < 0:
            return self._replace(consumed=self.consumed + samples, in_epoch=self.in_epoch + samples)
        whole_epochs, steps_in_last = divmod(steps_beyond_epoch, sizes.steps_per_epoch)
        return Place(self.consumed + samples, self.epoch + 1 + whole_epochs, steps_in_last * sizes.total)


class _Step(NamedTuple):
    """The last that was begun."""

    own_ids: Array = _NOTHING
    all_ids: Array = _NOTHING  # kept only for a source that cannot recall its last take
    tokens_before: int = 0
    tokens: int = 0
    tokens_by_slot: Array = _NOTHING  # up to and including each


class FixedBatcher(NamedTuple):
    sizes: Sizes
    place: Place = Place()
    step: _Step = _Step()

    @classmethod
    def new(cls, curriculum: Curriculum, shape: BatchShape) -> "FixedBatcher":
        drop_last = curriculum.settings.whole.dataloader_drop_last
        return cls(Sizes(shape, curriculum.pool.epoch_size, drop_last, curriculum.data.lengths is not None))

    @property
    def shape(self) -> BatchShape:
        return self.sizes.shape

    @property
    def epoch(self) -> int:
        return self.place.epoch

    @property
    def in_step(self) -> int:
        return self.place.in_step

    @property
    def counts(self) -> Counts:
        sizes, place, step = self
        steps_left = place.steps_left_in_epoch(sizes)
        return Counts(
            consumed_samples=place.consumed,
            consumed_tokens=self._consumed_tokens(),
            samples_in_step=sizes.total if place.consumed else 0,
            tokens_in_step=step.tokens,
            samples_per_step=sizes.total,
            steps_per_epoch=sizes.steps_per_epoch,
            steps_left_in_epoch=steps_left,
            steps_into_run=(place.epoch + 1) * sizes.steps_per_epoch - steps_left,
            batches_done_in_epoch=place.in_epoch // sizes.stride,
            batches_left_in_step=place.left_in_step(sizes) // sizes.stride,
            seed_place=place.consumed + sizes.shape.rank * sizes.shape.micro,
        )

    def _consumed_tokens(self) -> int:
        step = self.step
        if self.place.in_step and len(step.tokens_by_slot):
            return step.tokens_before + int(step.tokens_by_slot[self.place.in_step - 1])
        return step.tokens_before + step.tokens

    @property
    def held(self) -> Array:
        return self.step.all_ids[self.in_step :] if self.in_step else _NOTHING

    def rate(self, size: int | None, mean_length: int | Fraction) -> Rate:
        return Rate(self.sizes.total, self.sizes.total * mean_length)

    def can_draw(self, source: Source, thresholds: Thresholds) -> bool:
        return source.left_in_run(thresholds) >= self.sizes.total

    def draw(self, source: Source, thresholds: Thresholds) -> tuple["FixedBatcher", Source]:
        sizes = self.sizes
        if not self.place.in_epoch:
            source = source.begin_epoch()
        if not sizes.counts_tokens and source.recalls_last_take:
            own_ids, source = source.take(thresholds, sizes.total, sizes.own_slots)
            return FixedBatcher(sizes, self.place, _Step(own_ids)), source
        all_ids, source = source.take(thresholds, sizes.total, None)
        return FixedBatcher(sizes, self.place, self._step_of(all_ids, source, self._consumed_tokens())), source

    def _step_of(self, all_ids: Array, source: Source, tokens_before: int) -> _Step:
        slots = self.sizes.own_slots
        own_ids = all_ids if slots is None else all_ids[slots]
        kept_ids = _NOTHING if source.recalls_last_take else all_ids
        if not self.sizes.counts_tokens:
            return _Step(own_ids, kept_ids)
        by_slot = delivered_lengths(source, all_ids).cumsum(dtype=np.int64)
        return _Step(own_ids, kept_ids, tokens_before, int(by_slot[-1]), by_slot)

    def hand_out(self, batches: int) -> tuple[list[int], "FixedBatcher"]:
        sizes, place, step = self
        first = place.in_step // sizes.shape.world_size
        ids = step.own_ids[first : first + batches * sizes.shape.micro].tolist()
        return ids, FixedBatcher(sizes, place.after(batches * sizes.stride, sizes), step)

    def skip(self, source: Source, thresholds: Thresholds, steps: int) -> tuple[Batcher, Source]:
        sizes = self.sizes
        if sizes.counts_tokens:
            return skip_by_drawing(self, source, thresholds, steps)
        place = self.place
        while steps:
            passed = min(steps, place.steps_left_in_epoch(sizes)) if source.epoch_is_a_pass else steps
            if not place.in_epoch:
                source = source.begin_epoch()
            source = source.skip(thresholds, sizes.total, passed)
            place = place.after_steps(passed, sizes)
            thresholds = thresholds._replace(step=thresholds.step + passed)
            steps -= passed
        return FixedBatcher(sizes, place), source

    def resized(self, shape: BatchShape) -> "FixedBatcher":
        old = self.sizes
        return self._replace(sizes=Sizes(shape, old.num_samples, old.drop_last, old.counts_tokens))

    def replanned(self) -> "FixedBatcher":
        return self

    def encode(self) -> dict[str, Any]:
        sizes, place, step = self
        return fixed_size_state(
            consumed_samples=place.consumed,
            consumed_tokens=self._consumed_tokens(),
            tokens_in_step=step.tokens,
            epoch=place.epoch,
            epoch_samples=place.in_epoch,
            step_samples=place.in_step,
            global_batch_size=sizes.total,
            drop_last=sizes.drop_last,
            step_ids=step.all_ids if place.in_step else _NOTHING,
        )

    def settled(self, saved: Mapping[str, Any], source: Source) -> Source:
        return source if saved["epoch_samples"] else source.begin_epoch()

    def decode(self, saved: Mapping[str, Any], source: Source, messenger: Messenger, strict: bool) -> "FixedBatcher":
        check_fixed_size(saved)
        sizes = self.sizes
        is_inside_step = saved["step_samples"] > 0
        try:
            self.check_remainder(saved)
        except CheckpointError:
            if strict:
                raise
            is_inside_step = False
            note_skipped_rest(saved["global_batch_size"] - saved["step_samples"], messenger)
        warn_of_another_size(saved, sizes.total, messenger)
        if self._had_other_epochs(saved):
            messenger.warn(
                f"drop_last is {sizes.drop_last} here, and was {not sizes.drop_last} in the checkpoint's run. Epochs "
                "now end at other steps, and a plain shuffle's later batches differ."
            )

        end = _end_of_step(saved)
        if source.epoch_is_a_pass and end.in_epoch:
            goal = end.in_epoch + source.left_in_pass - sizes.most_dropped
            end = end._replace(surplus=goal - sizes.epoch_goal)
        if not is_inside_step:
            return FixedBatcher(sizes, end.after(0, sizes), self._finished_step(saved))
        place = end._replace(
            consumed=saved["consumed_samples"], in_epoch=saved["epoch_samples"], in_step=saved["step_samples"]
        )
        return FixedBatcher(sizes, place, self._unfinished_step(saved, source))

    def _finished_step(self, saved: Mapping[str, Any]) -> _Step:
        if not self.sizes.counts_tokens:
            return _Step()
        tokens = saved.get("tokens_in_step", 0)
        return _Step(tokens_before=saved["consumed_tokens"] - tokens, tokens=tokens)

    def _unfinished_step(self, saved: Mapping[str, Any], source: Source) -> _Step:
        sizes = self.sizes
        if not sizes.counts_tokens and source.recalls_last_take:
            return _Step(source.last_taken(sizes.total, sizes.own_slots))
        step = self._step_of(saved_step_ids(saved, source), source, tokens_before=0)
        if not sizes.counts_tokens:
            return step
        handed_out = int(step.tokens_by_slot[saved["step_samples"] - 1])
        return step._replace(tokens_before=saved["consumed_tokens"] - handed_out)

    def restart(self, saved: Mapping[str, Any], source: Source) -> "FixedBatcher":
        sizes = self.sizes
        place = _end_of_step(saved)
        if saved["step_samples"]:
            place = place.after(0, sizes)
        if source.epoch_is_a_pass:
            place = place._replace(in_epoch=0)
        return FixedBatcher(sizes, place.after(0, sizes), self._finished_step(saved))

    def _had_other_epochs(self, saved: Mapping[str, Any]) -> bool:
        """Whether `drop_last` was the other way. Where it is not saved, it shows once the run is at an epoch's end."""
        shape = BatchShape(saved["global_batch_size"])
        ours = Sizes(shape, self.sizes.num_samples, self.sizes.drop_last)
        other = Sizes(shape, self.sizes.num_samples, not self.sizes.drop_last)
        if ours.steps_per_epoch == other.steps_per_epoch:
            return False
        if saved["drop_last"] is not None:
            return bool(saved["drop_last"] != ours.drop_last)
        is_past_our_end = saved["epoch_samples"] - saved["step_samples"] >= ours.epoch_goal
        in_finished_epochs = saved["consumed_samples"] - saved["epoch_samples"]
        has_their_epochs = 0 < in_finished_epochs == saved["epoch"] * other.steps_per_epoch * shape.total
        return bool(is_past_our_end or has_their_epochs)

    def check_remainder(self, saved: Mapping[str, Any]) -> None:
        """A state from the middle of a step needs the same global batch, and a rest that the ranks can split."""
        shape = self.sizes.shape
        total = saved["global_batch_size"]
        left = total - saved["step_samples"]
        if saved["step_samples"] and saved.get("step_size", total) != total:
            raise CheckpointError(
                'The sampler state was saved in the middle of a short step, and last_step is "fill" here.',
                'Use "short" or a checkpoint from the end of a step, or '
                f"{wording_in_force().load_not_strictly} to skip its rest.",
            )
        if saved["step_samples"] and (total != shape.total or left % shape.stride):
            raise CheckpointError(
                f"The sampler state was saved in the middle of a step, with {left} samples left of a global batch of "
                f"{total}. This run has a global batch of {shape.total} and takes {shape.stride} at a time "
                f"(micro-batch {shape.micro} x {shape.world_size} ranks).",
                "Use the earlier sizes or a checkpoint from the end of a step, or "
                f"{wording_in_force().load_not_strictly} to skip those samples.",
            )
        check_rest_has_its_sources(saved)


def _end_of_step(saved: Mapping[str, Any]) -> Place:
    """Where the saved step ends. It is still in that step's epoch."""
    step_size = saved.get("step_size") or saved["global_batch_size"]
    left = -saved["step_samples"] % step_size
    return Place(saved["consumed_samples"] + left, saved["epoch"], saved["epoch_samples"] + left)
