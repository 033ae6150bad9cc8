"""The batcher of a token budget.

It draws a window of samples, packs it, shuffles the batches and queues them. A step is the next `accumulation x ranks`
of the queue, so every rank knows the whole step. A sample is packed in its own window or the next.

Where an epoch is a pass, pass p is paced to end with epoch p, which has a few batches to spare: the last windows are
packed into more batches than they need. A pass that is late simply goes on into the next epoch.
"""

from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.errors import mismatch_error
from curriculum_sampler.stream.batcher import Batcher, skip_by_drawing
from curriculum_sampler.stream.budget import Budget
from curriculum_sampler.stream.generator import first_draw
from curriculum_sampler.stream.packing import Batches
from curriculum_sampler.stream.permutation import derive
from curriculum_sampler.stream.source import Blended, Source, Thresholds
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import Messenger

_OPEN = 0  # an epoch's steps after a change of budget, until the end of its pass is in sight


class Plan:
    """What stays the same from step to step."""

    def __init__(self, budget: Budget, shape: BatchShape) -> None:
        self.budget, self.shape, self.per_step = budget, shape, shape.accumulation * shape.world_size
        self.steps = budget.steps_per_epoch(self.per_step)


class _Progress(NamedTuple):
    """Of the source's pass."""

    number: int = 0
    samples: int = 0
    tokens: int = 0
    is_over: bool = False


class _Queue(NamedTuple):
    batches: Batches  # of ids; never changed in place
    samples: list[int]  # before each batch, and after the last
    tokens: list[int]
    waiting: list[int]  # drawn, and in no batch yet
    progress: _Progress


def _queued(budget: Budget, batches: Batches, waiting: list[int], progress: _Progress) -> _Queue:
    samples = list(accumulate(map(len, batches), initial=0))
    lengths = budget.lengths.take(np.fromiter(chain.from_iterable(batches), np.int64, samples[-1]))
    return _Queue(batches, samples, np.append(0, lengths.cumsum(dtype=np.int64))[samples].tolist(), waiting, progress)


