"""The "once" order under thresholds that may shut a sample out again: a schedule that falls, or a window.

A slot is uniform among the admitted samples that were never seen. If there are none, it is uniform among the admitted
ones that their pass has not reached. If there are none of those either, the admitted ones start another pass.

A count cannot say which part of a split cluster was seen. So the clusters are split at the start, by all the thresholds
that are to come, and each is read through its own permutation. Feedback, a function or a changed schedule may bring
other thresholds. If those split a cluster, the run goes on in a new segment, whose clusters are split once more, by
what the earlier segments have made of each sample.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from curriculum_sampler.config.orders import ONCE
from curriculum_sampler.errors import ConfigError, mismatch_error
from curriculum_sampler.order.earlier import DONE, DUE, UNSEEN, Earlier
from curriculum_sampler.order.protocol import ENDLESS, Order
from curriculum_sampler.order.shuffle.generator import RngState, advanced, first_draw
from curriculum_sampler.order.shuffle.passes import read_picks
from curriculum_sampler.order.shuffle.permutation import derive, permute
from curriculum_sampler.plans.clock import Reading
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.pool.clusters import Clusters, Cuts
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.support.files import PIECE, Array

MOST_CHANGES = 2**14
MOST_SEGMENTS = 256  # a load works each of them out again

_STANDINGS = 3


class _Segment(NamedTuple):
    """A part is the samples of one cluster that had one standing when the segment began."""

    key: int
    clusters: Clusters
    sequence: list[Cuts]  # what the clusters are split by
    parts: Clusters
    cluster_of_part: Array
    began_unseen: Array  # a flag per part
    draws: Array  # from each part, over all of its passes
    due: Array  # what each part's pass has still to give
    standings: Array | None  # of each sample, when it began

    @classmethod
    def new(cls, curriculum: Curriculum, key: int, sequence: list[Cuts], standings: Array | None) -> "_Segment":
        """Begin a segment. Without `standings`, no sample was seen."""
        clusters = curriculum.pool.grouping.rebuild(sequence)
        if standings is None:
            ordering = clusters.ordering
            sizes = clusters.sizes
            cluster_of_part = np.arange(len(clusters))
            standing_of_part = np.full(len(clusters), UNSEEN)
        else:
            ordering, counts = _sorted_by_standing(clusters, standings)
            sizes = counts[counts > 0]
            cluster_of_part, standing_of_part = counts.nonzero()
        edges = np.append(0, sizes.cumsum())
        due = np.where(standing_of_part == DONE, 0, sizes)
        return cls(
            key=key,
            clusters=clusters,
            sequence=sequence,
            parts=Clusters((), None, edges, np.ones(len(sizes), bool), ordering),
            cluster_of_part=cluster_of_part,
            began_unseen=standing_of_part == UNSEEN,
            draws=np.zeros_like(due),
            due=due,
            standings=standings,
        )

    def widened(self, curriculum: Curriculum, sequence: list[Cuts]) -> "_Segment | None":
        """Give the same place under a longer sequence. None if that splits a cluster."""
        wider = _Segment.new(curriculum, self.key, sequence, self.standings)
        if not np.array_equal(wider.clusters.edges[: len(self.clusters) + 1], self.clusters.edges):
            return None
        known = len(self.parts)
        return wider._replace(
            draws=np.append(self.draws, wider.draws[known:]), due=np.append(self.due, wider.due[known:])
        )

    @classmethod
    def decode(cls, curriculum: Curriculum, saved: Mapping[str, Any], standings: Array | None) -> "_Segment":
        segment = cls.new(curriculum, saved["key"], list(map(tuple, saved["course"])), standings)
        if segment.parts.sizes.tolist() != saved["sizes"]:
            raise mismatch_error(["the index gives clusters of other sizes"])
        return segment._replace(draws=np.array(saved["draws"], np.int64), due=np.array(saved["due"], np.int64))

    @property
    def is_unseen(self) -> Array:
        """A flag per part: whether the samples that are due in it were never seen."""
        return np.asarray(self.began_unseen & (self.draws < self.parts.sizes))

    def read(self, draws: Array, picks: Array) -> Array:
        keys = derive(np.array([self.key], np.uint64), np.arange(len(self.parts)))
        return read_picks(self.parts, keys, draws, picks)

    def admitted(self, curriculum: Curriculum, difficulties: Difficulties) -> Array:
        by_cluster = curriculum.pool.grouping.admitted(self.clusters, curriculum.pool.cuts(difficulties))
        return np.asarray(by_cluster[self.cluster_of_part])

    def mark(self, standings: Array) -> None:
        """Write what this segment has made of each of its samples."""
        given_in_pass = self.parts.sizes - self.due
        for part, is_unseen in enumerate(self.is_unseen.tolist()):
            if not self.due[part]:
                standings[self.parts.members(part)] = DONE
                continue
            standings[self.parts.members(part)] = UNSEEN if is_unseen else DUE
            for first in range(0, given_in_pass[part], PIECE):
                picks = np.full(min(PIECE, given_in_pass[part] - first), part)
                standings[self.read(self.draws - given_in_pass + first, picks)] = DONE

    def encode(self) -> dict[str, Any]:
        return {
            "key": self.key,
            "course": list(map(list, self.sequence)),
            "sizes": self.parts.sizes.tolist(),
            "draws": self.draws.tolist(),
            "due": self.due.tolist(),
        }


def _sorted_by_standing(clusters: Clusters, standings: Array) -> tuple[Array, Array]:
    """An ordering in which each cluster's samples go by their standing, and how many it has of each."""
    pieces = [np.zeros(0, np.uint8)]
    counts = np.zeros((len(clusters), _STANDINGS), np.int64)
    for cluster in range(len(clusters)):
        members = clusters.members(cluster)
        own = standings[members]
        pieces.append(members[own.argsort(kind="stable")])
        counts[cluster] = np.bincount(own, minlength=_STANDINGS)
    return np.concatenate(pieces), counts


