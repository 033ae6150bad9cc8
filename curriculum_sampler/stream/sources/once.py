"""The "once" order: each slot is uniform among the admitted samples that its epoch has not seen.

A cluster is read through one permutation, so what it has seen is a count. While the pool stays the same, which is a
phase, each sample that was unseen at its start holds a ticket for its cluster, and the slots draw the tickets in the
order of one more permutation. So there is no memory per sample, and a phase's ids do not depend on how many are taken
at a time. All of these keys derive from one raw draw. The generator moves on by a draw per slot, as in the keyed order.

The thresholds in force are those of the first step, from this one on, that admits what is seen and what is asked for.
That count only grows within an epoch, so thresholds that ran ahead hold by themselves.

A count cannot say which part of a split cluster was seen. Rising thresholds split none, but a changed schedule may. The
pass then goes on in a new leg, over the samples that the earlier legs have left, which are worked out one by one.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.errors import mismatch_error
from curriculum_sampler.pool.clusters import NO_CLUSTERS, Clusters, Grouping, unflattened
from curriculum_sampler.pool.curriculum import LAST_STEP, Curriculum, Difficulties
from curriculum_sampler.pool.intersection import is_rising
from curriculum_sampler.stream.shuffle.generator import RngState, advanced, first_draw
from curriculum_sampler.stream.shuffle.passes import read_picks
from curriculum_sampler.stream.shuffle.permutation import derive, permute
from curriculum_sampler.stream.shuffle.tables import Tables
from curriculum_sampler.stream.sources.source import Thresholds
from curriculum_sampler.support.files import PIECE, Array

_BLOCK_SLOTS = 2**14
_NOTHING = np.zeros(0, np.int64)


class _Leg(NamedTuple):
    key: int
    clusters: Clusters = NO_CLUSTERS
    opening: int = 0  # the clusters of its first phase
    earlier_draws: Array = _NOTHING  # per cluster, at the start of this phase
    draws: Array = _NOTHING
    slots: int = 0  # taken in all, repeats too

    @property
    def seen(self) -> int:
        return min(self.slots, self.clusters.pool_size)

    def widened(self, clusters: Clusters) -> "_Leg":
        draws = np.concatenate([self.draws, np.zeros(len(clusters) - len(self.draws), np.int64)])
        return _Leg(self.key, clusters, self.opening or len(clusters), draws, draws, self.slots)

    def picks(self, first: int, count: int) -> Array:
        """The clusters of `count` slots of this phase, from the leg's slot `first` on."""
        ends = np.cumsum(self.clusters.sizes - self.earlier_draws)
        if len(ends) == 1 or not count:
            return np.zeros(count, np.int64)
        first -= self.clusters.pool_size - int(ends[-1])
        keys = derive(np.array([self.key], np.uint64), np.array([2 * len(ends) + 1]))
        return ends.searchsorted(permute(np.arange(first, first + count), ends[-1:], keys), "right")

    def read(self, picks: Array, count: int, slots: Array | None, tables: Tables) -> Array:
        keys = derive(np.array([self.key], np.uint64), 2 * np.arange(len(self.clusters)))
        return read_picks(self.clusters, keys, self.draws, picks, count, slots, tables) if len(picks) else _NOTHING

    def after(self, picks: Array, slots: int) -> "_Leg":
        """`slots` on, or back if that is negative. Those that were no repeats made `picks`."""
        draws = self.draws + np.sign(slots) * np.bincount(picks, minlength=len(self.draws))
        return self._replace(draws=draws, slots=self.slots + slots)

    def first_ids(self, count: int, tables: Tables) -> Array:
        """Those of its first phase, over and over if that was shorter."""
        clusters, none = self.clusters, np.zeros(self.opening, np.int64)
        first = Clusters(
            (), None, clusters.edges[: self.opening + 1], clusters.admitted[: self.opening], clusters.lineup
        )
        start, length = _Leg(self.key, first, self.opening, none, none), min(count, first.pool_size)
        return np.resize(start.read(start.picks(0, length), length, None, tables), count)

    def mark_seen(self, seen: Array, tables: Tables) -> None:
        ends, start = np.cumsum(self.draws), self._replace(draws=np.zeros_like(self.draws))
        for first in range(0, self.seen, PIECE):
            picks = ends.searchsorted(np.arange(first, min(first + PIECE, self.seen)), "right")
            seen[start.read(picks, len(picks), None, tables)] = True
            start = start.after(picks, len(picks))


