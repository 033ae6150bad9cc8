"""A run's stages: the longest spans of steps that have the same thresholds in force, each with its clusters."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from curriculum_sampler.batching.batcher import Counts
from curriculum_sampler.errors import ConfigError
from curriculum_sampler.plans.plan import Difficulties
from curriculum_sampler.plans.timetable import Timetable
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters
from curriculum_sampler.pool.coverage import Stage
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.intersection import is_rising
from curriculum_sampler.report.plan.subject import Subject
from curriculum_sampler.stream.cursor import Cursor

_MAX_CUSTOM_STEPS = 10_000_000
# Each stage updates every cluster, and each new cut may add one.
_MAX_STAGES = 200_000
_MAX_STAGES_TIMES_CUTS = 20_000**2

# The first step, the last, and their thresholds. Neighbours may have the same.
Stretches = Iterator[tuple[int, int, Difficulties]]


class _Start(NamedTuple):
    """Of a stage."""

    step: int
    difficulties: Difficulties


def stretches_in_force(subject: Subject, steps: int, exact: bool) -> Stretches:
    """Those of the schedule, unless the pool runs ahead of it."""
    curriculum = subject.curriculum
    cursor = subject.run.cursor
    if not curriculum.pool.runs_ahead:
        return curriculum.plan.stretches(1, steps)
    if exact and (not curriculum.settings.has_full_steps or curriculum.plan.has_clock):
        return _read_off_the_stream(cursor, steps)
    if subject.sizes is not None:
        return _running_ahead_in_sizes(curriculum, subject.sizes, steps)
    return _running_ahead(curriculum, cursor.position.batcher.counts, steps)


def _read_off_the_stream(cursor: Cursor, steps: int) -> Stretches:
    position = cursor.position
    for step in range(1, steps + 1):
        position = position.after_step()
        yield step, step, position.source.difficulties


def _running_ahead_in_sizes(curriculum: Curriculum, sizes: Timetable, steps: int) -> Stretches:
    """As `_running_ahead`, for steps of several sizes. It takes an epoch to end with its last new sample."""
    plan = curriculum.plan
    pool = curriculum.pool
    for first, last, _ in plan.stretches(1, steps):
        while first <= last:
            before = sizes.reading_at(first).samples
            in_earlier_epochs = before - before % pool.epoch_size
            needed = min(math.ceil(sizes.reading_at(first + 1).samples - in_earlier_epochs), pool.epoch_size)
            difficulties = plan.difficulties(pool.first_step_admitting(needed, first, pool.grouping))

            pool_size = pool.grouping.count(pool.cuts(difficulties))
            last_supplied = sizes.last_step_within(in_earlier_epochs + pool_size, "samples") - 1
            end = min(last, max(first, last_supplied))
            yield first, end, difficulties
            first = end + 1


def _running_ahead(curriculum: Curriculum, counts: Counts, steps: int) -> Stretches:
    """Each step takes the first thresholds that admit all that its epoch has drawn by then."""
    plan = curriculum.plan
    pool = curriculum.pool
    batch = counts.samples_per_step
    per_epoch = counts.steps_per_epoch
    for first, last, scheduled in plan.stretches(1, steps):
        while first <= last:
            done_in_epoch = (first - 1) % per_epoch
            in_earlier_epochs = first - 1 - done_in_epoch
            needed = min(math.ceil((done_in_epoch + 1) * batch), pool.epoch_size)
            difficulties = plan.difficulties(pool.first_step_admitting(needed, first, pool.grouping))

            pool_size = pool.grouping.count(pool.cuts(difficulties))
            steps_supplied = per_epoch if pool_size == pool.epoch_size else min(per_epoch, pool_size // batch)
            suffices_for_good = steps_supplied == per_epoch and difficulties == scheduled
            end = last if suffices_for_good else min(last, in_earlier_epochs + steps_supplied)
            yield first, end, difficulties
            first = end + 1


def stages_of(
    curriculum: Curriculum, steps: int, stretches: Stretches, batch_of: Callable[[Clusters, Difficulties], float]
) -> Iterator[Stage]:
    _check_custom_schedules(curriculum, steps)
    past_the_end = _Start(steps + 1, {})
    clusters = NO_CLUSTERS
    for start, following in pairwise([*_starts(curriculum, stretches), past_the_end]):
        clusters = _clusters_from(start, curriculum, clusters)
        batch = batch_of(clusters, start.difficulties)
        yield Stage(start.step, following.step - 1, start.difficulties, clusters, batch)


def _check_custom_schedules(curriculum: Curriculum, steps: int) -> None:
    curriculum.plan.difficulties(1)  # fails at once if a custom schedule is not set
    has_custom = any(metric.schedule_type == "custom" for metric in curriculum.plan.metrics.values())
    if has_custom and steps > _MAX_CUSTOM_STEPS:
        raise ConfigError(f"A custom schedule is planned for at most {_MAX_CUSTOM_STEPS:,} steps.", "Give fewer steps.")


def _starts(curriculum: Curriculum, stretches: Stretches) -> list[_Start]:
    """All at once, so that too many are refused before any is worked out."""
    starts: list[_Start] = []
    cuts = set()
    for first, _, difficulties in stretches:
        if starts and starts[-1].difficulties == difficulties:
            continue
        starts.append(_Start(first, difficulties))
        cuts.add(curriculum.pool.cuts(difficulties))
        if len(starts) > min(_MAX_STAGES, _MAX_STAGES_TIMES_CUTS // len(cuts)):
            raise ConfigError(
                f"By step {first:,} the run has {len(starts):,} stages (different pools: {len(cuts):,}). A plan "
                f"takes up to {_MAX_STAGES:,} stages, and up to {_MAX_STAGES_TIMES_CUTS:,} stages times pools.",
                "Plan with a larger difficulty_step or fewer --steps. Training has no such limit.",
            )
    return starts


def _clusters_from(start: _Start, curriculum: Curriculum, before: Clusters) -> Clusters:
    pool = curriculum.pool
    if not pool.runs_ahead:
        return pool.admit(before, start.step, start.difficulties)
    # The clusters of a pool that runs ahead begin anew with each epoch.
    cuts = pool.cuts(start.difficulties)
    rises = is_rising([before.cuts or cuts, cuts])
    return pool.grouping.widen(before if rises else NO_CLUSTERS, cuts)