class _Past(NamedTuple):
    """Holds what came before the current segment."""

    earlier: Earlier | None = None
    segments: tuple[_Segment, ...] = ()

    def followed_by(self, segment: _Segment) -> "_Past":
        return self._replace(segments=(*self.segments, segment))

    def standings(self, size: int) -> Array | None:
        if self.earlier is None and not self.segments:
            return None
        standings = np.full(size, UNSEEN, np.uint8) if self.earlier is None else self.earlier.standings.copy()
        for segment in self.segments:
            segment.mark(standings)
        return standings


class FallingOrder(NamedTuple):
    curriculum: Curriculum
    rng_state: RngState
    difficulties: Difficulties
    past: _Past
    segment: _Segment
    admitted: Array  # a flag per part

    @classmethod
    def start(cls, curriculum: Curriculum, step: int, rng_state: RngState) -> "FallingOrder":
        return cls._after(
            _Past(),
            curriculum,
            _sequence(curriculum),
            rng_state,
            curriculum.plan.fixed_difficulties(Reading.of_step(max(1, step))),
        )

    @classmethod
    def taking_over(cls, order: Order, earlier: Earlier, curriculum: Curriculum) -> "FallingOrder":
        """Go on from another order. `earlier` is what that has seen."""
        return cls._after(_Past(earlier), curriculum, _sequence(curriculum), order.rng_state, order.difficulties)

    @classmethod
    def _after(
        cls, past: _Past, curriculum: Curriculum, sequence: list[Cuts], rng_state: RngState, difficulties: Difficulties
    ) -> "FallingOrder":
        standings = past.standings(curriculum.data.num_samples)
        segment = _Segment.new(curriculum, first_draw(rng_state), sequence, standings)
        admitted = segment.admitted(curriculum, difficulties)
        return cls(curriculum, advanced(rng_state, 1), difficulties, past, segment, admitted)

    @classmethod
    def decode(cls, curriculum: Curriculum, saved: Mapping[str, Any], earlier: Earlier | None) -> "FallingOrder":
        past = _Past(earlier)
        size = curriculum.data.num_samples
        *earlier_segments, current_segment = saved["segments"]
        for fields in earlier_segments:
            past = past.followed_by(_Segment.decode(curriculum, fields, past.standings(size)))
        segment = _Segment.decode(curriculum, current_segment, past.standings(size))
        difficulties = curriculum.plan.as_listed(saved["current_difficulties"])
        admitted = segment.admitted(curriculum, difficulties)
        return cls(curriculum, saved["np_rng_state"], difficulties, past, segment, admitted)

    def encode(self) -> dict[str, Any]:
        earlier = self.past.earlier
        return {
            "order": ONCE.name,
            "np_rng_state": advanced(self.rng_state, 0),
            "current_difficulties": dict(self.difficulties),
            "cluster_sizes": self.segment.clusters.sizes.tolist(),
            "segments": [segment.encode() for segment in (*self.past.segments, self.segment)],
        } | ({} if earlier is None else {"earlier": earlier.saved})

    def standings(self) -> Array:
        """Give what the run has made of each sample."""
        return cast(Array, self.past.followed_by(self.segment).standings(self.curriculum.data.num_samples))

    def rebound(self, curriculum: Curriculum) -> "FallingOrder":
        return self._replace(curriculum=curriculum)

    def rescheduled(self, curriculum: Curriculum, step: int) -> "FallingOrder":
        sequence = _sequence(curriculum) or [curriculum.pool.cuts(self.difficulties)]
        if set(sequence) <= set(self.segment.sequence):
            return self._replace(curriculum=curriculum, admitted=self.segment.admitted(curriculum, self.difficulties))
        past = self.past.followed_by(self.segment)
        return self._after(past, curriculum, sequence, self.rng_state, self.difficulties)

    @property
    def epoch_is_a_pass(self) -> bool:
        return False

    @property
    def left_in_pass(self) -> int:
        return 0

    @property
    def left_before_repeats(self) -> int:
        return int(self._tickets().sum())

    @property
    def has_unseen(self) -> bool:
        return bool(self.segment.due[self.admitted & self.segment.is_unseen].any())

    @property
    def pool_size(self) -> int:
        return int(self.segment.parts.sizes[self.admitted].sum())

    @property
    def ever_admitted(self) -> int:
        """Give an upper bound of the samples that were ever admitted."""
        return self.segment.parts.pool_size

    def left_in_run(self, targets: Targets) -> int:
        return ENDLESS

    def begin_epoch(self) -> "FallingOrder":
        return self

    def at(self, targets: Targets) -> "FallingOrder":
        order = self
        if targets.difficulties != self.difficulties or not self.segment.sequence:
            cuts = self.curriculum.pool.cuts(targets.difficulties)
            if cuts not in self.segment.sequence:
                order = self._knowing(cuts)
            admitted = order.segment.admitted(self.curriculum, targets.difficulties)
            order = order._replace(difficulties=targets.difficulties, admitted=admitted)
        if not order.admitted.any():
            raise self.curriculum.pool.empty_at(targets.step, targets.difficulties)
        return order

    def _knowing(self, cuts: Cuts) -> "FallingOrder":
        """Fixed schedules give unknown cuts too, if steps change their size or metrics go by different clocks."""
        curriculum = self.curriculum
        pool = curriculum.pool
        between_steps = pool.sequence(MOST_CHANGES, is_by_single_tokens=True) if pool.is_foreseeable else None
        sequence = list(dict.fromkeys([*self.segment.sequence, *(between_steps or ()), cuts]))
        if len(self.past.segments) >= MOST_SEGMENTS or len(sequence) > 2 * MOST_CHANGES:
            raise ConfigError(
                f'{curriculum.settings.origin}: order is "once", and the thresholds have taken {len(sequence):,} '
                f"values, {len(self.past.segments):,} of them among samples that were already being drawn.",
                'Let the schedule move in larger steps, or set order to "keyed".',
            )
        wider = self.segment.widened(curriculum, sequence)
        if wider is not None:
            return self._replace(segment=wider)
        return self._after(self.past.followed_by(self.segment), curriculum, sequence, self.rng_state, self.difficulties)

    def take(self, targets: Targets, count: int) -> tuple[Array, "FallingOrder"]:
        order = self.at(targets)
        ids = np.empty(count, np.int64)
        filled = 0
        while filled < count:
            picks, after = order._picked(count - filled, targets.is_trial)
            ids[filled : filled + len(picks)] = order.segment.read(order.segment.draws, picks)
            filled += len(picks)
            order = after
        order.curriculum.pool.grouping.check(ids)
        return ids, order

    def skip(self, targets: Targets, count: int, steps: int) -> "FallingOrder":
        order = self.at(targets)
        for _ in range(steps):
            left = count
            while left:
                picks, order = order._picked(left, targets.is_trial)
                left -= len(picks)
        return order

    def _tickets(self) -> Array:
        """Count, for each part, the samples that the next slot may get, unless another pass must start."""
        due = np.where(self.admitted, self.segment.due, 0)
        unseen = np.where(self.segment.is_unseen, due, 0)
        return unseen if unseen.any() else due

    def _picked(self, most: int, is_trial: bool) -> tuple[Array, "FallingOrder"]:
        """The parts of the next slots, as far as these have the same samples to choose from."""
        segment = self.segment
        tickets = self._tickets()
        if not tickets.any():
            if not is_trial:
                _note_another_pass(self.curriculum)
            tickets = np.where(self.admitted, segment.parts.sizes, 0)
            segment = segment._replace(due=segment.due + tickets)
        ends = tickets.cumsum()
        count = min(most, int(ends[-1]))
        key = np.array([first_draw(self.rng_state)], np.uint64)
        drawn_tickets = permute(np.arange(count), ends[-1:], key)
        picks = ends.searchsorted(drawn_tickets, "right")
        taken = np.bincount(picks, minlength=len(tickets))
        segment = segment._replace(draws=segment.draws + taken, due=segment.due - taken)
        return picks, self._replace(segment=segment, rng_state=advanced(self.rng_state, count))


def _note_another_pass(curriculum: Curriculum) -> None:
    curriculum.messenger.info_once_in_run(
        f"Every sample{curriculum.data.of_source} that the thresholds admit has been seen, so those start another "
        "pass. To repeat none, admit more of them, or end the run sooner."
    )


def _sequence(curriculum: Curriculum) -> list[Cuts]:
    """Give the different cuts of the run. There are none where feedback or a function decides them."""
    if not curriculum.pool.is_foreseeable:
        return []
    sequence = curriculum.pool.sequence(MOST_CHANGES)
    if sequence is None:
        raise ConfigError(
            f'{curriculum.settings.origin}: order is "once", with a window or a schedule that falls, and the '
            f"thresholds change over {MOST_CHANGES:,} times.",
            'Raise difficulty_step, or set order to "keyed".',
        )
    return list(dict.fromkeys(sequence))