class _Pass(NamedTuple):
    """What holds for a whole leg."""

    curriculum: Curriculum
    tables: Tables
    grouping: Grouping
    size: int  # the samples that this leg will give
    rng_state: RngState  # at its start
    earlier_legs: tuple[_Leg, ...] = ()
    excluded: Array | None = None  # flags for what those have seen


class OnceSource(NamedTuple):
    whole: _Pass
    difficulties: Difficulties
    read_at: int  # the step whose thresholds are in force; 0 where that is not known
    leg: _Leg
    # The slots after the leg's place that are worked out, as in the keyed order.
    picks: Array = _NOTHING
    slots: Array | None = None
    ids: Array = _NOTHING
    used: int = 0

    @classmethod
    def start(cls, curriculum: Curriculum, step: int, rng_state: RngState) -> "OnceSource":
        whole = _Pass(curriculum, Tables(), curriculum.grouping, curriculum.epoch_size, rng_state)
        return cls(whole, curriculum.difficulties(max(1, step)), 0, _Leg(first_draw(rng_state)))

    @classmethod
    def decode(cls, curriculum: Curriculum, step: int, saved: Mapping[str, Any]) -> "OnceSource":
        source = cls.start(curriculum, step, advanced(saved["np_rng_state"], -saved["legs"][-1][0][2]))
        for number, ((key, opening, slots), cuts, sizes, *draws) in enumerate(saved["legs"]):
            source = source._next_leg(source.whole.rng_state) if number else source
            clusters = source.whole.grouping.rebuild(unflattened(cuts, max(1, len(curriculum.filters))))
            if clusters.sizes.tolist() != sizes:
                raise mismatch_error(["the index gives clusters of other sizes"])
            earlier_draws, draws_now = (np.array(each, np.int64) for each in draws)
            source = source._replace(leg=_Leg(key, clusters, opening, earlier_draws, draws_now, slots))
        return source._replace(difficulties=curriculum.in_order(saved["current_difficulties"]))

    def encode(self) -> dict[str, Any]:
        legs = *self.whole.earlier_legs, self._here()
        return {
            "order": "once",
            "np_rng_state": self.rng_state,
            "current_difficulties": dict(self.difficulties),
            "cluster_sizes": legs[-1].clusters.sizes.tolist(),
            "legs": [
                [[key, opening, slots], *clusters.encode().values(), earlier_draws.tolist(), draws.tolist()]
                for key, clusters, opening, earlier_draws, draws, slots in legs
            ],
        }

    def rescheduled(self, curriculum: Curriculum, step: int) -> "OnceSource":
        leg, whole = self._here(), self.whole._replace(curriculum=curriculum)
        source = OnceSource(whole, self.difficulties, 0, leg)
        rises = is_rising([*leg.clusters.history[-1:], curriculum.cuts(curriculum.difficulties(step + 1))])
        if (rises and leg.slots == leg.seen) or not curriculum.filters:
            return source._replace(whole=_without(whole, whole.excluded))
        return source._next_leg(self.rng_state)

    def seen_flags(self) -> Array:
        """For each sample, whether this epoch has seen it."""
        whole = self.whole
        seen = np.zeros(self.curriculum.num_samples, bool) if whole.excluded is None else whole.excluded.copy()
        self._here().mark_seen(seen, whole.tables)
        return seen

    def _next_leg(self, rng_state: RngState) -> "OnceSource":
        whole, seen = self.whole, self.seen_flags()
        whole = _without(whole._replace(rng_state=rng_state, earlier_legs=(*whole.earlier_legs, self.leg)), seen)
        return OnceSource(whole, self.difficulties, 0, _Leg(first_draw(rng_state)))

    @property
    def curriculum(self) -> Curriculum:
        return self.whole.curriculum

    @property
    def epoch_is_a_pass(self) -> bool:
        return True

    @property
    def left_in_pass(self) -> int:
        return max(0, self.whole.size - self.leg.slots - self.used)

    @property
    def left_before_repeats(self) -> None:
        return None

    @property
    def recalls_last_take(self) -> bool:
        return True

    @property
    def ever_admitted(self) -> int:
        return self.pool_size

    @property
    def pool_size(self) -> int:
        return self.leg.clusters.pool_size

    @property
    def rng_state(self) -> RngState:
        return advanced(self.whole.rng_state, self.leg.slots + self.used)

    def at(self, thresholds: Thresholds) -> "OnceSource":
        return self._under(thresholds, 0)

    def begin_epoch(self) -> "OnceSource":
        rng_state = self.rng_state
        whole = _without(self.whole._replace(rng_state=rng_state, earlier_legs=()), None)
        return OnceSource(whole, self.difficulties, 0, _Leg(first_draw(rng_state)))

    def take(self, thresholds: Thresholds, count: int, slots: Array | None) -> tuple[Array, "OnceSource"]:
        source = self._under(thresholds, count)
        whole, difficulties, read_at, leg, picks, own_slots, ids, used = source
        if used + count > len(picks) or own_slots is not slots:
            leg, used = source._here(), 0
            if (unseen := leg.clusters.pool_size - leg.slots) < count:
                source = source._passed(count)
                return source.last_taken(count, slots), source
            # The longer a phase has lasted, the further ahead it pays to work.
            age = leg.slots - int(leg.earlier_draws.sum())
            picks = leg.picks(leg.slots, count * max(1, min(3 * (age + count), unseen, _BLOCK_SLOTS) // count))
            ids = leg.read(picks, count, slots, whole.tables)
            whole.grouping.check(ids)
        read = count if slots is None else len(slots)
        first = used * read // count
        return ids[first : first + read], OnceSource(whole, difficulties, read_at, leg, picks, slots, ids, used + count)

    def skip(self, thresholds: Thresholds, count: int, steps: int) -> "OnceSource":
        while steps:
            self = self._under(thresholds, count)
            passed = min(steps, max(1, (self.leg.clusters.pool_size - self.leg.slots - self.used) // count))
            self, steps = self._passed(passed * count), steps - passed
            thresholds = Thresholds(thresholds.step + passed, thresholds.values)
        return self

    def last_taken(self, count: int, slots: Array | None) -> Array:
        legs, tables = (*self.whole.earlier_legs, self._here()), self.whole.tables
        leg = legs[-1] if legs[-1].slots else legs[-2]
        picks = leg.picks(leg.slots - count, max(0, leg.seen - leg.slots + count))
        ids = leg.after(picks, -count).read(picks, len(picks), None, tables)
        if len(ids) < count:
            ids = np.concatenate([ids, legs[0].first_ids(count - len(ids), tables)])
        self.curriculum.grouping.check(ids)
        return ids if slots is None else ids[slots]

    def _here(self) -> _Leg:
        return self.leg.after(self.picks[: self.used], self.used) if self.used else self.leg

    def _passed(self, count: int) -> "OnceSource":
        leg = self._here()
        end = leg.slots + count
        if end >= leg.clusters.pool_size:  # every ticket is drawn, whatever their order
            leg = leg._replace(draws=leg.clusters.sizes, slots=end)
        while length := min(end - leg.slots, _BLOCK_SLOTS):
            leg = leg.after(leg.picks(leg.slots, length), length)
        return OnceSource(self.whole, self.difficulties, self.read_at, leg)

    def _under(self, thresholds: Thresholds, count: int) -> "OnceSource":
        whole, clusters = self.whole, self.leg.clusters
        needed = min(self.leg.slots + self.used + count, whole.size)
        still_holds = thresholds.step <= self.read_at or (self.read_at and thresholds.values == self.difficulties)
        if still_holds and clusters.pool_size >= needed:
            return self
        read_at = whole.curriculum.first_step_admitting(needed, max(thresholds.step, self.read_at), whole.grouping)
        difficulties = whole.curriculum.difficulties(read_at)
        if len(wider := whole.grouping.widen(clusters, whole.curriculum.cuts(difficulties))) == len(clusters):
            return self._replace(difficulties=difficulties, read_at=read_at)
        return OnceSource(whole, difficulties, read_at, self._here().widened(wider))


def _without(whole: _Pass, excluded: Array | None) -> _Pass:
    """Over all that its curriculum ever admits, but for the excluded samples."""
    curriculum = whole.curriculum
    if excluded is None:
        return whole._replace(grouping=curriculum.grouping, size=curriculum.epoch_size, excluded=None)
    grouping = curriculum.grouping_without(excluded)
    size = grouping.count(curriculum.cuts(curriculum.difficulties(LAST_STEP)))
    return whole._replace(grouping=grouping, size=size, excluded=excluded)
