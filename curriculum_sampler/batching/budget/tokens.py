"""The batcher of a token budget.

It draws a window of samples, packs it, and queues the batches. A step is the next `accumulation x ranks` of the queue,
so every rank knows the whole step. `steering` keeps the queue true to the plan.
"""

from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.batching.batcher import Batcher, Counts, skip_by_drawing
from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.batching.budget.queue import OPEN, Progress, Queue, Signature, Sizing, Steering, Stock
from curriculum_sampler.batching.budget.steering import steered
from curriculum_sampler.batching.budget.stepwise import stocked_for_one_step
from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import mismatch_error
from curriculum_sampler.order.source import Source, Thresholds
from curriculum_sampler.plans.timetable import Rate
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.numbers import divided_up

_OTHER_SETTINGS = "The settings of dynamic_batching have changed, or the samples that an epoch holds."


class _SavedCounts(NamedTuple):
    """A state holds them as one list, under "counts"."""

    goal: int
    batches_in_step: int
    in_step: int
    steps_done: int
    dealt: int


class TokenBatcher(NamedTuple):
    sizing: Sizing
    queue: Queue
    goal: int  # this epoch's steps
    start: int = 0  # the last step that was begun is queue.batches[start:end]
    end: int = 0
    in_step: int = 0  # its micro-batches that all ranks have had
    steps_done: int = 0  # in this epoch
    epoch: int = 0
    in_epoch: int = 0
    consumed: int = 0
    consumed_tokens: int = 0
    dealt: int = 0  # micro-batches

    @classmethod
    def new(cls, budget: Budget, shape: BatchShape) -> "TokenBatcher":
        sizing = Sizing(budget, shape)
        return cls(sizing, Queue.empty(), sizing.first_goal)

    @property
    def shape(self) -> BatchShape:
        return self.sizing.shape

    @property
    def counts(self) -> Counts:
        sizing = self.sizing
        shape = sizing.shape
        batches_done_in_step = self.in_step // shape.world_size
        left_in_step = -self.in_step % sizing.per_step
        return Counts(
            consumed_samples=self.consumed,
            consumed_tokens=self.consumed_tokens,
            samples_in_step=self._samples_in_step(),
            tokens_in_step=self.queue.tokens[self.end] - self.queue.tokens[self.start],
            samples_per_step=sizing.samples_per_step,
            steps_per_epoch=sizing.steps,
            steps_left_in_epoch=self._steps_left_in_epoch(),
            steps_into_run=self._steps_into_run(),
            batches_done_in_epoch=self.steps_done * shape.accumulation + batches_done_in_step,
            batches_left_in_step=left_in_step // shape.world_size,
            seed_place=self.dealt + shape.rank,
        )

    def _samples_in_step(self) -> int:
        return self.queue.samples[self.end] - self.queue.samples[self.start]

    def _steps_left_in_epoch(self) -> int:
        """At least, in an epoch that is open."""
        unfinished = max(1, self.goal - self.steps_done)
        return unfinished - 1 if self.in_step else unfinished

    def _steps_into_run(self) -> int:
        if self.goal != OPEN:
            return (self.epoch + 1) * self.sizing.steps - self._steps_left_in_epoch()
        budget = self.sizing.budget
        progress = self.queue.progress
        undelivered_ids = np.array(self.queue.ids_from(self.end), np.int64)
        undelivered = int(budget.costs(undelivered_ids).sum())
        tokens = progress.number * budget.tokens + progress.tokens - undelivered
        return round(Fraction(tokens * self.sizing.steps, budget.tokens))

    @property
    def held(self) -> Array:
        first = self.start + self.in_step if self.in_step else self.end
        return np.array([*self.queue.ids_from(first), *self.queue.steering.reserve], np.int64)

    def rate(self, size: int | None, mean_length: int | Fraction) -> Rate:
        sizing = self.sizing
        return Rate(sizing.samples_per_step, Fraction(sizing.budget.real_tokens, sizing.steps))

    def can_draw(self, source: Source, thresholds: Thresholds) -> bool:
        budget = self.sizing.budget
        if source.curriculum.order.learns_from_results:
            return source.left_in_run(thresholds) >= self.sizing.per_step * budget.packer.fewest
        plenty = self.sizing.per_step * budget.packer.most
        if budget.skips:
            plenty += 2 * len(budget.lengths)
        if source.left_in_run(thresholds) >= plenty:
            return True
        stock, _ = self._stocked(source, thresholds)
        return stock.has_a_step

    def _stocked(self, source: Source, thresholds: Thresholds) -> tuple[Stock, Source]:
        stock = Stock(self.sizing, self.queue, self.end, self.goal, self.epoch, self.steps_done)
        if source.curriculum.order.learns_from_results:
            return stocked_for_one_step(stock, source, thresholds)
        return steered(stock, source, thresholds)

    def draw(self, source: Source, thresholds: Thresholds) -> tuple["TokenBatcher", Source]:
        stock, source = self._stocked(source, thresholds)
        queue = stock.queue
        limit = source.curriculum.length_limit(source.difficulties)
        if limit != queue.limit:
            queue = queue.holding(queue.batches, self.sizing.budget, limit)
        end = stock.first + self.sizing.per_step
        return self._replace(queue=queue, goal=stock.goal, start=stock.first, end=end), source

    def hand_out(self, batches: int) -> tuple[list[int], "TokenBatcher"]:
        sizing = self.sizing
        queue = self.queue
        shape = sizing.shape
        first = self.start + self.in_step
        last = first + batches * shape.world_size
        own = queue.batches[first + shape.rank : last : shape.world_size]
        ids = own[0].copy() if batches == 1 else list(chain.from_iterable(own))

        samples = queue.samples[last] - queue.samples[first]
        ends_step = last == self.end
        # Fields in their order, since keywords or `_replace` would slow down every micro-batch.
        after = TokenBatcher(
            sizing,
            queue,
            self.goal,
            self.start,
            self.end,
            (last - self.start) % sizing.per_step,  # in_step
            self.steps_done + 1 if ends_step else self.steps_done,
            self.epoch,
            self.in_epoch + samples,
            self.consumed + samples,
            self.consumed_tokens + queue.tokens[last] - queue.tokens[first],
            self.dealt + last - first,
        )
        if ends_step and self.goal != OPEN and after.steps_done >= self.goal:
            after = after._replace(goal=sizing.first_goal, steps_done=0, epoch=self.epoch + 1, in_epoch=0)
        return ids, after

    def skip(self, source: Source, thresholds: Thresholds, steps: int) -> tuple[Batcher, Source]:
        return skip_by_drawing(self, source, thresholds, steps)

    def resized(self, shape: BatchShape) -> "TokenBatcher":
        sizing = Sizing(self.sizing.budget, shape)
        has_begun_epoch = self.steps_done or self.in_step
        return self._replace(sizing=sizing, goal=self.goal if has_begun_epoch else sizing.first_goal)

    def encode(self) -> dict[str, Any]:
        sizing = self.sizing
        queue = self.queue
        counts = _SavedCounts(
            goal=self.goal,
            batches_in_step=self.end - self.start,
            in_step=self.in_step,
            steps_done=self.steps_done,
            dealt=self.dealt,
        )
        return {
            "kind": "tokens",
            "consumed_samples": self.consumed,
            "consumed_tokens": self.consumed_tokens,
            "epoch": self.epoch,
            "epoch_samples": self.in_epoch,
            "step_samples": queue.samples[self.start + self.in_step] - queue.samples[self.start],
            "global_batch_size": max(1, self._samples_in_step()),
            "lengths": sizing.budget.fingerprint,
            "max_tokens": sizing.budget.max_tokens,
            "batches_per_step": sizing.per_step,
            "plan": sizing.signature.encode(),
            "counts": list(counts),
            "pass": list(queue.progress),
            "steering": queue.steering.encode(),
            # The last step's samples come first, then those that are queued, those in no batch, and the reserve.
            "batch_sizes": list(map(len, queue.batches[self.start :])),
            "samples": [*queue.ids_from(self.start), *queue.steering.reserve],
        }

    def replanned(self) -> "TokenBatcher":
        steering = self.queue.steering._replace(is_outdated=True)
        return self._replace(queue=self.queue._replace(steering=steering))

    def settled(self, saved: Mapping[str, Any], source: Source) -> Source:
        return source

    def decode(self, saved: Mapping[str, Any], source: Source, messenger: Messenger, strict: bool) -> "TokenBatcher":
        sizing = self.sizing
        if saved["kind"] != "tokens":
            raise mismatch_error(["its batches have a fixed size, and here dynamic_batching is enabled"])
        batcher = self._as_saved(saved, source)
        signature = Signature.decode(saved["plan"])
        change = batcher._change_of_step(saved, signature)
        has_other_epochs = signature.steps != sizing.steps or (batcher.goal == OPEN and not source.epoch_is_a_pass)
        if change is None and not has_other_epochs:
            return batcher
        keeps_step = change is None
        is_due_to_migration = saved["steering"] is None and change in (None, _OTHER_SETTINGS)
        if saved["consumed_samples"] and not is_due_to_migration:
            rest = " The saved step ends where it was saved." if batcher.in_step and not keeps_step else ""
            say = messenger.warn_of_change if change in (None, _OTHER_SETTINGS) else messenger.warn
            say(f"{change or _OTHER_SETTINGS} No sample is lost or repeated, but the batches now differ.{rest}")
        return batcher._repacking(signature.steps, source, keeps_step).replanned()

    def _as_saved(self, saved: Mapping[str, Any], source: Source) -> "TokenBatcher":
        queue = self._decoded_queue(saved, source)
        counts = _SavedCounts(*saved["counts"])
        return TokenBatcher(
            sizing=self.sizing,
            queue=queue,
            goal=counts.goal,
            start=0,
            end=counts.batches_in_step,
            in_step=counts.in_step,
            steps_done=counts.steps_done,
            epoch=saved["epoch"],
            in_epoch=saved["epoch_samples"],
            consumed=saved["consumed_samples"],
            consumed_tokens=saved["consumed_tokens"],
            dealt=counts.dealt,
        )

    def _change_of_step(self, saved: Mapping[str, Any], signature: Signature) -> str | None:
        """Why the saved batches, which this batcher holds, cannot be handed out here. None if they can."""
        budget = self.sizing.budget
        per_step = self.sizing.per_step
        if saved["max_tokens"] != budget.max_tokens or saved["batches_per_step"] != per_step:
            return (
                f"A step was {saved['batches_per_step']} micro-batches of {saved['max_tokens']} tokens, and is now "
                f"{per_step} of {budget.max_tokens}."
            )
        if signature.packing != budget.signature or saved["lengths"] != budget.fingerprint or -1 in saved["samples"]:
            return _OTHER_SETTINGS
        ranks = self.shape.world_size
        if self.in_step % ranks:
            return f"{ranks} ranks cannot share the {self.end - self.in_step} micro-batches left of the saved step."
        return None

    def _decoded_queue(self, saved: Mapping[str, Any], source: Source) -> Queue:
        samples = saved["samples"]
        reserved = saved["steering"]["reserved"] if saved["steering"] else 0
        edges = [*accumulate(saved["batch_sizes"], initial=0), len(samples) - reserved, len(samples)]
        *batches, waiting, reserve = (_without_gaps(samples[first:last]) for first, last in pairwise(edges))
        limit = source.curriculum.length_limit(source.difficulties)
        queue = Queue.empty().holding(batches, self.sizing.budget, limit)
        steering = Steering.decode(saved["steering"], reserve)
        return queue._replace(waiting=waiting, progress=Progress(*saved["pass"]), steering=steering)

    def _repacking(self, steps_before: int, source: Source, keeps_step: bool) -> "TokenBatcher":
        """With all that is not delivered waiting again. Unless it `keeps_step`, one that is under way ends here."""
        budget = self.sizing.budget
        queue = self.queue
        is_inside_step = self.in_step > 0
        delivered = self.in_step if is_inside_step and not keeps_step else self.end
        waiting = budget.usable(np.array(queue.ids_from(delivered), np.int64)).tolist()
        reserve = budget.usable(np.array(queue.steering.reserve, np.int64)).tolist()
        progress = queue.progress

        steps = self.sizing.steps
        steps_begun = self.steps_done + 1 if is_inside_step else self.steps_done
        if source.epoch_is_a_pass:
            is_between_passes = not waiting and (progress.is_over or not progress.samples)
            goal = self.sizing.first_goal if is_between_passes and not steps_begun else OPEN
        else:  # the same share of the epoch is done
            steps_begun = min(steps - 1, divided_up(steps_begun * steps, steps_before))
            goal = steps
        in_step = self.in_step if keeps_step else 0
        steps_done = max(0, steps_begun - 1) if in_step else steps_begun

        queue = queue.holding(queue.batches[:delivered], budget, queue.limit)._replace(
            waiting=waiting,
            progress=progress._replace(is_over=progress.is_over and not waiting),
            steering=queue.steering._replace(reserve=reserve),
        )
        return self._replace(queue=queue, goal=goal, end=delivered, in_step=in_step, steps_done=steps_done)

    def restart(self, saved: Mapping[str, Any], source: Source) -> "TokenBatcher":
        left_in_step = -saved["step_samples"] % saved["global_batch_size"]
        consumed = saved["consumed_samples"] + left_in_step
        return TokenBatcher(
            sizing=self.sizing,
            queue=Queue.empty(saved["epoch"]),
            goal=self.sizing.first_goal,
            epoch=saved["epoch"],
            consumed=consumed,
            consumed_tokens=saved["consumed_tokens"],
            dealt=consumed,
        )


def _without_gaps(samples: list[int]) -> list[int]:
    """A state that was moved to other data has -1 for each sample that is gone."""
    return [sample for sample in samples if sample >= 0]
