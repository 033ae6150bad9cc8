"""The "once" order: each slot is uniform among the admitted samples that its epoch has not seen.

A cluster is read through one permutation, so what it has seen is a count. While the pool stays the same, which is a
phase, each sample that was unseen at its start holds a ticket for its cluster, and the slots draw the tickets in the
order of one more permutation. So there is no memory per sample, and a phase's ids do not depend on how many are taken
at a time. All of these keys derive from one raw draw. The generator moves on by a draw per slot, as in the keyed order.

The thresholds in force are those of the first step, from this one on, that admits what is seen and what is asked for.
That count only grows within an epoch, so thresholds that ran ahead hold by themselves.

A count cannot say which part of a split cluster was seen. Rising thresholds split none, but a changed schedule may. The
pass then goes on in a new segment, over the samples that the earlier segments have left, which are worked out one by
one.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.config.orders import ONCE
from curriculum_sampler.errors import mismatch_error
from curriculum_sampler.order.protocol import ENDLESS, given_flags
from curriculum_sampler.order.shuffle.generator import RngState, advanced, first_draw
from curriculum_sampler.order.shuffle.lottery import Holders
from curriculum_sampler.order.shuffle.passes import are_given, read_picks
from curriculum_sampler.order.shuffle.permutation import SORTED_UP_TO, derive, permute
from curriculum_sampler.order.weighted.grouping import CopyGrouping
from curriculum_sampler.order.weighted.visits import Visits, flagged_per_sample
from curriculum_sampler.plans.clock import END, Reading
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters, Grouping, unflattened
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.intersection import is_rising
from curriculum_sampler.support.files import Array

_BLOCK_SLOTS = 2**14
_NOTHING = np.zeros(0, np.int64)


class _Segment(NamedTuple):
    key: int
    clusters: Clusters = NO_CLUSTERS
    opening: int = 0  # the clusters of its first phase
    earlier_draws: Array = _NOTHING  # per cluster, at the start of this phase
    draws: Array = _NOTHING
    slots: int = 0  # taken in all, repeats too

    @property
    def seen(self) -> int:
        return min(self.slots, self.clusters.pool_size)

    def widened(self, clusters: Clusters) -> "_Segment":
        draws = np.concatenate([self.draws, np.zeros(len(clusters) - len(self.draws), np.int64)])
        return _Segment(
            self.key, clusters, self.opening or (clusters.pool_size and len(clusters)), draws, draws, self.slots
        )

    def picks(self, first: int, count: int) -> Array:
        """The clusters of `count` slots of this phase, from the segment's slot `first` on."""
        ends = np.cumsum(self.clusters.sizes - self.earlier_draws)
        if len(ends) == 1 or not count:
            return np.zeros(count, np.int64)
        first -= self.clusters.pool_size - int(ends[-1])
        keys = derive(np.array([self.key], np.uint64), np.array([2 * len(ends) + 1]))
        tickets = permute(np.arange(first, first + count), ends[-1:], keys)
        return Holders(ends - 1).of(tickets)

    @property
    def cluster_keys(self) -> Array:
        return derive(np.array([self.key], np.uint64), 2 * np.arange(len(self.clusters)))

    def read(self, picks: Array) -> Array:
        return read_picks(self.clusters, self.cluster_keys, self.draws, picks) if len(picks) else _NOTHING

    def after(self, picks: Array, slots: int) -> "_Segment":
        """`slots` on, or back if that is negative. Those that were no repeats made `picks`."""
        draws = self.draws + np.sign(slots) * np.bincount(picks, minlength=len(self.draws))
        return self._replace(draws=draws, slots=self.slots + slots)

    def first_ids(self, count: int) -> Array:
        """Give the ids of the first phase, over and over if that was shorter than `count`."""
        edges = self.clusters.edges[: self.opening + 1]
        opening = Clusters((), None, edges, self.clusters.admitted[: self.opening], self.clusters.ordering)
        no_draws = np.zeros(self.opening, np.int64)
        start = _Segment(self.key, opening, self.opening, no_draws, no_draws)
        length = min(count, opening.pool_size)
        return np.resize(start.read(start.picks(0, length)), count)


