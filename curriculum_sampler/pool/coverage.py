"""How much of the data a run of the keyed order can expect to see, and what to say if that is not all of it."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from curriculum_sampler.plans.plan import Difficulties
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.limits import MAX_STEPS

# A smaller share of the data is not worth a warning.
_UNSEEN_SHARE = 0.01
# A sampler that is being made looks at this many steps of its run, and scans at most this many ids to do so.
_LOOKS = 128
_SCANNED_IDS = 2**24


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
    # These have a value per cluster. Its birth is its admission, or the split that made it.
    passes = np.zeros(0)  # since its birth
    visits = np.zeros(0)  # to each of its samples, in all
    unseen = np.zeros(0)  # as a share of it
    unseen_at_birth = np.zeros(0)
    is_first = np.zeros(0)
    for stage in stages:
        clusters = stage.clusters
        if clusters is not before:
            fresh = clusters.fresh(before)
            passes = clusters.inherit(passes)
            passes[fresh] = 0
            visits = clusters.inherit(visits)
            unseen_at_birth = clusters.inherit(unseen_at_birth)
            unseen_at_birth[fresh] = clusters.inherit(unseen, 1)[fresh]
            is_first = _in_first_pool(clusters, before, is_first)
        before = clusters
        gain = clusters.admitted * (stage.draws / clusters.pool_size)
        passes = passes + gain
        visits = visits + gain
        unseen = unseen_at_birth * (1 - np.minimum(passes, 1))
        yield _outcome(stage, is_first, visits, unseen, was_admitted=visits > 0)


def expected_unseen_first(stages: Iterable[Stage]) -> Iterator[Outcome]:
    """As `expected`, where a stage draws the admitted samples that were never seen before it repeats any."""
    before = NO_CLUSTERS
    # These have a value per cluster.
    visits = np.zeros(0)
    unseen = np.zeros(0)  # as a share of it
    was_admitted = np.zeros(0)
    is_first = np.zeros(0)
    for stage in stages:
        clusters = stage.clusters
        if clusters is not before:
            unseen = clusters.inherit(unseen, 1)
            visits = clusters.inherit(visits)
            was_admitted = clusters.inherit(was_admitted)
            is_first = _in_first_pool(clusters, before, is_first)
        before = clusters
        available = float(clusters.pool_sizes @ unseen)
        chance = min(1, stage.draws / available) if available else 0
        newly_seen = clusters.admitted * unseen * chance
        repeats_per_sample = max(0, stage.draws - available) / clusters.pool_size
        unseen = unseen - newly_seen
        visits = visits + newly_seen + clusters.admitted * repeats_per_sample
        was_admitted = np.maximum(was_admitted, clusters.admitted)
        yield _outcome(stage, is_first, visits, unseen, was_admitted)


def _in_first_pool(clusters: Clusters, before: Clusters, flags_before: Array) -> Array:
    """1 or 0 for each cluster."""
    return clusters.inherit(flags_before) if len(before) else clusters.admitted.astype(float)


def _outcome(stage: Stage, is_first: Array, visits: Array, unseen: Array, was_admitted: Array) -> Outcome:
    """From values per cluster."""
    sizes = stage.clusters.sizes
    first_sizes = sizes * is_first
    return Outcome(
        stage,
        easiest_visits=float(first_sizes @ visits / first_sizes.sum()),
        seen=float(sizes @ (1 - unseen)),
        admitted=int(sizes @ was_admitted),
    )


def expected_coverage(curriculum: Curriculum, stages: Iterable[Stage]) -> Iterator[Outcome]:
    """For a curriculum that does not run ahead."""
    return expected_unseen_first(stages) if curriculum.order.gives_unseen_first else expected(stages)


def unseen_warning(curriculum: Curriculum, steps: int, batch: float, seen: float, admitted: int) -> str | None:
    """Warn of a run that spends its steps on repeats. One that is merely shorter than its data is meant to be."""
    size = curriculum.data.num_samples
    draws = round(steps * batch)
    if curriculum.pool.runs_ahead:  # and would have reached them all
        admitted = curriculum.pool.epoch_size
    lost_to_repeats = min(admitted, draws) - seen
    if lost_to_repeats <= _UNSEEN_SHARE * size:
        return None
    repeats = max(0, draws - round(seen))
    return (
        f"{1 - seen / size:.1%} of the data is never seen: about {repeats:,} of the {draws:,} draws of its {steps:,} "
        f"steps are repeats. {_remedy_for_repeats(curriculum)}"
    )


def _remedy_for_repeats(curriculum: Curriculum) -> str:
    is_in_tokens = curriculum.settings.sampling.total_tokens is not None
    length_key = "total_tokens" if is_in_tokens else curriculum.messenger.wording.epochs_keyword
    train_longer = f"train longer ({length_key})"
    is_foreseeable = all(metric.is_foreseeable for metric in curriculum.plan.metrics.values())
    if curriculum.order.gives_unseen_first or not is_foreseeable:
        return f"Admit more samples sooner, or {train_longer}."
    return (
        'Set "order" to "once", which repeats no sample while an admitted one is unseen, '
        f"or {train_longer} or shorten the ramp."
    )


def has_short_run_warning(curriculum: Curriculum) -> bool:
    """Whether `short_run_warning` is for this kind of run."""
    order = curriculum.order
    if order.may_run_ahead or order.is_deepspeeds or curriculum.data.layout is not None:
        return False
    return bool(curriculum.pool.filters) and curriculum.pool.is_foreseeable


def short_run_warning(curriculum: Curriculum, steps: int, batch: float) -> str | None:
    pool = curriculum.pool
    rises = not pool.has_window and not any(each.config.falls for each in pool.filters)
    if steps >= MAX_STEPS or (rises and _ends_with_a_whole_pass(curriculum, steps, batch)):
        return None
    scans_at_each_look = len(pool.filters) > 1 and not rises
    if scans_at_each_look and curriculum.data.num_samples * _LOOKS > _SCANNED_IDS:
        return None

    outcomes = list(expected(_some_stages(curriculum, steps, batch, rises)))
    if not outcomes:
        return None
    end = outcomes[-1]
    warning = unseen_warning(curriculum, steps, batch, end.seen, end.admitted)
    return f"This run is too short to see what it admits. By estimate, {warning}" if warning else None


def _ends_with_a_whole_pass(curriculum: Curriculum, steps: int, batch: float) -> bool:
    """Under thresholds that only rise. A pool that stays for a whole pass is seen whole."""
    start_of_pass = steps - int(curriculum.data.num_samples // batch)
    if start_of_pass <= 0:
        return False
    at_start = curriculum.plan.fixed_difficulties(start_of_pass)
    at_end = curriculum.plan.fixed_difficulties(steps)
    return all(at_start[each.name] == at_end[each.name] for each in curriculum.pool.filters)


def _some_stages(curriculum: Curriculum, steps: int, batch: float, rises: bool) -> Iterator[Stage]:
    """The run as it looks from evenly spread steps."""
    edges = sorted({steps * look // _LOOKS for look in range(_LOOKS + 1)})
    grouping = curriculum.pool.grouping
    regroup = grouping.widen if rises else grouping.refine
    clusters = NO_CLUSTERS
    for done, last in pairwise(edges):
        first = done + 1
        difficulties = curriculum.plan.fixed_difficulties((first + last) // 2)
        cuts = curriculum.pool.cuts(difficulties)
        if cuts != clusters.cuts:
            clusters = regroup(clusters, cuts)
        if not clusters.pool_size:  # which is that step's error
            return
        yield Stage(first, last, difficulties, clusters, batch)
