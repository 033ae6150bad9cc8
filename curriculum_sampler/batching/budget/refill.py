"""Drawing windows and packing them, until the queue has a step.

Where an epoch is a pass, pass p is paced to end with epoch p, which has a few batches to spare: the last windows are
packed into more batches than they need. A pass that is late simply goes on into the next epoch.
"""

from abc import ABC, abstractmethod
from itertools import chain

import numpy as np

from curriculum_sampler.batching.budget.packing import Batches, Packer
from curriculum_sampler.batching.budget.queue import OPEN, Progress, Stock
from curriculum_sampler.order.shuffle.permutation import derive
from curriculum_sampler.order.source import Source, Thresholds
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.numbers import divided_up


class Refill(ABC):
    def __init__(self, stock: Stock, source: Source, thresholds: Thresholds) -> None:
        self.stock = stock
        self.sizing = stock.sizing
        self.budget = stock.sizing.budget
        self.thresholds = thresholds
        self.source = source
        self.goal = stock.goal
        self.progress = stock.queue.progress
        self.batches = stock.queue.batches[stock.first :]
        self.waiting = np.array(stock.queue.waiting, np.int64)
        self.is_dry = False

    def result(self) -> tuple[Stock, Source]:
        while len(self.batches) < self.sizing.per_step and not self.is_dry:
            if self.progress.is_over:
                self.source = self.source.begin_epoch()
                self.progress = Progress(self.progress.number + 1)
            self.add_window()
        limit = self.source.curriculum.length_limit(self.source.difficulties)
        queue = self.stock.queue.holding(self.batches, self.budget, limit)
        queue = queue._replace(waiting=self.waiting.tolist(), progress=self.progress)
        return self.stock._replace(queue=queue, first=0, goal=self.goal), self.source

    @abstractmethod
    def add_window(self) -> None:
        """Draw and pack one window, and queue its batches."""

    def with_the_queue(self, ids: Array) -> Array:
        """The queued samples and these, to be packed together."""
        queued = list(chain.from_iterable(self.batches))
        self.batches = []
        return np.concatenate([np.array(queued, np.int64), ids])

    def in_whole_steps(self, packer: Packer, costs: Array) -> tuple[Batches, list[int]]:
        steps = divided_up(packer.fewest_batches(costs), self.sizing.per_step)
        return packer.pack_all(costs, steps * self.sizing.per_step)

    def paced(self, packer: Packer, costs: Array, overdue: int, is_last: bool) -> tuple[Batches, list[int]]:
        """Packs a window of a pass, into more batches than it needs where the pass would else end before its epoch."""
        samples = self.progress.samples + len(costs) - overdue
        tokens = self.progress.tokens + int(costs[overdue:].sum())
        self.progress = Progress(self.progress.number, samples, tokens, is_last)
        if self.goal == OPEN:
            self._close_epoch(packer, costs)
        if is_last:
            return self._last_of_pass(packer, costs)

        owed = self.owed()
        part = self.part_of_owed(costs)

        def batches_due(samples_to_come: int) -> int:
            most_to_come = samples_to_come // packer.fewest
            return max(part, owed - most_to_come)

        packed, left = packer.pack_most(costs, overdue)
        undrawn = max(0, self.budget.samples - samples)
        if len(packed) >= batches_due(undrawn):
            return packed, left
        # Samples that make no batch of their own wait, or a batch would be lost with each window.
        kept = max(overdue, len(costs) - len(costs) % packer.fewest)
        put_off = range(kept, len(costs))
        packed, left = packer.pack_all(costs[:kept], batches_due(undrawn + len(put_off)))
        return packed, [*left, *put_off]

    def _last_of_pass(self, packer: Packer, costs: Array) -> tuple[Batches, list[int]]:
        owed = self.owed()
        packed, left = packer.pack_all(costs, owed)
        if self.progress.number == self.stock.epoch and (len(packed) > owed or left):
            self.budget.curriculum.messenger.warn_once(
                f"An epoch's samples do not fit into its {self.sizing.steps:,} steps, so the last few open the next "
                "epoch."
            )
        return packed, left

    def part_of_owed(self, costs: Array) -> int:
        """For the window that the pass has just drawn."""
        by_tokens = self.part_by(int(costs.sum()), self.progress.tokens, self.budget.tokens)
        # Where `max_batch_size` fills batches, short samples that are yet to come need more than their tokens say.
        by_samples = self.part_by(len(costs), self.progress.samples, self.budget.samples)
        return min(by_tokens, by_samples)

    def part_by(self, here: int, so_far: int, in_pass: int) -> int:
        """In proportion to these amounts, so long as the rest of the pass keeps twice its usual room."""
        owed = self.owed()
        later = max(0, in_pass - so_far)
        proportional = owed * here // max(1, here + later)
        room_for_later = 2 * later * self.sizing.steps * self.sizing.per_step // in_pass + 2
        return min(proportional, owed - room_for_later)

    def owed(self) -> int:
        """The batches that this pass has still to make, to end with its epoch."""
        epochs_ahead = self.progress.number - self.stock.epoch
        if self.goal == OPEN or epochs_ahead < 0:
            return 0
        steps = epochs_ahead * self.sizing.steps + self.goal - self.stock.steps_done
        return steps * self.sizing.per_step - len(self.batches)

    def _close_epoch(self, packer: Packer, costs: Array) -> None:
        stock = self.stock
        per_step = self.sizing.per_step
        if self.progress.number > stock.epoch:
            self.goal = stock.steps_done + 1
        elif self.progress.number == stock.epoch and self.progress.is_over:
            needed = divided_up(len(self.batches) + packer.fewest_batches(costs), per_step)
            possible = (len(self.batches) + len(costs) // packer.fewest) // per_step
            # A tight epoch leaves no sample behind. If need be, the next pass completes its last step.
            is_tight = self.sizing.first_goal == OPEN
            self.goal = stock.steps_done + max(1, needed if is_tight else min(needed, possible))


def shuffled(packed: Batches, ids: Array, key: int) -> Batches:
    """From batches of places in a window to batches of its ids, in random order."""
    lots = derive(np.array([key], np.uint64), np.arange(len(packed)))
    by_lot = np.argsort(lots, kind="stable").tolist()
    id_at = ids.tolist()
    return [[id_at[place] for place in packed[number]] for number in by_lot]