class TokenBatcher(NamedTuple):
    plan: Plan
    queue: _Queue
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
        return cls(plan := Plan(budget, shape), _queued(budget, [], [], _Progress()), plan.steps)

    def at_start(self) -> "TokenBatcher":
        return self.new(self.plan.budget, self.shape)

    @property
    def shape(self) -> BatchShape:
        return self.plan.shape

    @property
    def samples_in_step(self) -> int:
        return self.queue.samples[self.end] - self.queue.samples[self.start]

    @property
    def tokens_in_step(self) -> int:
        return self.queue.tokens[self.end] - self.queue.tokens[self.start]

    @property
    def samples_per_step(self) -> Fraction:
        return Fraction(self.plan.budget.samples, self.plan.steps)

    @property
    def steps_per_epoch(self) -> int:
        return self.plan.steps

    @property
    def steps_left_in_epoch(self) -> int:
        """At least, in an epoch that is open."""
        return max(1, self.goal - self.steps_done) - bool(self.in_step)

    @property
    def batches_done_in_epoch(self) -> int:
        return self.steps_done * self.shape.accumulation + self.in_step // self.shape.world_size

    @property
    def batches_left_in_step(self) -> int:
        return -self.in_step % self.plan.per_step // self.shape.world_size

    @property
    def seed_place(self) -> int:
        return self.dealt + self.shape.rank

    @property
    def most_skipped_samples(self) -> int:
        return 10**9

    @property
    def held(self) -> Array:
        undelivered = self.queue.batches[self.start + self.in_step if self.in_step else self.end :]
        return np.array([*chain.from_iterable(undelivered), *self.queue.waiting], np.int64)

    def can_draw(self, source: Blended, thresholds: Thresholds) -> bool:
        budget, per_step = self.plan.budget, self.plan.per_step
        if len(self.queue.batches) - self.end >= per_step:
            return True
        if (
            source.left_in_run(thresholds)
            >= (2 * len(budget.lengths) if budget.skips else 0) + per_step * budget.packer.most
        ):
            return True
        return len(_Refill(self, source.at(thresholds), thresholds).queue().batches) >= per_step

    def draw(self, source: Source, thresholds: Thresholds) -> tuple["TokenBatcher", Source]:
        plan, queue, goal, _, start, *counts = self
        source = source.at(thresholds)
        if len(queue.batches) - start < plan.per_step:
            refill = _Refill(self, source, thresholds)
            queue, goal, start, source = refill.queue(), refill.goal, 0, refill.source
        return TokenBatcher(plan, queue, goal, start, start + plan.per_step, *counts), source

    def hand_out(self, batches: int) -> tuple[list[int], "TokenBatcher"]:
        plan, queue, goal, start, end, in_step, steps_done, epoch, in_epoch, consumed, tokens, dealt = self
        rank, world_size = plan.shape.rank, plan.shape.world_size
        first, last = start + in_step, start + in_step + batches * world_size
        own = queue.batches[first + rank : last : world_size]
        samples = queue.samples[last] - queue.samples[first]
        in_epoch, steps_done = in_epoch + samples, steps_done + (last == end)
        if last == end and goal != _OPEN and steps_done >= goal:
            goal, steps_done, epoch, in_epoch = plan.steps, 0, epoch + 1, 0
        totals = consumed + samples, tokens + queue.tokens[last] - queue.tokens[first], dealt + last - first
        after = TokenBatcher(
            plan, queue, goal, start, end, (last - start) % plan.per_step, steps_done, epoch, in_epoch, *totals
        )
        return own[0].copy() if batches == 1 else list(chain.from_iterable(own)), after

    def skip(self, source: Source, thresholds: Thresholds, steps: int) -> tuple[Batcher, Source]:
        return skip_by_drawing(self, source, thresholds, steps)

    def resized(self, shape: BatchShape) -> "TokenBatcher":
        plan = Plan(self.plan.budget, shape)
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
            "global_batch_size": max(1, self.samples_in_step),
            "lengths": plan.budget.fingerprint,
            "max_tokens": plan.budget.max_tokens,
            "batches_per_step": plan.per_step,
            "plan": plan.budget.signature(plan.per_step),
            "counts": [self.goal, self.end - self.start, self.in_step, self.steps_done, self.dealt],
            "pass": list(queue.progress),
            # The last step's samples come first, then those that are queued, and then those in no batch.
            "batch_sizes": list(map(len, queue.batches[self.start :])),
            "samples": [*chain.from_iterable(queue.batches[self.start :]), *queue.waiting],
        }

    def settled(self, saved: Mapping[str, Any], source: Source) -> Source:
        return source

    def decode(self, saved: Mapping[str, Any], source: Source, messenger: Messenger, strict: bool) -> "TokenBatcher":
        plan, budget = self.plan, self.plan.budget
        if saved["kind"] != "tokens":
            raise mismatch_error(["its batches have a fixed size, and here dynamic_batching is enabled"])
        if saved["lengths"] != budget.fingerprint:
            raise mismatch_error(["the samples have other lengths"])
        edges = list(accumulate(saved["batch_sizes"], initial=0))
        parts = (saved["samples"][first:last] for first, last in pairwise([*edges, len(saved["samples"])]))
        *batches, waiting = ([sample for sample in part if sample >= 0] for part in parts)
        queue = _queued(budget, batches, waiting, _Progress(*saved["pass"]))
        goal, end, in_step, steps_done, dealt = saved["counts"]
        counts = (saved[key] for key in ("epoch", "epoch_samples", "consumed_samples", "consumed_tokens"))
        batcher = TokenBatcher(plan, queue, goal, 0, end, in_step, steps_done, *counts, dealt)  # type: ignore[call-arg]
        before, now = (saved["max_tokens"], saved["batches_per_step"]), (budget.max_tokens, plan.per_step)
        if before != now:
            change = "A step was {1} micro-batches of {0} tokens, and is now {3} of {2}.".format(*before, *now)
        elif list(saved["plan"]) != budget.signature(plan.per_step) or -1 in saved["samples"]:
            change = "The settings of dynamic_batching have changed, or the samples that an epoch holds."
        elif in_step % plan.shape.world_size:
            change = (
                f"{plan.shape.world_size} ranks cannot share the {end - in_step} micro-batches left of the saved step."
            )
        else:
            return batcher
        if saved["consumed_samples"]:
            rest = " The saved step ends where it was saved." * bool(in_step)
            messenger.warn(f"{change} No sample is lost or repeated, but the batches now differ.{rest}")
        return batcher._repacking(saved["plan"][-1])

    def _repacking(self, steps_before: int) -> "TokenBatcher":
        """Between steps, with all that is not delivered waiting again."""
        plan, queue, delivered = self.plan, self.queue, self.in_step or self.end
        waiting = np.array([*chain.from_iterable(queue.batches[delivered:]), *queue.waiting], np.int64)
        waiting, progress = plan.budget.usable(waiting).tolist(), queue.progress
        steps_done, goal = self.steps_done + bool(self.in_step), _OPEN
        if not plan.budget.is_pass:  # the same share of the epoch is done
            steps_done, goal = min(plan.steps - 1, -(-steps_done * plan.steps // steps_before)), plan.steps
        elif not steps_done and not waiting and (progress.is_over or not progress.samples):
            goal = plan.steps
        queue = _queued(
            plan.budget, queue.batches[:delivered], waiting, progress._replace(is_over=progress.is_over and not waiting)
        )
        return self._replace(queue=queue, goal=goal, end=delivered, in_step=0, steps_done=steps_done)

    def restart(self, saved: Mapping[str, Any], source: Source) -> "TokenBatcher":
        consumed = saved["consumed_samples"] + -saved["step_samples"] % saved["global_batch_size"]
        counts = {"epoch": saved["epoch"], "consumed": consumed, "consumed_tokens": saved["consumed_tokens"]}
        return self.at_start()._replace(
            queue=_queued(self.plan.budget, [], [], _Progress(saved["epoch"])), dealt=consumed, **counts
        )


class _Refill:
    """Works out a batcher's next queue, of a step's batches or more."""

    def __init__(self, batcher: TokenBatcher, source: Source, thresholds: Thresholds) -> None:
        self.source, self.goal, self._is_dry = source, batcher.goal, False
        self._batcher, self._thresholds, self._budget = batcher, thresholds, batcher.plan.budget
        self._batches, self._progress = batcher.queue.batches[batcher.end :], batcher.queue.progress

    def queue(self) -> _Queue:
        budget, per_step = self._budget, self._batcher.plan.per_step
        waiting = np.array(self._batcher.queue.waiting, np.int64)
        while len(self._batches) < per_step and not self._is_dry:
            if self._progress.is_over:
                self.source, self._progress = self.source.begin_epoch(), _Progress(self._progress.number + 1)
            if budget.is_pass:
                count = budget.even_count(self.source.left_in_pass, len(waiting))
            else:
                count = budget.count_from_pool(self.source.pool_size, len(waiting))
            ids, weights = budget.window(waiting, count, self._take, per_step)
            if budget.is_pass:
                packed, left = self._paced(weights, len(waiting))
            elif self._is_dry:  # all that is left is spread over whole steps
                ids = np.array([*chain.from_iterable(self._batches), *ids], np.int64)
                weights, self._batches = budget.weights(ids), []
                packed, left = budget.packer.pack_all(
                    weights, -(-budget.packer.fewest_batches(weights) // per_step) * per_step
                )
            else:
                packed, left = budget.packer.pack_most(weights, len(waiting))
            key = np.array([first_draw(self.source.rng_state)], np.uint64)
            order, listed = np.argsort(derive(key, np.arange(len(packed))), kind="stable"), ids.tolist()
            self._batches += [[listed[place] for place in packed[number]] for number in order.tolist()]
            waiting = ids[left]
        return _queued(budget, self._batches, waiting.tolist(), self._progress)

    def _take(self, count: int) -> Array:
        count = min(count, self.source.left_in_pass) if self._budget.is_pass else count
        if not count:
            return np.zeros(0, np.int64)
        ids, self.source = self.source.take(self._thresholds, count, None)
        self._is_dry = len(ids) < count
        return ids

    def _paced(self, weights: Array, overdue: int) -> tuple[Batches, list[int]]:
        """Packs a window of a pass, into more batches than it needs where the pass would else end before its epoch."""
        budget, packer, plan = self._budget, self._budget.packer, self._batcher.plan
        number, samples, tokens, _ = self._progress
        samples, tokens = samples + len(weights) - overdue, tokens + int(weights[overdue:].sum())
        self._progress = _Progress(number, samples, tokens, self.source.left_in_pass == 0)
        if self.goal == _OPEN:
            self._close_epoch(weights)
        owed = self._owed()
        if self._progress.is_over:
            packed, left = packer.pack_all(weights, owed)
            if number == self._batcher.epoch and (len(packed) > owed or left):
                budget.curriculum.messenger.warn_once(
                    f"An epoch's samples do not fit into its {plan.steps:,} steps, so the last few open the next epoch."
                )
            return packed, left
        packed, left = packer.pack_most(weights, overdue)
        # Its share of what is owed, so long as the rest keeps twice its usual room, and a sample for each batch.
        here, later = int(weights.sum()), max(0, budget.tokens - tokens)
        room = 2 * later * plan.steps * plan.per_step // budget.tokens + 2
        share = min(owed * here // max(1, here + later), owed - room)
        to_come = max(0, budget.samples - samples)
        if len(packed) >= max(share, owed - to_come // packer.fewest):
            return packed, left
        # Samples that make no batch of their own wait, or a batch would be lost with each window.
        kept = max(overdue, len(weights) - len(weights) % packer.fewest)
        packed, left = packer.pack_all(
            weights[:kept], max(share, owed - (to_come + len(weights) - kept) // packer.fewest)
        )
        return packed, [*left, *range(kept, len(weights))]

    def _owed(self) -> int:
        """The batches that this pass has still to make, to end with its epoch."""
        batcher, plan = self._batcher, self._batcher.plan
        if self.goal == _OPEN or (ahead := self._progress.number - batcher.epoch) < 0:
            return 0
        return (ahead * plan.steps + self.goal - batcher.steps_done) * plan.per_step - len(self._batches)

    def _close_epoch(self, weights: Array) -> None:
        batcher, per_step, packer = self._batcher, self._batcher.plan.per_step, self._budget.packer
        if self._progress.number > batcher.epoch:
            self.goal = batcher.steps_done + 1
        elif self._progress.number == batcher.epoch and self._progress.is_over:
            needed = -(-(len(self._batches) + packer.fewest_batches(weights)) // per_step)
            possible = (len(self._batches) + len(weights) // packer.fewest) // per_step
            self.goal = batcher.steps_done + max(1, min(needed, possible))
