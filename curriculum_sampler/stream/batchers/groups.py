"""The batcher of repeated groups, for GRPO and RLOO.

A step draws some prompts, as a fixed batcher of that size would. Its batch has each prompt `generations` times in a
row, the ranks share that batch, and it is handed out `accumulation` times. Samples are counted in prompts.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import CheckpointError, ConfigError, mismatch_error, wording_in_force
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.batchers.batcher import Batcher
from curriculum_sampler.stream.batchers.fixed import FixedBatcher
from curriculum_sampler.stream.sources.source import Blended, Source, Thresholds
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
        if curriculum.settings.sampling.last_step == "short":
            raise ConfigError(
                f'{curriculum.settings.origin} has last_step "short", but groups of generations need as many rows on '
                "every rank.",
                'Set it to "fill".',
            )
        return cls(shape, generations, FixedBatcher.new(curriculum, _prompts_shape(shape, generations)))

    def at_start(self) -> "GroupBatcher":
        return GroupBatcher(self.shape, self.generations, self.inner.at_start())

    @property
    def epoch(self) -> int:
        return self.cycle.epoch if self.cycle else self.inner.epoch

    @property
    def consumed(self) -> int:
        return self.inner.consumed

    @property
    def consumed_tokens(self) -> int:
        return self.inner.consumed_tokens

    @property
    def in_step(self) -> int:
        return self.cycle.left if self.cycle else 0

    @property
    def samples_in_step(self) -> int:
        return self.inner.samples_in_step

    @property
    def tokens_in_step(self) -> int:
        return self.inner.tokens_in_step

    @property
    def samples_per_step(self) -> int:
        return self.inner.shape.total

    @property
    def steps_per_epoch(self) -> int:
        return self.inner.steps_per_epoch

    @property
    def steps_left_in_epoch(self) -> int:
        return self.inner.steps_left_in_epoch if self.epoch == self.inner.epoch else 0

    @property
    def steps_into_run(self) -> int:
        return self.inner.steps_into_run

    @property
    def batches_done_in_epoch(self) -> int:
        steps = self.cycle.in_epoch // self.samples_per_step if self.cycle else self.inner.batches_done_in_epoch
        return steps * self.shape.accumulation - self.in_step

    @property
    def batches_left_in_step(self) -> int:
        return self.in_step

    @property
    def seed_place(self) -> int:
        """The same for each repeat."""
        before = self.consumed - self.samples_per_step * bool(self.cycle)
        return before * self.generations + self.shape.rank * self.shape.micro

    @property
    def most_skipped_samples(self) -> int:
        return self.inner.most_skipped_samples

    @property
    def held(self) -> Array:
        return self.inner.held

    def can_draw(self, source: Blended, thresholds: Thresholds) -> bool:
        return self.inner.can_draw(source, thresholds)

    def draw(self, source: Source, thresholds: Thresholds) -> tuple["GroupBatcher", Source]:
        drawn, source = self.inner.draw(source, thresholds)
        prompts, inner = drawn.hand_out(1)
        cycle = _Cycle(prompts, self.shape.accumulation, drawn.epoch, drawn.encode()["epoch_samples"] + len(prompts))
        return self._replace(inner=inner, cycle=cycle), source

    def hand_out(self, batches: int) -> tuple[list[int], "GroupBatcher"]:
        cycle, first = self.cycle or _Cycle([], 0, 0, 0), self.shape.rank * self.shape.micro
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
        left, cycle = saved["repeats_left"], None
        if left and -1 in saved["samples"]:
            raise CheckpointError(
                "The sampler state was saved inside a step that has prompts of a source that is gone.",
                "Use a checkpoint from the end of a step, or keep that source with a weight of 0.",
            )
        if left and (len(saved["samples"]), saved["repeats"]) == (self.samples_per_step, self.shape.accumulation):
            cycle = _Cycle(list(saved["samples"]), left, saved["epoch"], saved["epoch_samples"])
        elif left:
            cause = (
                f"The sampler state was saved inside a step of {saved['global_batch_size']} prompts, given "
                f"{saved['repeats']} times. Here a step has {self.samples_per_step}, given "
                f"{self.shape.accumulation} times."
            )
            raise CheckpointError(
                cause,
                f"Use the earlier sizes or a checkpoint from the end of a step, or "
                f"{wording_in_force().load_not_strictly}.",
            )
        of_prompts = {key: value for key, value in saved.items() if key != "repeats"}
        return self._replace(inner=self.inner.decode(of_prompts, source, messenger, strict), cycle=cycle)

    def restart(self, saved: Mapping[str, Any], source: Source) -> "GroupBatcher":
        return GroupBatcher(self.shape, self.generations, self.inner.restart(saved, source))
