"""The batcher of a fixed size: a step takes one global batch from its source, and each rank hands out its share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import CheckpointError, mismatch_error, wording_in_force
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.truncation import limited
from curriculum_sampler.stream.batchers.batcher import Batcher, skip_by_drawing
from curriculum_sampler.stream.sources.source import Blended, Source, Thresholds
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger

_COUNTS = ("consumed_samples", "epoch", "epoch_samples", "step_samples")
_NO_IDS = np.zeros(0, np.int64)


class Sizes:
    """What stays the same from step to step. An epoch is measured by `num_samples`."""

    def __init__(self, shape: BatchShape, num_samples: int, drop_last: bool, lengths: Array | None = None) -> None:
        self.shape, self.num_samples, self.drop_last, self.lengths = shape, num_samples, drop_last, lengths
        self.total, self.stride = shape.total, shape.stride
        self.own_slots = None if shape.world_size == 1 else shape.own_slots()
        # An epoch ends with the step that brings it to this many samples.
        self.epoch_goal = max(1, num_samples - shape.total + 1) if drop_last else num_samples
        self.steps_per_epoch = -(-self.epoch_goal // shape.total)


class _Tokens(NamedTuple):
    before_step: int = 0
    in_step: int = 0
    by_slot: Array = np.zeros(0, np.int64)  # up to and including each, while the step is not done


class FixedBatcher(NamedTuple):
    sizes: Sizes
    consumed: int = 0
    epoch: int = 0
    in_epoch: int = 0
    in_step: int = 0  # samples
    own_ids: Array = np.zeros(0, np.int64)  # of the last step
    surplus: int = 0  # what this epoch's pass has more than others, since a change of schedule
    tokens: _Tokens = _Tokens()
    step_ids: Array = _NO_IDS  # of all ranks, for a source that cannot recall its last take

    @classmethod
    def new(cls, curriculum: Curriculum, shape: BatchShape) -> "FixedBatcher":
        lengths = None if curriculum.lengths is None else curriculum.lengths.values
        drop_last = curriculum.settings.whole.dataloader_drop_last
        return cls(Sizes(shape, curriculum.epoch_size, drop_last, lengths))

    def at_start(self) -> "FixedBatcher":
        return FixedBatcher(self.sizes)

    @property
    def shape(self) -> BatchShape:
        return self.sizes.shape

    @property
    def consumed_tokens(self) -> int:
        before, whole, by_slot = self.tokens
        return before + (int(by_slot[self.in_step - 1]) if self.in_step and len(by_slot) else whole)

    @property
    def samples_in_step(self) -> int:
        return self.sizes.total if self.consumed else 0

    @property
    def tokens_in_step(self) -> int:
        return self.tokens.in_step

    @property
    def samples_per_step(self) -> int:
        return self.sizes.total

    @property
    def steps_per_epoch(self) -> int:
        return self.sizes.steps_per_epoch

    @property
    def steps_left_in_epoch(self) -> int:
        begun = self.in_epoch + -self.in_step % self.sizes.total
        return max(0, -((begun - self.surplus - self.sizes.epoch_goal) // self.sizes.total))

    @property
    def steps_into_run(self) -> int:
        return (self.epoch + 1) * self.steps_per_epoch - self.steps_left_in_epoch

    @property
    def batches_done_in_epoch(self) -> int:
        return self.in_epoch // self.sizes.stride

    @property
    def batches_left_in_step(self) -> int:
        return -self.in_step % self.sizes.total // self.sizes.stride

    @property
    def seed_place(self) -> int:
        return self.consumed + self.shape.rank * self.shape.micro

    @property
    def most_skipped_samples(self) -> int:
        return 10**10 if self.sizes.lengths is None else 10**9

    @property
    def held(self) -> Array:
        return self.step_ids[self.in_step :] if self.in_step else self.step_ids[:0]

    def can_draw(self, source: Blended, thresholds: Thresholds) -> bool:
        return source.left_in_run(thresholds) >= self.sizes.total

    def draw(self, source: Source, thresholds: Thresholds) -> tuple["FixedBatcher", Source]:
        sizes, consumed, epoch, in_epoch, _, _, surplus, tokens, _ = self
        source = source if in_epoch else source.begin_epoch()
        if sizes.lengths is None and source.recalls_last_take:
            ids, source = source.take(thresholds, sizes.total, sizes.own_slots)
            return FixedBatcher(sizes, consumed, epoch, in_epoch, 0, ids, surplus, tokens), source
        step_ids, source = source.take(thresholds, sizes.total, None)
        ids, tokens = self._counted(step_ids, source, self.consumed_tokens)
        kept_ids = _NO_IDS if source.recalls_last_take else step_ids
        return FixedBatcher(sizes, consumed, epoch, in_epoch, 0, ids, surplus, tokens, kept_ids), source

    def _counted(self, ids: Array, source: Source, tokens_before: int) -> tuple[Array, _Tokens]:
        """This rank's share of a whole step, and that step's tokens."""
        slots = self.sizes.own_slots
        own_ids = ids if slots is None else ids[slots]
        if self.sizes.lengths is None:
            return own_ids, _Tokens()
        by_slot = delivered_lengths(source, ids).cumsum(dtype=np.int64)
        return own_ids, _Tokens(tokens_before, int(by_slot[-1]), by_slot)

    def hand_out(self, batches: int) -> tuple[list[int], "FixedBatcher"]:
        shape = self.sizes.shape
        first = self.in_step // shape.world_size
        return self.own_ids[first : first + batches * shape.micro].tolist(), self._consume(batches * self.sizes.stride)

    def skip(self, source: Source, thresholds: Thresholds, steps: int) -> tuple[Batcher, Source]:
        if self.sizes.lengths is not None:
            return skip_by_drawing(self, source, thresholds, steps)
        total, per_epoch = self.sizes.total, self.sizes.steps_per_epoch
        while steps:
            left = self.steps_left_in_epoch
            passed = min(steps, left) if source.epoch_is_a_pass else steps
            source = (source if self.in_epoch else source.begin_epoch()).skip(thresholds, total, passed)
            epoch, in_epoch = self.epoch, self.in_epoch + passed * total
            if passed >= left:
                epoch, in_epoch = epoch + 1 + (passed - left) // per_epoch, (passed - left) % per_epoch * total
            surplus = self.surplus if passed < left else 0
            self = FixedBatcher(self.sizes, self.consumed + passed * total, epoch, in_epoch, surplus=surplus)
            thresholds, steps = thresholds._replace(step=thresholds.step + passed), steps - passed
        return self, source

    def _consume(self, samples: int) -> "FixedBatcher":
        sizes, consumed, epoch, in_epoch, in_step, own_ids, surplus, tokens, step_ids = self
        in_epoch, in_step = in_epoch + samples, (in_step + samples) % sizes.total
        if in_step == 0 and in_epoch >= sizes.epoch_goal + surplus:
            epoch, in_epoch, surplus = epoch + 1, 0, 0
        return FixedBatcher(sizes, consumed + samples, epoch, in_epoch, in_step, own_ids, surplus, tokens, step_ids)

    def resized(self, shape: BatchShape) -> "FixedBatcher":
        old = self.sizes
        return self._replace(sizes=Sizes(shape, old.num_samples, old.drop_last, old.lengths))

    def replanned(self) -> "FixedBatcher":
        return self

    def encode(self) -> dict[str, Any]:
        step_ids = self.step_ids if self.in_step else _NO_IDS
        return fixed_size_state(self, self.in_epoch, self.in_step, self.sizes.drop_last, step_ids)

    def settled(self, saved: Mapping[str, Any], source: Source) -> Source:
        return source if saved["epoch_samples"] else source.begin_epoch()

    def decode(self, saved: Mapping[str, Any], source: Source, messenger: Messenger, strict: bool) -> "FixedBatcher":
        check_fixed_size(saved)
        sizes, total = self.sizes, saved["global_batch_size"]
        try:
            self.check_remainder(saved)
            is_inside_step = saved["step_samples"] > 0
        except CheckpointError:
            if strict:
                raise
            is_inside_step = False
            messenger.warn(
                f"{messenger.wording.strict_keyword}=False: the last {total - saved['step_samples']} samples of the "
                "saved step are skipped."
            )
        warn_of_another_size(saved, sizes.total, messenger)
        if self._had_other_epochs(saved):
            messenger.warn(
                f"drop_last is {sizes.drop_last} here, and was {not sizes.drop_last} in the checkpoint's run. Epochs "
                "now end at other steps, and a plain shuffle's later batches differ."
            )
        after = self._after_step(saved)
        if source.epoch_is_a_pass and after.in_epoch:
            goal = after.in_epoch + source.left_in_pass - (sizes.total - 1) * sizes.drop_last
            after = after._replace(surplus=goal - sizes.epoch_goal)
        if not is_inside_step:
            return after._consume(0)
        consumed, epoch, in_epoch, in_step = (saved[key] for key in _COUNTS)
        if sizes.lengths is None and source.recalls_last_take:
            own_ids = source.last_taken(sizes.total, sizes.own_slots)
            return FixedBatcher(sizes, consumed, epoch, in_epoch, in_step, own_ids, after.surplus)
        step_ids = saved_step_ids(saved, source)
        own_ids, tokens = self._counted(step_ids, source, 0)
        step_ids = _NO_IDS if source.recalls_last_take else step_ids
        if sizes.lengths is not None:
            tokens = tokens._replace(before_step=saved["consumed_tokens"] - int(tokens.by_slot[in_step - 1]))
        return FixedBatcher(sizes, consumed, epoch, in_epoch, in_step, own_ids, after.surplus, tokens, step_ids)

    def restart(self, saved: Mapping[str, Any], source: Source) -> "FixedBatcher":
        after = self._after_step(saved)._consume(0) if saved["step_samples"] else self._after_step(saved)
        return (after._replace(in_epoch=0) if source.epoch_is_a_pass else after)._consume(0)

    def _after_step(self, saved: Mapping[str, Any]) -> "FixedBatcher":
        left = -saved["step_samples"] % (saved.get("step_size") or saved["global_batch_size"])
        counts = saved["consumed_samples"] + left, saved["epoch"], saved["epoch_samples"] + left
        if self.sizes.lengths is None:
            return FixedBatcher(self.sizes, *counts)
        last = saved.get("tokens_in_step", 0)
        return FixedBatcher(self.sizes, *counts, tokens=_Tokens(saved["consumed_tokens"] - last, last))

    def _had_other_epochs(self, saved: Mapping[str, Any]) -> bool:
        """Whether `drop_last` was the other way. Where it is not saved, it shows once the run is at an epoch's end."""
        total, size, drop_last = saved["global_batch_size"], self.sizes.num_samples, self.sizes.drop_last
        ours, other = (Sizes(BatchShape(total), size, flag) for flag in (drop_last, not drop_last))
        if ours.steps_per_epoch == other.steps_per_epoch or saved["drop_last"] is not None:
            return ours.steps_per_epoch != other.steps_per_epoch and saved["drop_last"] != drop_last
        in_finished_epochs = saved["consumed_samples"] - saved["epoch_samples"]
        is_past_our_end = saved["epoch_samples"] - saved["step_samples"] >= ours.epoch_goal
        return bool(is_past_our_end or 0 < in_finished_epochs == saved["epoch"] * other.steps_per_epoch * total)

    def check_remainder(self, saved: Mapping[str, Any]) -> None:
        """A state from the middle of a step needs the same global batch, and a rest that the ranks can share."""
        shape, total = self.sizes.shape, saved["global_batch_size"]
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


