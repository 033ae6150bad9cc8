"""The batcher of a token budget.

It draws a window of samples, packs it, and queues the batches. A step is the next `accumulation x ranks` of the queue,
so every rank knows the whole step. `refill` makes the queue where nothing but the draw decides it, and `steering` where
it has to follow a plan.
"""

from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import mismatch_error
from curriculum_sampler.stream.batchers.batcher import Batcher, Counts, skip_by_drawing
from curriculum_sampler.stream.batchers.budget.budget import Budget
from curriculum_sampler.stream.batchers.budget.queue import OPEN, Plan, Progress, Queue, Steering, Stock
from curriculum_sampler.stream.batchers.budget.refill import refilled
from curriculum_sampler.stream.batchers.budget.steering import steered
from curriculum_sampler.stream.sources.source import Source, Thresholds
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.numbers import divided_up

_OTHER_SETTINGS = "The settings of dynamic_batching have changed, or the samples that an epoch holds."


class TokenBatcher(NamedTuple):
    plan: Plan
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
    def new(cls, budget: Budget, shape: BatchShape, is_steered: bool) -> "TokenBatcher":
        plan = Plan(budget, shape, is_steered)
        return cls(plan, Queue.empty(), plan.steps)

    @property
    def shape(self) -> BatchShape:
        return self.plan.shape

    @property
    def counts(self) -> Counts:
        plan = self.plan
        shape = plan.shape
        batches_done_in_step = self.in_step // shape.world_size
        return Counts(
            consumed_samples=self.consumed,
            consumed_tokens=self.consumed_tokens,
            samples_in_step=self._samples_in_step(),
            tokens_in_step=self.queue.tokens[self.end] - self.queue.tokens[self.start],
            samples_per_step=plan.samples_per_step,
            steps_per_epoch=plan.steps,
            steps_left_in_epoch=self._steps_left_in_epoch(),
            steps_into_run=self._steps_into_run(),
            batches_done_in_epoch=self.steps_done * shape.accumulation + batches_done_in_step,
            batches_left_in_step=-self.in_step % plan.per_step // shape.world_size,
            seed_place=self.dealt + shape.rank,
        )

    def _samples_in_step(self) -> int:
        return self.queue.samples[self.end] - self.queue.samples[self.start]

    def _steps_left_in_epoch(self) -> int:
        """At least, in an epoch that is open."""
        return max(1, self.goal - self.steps_done) - bool(self.in_step)

    def _steps_into_run(self) -> int:
        if self.goal != OPEN:
            return (self.epoch + 1) * self.plan.steps - self._steps_left_in_epoch()
        budget = self.plan.budget
        progress = self.queue.progress
        undelivered = int(budget.weights(np.array(self.queue.ids_from(self.end), np.int64)).sum())
        tokens = progress.number * budget.tokens + progress.tokens - undelivered
        return round(Fraction(tokens * self.plan.steps, budget.tokens))

    @property
    def held(self) -> Array:
        first = self.start + self.in_step if self.in_step else self.end
        return np.array([*self.queue.ids_from(first), *self.queue.steering.reserve], np.int64)

    def can_draw(self, source: Source, thresholds: Thresholds) -> bool:
        budget = self.plan.budget
        plenty = (2 * len(budget.lengths) if budget.skips else 0) + self.plan.per_step * budget.packer.most
        return source.left_in_run(thresholds) >= plenty or self._stocked(source, thresholds)[0].has_a_step

    def _stocked(self, source: Source, thresholds: Thresholds) -> tuple[Stock, Source]:
        stock = Stock(self.plan, self.queue, self.end, self.goal, self.epoch, self.steps_done)
        return (steered if self.plan.is_steered else refilled)(stock, source, thresholds)

    def draw(self, source: Source, thresholds: Thresholds) -> tuple["TokenBatcher", Source]:
        stock, source = self._stocked(source, thresholds)
        queue, limit = stock.queue, source.curriculum.length_limit(source.difficulties)
        if limit != queue.limit:
            queue = queue.holding(queue.batches, self.plan.budget, limit)
        end = stock.first + self.plan.per_step
        return self._replace(queue=queue, goal=stock.goal, start=stock.first, end=end), source

    def hand_out(self, batches: int) -> tuple[list[int], "TokenBatcher"]:
        plan, queue, goal, start, end, in_step, steps_done, epoch, in_epoch, consumed, tokens, dealt = self
        rank, world_size = plan.shape.rank, plan.shape.world_size
        first, last = start + in_step, start + in_step + batches * world_size
        own = queue.batches[first + rank : last : world_size]
        samples = queue.samples[last] - queue.samples[first]
        in_epoch, steps_done = in_epoch + samples, steps_done + (last == end)
        if last == end and goal != OPEN and steps_done >= goal:
            goal, steps_done, epoch, in_epoch = plan.steps, 0, epoch + 1, 0
        totals = consumed + samples, tokens + queue.tokens[last] - queue.tokens[first], dealt + last - first
        after = TokenBatcher(
            plan, queue, goal, start, end, (last - start) % plan.per_step, steps_done, epoch, in_epoch, *totals
        )
        return own[0].copy() if batches == 1 else list(chain.from_iterable(own)), after

    def skip(self, source: Source, thresholds: Thresholds, steps: int) -> tuple[Batcher, Source]:
        return skip_by_drawing(self, source, thresholds, steps)

    def resized(self, shape: BatchShape) -> "TokenBatcher":
        plan = Plan(self.plan.budget, shape, self.plan.is_steered)
        return self._replace(plan=plan, goal=self.goal if self.steps_done or self.in_step else plan.steps)

    def encode(self) -> dict[str, Any]:
        plan, queue = self.plan, self.queue
        return {
            "kind": "tokens",
            "consumed_samples": self.consumed,
            "consumed_tokens": self.consumed_tokens,
            "epoch": self.epoch,
            "epoch_samples": self.in_epoch,
            "step_samples": queue.samples[self.start + self.in_step] - queue.samples[self.start],
            "global_batch_size": max(1, self._samples_in_step()),
            "lengths": plan.budget.fingerprint,
            "max_tokens": plan.budget.max_tokens,
            "batches_per_step": plan.per_step,
            "plan": plan.signature,
            "counts": [self.goal, self.end - self.start, self.in_step, self.steps_done, self.dealt],
            "pass": list(queue.progress),
            "steering": queue.steering.encode() if plan.is_steered else None,
            # The last step's samples come first, then those that are queued, those in no batch, and the reserve.
            "batch_sizes": list(map(len, queue.batches[self.start :])),
            "samples": [*queue.ids_from(self.start), *queue.steering.reserve],
        }

    def replanned(self) -> "TokenBatcher":
        if not self.plan.is_steered:
            return self
        steering = self.queue.steering._replace(is_outdated=True)
        return self._replace(queue=self.queue._replace(steering=steering))

    def settled(self, saved: Mapping[str, Any], source: Source) -> Source:
        return source

    def decode(self, saved: Mapping[str, Any], source: Source, messenger: Messenger, strict: bool) -> "TokenBatcher":
        plan, budget = self.plan, self.plan.budget
        if saved["kind"] != "tokens":
            raise mismatch_error(["its batches have a fixed size, and here dynamic_batching is enabled"])
        if saved["lengths"] != budget.fingerprint:
            raise mismatch_error(["the samples have other lengths"])
        queue = self._decoded_queue(saved, source)
        goal, end, in_step, steps_done, dealt = saved["counts"]
        counts = (saved[key] for key in ("epoch", "epoch_samples", "consumed_samples", "consumed_tokens"))
        batcher = TokenBatcher(plan, queue, goal, 0, end, in_step, steps_done, *counts, dealt)  # type: ignore[call-arg]
        *packing, steps_before = saved["plan"]
        change = self._change_of_step(saved, packing, in_step, end)
        has_other_epochs = steps_before != plan.steps or (goal == OPEN and not source.epoch_is_a_pass)
        if change is None and not has_other_epochs:
            return batcher
        keeps_step = change is None and plan.is_steered
        if saved["consumed_samples"]:
            rest = " The saved step ends where it was saved." if in_step and not keeps_step else ""
            messenger.warn(
                f"{change or _OTHER_SETTINGS} No sample is lost or repeated, but the batches now differ.{rest}"
            )
        return batcher._repacking(steps_before, source, keeps_step).replanned()

    def _change_of_step(self, saved: Mapping[str, Any], packing: list[Any], in_step: int, end: int) -> str | None:
        """Why the saved batches cannot be handed out here, if so."""
        plan, world_size = self.plan, self.shape.world_size
        if (saved["max_tokens"], saved["batches_per_step"]) != (plan.budget.max_tokens, plan.per_step):
            return (
                f"A step was {saved['batches_per_step']} micro-batches of {saved['max_tokens']} tokens, and is now "
                f"{plan.per_step} of {plan.budget.max_tokens}."
            )
        if packing != plan.budget.signature or -1 in saved["samples"]:
            return _OTHER_SETTINGS
        if in_step % world_size:
            return f"{world_size} ranks cannot share the {end - in_step} micro-batches left of the saved step."
        return None

    def _decoded_queue(self, saved: Mapping[str, Any], source: Source) -> Queue:
        samples = saved["samples"]
        reserved = saved["steering"]["reserved"] if saved["steering"] else 0
        edges = [*accumulate(saved["batch_sizes"], initial=0), len(samples) - reserved, len(samples)]
        parts = ([sample for sample in samples[first:last] if sample >= 0] for first, last in pairwise(edges))
        *batches, waiting, reserve = parts
        limit = source.curriculum.length_limit(source.difficulties)
        queue = Queue.empty().holding(batches, self.plan.budget, limit)
        steering = Steering.decode(saved["steering"], reserve)
        return queue._replace(waiting=waiting, progress=Progress(*saved["pass"]), steering=steering)

    def _repacking(self, steps_before: int, source: Source, keeps_step: bool) -> "TokenBatcher":
        """With all that is not delivered waiting again. Unless it `keeps_step`, one that is under way ends here."""
        plan, budget, queue = self.plan, self.plan.budget, self.queue
        in_step = self.in_step if keeps_step else 0
        delivered = self.end if keeps_step else self.in_step or self.end
        waiting = budget.usable(np.array(queue.ids_from(delivered), np.int64)).tolist()
        reserve = budget.usable(np.array(queue.steering.reserve, np.int64)).tolist()
        progress = queue.progress
        steps_done = self.steps_done + bool(self.in_step)
        goal = OPEN
        if not source.epoch_is_a_pass:  # the same share of the epoch is done
            steps_done = min(plan.steps - 1, divided_up(steps_done * plan.steps, steps_before))
            goal = plan.steps
        elif not steps_done and not waiting and (progress.is_over or not progress.samples):
            goal = plan.steps
        steps_done = max(0, steps_done - bool(in_step))
        queue = queue.holding(queue.batches[:delivered], budget, queue.limit)._replace(
            waiting=waiting,
            progress=progress._replace(is_over=progress.is_over and not waiting),
            steering=queue.steering._replace(reserve=reserve),
        )
        return self._replace(queue=queue, goal=goal, end=delivered, in_step=in_step, steps_done=steps_done)

    def restart(self, saved: Mapping[str, Any], source: Source) -> "TokenBatcher":
        consumed = saved["consumed_samples"] + -saved["step_samples"] % saved["global_batch_size"]
        counts = {"epoch": saved["epoch"], "consumed": consumed, "consumed_tokens": saved["consumed_tokens"]}
        return TokenBatcher(self.plan, Queue.empty(saved["epoch"]), self.plan.steps, dealt=consumed, **counts)
