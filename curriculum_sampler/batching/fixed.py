"""The batcher of a fixed size: a rule sizes each step, every rank draws all of it, and each hands out its slice."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from curriculum_sampler.batching.batcher import Batcher, Counts, skip_by_drawing
from curriculum_sampler.batching.fixed_state import SavedStep, check_fixed_size, warn_of_another_rule
from curriculum_sampler.batching.size_rule import SizeRule
from curriculum_sampler.batching.step import Step
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import CheckpointError
from curriculum_sampler.order.source import Source, Thresholds
from curriculum_sampler.plans.timetable import Rate
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.numbers import divided_up

_STEPS_THAT_MAY_SHRINK = 2  # at an epoch's end


class FixedBatcher(NamedTuple):
    rule: SizeRule
    left: int  # the samples that this epoch has still to draw
    epoch: int = 0
    in_epoch: int = 0  # the samples that it has handed out
    consumed: int = 0
    consumed_tokens: int = 0
    step: Step = Step()  # the last that was begun

    @classmethod
    def new(cls, curriculum: Curriculum, shape: BatchShape) -> "FixedBatcher":
        rule = SizeRule.of(curriculum, shape)
        return cls(rule, left=rule.epoch_size).resized(shape)

    @property
    def shape(self) -> BatchShape:
        return self.rule.shape

    @property
    def in_step(self) -> int:
        return self.step.slots_done

    @property
    def _steps_left_in_epoch(self) -> int:
        return self.rule.steps_for(self.left) if self.in_epoch else self.rule.steps_per_epoch

    @property
    def counts(self) -> Counts:
        shape = self.shape
        steps_per_epoch = self.rule.steps_per_epoch
        steps_left = self._steps_left_in_epoch
        steps_into_run = (self.epoch + 1) * steps_per_epoch - steps_left
        steps_done_in_epoch = divided_up(self.in_epoch - self.step.handed_out, shape.total)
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
            seed_place=self._slots_done_in_run(steps_into_run) + shape.rank * shape.micro,
        )

    def _slots_done_in_run(self, steps_begun: int) -> int:
        """Count the slots that a step leaves empty too, so that no two micro-batches begin at the same one."""
        if self.rule.last_step == "fill":
            return self.consumed
        steps_done = steps_begun - 1 if self.in_step else steps_begun
        return steps_done * self.shape.total + self.in_step

    @property
    def held(self) -> Array:
        return self.step.rest

    def rate(self, size: int | None, mean_length: int | Fraction) -> Rate:
        return Rate(self.shape.total, self.shape.total * mean_length)

    def can_draw(self, source: Source, thresholds: Thresholds) -> bool:
        return source.left_in_run(thresholds) >= self.rule.fewest

    def draw(self, source: Source, thresholds: Thresholds) -> tuple["FixedBatcher", Source]:
        if not self.in_epoch:
            source = source.begin_epoch()
        ids, source = self.rule.take(self.left, source, thresholds)
        is_last_in_epoch = self.left <= self.shape.total
        return self._replace(left=0 if is_last_in_epoch else self.left - len(ids), step=Step.of(ids, source)), source

    def hand_out(self, batches: int) -> tuple[list[int], "FixedBatcher"]:
        dealt = self.step.deal(self.shape, batches)
        return dealt.own_ids, self._after(dealt.samples, dealt.tokens, dealt.step)

    def _after(self, samples: int, tokens: int, step: Step) -> "FixedBatcher":
        """Count what was handed out, and begin the next epoch if this one is done."""
        rule = self.rule
        in_epoch = self.in_epoch + samples
        consumed = self.consumed + samples
        consumed_tokens = self.consumed_tokens + tokens
        if in_epoch and not step.slots_done and not rule.steps_for(self.left):
            return FixedBatcher(rule, rule.epoch_size, self.epoch + 1, 0, consumed, consumed_tokens, step)
        return FixedBatcher(rule, self.left, self.epoch, in_epoch, consumed, consumed_tokens, step)

    def skip(self, source: Source, thresholds: Thresholds, steps: int) -> tuple[Batcher, Source]:
        if source.curriculum.data.lengths is not None:  # their tokens count
            return skip_by_drawing(self, source, thresholds, steps)
        batcher = self
        while steps:
            passed = batcher._full_steps_ahead(source, steps)
            if passed:
                source = source if batcher.in_epoch else source.begin_epoch()
                source = source.skip(thresholds, self.shape.total, passed)
                batcher = batcher._after_full_steps(passed)
            else:
                passed = 1
                batcher, source = batcher.draw(source, thresholds)
                _, batcher = batcher.hand_out(self.shape.accumulation)
            thresholds = thresholds._replace(step=thresholds.step + passed)
            steps -= passed
        return batcher, source

    def _full_steps_ahead(self, source: Source, most: int) -> int:
        """Count those that the source can skip in one move."""
        if self.rule.last_step != "fill":
            return max(0, min(most, self.left // self.shape.total - _STEPS_THAT_MAY_SHRINK))
        return min(most, self._steps_left_in_epoch) if source.epoch_is_a_pass else most

    def _after_full_steps(self, steps: int) -> "FixedBatcher":
        total = self.shape.total
        epoch, in_epoch, left = self.epoch, self.in_epoch, self.left
        steps_in_last_epoch = steps
        if steps >= self._steps_left_in_epoch:
            whole_epochs, steps_in_last_epoch = divmod(steps - self._steps_left_in_epoch, self.rule.steps_per_epoch)
            epoch, in_epoch, left = epoch + 1 + whole_epochs, 0, self.rule.epoch_size
        drawn = steps_in_last_epoch * total
        consumed = self.consumed + steps * total
        return self._replace(
            left=left - drawn, epoch=epoch, in_epoch=in_epoch + drawn, consumed=consumed, step=Step(total)
        )

    def resized(self, shape: BatchShape) -> "FixedBatcher":
        rule = self.rule._replace(shape=shape)
        rule.check_no_batch_is_empty()
        return self._replace(rule=rule)

    def replanned(self) -> "FixedBatcher":
        return self

    def encode(self) -> dict[str, Any]:
        return {
            "kind": "fixed",
            "consumed_samples": self.consumed,
            "consumed_tokens": self.consumed_tokens,
            "tokens_in_step": self.step.tokens,
            "epoch": self.epoch,
            "epoch_samples": self.in_epoch,
            "step_samples": self.step.handed_out,
            "global_batch_size": self.shape.total,
            "drop_last": self.rule.drop_last,
            "samples": self.step.rest.tolist(),
            "step_size": self.step.size,
            "step_slots": self.in_step,
            "step_ends_epoch": bool(self.in_step) and not self.left,
        }

    def settled(self, saved: Mapping[str, Any], source: Source) -> Source:
        return source if saved["epoch_samples"] else source.begin_epoch()

    def decode(self, saved: Mapping[str, Any], source: Source, messenger: Messenger, strict: bool) -> "FixedBatcher":
        check_fixed_size(saved)
        step = SavedStep.of(saved)
        keeps_rest = step.left > 0
        try:
            step.check_rest(self.rule)
        except CheckpointError:
            if strict:
                raise
            keeps_rest = False
            keyword = messenger.wording.strict_keyword
            messenger.note_change(f"{keyword}=False: the last {step.left} samples of the saved step are skipped.")
        warn_of_another_rule(saved, self.rule, messenger)

        batcher = self._at(saved, step)
        if source.epoch_is_a_pass and batcher.in_epoch:
            batcher = batcher._replace(left=source.left_in_pass)
        return batcher._replace(step=step.unfinished(source)) if keeps_rest else batcher._without_rest(step)

    def restart(self, saved: Mapping[str, Any], source: Source) -> "FixedBatcher":
        step = SavedStep.of(saved)
        batcher = self._at(saved, step)._without_rest(step)
        return batcher._replace(in_epoch=0, left=self.rule.epoch_size) if source.epoch_is_a_pass else batcher

    def _at(self, saved: Mapping[str, Any], step: SavedStep) -> "FixedBatcher":
        drawn = saved["epoch_samples"] + step.left
        return FixedBatcher(
            rule=self.rule,
            left=0 if saved.get("step_ends_epoch") else max(0, self.rule.epoch_size - drawn),
            epoch=saved["epoch"],
            in_epoch=saved["epoch_samples"],
            consumed=saved["consumed_samples"],
            consumed_tokens=saved["consumed_tokens"],
        )

    def _without_rest(self, step: SavedStep) -> "FixedBatcher":
        return self._after(step.left, tokens=0, step=Step(step.size, step.tokens))