def fixed_size_state(
    batcher: Batcher, epoch_samples: int, step_samples: int, drop_last: bool, step_ids: Array
) -> dict[str, Any]:
    return {
        "kind": "fixed",
        "consumed_samples": batcher.consumed,
        "consumed_tokens": batcher.consumed_tokens,
        "tokens_in_step": batcher.tokens_in_step,
        "epoch": batcher.epoch,
        "epoch_samples": epoch_samples,
        "step_samples": step_samples,
        "global_batch_size": batcher.shape.total,
        "drop_last": drop_last,
        "samples": step_ids.tolist(),
    }


def check_fixed_size(saved: Mapping[str, Any]) -> None:
    if saved["kind"] != "fixed":
        raise mismatch_error(["its batches have a budget of tokens, and here dynamic_batching is not enabled"])
    if "repeats" in saved:
        raise mismatch_error(["it was saved with num_generations, which repeats each prompt, and here there is none"])


def warn_of_another_size(saved: Mapping[str, Any], total: int, messenger: Messenger) -> None:
    if saved["global_batch_size"] != total and saved["consumed_samples"]:
        messenger.warn(
            f"The global batch size changed from {saved['global_batch_size']} to {total}. The run goes on from the "
            "same step and the same place in every cluster, but its batches now differ."
        )


def check_rest_has_its_sources(saved: Mapping[str, Any]) -> None:
    if -1 in saved["samples"][saved["step_samples"] :]:
        raise CheckpointError(
            "The sampler state was saved in the middle of a step, whose rest has samples of a source that is gone.",
            "Use a checkpoint from the end of a step, or keep that source with a weight of 0.",
        )


def saved_step_ids(saved: Mapping[str, Any], source: Source) -> Array:
    """Of a step that is not done. One that was delivered may be of a source that is gone."""
    if len(saved["samples"]):
        return np.asarray(np.maximum(saved["samples"], 0))
    return source.last_taken(saved["global_batch_size"], None)


def delivered_lengths(source: Source, ids: Array) -> Array:
    """Under the thresholds in force. Without lengths, each is 0."""
    curriculum = source.curriculum
    if curriculum.lengths is None:
        return np.zeros(len(ids), np.int64)
    return limited(curriculum.lengths.values.take(ids), curriculum.length_limit(source.difficulties))
