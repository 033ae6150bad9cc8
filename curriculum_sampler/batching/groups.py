"""The batcher of repeated groups, for GRPO and RLOO.

A step draws some prompts, as a fixed batcher of that size would. Its batch has each prompt `generations` times in a
row, the ranks split that batch, and it is handed out `accumulation` times. Samples are counted in prompts.
"""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.batching.batcher import Batcher, Counts
from curriculum_sampler.batching.fixed import FixedBatcher
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import CheckpointError, ConfigError, mismatch_error, wording_in_force
from curriculum_sampler.order.source import Source, Thresholds
from curriculum_sampler.plans.timetable import Rate
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger


def _prompts_shape(shape: BatchShape, generations: int) -> BatchShape:
    if shape.stride % generations:
        raise ConfigError(
            f"All ranks together take {shape.stride} rows at a time, which is no multiple of num_generations "
            f"{generations}.",
            "Change one of the two.",
        )
    return BatchShape(shape.stride // generations)


class _Cycle(NamedTuple):
    """A step that is not done."""

    prompts: list[int]
    left: int  # repeats
    epoch: int
    in_epoch: int  # prompts, with these


class GroupBatcher(NamedTuple):
    shape: BatchShape
    generations: int
    inner: Batcher  # after the last step that was begun
    cycle: _Cycle | None = None

    @classmethod
    def new(cls, curriculum: Curriculum, shape: BatchShape, generations: int) -> "GroupBatcher":
        if curriculum.settings.budget is not None:
            raise ConfigError(
                f"{curriculum.settings.origin} has dynamic_batching, but groups of generations need batches of a "
                "fixed size.",
                "Turn it off.",
            )
        last_step = curriculum.settings.sampling.last_step
        if last_step != "fill":
            raise ConfigError(
                f'{curriculum.settings.origin} has last_step "{last_step}", but groups of generations need as many '
                "rows on every rank and in every step.",
                'Set it to "fill".',
            )
        if curriculum.settings.batch_sizes:
            raise ConfigError(
                f"{curriculum.settings.origin} has a batch_schedule, but groups of generations need batches of one "
                "size.",
                "Leave it out.",
            )
        return cls(shape, generations, FixedBatcher.new(curriculum, _prompts_shape(shape, generations)))

    @property
    def epoch(self) -> int:
        return self.cycle.epoch if self.cycle else self.inner.epoch

    @property
    def in_step(self) -> int:
        return self.cycle.left if self.cycle else 0

    @property
    def counts(self) -> Counts:
        counts = self.inner.counts
        steps_begun = counts.batches_done_in_epoch
        prompts_before = counts.consumed_samples  # so each repeat of a step has the same seed
        if self.cycle is not None:
            steps_begun = self.cycle.in_epoch // self._prompts_per_step
            prompts_before -= self._prompts_per_step
        return counts._replace(
            steps_left_in_epoch=counts.steps_left_in_epoch if self.epoch == self.inner.epoch else 0,
            batches_done_in_epoch=steps_begun * self.shape.accumulation - self.in_step,
            batches_left_in_step=self.in_step,
            seed_place=prompts_before * self.generations + self.shape.rank * self.shape.micro,
        )

    @property
    def _prompts_per_step(self) -> int:
        return self.inner.shape.total

    @property
    def held(self) -> Array:
        return self.inner.held

    def rate(self, size: int | None, mean_length: int | Fraction) -> Rate:
        return self.inner.rate(size, mean_length)

    def can_draw(self, source: Source, thresholds: Thresholds) -> bool:
        return self.inner.can_draw(source, thresholds)

    def draw(self, source: Source, thresholds: Thresholds) -> tuple["GroupBatcher", Source]:
        drawn, source = self.inner.draw(source, thresholds)
        prompts, inner = drawn.hand_out(1)
        in_epoch = drawn.encode()["epoch_samples"] + len(prompts)
        cycle = _Cycle(prompts, self.shape.accumulation, drawn.epoch, in_epoch)
        return self._replace(inner=inner, cycle=cycle), source

    def hand_out(self, batches: int) -> tuple[list[int], "GroupBatcher"]:
        cycle = cast(_Cycle, self.cycle)
        first = self.shape.rank * self.shape.micro
        rows = np.repeat(cycle.prompts, self.generations)[first : first + self.shape.micro].tolist()
        left = cycle.left - batches
        return rows * batches, self._replace(cycle=cycle._replace(left=left) if left else None)

    def skip(self, source: Source, thresholds: Thresholds, steps: int) -> tuple[Batcher, Source]:
        inner, source = self.inner.skip(source, thresholds, steps)
        return self._replace(inner=inner), source

    def resized(self, shape: BatchShape) -> "GroupBatcher":
        cycle = self.cycle if shape.accumulation == self.shape.accumulation else None
        inner = self.inner.resized(_prompts_shape(shape, self.generations))
        return GroupBatcher(shape, self.generations, inner, cycle)

    def replanned(self) -> "GroupBatcher":
        return self

    def encode(self) -> dict[str, Any]:
        """A fixed batcher's state at the end of this step, so that the commands read it as one."""
        saved = self.inner.encode() | {"repeats": self.shape.accumulation, "repeats_left": self.in_step}
        if self.cycle:
            saved |= {"samples": [*self.cycle.prompts], "epoch": self.cycle.epoch, "epoch_samples": self.cycle.in_epoch}
        return saved

    def settled(self, saved: Mapping[str, Any], source: Source) -> Source:
        return self.inner.settled(saved, source)

    def decode(self, saved: Mapping[str, Any], source: Source, messenger: Messenger, strict: bool) -> "GroupBatcher":
        if "repeats" not in saved:
            raise mismatch_error([f"it was saved without num_generations, which is {self.generations} here"])
        cycle = self._saved_cycle(saved) if saved["repeats_left"] else None
        of_prompts = {key: value for key, value in saved.items() if key != "repeats"}
        return self._replace(inner=self.inner.decode(of_prompts, source, messenger, strict), cycle=cycle)

    def _saved_cycle(self, saved: Mapping[str, Any]) -> _Cycle:
        if -1 in saved["samples"]:
            raise CheckpointError(
                "The sampler state was saved inside a step that has prompts of a source that is gone.",
                "Use a checkpoint from the end of a step, or keep that source with a weight of 0.",
            )
        if len(saved["samples"]) != self._prompts_per_step or saved["repeats"] != self.shape.accumulation:
            raise CheckpointError(
                f"The sampler state was saved inside a step of {saved['global_batch_size']} prompts, given "
                f"{saved['repeats']} times. Here a step has {self._prompts_per_step}, given "
                f"{self.shape.accumulation} times.",
                "Use the earlier sizes or a checkpoint from the end of a step, or "
                f"{wording_in_force().load_not_strictly}.",
            )
        return _Cycle(list(saved["samples"]), saved["repeats_left"], saved["epoch"], saved["epoch_samples"])

    def restart(self, saved: Mapping[str, Any], source: Source) -> "GroupBatcher":
        return GroupBatcher(self.shape, self.generations, self.inner.restart(saved, source))
