"""What each stage of a run has seen and repeated: counted on the stream, or expected of the "once" order."""

from collections.abc import Iterator

import numpy as np

from curriculum_sampler.batching.budget.budget import Budget
from curriculum_sampler.order.source import delivered_lengths
from curriculum_sampler.plans.timetable import Timetable
from curriculum_sampler.pool.clusters import Clusters
from curriculum_sampler.pool.coverage import Outcome, Stage
from curriculum_sampler.report.plan.subject import Subject
from curriculum_sampler.report.plan.usage import Usage
from curriculum_sampler.stream.cursor import Cursor
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.run import Run
from curriculum_sampler.support.files import Array

_IDS_TALLIED_AT_ONCE = 2**18


class Repeats:
    """Deals a run's repeats out to its stages, in whole numbers of which none is negative."""

    def __init__(self) -> None:
        self._so_far = 0

    def added_by(self, draws: float, seen: float) -> int:
        """By the stage at whose end the run has these totals."""
        before = self._so_far
        self._so_far = max(before, round(draws - seen))
        return self._so_far - before


class _Tally:
    def __init__(self, num_samples: int, first_clusters: Clusters) -> None:
        self.draws = 0
        self.seen = 0
        self._is_seen = np.zeros(num_samples, bool)
        self._is_easiest = np.zeros(num_samples, bool)
        self._is_easiest[first_clusters.pool()] = True
        self._easiest_samples = first_clusters.pool_size
        self._easiest_draws = 0

    def add(self, ids: Array) -> None:
        self.draws += len(ids)
        self._easiest_draws += int(self._is_easiest[ids].sum())
        new_ids = ids[~self._is_seen[ids]]
        self.seen += len(np.unique(new_ids))
        self._is_seen[ids] = True

    @property
    def easiest_visits(self) -> float:
        return self._easiest_draws / self._easiest_samples


def counted(run: Run, estimates: Iterator[Outcome]) -> Iterator[tuple[Outcome, Usage]]:
    """Draws the whole run. The estimates give its stages, and what they admit."""
    cursor = run.cursor
    budget = run.budget
    position = cursor.position
    for estimate in estimates:
        stage = estimate.stage
        if stage.first == 1:
            tally = _Tally(position.curriculum.data.num_samples, stage.clusters)
        usage = Usage()
        ids: list[int] = []
        for step in range(stage.first, stage.last + 1):
            step_ids, position = _next_step(cursor, budget, position, usage)
            ids += step_ids
            if step == stage.last or len(ids) >= _IDS_TALLIED_AT_ONCE:
                tally.add(np.array(ids))
                ids = []
        yield Outcome(stage, tally.easiest_visits, tally.seen, estimate.admitted, tally.draws), usage


def _next_step(cursor: Cursor, budget: Budget | None, position: Position, usage: Usage) -> tuple[list[int], Position]:
    """Under a budget, its micro-batches are added to `usage`."""
    if budget is None:
        return cursor.peek(position, cursor.shape.accumulation)
    batches, position = cursor.peek_step(position)
    ids: list[int] = []
    for batch in batches:
        usage.add_batch(delivered_lengths(position.source, np.array(batch)), budget)
        ids += batch
    return ids, position


class _ExpectedOnce:
    """Follows a sample of the first pool through the stages."""

    def __init__(self, batch: float, steps_per_epoch: int, epoch_size: int) -> None:
        self._batch = batch
        self._per_epoch = steps_per_epoch
        self._epoch_size = epoch_size
        self._visits_in_ended_epochs = 0.0
        self._chance_unseen = 1.0  # in this epoch
        self._opening_pool = 0  # of this epoch

    @property
    def easiest_visits(self) -> float:
        return self._visits_in_ended_epochs + 1 - self._chance_unseen

    def follow(self, stage: Stage) -> None:
        pool = stage.clusters.pool_size
        step = stage.first - 1
        while step < stage.last:
            left_in_stage = stage.last - step
            done_in_epoch = step % self._per_epoch
            if not done_in_epoch and left_in_stage >= self._per_epoch:
                steps = left_in_stage - left_in_stage % self._per_epoch  # whole epochs
                self._visits_in_ended_epochs += steps * self._batch / pool
            else:
                steps = min(left_in_stage, self._per_epoch - done_in_epoch)
                self._follow_in_epoch(pool, done_in_epoch, steps)
            step += steps

    def _follow_in_epoch(self, pool: int, done: int, steps: int) -> None:
        """These steps leave each admitted sample unseen with the chance `unseen after / unseen before`."""
        if not done:
            self._opening_pool = pool
        unseen_before = pool - done * self._batch
        unseen_after = max(0, pool - (done + steps) * self._batch)
        self._chance_unseen = self._chance_unseen * unseen_after / unseen_before if unseen_after else 0
        if done + steps == self._per_epoch:
            # The last batch is filled from the pool that opened the epoch.
            filling = max(0, self._per_epoch * self._batch - self._epoch_size)
            self._visits_in_ended_epochs = self.easiest_visits + filling / self._opening_pool
            self._chance_unseen = 1.0

    def seen_after(self, step: int) -> float:
        """The epochs after the first add nothing to it, but for what `drop_last` has left out."""
        epochs, done_in_epoch = divmod(step, self._per_epoch)
        missed = self._missed_by(self._per_epoch) ** epochs * self._missed_by(done_in_epoch)
        return self._epoch_size * (1 - missed)

    def _missed_by(self, steps: int) -> float:
        """The share of the data that an epoch's first steps do not draw."""
        return max(0, 1 - steps * self._batch / self._epoch_size)


def expected_once(subject: Subject, stages: Iterator[Stage]) -> Iterator[Outcome]:
    """Where steps differ in size, it goes as if each sample were a step."""
    counts = subject.run.cursor.position.batcher.counts
    epoch_size = subject.curriculum.pool.epoch_size
    sizes = subject.sizes
    if sizes is None:
        expected = _ExpectedOnce(float(counts.samples_per_step), counts.steps_per_epoch, epoch_size)
    else:
        expected = _ExpectedOnce(1, epoch_size, epoch_size)
    admitted = 0
    for stage in stages:
        followed = stage if sizes is None else _in_samples(stage, sizes)
        expected.follow(followed)
        admitted = max(admitted, stage.clusters.pool_size)
        yield Outcome(stage, expected.easiest_visits, expected.seen_after(followed.last), admitted)


def _in_samples(stage: Stage, sizes: Timetable) -> Stage:
    before = int(sizes.reading_at(stage.first).samples)
    return stage._replace(first=before + 1, last=int(sizes.reading_at(stage.last + 1).samples))
