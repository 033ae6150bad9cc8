"""What each source of a mixture gives over a run, slice by slice: counted on the stream, or expected."""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from curriculum_sampler.pool.clusters import NO_CLUSTERS
from curriculum_sampler.pool.coverage import Stage, expected_in_order
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.mixture.blend import normalised
from curriculum_sampler.pool.mixture.curriculum import MixedCurriculum
from curriculum_sampler.pool.plan import Difficulties
from curriculum_sampler.pool.truncation import LengthLimit, limited
from curriculum_sampler.stream.run import Run
from curriculum_sampler.stream.sources.source import delivered_lengths
from curriculum_sampler.support.files import Array

_MOST_STRETCHES, _EVEN_SLICES, _SLICES_PER_RAMP = 256, 64, 16


class Slice(NamedTuple):
    """The arrays have a value per source."""

    first: int
    last: int
    difficulties: Difficulties
    samples: Array
    tokens: Array
    seen: Array  # so far
    easiest_visits: Array  # so far, to each sample of the source's first pool


def slices(curriculum: MixedCurriculum, steps: int) -> list[tuple[int, int]]:
    firsts = {first for first, _, _ in islice(curriculum.plan.stretches(1, steps), _MOST_STRETCHES + 1)}
    if len(firsts) > _MOST_STRETCHES:
        firsts = {1 + steps * part // _MOST_STRETCHES for part in range(_MOST_STRETCHES)}
    firsts |= {1 + steps * part // _EVEN_SLICES for part in range(_EVEN_SLICES)}
    for stage in curriculum.blend.stages:
        firsts |= {stage.first + stage.ramp * part // _SLICES_PER_RAMP for part in range(_SLICES_PER_RAMP + 1)}
    edges = [*sorted(first for first in firsts if first <= steps), steps + 1]
    return [(first, following - 1) for first, following in pairwise(edges)]


def counted(run: Run, curriculum: MixedCurriculum, steps: int) -> Iterator[Slice]:
    cursor = run.cursor
    layout, position, count = curriculum.layout, cursor.position, len(curriculum.layout.names)
    is_seen, is_easiest = np.zeros(layout.size, bool), np.ones(layout.size, bool)
    first_pools, seen, visits = np.maximum(1, layout.sizes), np.zeros(count), np.zeros(count)
    for number, member in curriculum.members.items():
        clusters = member.pool.grouping.widen(NO_CLUSTERS, member.pool.cuts(member.plan.difficulties(1)))
        if clusters.pool_size:
            is_easiest[layout.rows(number)], first_pools[number] = False, clusters.pool_size
            is_easiest[layout.ids(np.full(clusters.pool_size, number), clusters.pool().astype(np.int64))] = True
    for first, last in slices(curriculum, steps):
        drawn: list[Array] = []
        lengths: list[Array] = []
        while position.step < last and not cursor.ending.is_over(position):
            step_ids, position = cursor.peek(position, cursor.shape.accumulation)
            drawn.append(np.array(step_ids))
            lengths.append(delivered_lengths(position.source, drawn[-1]))
        if not drawn:
            return
        sources = layout.sources_of(ids := np.concatenate(drawn))
        seen = seen + np.bincount(layout.sources_of(np.unique(ids[~is_seen[ids]])), minlength=count)
        visits, is_seen[ids] = visits + np.bincount(sources, is_easiest[ids], count) / first_pools, True
        amounts = np.bincount(sources, minlength=count), np.bincount(sources, np.concatenate(lengths), count)
        yield Slice(first, position.step, position.source.difficulties, *amounts, seen, visits)


class _MeanLengths:
    """Of each source's samples, as they are cut at a step."""

    def __init__(self, curriculum: MixedCurriculum) -> None:
        self._curriculum = curriculum
        self._by_limit: dict[LengthLimit | None, Array] = {}

    def __call__(self, step: int) -> Array:
        curriculum, layout = self._curriculum, self._curriculum.layout
        if curriculum.data.lengths is None:
            return np.zeros(len(layout.names))
        limit = curriculum.length_limit(curriculum.plan.difficulties(step))
        if limit not in self._by_limit:
            lengths = (curriculum.data.lengths.values[layout.rows(number)] for number in range(len(layout.names)))
            tokens = np.array([limited(each, limit).sum(dtype=np.int64) for each in lengths])
            self._by_limit[limit] = np.maximum(1, tokens / np.maximum(1, layout.sizes))
        return self._by_limit[limit]


def estimated(run: Run, curriculum: MixedCurriculum, steps: int) -> list[Slice]:
    """Each source's samples are taken to have its mean length, whatever the thresholds admit."""
    sizes = np.maximum(1, curriculum.layout.sizes)
    means_at = _MeanLengths(curriculum)
    spans = list(_expected_samples(run, curriculum, steps, means_at))
    drawn = np.cumsum([samples for _, _, samples in spans], axis=0)
    seen, visits = np.minimum(drawn, sizes), drawn / sizes
    for number, member in curriculum.members.items():
        if member.pool.runs_ahead:
            seen[:, number] = np.minimum(drawn[:, number], member.pool.epoch_size)
            visits[:, number] = drawn[:, number] / member.pool.epoch_size
        elif len(active := np.flatnonzero([samples[number] for _, _, samples in spans])):
            seen[:, number] = visits[:, number] = 0
            own = [(spans[at][0], spans[at][1], spans[at][2][number]) for at in active]
            for at, outcome in zip(active, expected_in_order(member, _stages(member, own)), strict=True):
                seen[at:, number], visits[at:, number] = outcome.seen, outcome.easiest_visits
    return [
        Slice(
            first, last, curriculum.plan.difficulties(first), samples, samples * means_at(first), seen[at], visits[at]
        )
        for at, (first, last, samples) in enumerate(spans)
    ]


def _stages(member: Curriculum, spans: list[tuple[int, int, float]]) -> Iterator[Stage]:
    clusters = NO_CLUSTERS
    for first, last, samples in spans:
        clusters = member.pool.admit(clusters, first, difficulties := member.plan.difficulties(first))
        yield Stage(first, last, difficulties, clusters, samples / (last - first + 1))


def _expected_samples(
    run: Run, curriculum: MixedCurriculum, steps: int, means_at: _MeanLengths
) -> Iterator[tuple[int, int, Array]]:
    cursor = run.cursor
    blend, budget, left = curriculum.blend, run.budget, curriculum.blend.caps.astype(float)
    for first, last in slices(curriculum, steps):
        shares = (blend.shares_at(first) + blend.shares_at(last)) / 2
        means = means_at(first)
        samples, to_go = np.zeros(len(left)), float(last - first + 1)
        while to_go and (rates := normalised((shares / means if blend.by_tokens else shares) * (left > 0))).any():
            per_epoch = cursor.position.batcher.counts.steps_per_epoch
            rates *= cursor.shape.total if budget is None else budget.real_tokens / per_epoch / (rates @ means)
            lasts = np.divide(left, rates, out=np.full(len(left), np.inf), where=rates > 0)
            span = min(to_go, float(lasts.min()))
            samples, left, to_go = samples + span * rates, np.where(lasts <= span, 0, left - span * rates), to_go - span
        if (end := int(last - to_go + 1e-9) if to_go else last) >= first:
            yield first, end, samples
        if to_go:
            return
