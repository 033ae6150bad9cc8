"""A scaled-down copy of a run, for looking ahead at one that is too long to draw.

Each step of the copy stands for several of the run's, and each of its samples for several of the data's. It keeps the
run's own plan, and reads that at the steps and amounts that it stands for.
"""

import copy
import math
from dataclasses import replace
from typing import Any, cast

import numpy as np

from curriculum_sampler.config.batch import BatchShape
from curriculum_sampler.data.data import GivenData
from curriculum_sampler.data.filters import Filter
from curriculum_sampler.index.equal_lengths import equal_lengths
from curriculum_sampler.plans.blend import NO_CAP
from curriculum_sampler.plans.clock import START
from curriculum_sampler.pool.clusters import NO_CLUSTERS
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.opening import open_curriculum
from curriculum_sampler.pool.pool import Pool
from curriculum_sampler.pool.rules import Scale
from curriculum_sampler.stream.builder import first_position, new_batcher
from curriculum_sampler.stream.position import Position
from curriculum_sampler.stream.walk import unforeseeable_thresholds
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.messages import SILENT
from curriculum_sampler.support.numbers import divided_up

_SMALLEST_SCALED_STEP = 256  # in samples
_SMALL_STEP = 32
_MOST_FOR_SMALL_STEPS = 8  # times as many steps
_FEWEST_STEPS = 32
_FEWEST_SAMPLES = 2000  # of the data
_FEWEST_PER_SOURCE = 20
_MOST_SAMPLES = 2**20
_LEAST_WEIGHT = 2.0**-32
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def scale_for(position: Position, steps: int, most_steps: int, most_draws: int) -> Scale:
    """Choose one that makes a run of that many steps about as small as asked for."""
    samples = position.batcher.samples_per_step
    settings = position.curriculum.settings
    if settings.budget is None:
        divisible = math.gcd(int(samples), *settings.batch_sizes)
    else:
        divisible = 1 if settings.sampling.varies_accumulation else position.shape.batches_per_step
    batch = max(each for each in range(1, max(1, samples // _SMALLEST_SCALED_STEP) + 1) if divisible % each == 0)
    if settings.budget is None and samples < _SMALL_STEP:  # few samples would make a noisy mean
        most_steps *= min(_MOST_FOR_SMALL_STEPS, _SMALL_STEP // samples)
    own_steps = min(most_steps, max(_FEWEST_STEPS, most_draws * batch // samples))
    return Scale(divided_up(steps, own_steps), batch)


def scaled_down(position: Position, scale: Scale, holds_functions: bool) -> Position:
    """Give the start of the copy. What feedback has set by this position stays, and maybe what a function has."""
    real = position.curriculum
    plan = real.plan
    held = {
        name: value
        for name, value in unforeseeable_thresholds(position).items()
        if holds_functions or name not in plan.functions
    }
    given = _smaller_data(real, scale.amounts)
    settings = real.settings.for_a_copy(cast(int, given.num_samples) / real.data.num_samples)
    small = open_curriculum(settings, given, SILENT)
    small.pool.cache.folder = None
    blend = copy.copy(plan.blend)
    if blend is not None:
        blend.caps = np.where(blend.caps < NO_CAP, (blend.caps + scale.amounts // 2) // scale.amounts, NO_CAP)
    small = small.with_plan(replace(plan, settings=settings, blend=blend, held=held))
    small = small.under(real.rules._replace(generations=None, scale=scale))
    if settings.budget is not None:
        shape = BatchShape(1, position.shape.batches_per_step // scale.batch)
    elif settings.sampling.varies_accumulation:
        shape = BatchShape(1, int(position.batcher.samples_per_step) // scale.batch)
    else:
        shape = BatchShape(int(position.batcher.samples_per_step) // scale.batch)
    start = first_position(small, new_batcher(small, shape))
    if start.feedback is None or position.feedback is None:
        return start
    return start._replace(feedback=start.feedback._replace(shares=position.feedback.shares))


def _smaller_data(curriculum: Curriculum, factor: int) -> GivenData:
    data = curriculum.data
    layout = data.layout
    factor = max(min(factor, max(1, data.num_samples // _FEWEST_SAMPLES)), divided_up(data.num_samples, _MOST_SAMPLES))
    sizes = [data.num_samples] if layout is None else layout.sizes.tolist()
    ids = []
    scores: dict[str, list[Array]] = {}
    for number, size in enumerate(sizes):
        count = min(size, max(_FEWEST_PER_SOURCE, round(size / factor)))
        pool = curriculum.pool.members.get(number)
        local_ids, own_scores = _chosen(pool, size, count)
        ids.append(local_ids if layout is None else layout.ids(np.full(len(local_ids), number), local_ids))
        for name, values in own_scores.items():
            scores.setdefault(name, []).append(values)
        # A metric that the sources share needs a score for every sample.
        for name in data.indexes.keys() - own_scores.keys():
            scores.setdefault(name, []).append(np.zeros(len(local_ids), np.int64))
    all_ids = np.concatenate(ids)
    lengths: Any = None
    if data.lengths is not None:
        is_equal = data.lengths.are_all_equal and not data.lengths.widths
        lengths = equal_lengths(data.lengths.longest, len(all_ids)) if is_equal else data.lengths.as_argument(all_ids)
    sources = None if layout is None else dict(zip(layout.names, map(len, ids), strict=True))
    all_scores = {name: np.concatenate(parts) for name, parts in scores.items()}
    weights = None if data.weights is None else _weights_of_copy(data.weights.values[all_ids])
    return GivenData(len(all_ids), all_scores, lengths, sources, weights)


def _weights_of_copy(chosen: Array) -> Array:
    """The few samples of a pool that have a weight may not be among the chosen. So none of those is quite 0."""
    highest = float(chosen.max()) or 1
    return np.maximum(chosen.astype(np.float64), highest * _LEAST_WEIGHT)


def without_least_weights(of_copy: Array) -> Array:
    """Give the weights of a copy as the run has them."""
    return np.where(of_copy <= of_copy.max() * _LEAST_WEIGHT, 0, of_copy)


def spread(size: int, count: int) -> Array:
    """Give up to `count` places below `size`. A fixed distance could fall in with a pattern of the data."""
    if count >= size:
        return np.arange(size)
    numbers = np.arange(count)
    starts = (numbers * (size / count)).astype(np.int64)
    return np.asarray(starts + (numbers * _GOLDEN_RATIO % 1 * np.diff(starts, append=size)).astype(np.int64))


def _chosen(pool: Pool | None, size: int, count: int) -> tuple[Array, dict[str, Array]]:
    """Choose about `count` samples of a source, evenly over its first metric's ranking. Give their scores too."""
    places = spread(size, count)
    if pool is None or not pool.filters:
        return places, {}
    first, *others = pool.filters
    ids = first.easy_first.take(places).astype(np.int64)
    first.index.check_range(ids)
    if not others:
        return ids, {first.name: _scores_at(first, places)}
    # A tiny first pool must not be lost.
    opening = pool.grouping.widen(NO_CLUSTERS, pool.cuts(pool.plan.fixed_difficulties(START)))
    if opening.pool_size and opening.pool_size * count < _FEWEST_PER_SOURCE * size:
        ids = np.union1d(ids, opening.pool()[:1].astype(np.int64))
    return ids, {metric.name: _scores_at(metric, metric.places_of(ids)) for metric in pool.filters}


def _scores_at(metric: Filter, places: Array) -> Array:
    """Give the scores at these places. Without scores, the ranking alone counts."""
    index = metric.index
    places = len(index) - 1 - places.astype(np.int64) if metric.is_high_first else places.astype(np.int64)
    if index.values is None and not index.knows_ties:
        return places
    rows = index.offsets.searchsorted((places * index.offset_scale).astype(index.offsets.dtype), "right") - 1
    return rows if index.values is None else np.asarray(index.values[rows])
