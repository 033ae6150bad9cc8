"""Counts what a run draws from its start, on the run itself or on a scaled-down copy of it."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from curriculum_sampler.batching.step import Step
from curriculum_sampler.plans.clock import START
from curriculum_sampler.plans.plan import Difficulties
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.pool import Pool
from curriculum_sampler.stream.ending import Ending
from curriculum_sampler.stream.position import Position
from curriculum_sampler.support.files import Array

_ROUNDING_OF_A_SIZE = 0.1


class Tally(NamedTuple):
    """The figures after one step that was drawn, in the run's own amounts. All count from the run's start."""

    step: int
    samples: float
    tokens: float
    padded_tokens: float
    batches: float
    seen: float
    easiest_visits: float  # to each sample of the first pool; of a mixture, in its most repeated source
    ahead: Difficulties | None = None  # the step's thresholds, where they have run ahead of the schedules


class BySource(NamedTuple):
    """Holds arrays with an entry per source. A run without a mixture has one."""

    samples: Array
    tokens: Array
    easiest_visits: Array


class Moment(NamedTuple):
    before: Position  # of the run that is drawn
    after: Position
    tally: Tally
    by_source: BySource
    visits: Array  # to each sample that is drawn from; only flags without weights. Later moments change it in place.


def tally_of(real: Curriculum, start: Position, ending: Ending) -> Iterator[Moment]:
    """Draw every step from `start`, which is that of the real run or of its copy."""
    own = start.curriculum
    scale = own.rules.scale
    layout = own.data.layout
    real_sizes = _sizes(real)
    per_source = partial(np.bincount, minlength=len(real_sizes))
    first_pools = _sizes_of_first_pools(real)
    is_easiest = _flags_of_first_pools(own)
    # A tiny source is not scaled down as far as the draws are, so the run sees more of it than its copy does.
    data_factors = real_sizes / np.maximum(1, _sizes(own))
    is_to_scale = np.abs(data_factors / scale.amounts - 1) < _ROUNDING_OF_A_SIZE
    seen_factors = np.where(is_to_scale, data_factors, scale.amounts)

    visits = np.zeros(own.data.num_samples, bool if own.data.weights is None else np.uint32)
    seen = samples = tokens = easiest_draws = np.zeros(len(real_sizes))
    padded_tokens = batches = 0
    position = start
    while not ending.is_over(position):
        before = position
        position = position.after_step()
        step = position.current
        ids = step.batches.ids
        lengths = own.lengths_of(ids, step.difficulties)
        sources = np.zeros(len(ids), np.intp) if layout is None else layout.sources_of(ids)
        new_ids, firsts, copies = np.unique(ids, return_index=True, return_counts=True)
        seen = seen + per_source(sources[firsts], visits[new_ids] == 0) * seen_factors
        visits[new_ids] += copies.astype(visits.dtype)
        samples = samples + per_source(sources) * scale.amounts
        tokens = tokens + per_source(sources, lengths) * scale.amounts
        easiest_draws = easiest_draws + per_source(sources, is_easiest[ids]) * scale.amounts
        padded_tokens += _padded_tokens(own, step, lengths) * scale.amounts
        batches += step.batch_count * scale.amounts

        easiest_visits = easiest_draws / first_pools
        has_run_ahead = own.order_kind.may_run_ahead and step.difficulties != before.next_targets()[0].difficulties
        tally = Tally(
            step=position.step * scale.steps,
            samples=float(samples.sum()),
            tokens=float(tokens.sum()),
            padded_tokens=padded_tokens,
            batches=batches,
            seen=float(np.minimum(seen, real_sizes).sum()),
            easiest_visits=float(easiest_visits.max()),
            ahead=step.difficulties if has_run_ahead else None,
        )
        yield Moment(before, position, tally, BySource(samples, tokens, easiest_visits), visits)


def _sizes(curriculum: Curriculum) -> Array:
    layout = curriculum.data.layout
    return np.array([curriculum.data.num_samples]) if layout is None else layout.sizes


def _first_pool(pool: Pool) -> Clusters:
    cuts = pool.cuts(pool.plan.difficulties(START))
    clusters = pool.grouping.widen(NO_CLUSTERS, cuts)
    if not clusters.pool_size and pool.runs_ahead:
        return pool.grouping.widen(NO_CLUSTERS, pool.cuts(pool.first_admitting(1, START, pool.grouping)))
    return clusters


def _sizes_of_first_pools(curriculum: Curriculum) -> Array:
    """A source without a first pool counts whole."""
    sizes = np.maximum(1, _sizes(curriculum))
    for number, pool in curriculum.pool.members.items():
        sizes[number] = _first_pool(pool).pool_size or sizes[number]
    return sizes


def _flags_of_first_pools(curriculum: Curriculum) -> Array:
    layout = curriculum.data.layout
    flags = np.ones(curriculum.data.num_samples, bool)
    for number, pool in curriculum.pool.members.items():
        clusters = _first_pool(pool)
        if pool.filters and clusters.pool_size:
            ids = clusters.pool().astype(np.int64)
            flags[slice(None) if layout is None else layout.rows(number)] = False
            flags[ids if layout is None else layout.ids(np.full(len(ids), number), ids)] = True
    return flags


def _padded_tokens(curriculum: Curriculum, step: Step, lengths: Array) -> int:
    keys = curriculum.settings.budget
    if keys is None:
        return 0
    starts = np.array(step.batches.starts)
    is_padded = keys.cost == "padded"
    widths = (np.maximum if is_padded else np.add).reduceat(lengths.astype(np.int64), starts[:-1])
    widths += -widths % keys.pad_to_multiple_of
    return int(widths @ np.diff(starts) if is_padded else widths.sum())
