"""The stream of batches, as a pure function from one position to the next.

Positions are immutable. So a snapshot is a reference, and a loader can look ahead without disturbing anything.
"""

from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters
from curriculum_sampler.pool.curriculum import Curriculum, Difficulties
from curriculum_sampler.stream.deepspeed import DeepSpeedOrder, Origin, ShuffledState, shuffled_start
from curriculum_sampler.stream.keyed import KeyedOrder, KeyedState, keyed_start
from curriculum_sampler.support.files import Array

OrderState = KeyedState | ShuffledState


class Progress(NamedTuple):
    """Samples handed out, by all ranks together."""

    consumed: int = 0
    epoch: int = 0
    in_epoch: int = 0
    in_step: int = 0  # 0 between steps


class Step(NamedTuple):
    """The last global batch that was drawn."""

    number: int
    difficulties: Difficulties
    clusters: Clusters
    order: OrderState
    own_ids: Array | None = None  # always there in the middle of a step
    undershoot: bool = False  # the run keeps the rounding of DeepSpeed before 0.20


class Position(NamedTuple):
    step: Step
    progress: Progress


class Stream:
    def __init__(self, curriculum: Curriculum, shape: BatchShape) -> None:
        self.curriculum = curriculum
        self.shape = shape
        self.num_epochs = curriculum.settings.sampling.num_epochs
        self._total, self._stride = shape.total, shape.stride
        size = curriculum.num_samples
        # An epoch is over once this many samples are consumed in it.
        self._epoch_goal = max(1, size - shape.total + 1) if curriculum.settings.whole.dataloader_drop_last else size
        self.steps_per_epoch = -(-self._epoch_goal // shape.total)
        generator = np.random.Generator(np.random.PCG64(curriculum.settings.seed))
        self.seed_state: dict[str, Any] = dict(generator.bit_generator.state)
        self.keyed = KeyedOrder(generator, shape, curriculum.grouping, one_pass=curriculum.is_plain)
        self.shuffled = DeepSpeedOrder(generator, curriculum)
        self._own_slots = shape.own_slots()

    def start(self) -> Position:
        return self.restart(0, self.seed_state, Progress())

    def restart(self, step: int, rng_state: dict[str, Any], progress: Progress) -> Position:
        """A position after `step`, with every pass still to begin, in the config's order."""
        curriculum, clusters = self.curriculum, NO_CLUSTERS
        difficulties = curriculum.fixed_difficulties(max(1, step))
        order: OrderState
        if curriculum.is_plain:
            order, progress = keyed_start(rng_state), progress._replace(in_epoch=0)
        elif curriculum.settings.learning.order == "deepspeed":
            order = shuffled_start(Origin(rng_state, step))
        else:
            if step and not curriculum.filters_by_custom_schedule:
                clusters = curriculum.grouping.restart(curriculum.cuts(difficulties))
            order = self.keyed.regroup(keyed_start(rng_state), NO_CLUSTERS, clusters)
        return Position(Step(step, difficulties, clusters, order), self.consume(progress, 0))

    def is_over(self, position: Position) -> bool:
        return position.progress.epoch >= self.num_epochs

    def steps_left(self, position: Position) -> int:
        """Steps that have not begun, to the end of the run."""
        _, epoch, in_epoch, _ = self.consume(position.progress, -position.progress.in_step % self._total)
        in_this_epoch = -((in_epoch - self._epoch_goal) // self._total)
        return max(0, in_this_epoch + (self.num_epochs - epoch - 1) * self.steps_per_epoch)

    def next_micro_batch(self, position: Position) -> tuple[list[int], Position]:
        step, progress = position
        if progress.in_step == 0:
            step = self.draw(position, read=True)
        start = progress.in_step // self.shape.world_size
        ids = cast(Array, step.own_ids)[start : start + self.shape.micro].tolist()
        return ids, Position(step, self.consume(progress, self._stride))

    def skip(self, position: Position, micro_batches: int) -> Position:
        """Move on, reading no ids but those of a step that is left half done. Stops at the end of the run."""
        left = micro_batches * self._stride
        while left and not self.is_over(position):
            step, progress = position
            if progress.in_step == 0:
                step = self.draw(position, read=left < self._total)
            samples = min(left, self._total - progress.in_step)
            position, left = Position(step, self.consume(progress, samples)), left - samples
        return position

    def consume(self, progress: Progress, samples: int) -> Progress:
        consumed, epoch, in_epoch, in_step = progress
        in_epoch, in_step = in_epoch + samples, (in_step + samples) % self._total
        if in_step == 0 and in_epoch >= self._epoch_goal:
            epoch, in_epoch = epoch + 1, 0
        return Progress(consumed + samples, epoch, in_epoch, in_step)

    def draw(self, position: Position, read: bool, difficulties: Difficulties | None = None) -> Step:
        """The next global batch, under the schedule's difficulties unless others are given."""
        last, curriculum = position.step, self.curriculum
        number = last.number + 1
        if difficulties is None:
            difficulties = curriculum.difficulties(number, last.undershoot)
        before = clusters = last.clusters
        if curriculum.is_plain and position.progress.in_epoch == 0:
            before = clusters = NO_CLUSTERS  # each epoch is a new pass
        if difficulties != last.difficulties or clusters.cuts is None:
            cuts = curriculum.cuts(difficulties)
            if cuts != clusters.cuts:
                clusters = curriculum.grouping.refine(before, cuts)
        if clusters.pool_size == 0:
            raise curriculum.empty_pool_error(number, difficulties)
        order: OrderState
        if isinstance(last.order, KeyedState):
            order, own_ids = self.keyed.step(last.order, before, clusters, read)
        else:
            order = self.shuffled.step(last.order, before, clusters, number, self._total, read)
            own_ids = self.own_share(order.batch) if read else None
        return Step(number, difficulties, clusters, order, own_ids, last.undershoot)

    def own_share(self, batch_end: Array) -> Array:
        """This rank's ids, given a global batch or just its end. Slots before that end were handed out already."""
        return batch_end.take(self._own_slots - (self._total - len(batch_end)), mode="clip")