class _SavedSegment(NamedTuple):
    """A state holds it as a list of lists, which torch.distributed.checkpoint keeps whole."""

    key: int
    opening: int
    slots: int
    cuts: list[int]
    sizes: list[int]
    earlier_draws: list[int]
    draws: list[int]

    @classmethod
    def of(cls, segment: _Segment) -> "_SavedSegment":
        clusters = segment.clusters.encode()
        return cls(
            key=segment.key,
            opening=segment.opening,
            slots=segment.slots,
            cuts=clusters["cluster_cuts"],
            sizes=clusters["cluster_sizes"],
            earlier_draws=segment.earlier_draws.tolist(),
            draws=segment.draws.tolist(),
        )

    @classmethod
    def parse(cls, lists: list[list[int]]) -> "_SavedSegment":
        (key, opening, slots), cuts, sizes, earlier_draws, draws = lists
        return cls(key, opening, slots, cuts, sizes, earlier_draws, draws)

    def as_lists(self) -> list[list[int]]:
        return [[self.key, self.opening, self.slots], self.cuts, self.sizes, self.earlier_draws, self.draws]

    def rebuilt(self, grouping: Grouping, metric_count: int) -> _Segment:
        clusters = grouping.rebuild(unflattened(self.cuts, max(1, metric_count)))
        if clusters.sizes.tolist() != self.sizes:
            raise mismatch_error(["the index gives clusters of other sizes"])
        earlier_draws = np.array(self.earlier_draws, np.int64)
        return _Segment(self.key, clusters, self.opening, earlier_draws, np.array(self.draws, np.int64), self.slots)


class _Pass(NamedTuple):
    """Holds what stays the same for a whole segment."""

    curriculum: Curriculum
    grouping: Grouping
    size: int  # the samples that this segment will give
    rng_state: RngState  # at its start
    earlier_segments: tuple[_Segment, ...] = ()
    excluded: Array | None = None  # flags for what those have seen
    visits: Visits | None = None  # under weights


