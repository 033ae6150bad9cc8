"""How much of the data a run of the keyed order can expect to see, and what to say if that is not all of it."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.plan import Difficulties
from curriculum_sampler.support.limits import MAX_STEPS

# A smaller share of the data is not worth a warning.
_UNSEEN_SHARE = 0.01
# A sampler that is being made looks at this many steps of its run, and scans at most this many ids to do so.
_LOOKS, _SCANNED_IDS = 128, 2**24


class Stage(NamedTuple):
    first: int
    last: int
    difficulties: Difficulties
    clusters: Clusters
    batch: float  # samples per step

    @property
    def steps(self) -> int:
        return self.last - self.first + 1

    @property
    def draws(self) -> float:
        return self.steps * self.batch


class Outcome(NamedTuple):
    stage: Stage
    easiest_visits: float  # so far, and on average, to the samples of the first pool
    seen: float
    admitted: int  # at any time so far
    draws: float | None = None  # so far, where they were counted


def expected(stages: Iterable[Stage]) -> Iterator[Outcome]:
    """Each admitted sample has the same chance, so a stage adds `draws / pool` passes to every admitted cluster.

    A pass has no repeats: after p passes, a share min(p, 1) of the cluster is seen. A split starts new passes, which
    know nothing of the earlier ones, so the chances of being missed by each multiply.
    """
    before = NO_CLUSTERS
    # Per cluster: passes since it was made, the share that was unseen at that time, visits in all, and 1 if first.
    passes, unseen_at_birth, visits, is_first = np.zeros((4, 0))
    unseen = unseen_at_birth
    for stage in stages:
        clusters = stage.clusters
        if clusters is not before:
            passes, visits, fresh = clusters.inherit(passes), clusters.inherit(visits), clusters.fresh(before)
            is_first = clusters.inherit(is_first) if len(before) else clusters.admitted * 1.0
            unseen_at_birth = clusters.inherit(unseen_at_birth)
            passes[fresh], unseen_at_birth[fresh] = 0, clusters.inherit(unseen, 1)[fresh]
        gain = clusters.admitted * ((stage.last - stage.first + 1) * stage.batch / clusters.pool_size)
        before, passes, visits = clusters, passes + gain, visits + gain
        unseen, first_sizes = unseen_at_birth * (1 - np.minimum(passes, 1)), clusters.sizes * is_first
        easiest_visits = float(first_sizes @ visits / first_sizes.sum())
        yield Outcome(stage, easiest_visits, float(clusters.sizes @ (1 - unseen)), int(clusters.sizes @ (visits > 0)))


def expected_unseen_first(stages: Iterable[Stage]) -> Iterator[Outcome]:
    """As `expected`, where a stage draws the admitted samples that were never seen before it repeats any."""
    before = NO_CLUSTERS
    unseen, visits, is_first, was_admitted = np.zeros((4, 0))  # per cluster; `unseen` is a share of it
    for stage in stages:
        clusters = stage.clusters
        if clusters is not before:
            unseen = clusters.inherit(unseen, 1)
            visits = clusters.inherit(visits)
            was_admitted = clusters.inherit(was_admitted)
            is_first = clusters.inherit(is_first) if len(before) else clusters.admitted * 1.0
        before = clusters
        draws = (stage.last - stage.first + 1) * stage.batch
        available = float(clusters.pool_sizes @ unseen)
        newly_seen = clusters.admitted * unseen * (min(1, draws / available) if available else 0)
        unseen = unseen - newly_seen
        visits = visits + newly_seen + clusters.admitted * (max(0, draws - available) / clusters.pool_size)
        was_admitted = np.maximum(was_admitted, clusters.admitted)
        first_sizes = clusters.sizes * is_first
        easiest_visits = float(first_sizes @ visits / first_sizes.sum())
        yield Outcome(stage, easiest_visits, float(clusters.sizes @ (1 - unseen)), int(clusters.sizes @ was_admitted))


def expected_in_order(curriculum: Curriculum, stages: Iterable[Stage]) -> Iterator[Outcome]:
    """For a curriculum that does not run ahead."""
    return (expected_unseen_first if curriculum.order.gives_unseen_first else expected)(stages)


def unseen_warning(curriculum: Curriculum, steps: int, batch: float, seen: float, admitted: int) -> str | None:
    """It tells a run that is shorter than the data from one that spends its steps on repeats."""
    size, draws = curriculum.data.num_samples, round(steps * batch)
    if curriculum.pool.runs_ahead:  # and would have reached them all
        admitted = curriculum.pool.epoch_size
    if admitted - seen <= _UNSEEN_SHARE * size:
        return None
    causes, remedies = [], []
    if admitted - draws > _UNSEEN_SHARE * size:
        causes.append(
            f"the run is shorter than the data, since {steps:,} steps of {batch:,.0f} draw {draws:,} of the "
            f"{admitted:,} samples that it admits"
        )
        remedies.append(f"Train for {math.ceil(admitted / batch):,} steps or more to see them all.")
    if min(admitted, draws) - seen > _UNSEEN_SHARE * size or not causes:
        causes.append(
            f"about {max(0, draws - round(seen)):,} of the {draws:,} draws of its {steps:,} steps are repeats"
        )
        train_longer = f"train longer ({curriculum.messenger.wording.epochs_keyword})"
        if curriculum.order.gives_unseen_first or not all(
            metric.is_foreseeable for metric in curriculum.plan.metrics.values()
        ):
            remedies.append(f"Admit more samples sooner, or {train_longer}.")
        else:
            remedies.append(
                'Set "order" to "once", which repeats no sample while an admitted one is unseen, '
                f"or {train_longer} or shorten the ramp."
            )
    return f"{1 - seen / size:.1%} of the data is never seen: {', and '.join(causes)}. {' '.join(remedies)}"


def short_run_warning(curriculum: Curriculum, steps: int, batch: float) -> str | None:
    order = curriculum.order
    if order.gives_unseen_first or order.is_deepspeeds or curriculum.data.layout is not None:
        return None
    if not curriculum.pool.filters or not curriculum.pool.is_foreseeable:
        return None
    # A pool that stays for a whole pass is seen whole.
    last_pass, names = (
        steps - int(curriculum.data.num_samples // batch),
        [each.name for each in curriculum.pool.filters],
    )
    rises = not curriculum.pool.has_window and not any(each.config.falls for each in curriculum.pool.filters)
    if steps >= MAX_STEPS or (rises and last_pass > 0 and _same(curriculum, names, last_pass, steps)):
        return None
    if len(names) > 1 and not rises and curriculum.data.num_samples * _LOOKS > _SCANNED_IDS:
        return None
    outcomes = list(expected(_some_stages(curriculum, steps, batch, rises)))
    warning = outcomes and unseen_warning(curriculum, steps, batch, outcomes[-1].seen, outcomes[-1].admitted)
    return f"This run is too short to see what it admits. By estimate, {warning}" if warning else None


def _same(curriculum: Curriculum, names: list[str], early: int, late: int) -> bool:
    before, after = curriculum.plan.fixed_difficulties(early), curriculum.plan.fixed_difficulties(late)
    return all(before[name] == after[name] for name in names)


def _some_stages(curriculum: Curriculum, steps: int, batch: float, rises: bool) -> Iterator[Stage]:
    """The run as it looks from evenly spread steps."""
    edges = sorted({steps * look // _LOOKS for look in range(_LOOKS + 1)})
    clusters, grouping = NO_CLUSTERS, curriculum.pool.grouping
    for done, last in pairwise(edges):
        difficulties = curriculum.plan.fixed_difficulties((done + 1 + last) // 2)
        if (cuts := curriculum.pool.cuts(difficulties)) != clusters.cuts:
            clusters = (grouping.widen if rises else grouping.refine)(clusters, cuts)
        if not clusters.pool_size:  # which is that step's error
            return
        yield Stage(done + 1, last, difficulties, clusters, batch)
