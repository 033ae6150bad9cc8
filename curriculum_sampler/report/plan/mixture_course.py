"""What each source of a mixture gives over a run, slice by slice: counted on the stream, or expected."""

from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from curriculum_sampler.order.source import delivered_lengths
from curriculum_sampler.plans.blend import normalised
from curriculum_sampler.plans.plan import Difficulties
from curriculum_sampler.pool.clusters import NO_CLUSTERS
from curriculum_sampler.pool.coverage import Stage, expected_coverage
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.mean_lengths import MeanLengths
from curriculum_sampler.pool.mixture import MixedCurriculum
from curriculum_sampler.report.plan.subject import Subject
from curriculum_sampler.stream.run import Run
from curriculum_sampler.support.files import Array

_MOST_STRETCHES = 256
_EVEN_SLICES = 64
_SLICES_PER_RAMP = 16


class Slice(NamedTuple):
    """The arrays have a value per source."""

    first: int
    last: int
    difficulties: Difficulties
    samples: Array
    tokens: Array
    seen: Array  # so far
    easiest_visits: Array  # so far, to each sample of the source's first pool


def _slice_bounds(curriculum: MixedCurriculum, steps: int) -> list[tuple[int, int]]:
    """The first and last step of each."""
    stretches = islice(curriculum.plan.stretches(1, steps), _MOST_STRETCHES + 1)
    firsts = {first for first, _, _ in stretches}
    if len(firsts) > _MOST_STRETCHES:
        firsts = _even_firsts(steps, _MOST_STRETCHES)
    firsts |= _even_firsts(steps, _EVEN_SLICES)
    for stage in curriculum.blend.stages:
        firsts |= {stage.first + stage.ramp * part // _SLICES_PER_RAMP for part in range(_SLICES_PER_RAMP + 1)}
    in_run = sorted(first for first in firsts if first <= steps)
    return [(first, following - 1) for first, following in pairwise([*in_run, steps + 1])]


def _even_firsts(steps: int, parts: int) -> set[int]:
    return {1 + steps * part // parts for part in range(parts)}


def counted(run: Run, curriculum: MixedCurriculum, steps: int) -> Iterator[Slice]:
    cursor = run.cursor
    position = cursor.position
    layout = curriculum.layout
    per_source = partial(np.bincount, minlength=len(layout.names))
    is_easiest, first_pool_sizes = _first_pools(curriculum)
    is_seen = np.zeros(layout.size, bool)
    seen = np.zeros(len(layout.names))
    visits = np.zeros(len(layout.names))
    for first, last in _slice_bounds(curriculum, steps):
        drawn: list[Array] = []
        lengths: list[Array] = []
        while position.step < last and not cursor.ending.is_over(position):
            step_ids, position = cursor.peek(position, cursor.shape.accumulation)
            drawn.append(np.array(step_ids))
            lengths.append(delivered_lengths(position.source, drawn[-1]))
        if not drawn:
            return

        ids = np.concatenate(drawn)
        sources = layout.sources_of(ids)
        new_ids = np.unique(ids[~is_seen[ids]])
        is_seen[ids] = True
        seen = seen + per_source(layout.sources_of(new_ids))
        visits = visits + per_source(sources, is_easiest[ids]) / first_pool_sizes
        yield Slice(
            first=first,
            last=position.step,
            difficulties=position.source.difficulties,
            samples=per_source(sources),
            tokens=per_source(sources, np.concatenate(lengths)),
            seen=seen,
            easiest_visits=visits,
        )


def _first_pools(curriculum: MixedCurriculum) -> tuple[Array, Array]:
    """Flags for their samples, and their sizes. A source without a first pool counts whole."""
    layout = curriculum.layout
    is_in_pool = np.ones(layout.size, bool)
    sizes = np.maximum(1, layout.sizes)
    for number, member in curriculum.members.items():
        cuts = member.pool.cuts(member.plan.difficulties(1))
        clusters = member.pool.grouping.widen(NO_CLUSTERS, cuts)
        if clusters.pool_size:
            ids = layout.ids(np.full(clusters.pool_size, number), clusters.pool().astype(np.int64))
            is_in_pool[layout.rows(number)] = False
            is_in_pool[ids] = True
            sizes[number] = clusters.pool_size
    return is_in_pool, sizes


class _Span(NamedTuple):
    """A slice, before it is known what its samples repeat."""

    first: int
    last: int
    samples: Array
    tokens: Array


def estimated(subject: Subject, curriculum: MixedCurriculum, steps: int) -> list[Slice]:
    spans = list(_expected_spans(subject, curriculum, steps))
    seen, visits = _expected_coverage(curriculum, spans)
    return [
        Slice(
            first=span.first,
            last=span.last,
            difficulties=curriculum.plan.difficulties(span.first),
            samples=span.samples,
            tokens=span.tokens,
            seen=seen[row],
            easiest_visits=visits[row],
        )
        for row, span in enumerate(spans)
    ]


def _expected_coverage(curriculum: MixedCurriculum, spans: list[_Span]) -> tuple[Array, Array]:
    """The samples seen and the easiest ones' visits, with a row per span and a column per source."""
    sizes = np.maximum(1, curriculum.layout.sizes)
    drawn = np.cumsum([span.samples for span in spans], axis=0)
    seen = np.minimum(drawn, sizes)
    visits = drawn / sizes
    for number, member in curriculum.members.items():
        if member.pool.runs_ahead:
            seen[:, number] = np.minimum(drawn[:, number], member.pool.epoch_size)
            visits[:, number] = drawn[:, number] / member.pool.epoch_size
            continue
        # Before the first of these rows, nothing is drawn, so both are 0 already.
        active_rows = [row for row, span in enumerate(spans) if span.samples[number]]
        stages = _stages(member, number, [spans[row] for row in active_rows])
        for row, outcome in zip(active_rows, expected_coverage(member, stages), strict=True):
            seen[row:, number] = outcome.seen
            visits[row:, number] = outcome.easiest_visits
    return seen, visits


def _stages(member: Curriculum, number: int, spans: list[_Span]) -> Iterator[Stage]:
    clusters = NO_CLUSTERS
    for first, last, samples, _ in spans:
        difficulties = member.plan.difficulties(first)
        clusters = member.pool.admit(clusters, first, difficulties)
        yield Stage(first, last, difficulties, clusters, batch=samples[number] / (last - first + 1))


def _expected_spans(subject: Subject, curriculum: MixedCurriculum, steps: int) -> Iterator[_Span]:
    """They end early if every source that has a share reaches its cap."""
    blend = curriculum.blend
    lengths = curriculum.data.lengths
    mean_lengths = None if lengths is None else MeanLengths(curriculum, lengths.values)
    left = blend.caps.astype(float)
    for first, last in _slice_bounds(curriculum, steps):
        difficulties = curriculum.plan.difficulties(first)
        means = np.zeros(len(left)) if mean_lengths is None else mean_lengths.by_source(difficulties)
        shares = (blend.shares_at(first) + blend.shares_at(last)) / 2
        in_samples = shares / means if blend.by_tokens else shares
        samples = np.zeros(len(left))
        steps_to_go = float(last - first + 1)
        while steps_to_go:  # a round lasts until the next source reaches its cap
            mix = normalised(np.where(left > 0, in_samples, 0))
            if not mix.any():
                break
            full_size = _samples_per_step(subject.run, mean_length=float(mix @ means))
            rates = mix * full_size * subject.part_of_full_size(first, last)
            steps_to_cap = np.divide(left, rates, out=np.full(len(left), np.inf), where=rates > 0)
            round_steps = min(steps_to_go, float(steps_to_cap.min()))
            samples = samples + round_steps * rates
            left = np.where(steps_to_cap <= round_steps, 0, left - round_steps * rates)
            steps_to_go -= round_steps

        if steps_to_go:
            last_whole_step = int(last - steps_to_go + 1e-9)
            if last_whole_step >= first:
                yield _Span(first, last_whole_step, samples, samples * means)
            return
        yield _Span(first, last, samples, samples * means)


def _samples_per_step(run: Run, mean_length: float) -> float:
    if run.budget is None:
        return run.cursor.shape.total
    return run.budget.real_tokens / run.cursor.position.batcher.counts.steps_per_epoch / mean_length