class OnceOrder(NamedTuple):
    whole: _Pass
    difficulties: Difficulties
    is_ahead: bool  # whether those hold for as long as they admit enough, and the schedules have not passed them
    segment: _Segment
    # The slots after the segment's place that are worked out, as in the keyed order.
    picks: Array = _NOTHING
    ids: Array = _NOTHING
    used: int = 0

    @classmethod
    def start(cls, curriculum: Curriculum, step: int, rng_state: RngState, visits: Visits | None = None) -> "OnceOrder":
        difficulties = curriculum.plan.fixed_difficulties(Reading.of_step(max(1, step)))
        whole = _new_pass(curriculum, rng_state, visits)
        return cls(whole, difficulties, False, _Segment(first_draw(rng_state)))

    @classmethod
    def decode(
        cls, curriculum: Curriculum, step: int, saved: Mapping[str, Any], visits: Visits | None = None
    ) -> "OnceOrder":
        saved_segments = [_SavedSegment.parse(lists) for lists in saved["legs"]]
        rng_state = advanced(saved["np_rng_state"], -saved_segments[-1].slots)
        order = cls.start(curriculum, step, rng_state, visits)
        for number, saved_segment in enumerate(saved_segments):
            if number:
                order = order._next_segment(rng_state)
            order = order._replace(segment=saved_segment.rebuilt(order.whole.grouping, len(curriculum.pool.filters)))
        difficulties = curriculum.plan.as_listed(saved["current_difficulties"])
        return order._replace(difficulties=difficulties, is_ahead=order.segment.slots > 0)

    def encode(self) -> dict[str, Any]:
        segment = self._here()
        saved = {
            "order": ONCE.name if self.visits is None else self.curriculum.order_name,
            "np_rng_state": self.rng_state,
            "current_difficulties": dict(self.difficulties),
            "cluster_sizes": segment.clusters.sizes.tolist(),
            "legs": [_SavedSegment.of(each).as_lists() for each in (*self.whole.earlier_segments, segment)],
        }
        return saved if self.visits is None else saved | self.visits.encode(self.left_in_pass)

    def rebound(self, curriculum: Curriculum) -> "OnceOrder":
        return self._replace(whole=self.whole._replace(curriculum=curriculum))

    def rescheduled(self, curriculum: Curriculum, step: int) -> "OnceOrder":
        segment = self._here()
        whole = self.whole._replace(curriculum=curriculum)
        order = OnceOrder(whole, self.difficulties, False, segment)
        next_cuts = curriculum.pool.cuts(curriculum.plan.fixed_difficulties(Reading.of_step(step + 1)))
        rises = is_rising([*segment.clusters.history[-1:], next_cuts])
        if (rises and segment.slots == segment.seen) or not curriculum.pool.filters:
            return order._replace(whole=_without(whole, whole.excluded))
        return order._next_segment(self.rng_state)

    def has_given(self, ids: Array) -> Array:
        segment = self._here()
        places = self.whole.grouping.places_of(segment.clusters, ids)
        flags = are_given(segment.clusters, segment.cluster_keys, 0, segment.draws, places)
        return flags if self.whole.excluded is None else flags | self.whole.excluded[ids]

    @property
    def visits(self) -> Visits | None:
        return self.whole.visits

    def times_given(self, ids: Array) -> Array:
        segment = self._here()
        if not segment.slots:
            return np.zeros(len(ids), np.int64)
        copies = cast(CopyGrouping, self.whole.grouping).copies_of(segment.clusters, ids)
        return flagged_per_sample(copies, partial(are_given, segment.clusters, segment.cluster_keys, 0, segment.draws))

    def _next_segment(self, rng_state: RngState) -> "OnceOrder":
        whole = self.whole._replace(rng_state=rng_state, earlier_segments=(*self.whole.earlier_segments, self.segment))
        whole = _without(whole, given_flags(self))
        return OnceOrder(whole, self.difficulties, False, _Segment(first_draw(rng_state)))

    @property
    def curriculum(self) -> Curriculum:
        return self.whole.curriculum

    @property
    def epoch_is_a_pass(self) -> bool:
        return True

    @property
    def left_in_pass(self) -> int:
        return max(0, self.whole.size - self.segment.slots - self.used)

    @property
    def left_before_repeats(self) -> int:
        return max(0, self.pool_size - self.segment.slots - self.used)

    @property
    def ever_admitted(self) -> int:
        return self.pool_size

    @property
    def pool_size(self) -> int:
        return self.segment.clusters.pool_size

    @property
    def rng_state(self) -> RngState:
        return advanced(self.whole.rng_state, self.segment.slots + self.used)

    def at(self, targets: Targets) -> "OnceOrder":
        return self._under(targets, 0)

    def left_in_run(self, targets: Targets) -> int:
        return ENDLESS

    def begin_epoch(self) -> "OnceOrder":
        rng_state = self.rng_state
        whole = _new_pass(self.curriculum, rng_state, None)
        return OnceOrder(whole, self.difficulties, False, _Segment(first_draw(rng_state)))

    def take(self, targets: Targets, count: int) -> tuple[Array, "OnceOrder"]:
        order = self._under(targets, count)
        whole, difficulties, is_ahead, segment, picks, ids, used = order
        if used + count > len(picks):
            segment = order._here()
            used = 0
            unseen = segment.clusters.pool_size - segment.slots
            if unseen < count:
                order = order._passed(count)
                return order.last_taken(count), order
            # The longer a phase has lasted, the further ahead it pays to work. A tiny one is permuted whole anyway.
            age = segment.slots - int(segment.earlier_draws.sum())
            length = max(count, min(max(3 * (age + count), SORTED_UP_TO), unseen, _BLOCK_SLOTS))
            picks = segment.picks(segment.slots, length)
            ids = segment.read(picks)
            whole.grouping.check(ids)
        return ids[used : used + count], OnceOrder(whole, difficulties, is_ahead, segment, picks, ids, used + count)

    def skip(self, targets: Targets, count: int, steps: int) -> "OnceOrder":
        order = self
        while steps:
            order = order._under(targets, count)
            unseen = order.pool_size - order.segment.slots - order.used
            passed = min(steps, max(1, unseen // count))
            order = order._passed(passed * count)
            steps -= passed
            targets = targets.later(passed)
        return order

    def last_taken(self, count: int) -> Array:
        segments = [*self.whole.earlier_segments, self._here()]
        segment = segments[-1] if segments[-1].slots else segments[-2]
        repeats = segment.slots - segment.seen
        picks = segment.picks(segment.slots - count, max(0, count - repeats))
        ids = segment.after(picks, -count).read(picks)
        if len(ids) < count:
            ids = np.concatenate([ids, segments[0].first_ids(count - len(ids))])
        self.curriculum.pool.grouping.check(ids)
        return ids

    def _here(self) -> _Segment:
        return self.segment.after(self.picks[: self.used], self.used) if self.used else self.segment

    def _passed(self, count: int) -> "OnceOrder":
        segment = self._here()
        end = segment.slots + count
        if end >= segment.clusters.pool_size:  # every ticket is drawn, whatever their order
            segment = segment._replace(draws=segment.clusters.sizes, slots=end)
        while segment.slots < end:
            length = min(end - segment.slots, _BLOCK_SLOTS)
            segment = segment.after(segment.picks(segment.slots, length), length)
        return OnceOrder(self.whole, self.difficulties, self.is_ahead, segment)

    def _under(self, targets: Targets, count: int) -> "OnceOrder":
        whole = self.whole
        pool = whole.curriculum.pool
        clusters = self.segment.clusters
        needed = min(self.segment.slots + self.used + count, whole.size)
        difficulties = targets.difficulties
        if self.is_ahead and difficulties != self.difficulties:
            difficulties = pool.plan.hardest(difficulties, self._of_filters(self.difficulties))
        if self.is_ahead and difficulties == self.difficulties and clusters.pool_size >= needed:
            return self
        if whole.grouping.count(pool.cuts(difficulties)) < max(needed, clusters.pool_size):
            later = pool.first_admitting(max(needed, clusters.pool_size), targets.reading, whole.grouping)
            difficulties = pool.plan.hardest(difficulties, self._of_filters(later))
        wider = whole.grouping.widen(clusters, pool.cuts(difficulties))
        if len(wider) == len(clusters):
            return self._replace(difficulties=difficulties, is_ahead=True)
        return OnceOrder(whole, difficulties, True, self._here().widened(wider))

    def _of_filters(self, difficulties: Difficulties) -> Difficulties:
        """The other metrics admit nothing, so they do not run ahead."""
        return {name: difficulties[name] for name in self.curriculum.data.indexes}


def _new_pass(curriculum: Curriculum, rng_state: RngState, visits: Visits | None) -> _Pass:
    pool = curriculum.pool
    visits = visits or Visits.of_a_pass(pool, rng_state)
    if visits is None:
        return _Pass(curriculum, pool.grouping, pool.epoch_size, rng_state)
    grouping = cast(Grouping, CopyGrouping(pool.grouping, visits))
    return _Pass(curriculum, grouping, visits.size, rng_state, visits=visits)


def _without(whole: _Pass, excluded: Array | None) -> _Pass:
    """Make a pass over all that its curriculum ever admits, but for the excluded samples."""
    curriculum = whole.curriculum
    if excluded is None:
        return whole._replace(grouping=curriculum.pool.grouping, size=curriculum.pool.epoch_size, excluded=None)
    grouping = curriculum.pool.grouping_without(excluded)
    size = grouping.count(curriculum.pool.cuts(curriculum.plan.fixed_difficulties(END)))
    return whole._replace(grouping=grouping, size=size, excluded=excluded)
