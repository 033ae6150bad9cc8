"""The sources of a mixture, each at its place in its own passes.

One that filters, learns from results or leaves samples out has an Order of its own. Any other needs only a key and a
count, since its n-th sample is `permute(n % size)` under `derive(key, n // size)`. So any number of those are read at
once.

A source's key derives from the mixture's key and its name. What it gives does not depend on the others.
"""

import json
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple, cast

import numpy as np
import xxhash

from curriculum_sampler.errors import mismatch_error
from curriculum_sampler.order import orders
from curriculum_sampler.order.plain import PlainOrder
from curriculum_sampler.order.protocol import Order
from curriculum_sampler.order.shuffle.generator import seed_state
from curriculum_sampler.order.shuffle.permutation import derive, permute
from curriculum_sampler.order.sieve import Sieve
from curriculum_sampler.plans.blend import NO_CAP
from curriculum_sampler.plans.plan import Difficulties, Targets
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.mixture import MixedCurriculum
from curriculum_sampler.support.files import Array

_MOST_FAULTS = 5
_BLOCK_IDS = 2**14
_MOST_TAKES = 15


class _Row(NamedTuple):
    """Holds what a state holds of one source."""

    name: str
    size: int
    score_digest: str
    length_digest: str
    given: int
    skipped: int
    place: list[Any]  # of one that filters: its schedules, and its state


# A state has a list for each field of the rows, under these keys.
_COLUMNS = ("names", "sizes", "scores", "lengths", "given", "skipped", "places")


class Taken(NamedTuple):
    ids: Array  # each source's in turn
    ran_ahead: list[Difficulties]  # the thresholds of those that did
    members: "Members"


class _Block(NamedTuple):
    """Ids that are worked out ahead, since NumPy's cost per call outweighs its cost per element."""

    ends: Array  # each source's count, as far as this goes
    shifts: Array  # from a source's count to a place in `local_ids`
    local_ids: Array


class Members(NamedTuple):
    curriculum: MixedCurriculum
    key: int
    keys: Array
    given: Array
    skipped: Array  # of those given, the samples that were not delivered after all
    filtering: Mapping[int, Order]  # never changed in place
    absent: list[_Row]  # the sources that have left the mixture, for when they come back
    sieved: frozenset[int] = frozenset()  # the sources that leave samples out
    block: _Block | None = None

    @classmethod
    def start(cls, curriculum: MixedCurriculum, step: int, key: int, known: Mapping[str, _Row]) -> "Members":
        """Begin each source's order. Those that are `known` go on from their saved place."""
        names = curriculum.layout.names
        hashes = [xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass")) for name in names]
        keys = derive(np.array([key], np.uint64), np.array(hashes, np.uint64))
        rows = [known.get(name) for name in names]
        given = np.array([0 if row is None else row.given for row in rows], np.int64)
        skipped = np.array([0 if row is None else row.skipped for row in rows], np.int64)
        filtering = {}
        for number, row in enumerate(rows):
            if row is not None and row.place:
                filtering[number] = _decoded(curriculum.member(number), step, row.place)
            elif number in curriculum.members:
                filtering[number] = orders.start(curriculum.member(number), step, seed_state(int(keys[number])))
        absent = [row for name, row in sorted(known.items()) if name not in curriculum.layout.numbers]
        return cls(curriculum, key, keys, given, skipped, {}, absent)._with_orders(filtering)

    def _with_orders(self, filtering: Mapping[int, Order]) -> "Members":
        sieved = frozenset(number for number, source in filtering.items() if isinstance(source, Sieve))
        return self._replace(filtering=dict(sorted(filtering.items())), sieved=sieved, block=None)

    @classmethod
    def decode(cls, curriculum: MixedCurriculum, step: int, saved: Mapping[str, Any]) -> "Members":
        faults = changed_sources(curriculum, saved)
        if faults:
            raise mismatch_error(faults)
        return cls.start(curriculum, step, saved["key"], _saved_rows(saved))

    def encode(self) -> dict[str, Any]:
        data = self.curriculum.pool.data
        places: list[list[Any]] = [[] for _ in data.layout.names]
        for number, source in self.filtering.items():
            places[number] = [json.loads(source.curriculum.fingerprint["schedules"]), source.encode()]
        return {
            "key": self.key,
            "absent": [list(row) for row in self.absent],
            "names": list(data.layout.names),
            "sizes": data.layout.sizes.tolist(),
            "scores": list(data.score_digests),
            "lengths": list(data.length_digests),
            "given": self.given.tolist(),
            "skipped": self.skipped.tolist(),
            "places": places,
        }

    def rebound(self, curriculum: MixedCurriculum) -> "Members":
        moved = {number: source.rebound(curriculum.member(number)) for number, source in self.filtering.items()}
        return self._replace(curriculum=curriculum, filtering=moved)

    def rescheduled(self, curriculum: MixedCurriculum, step: int) -> "Members":
        moved = {
            number: orders.rescheduled(source, curriculum.member(number), step)
            for number, source in self.filtering.items()
        }
        return self._replace(curriculum=curriculum, filtering=moved)

    def excluding(self, ids: Array) -> "Members":
        sources, local_ids = self.curriculum.layout.locate(ids)
        filtering = dict(self.filtering)
        for number in np.unique(sources).tolist():
            filtering[number] = orders.excluding(self._own_order(number), local_ids[sources == number])
        return self._with_orders(filtering)

    @property
    def excluded_ids(self) -> Array:
        by_source = [orders.excluded_ids(source) for source in self.filtering.values()]
        sources = np.array(list(self.filtering), np.intp).repeat(list(map(len, by_source)))
        return self.curriculum.layout.ids(sources, np.concatenate([sources[:0], *by_source]))

    def grown(self, curriculum: MixedCurriculum, step: int) -> "Members":
        """Give the same place where some sources have further samples."""
        filtering = dict(self.rebound(curriculum).filtering)
        for number in np.flatnonzero(curriculum.layout.sizes > self.curriculum.layout.sizes).tolist():
            member = curriculum.member(number)
            if self.curriculum.layout.sizes[number]:
                filtering[number] = orders.grown(self._own_order(number), member, step)
            elif number in curriculum.members:
                filtering[number] = orders.start(member, step, seed_state(int(self.keys[number])))
        return self._replace(curriculum=curriculum)._with_orders(filtering)

    def _own_order(self, number: int) -> Order:
        """Give a source's order in a form that can leave samples out."""
        source = self.filtering.get(number)
        if number in self.sieved or self.curriculum.order_kind.learns_from_results:
            return self.filtering[number]
        member = self.curriculum.member(number)
        given = int(self.given[number])
        pass_number = max(0, given - 1) // member.pool.epoch_size
        if source is None:
            source = PlainOrder(
                member, int(self.keys[number]), pass_number, given - pass_number * member.pool.epoch_size
            )
        return Sieve(source, pass_number=pass_number)

    def not_counting(self, ids: Array) -> "Members":
        counts = np.bincount(self.curriculum.layout.sources_of(ids), minlength=len(self.skipped))
        return self._replace(skipped=self.skipped + counts)

    @property
    def room_in_caps(self) -> Array:
        """Count what each source may still give. A cap is a number of passes, however long those have become."""
        caps = self.curriculum.blend.caps
        room: Array = caps - self.given
        for number in self.sieved:
            cap = int(caps[number])
            sieve = cast(Sieve, self.filtering[number])
            whole_pass = sieve.curriculum.pool.epoch_size
            if cap < NO_CAP and sieve.epoch_is_a_pass:
                later_passes = Fraction(cap, whole_pass) - sieve.pass_number - 1
                room[number] = sieve.left_in_pass + math.floor(later_passes * sieve.pass_size)
            elif cap < NO_CAP:
                room[number] -= cap * len(sieve.excluded) // whole_pass
        return room

    def room(self, targets: Targets) -> Array:
        """The most that each source can give in a take."""
        room = self.room_in_caps
        if self.curriculum.order_kind.learns_from_results:
            for number, source in self.filtering.items():
                room[number] = min(room[number], source.left_in_run(targets))
        return room

    @property
    def needs_reading(self) -> bool:
        """Tell whether some source's place depends on the ids that it gives, or on how they are asked for."""
        has_passes = self.curriculum.order_kind.may_run_ahead or self.curriculum.data.weights is not None
        return bool(self.sieved or (self.filtering and has_passes))

    def take(self, targets: Targets, counts: Array) -> Taken:
        ends = counts.cumsum()
        given = self.given + counts
        sources = np.arange(len(counts)).repeat(counts)

        block = self.block
        if len(self.filtering) == len(counts):
            local_ids = np.empty_like(sources)
        else:
            if block is None or (given > block.ends).any():
                block = self._work_out(counts)
            local_ids = block.local_ids.take(np.arange(len(sources)) + (given - ends + block.shifts).repeat(counts))

        moved = self._replace(given=given, block=block)
        ran_ahead: list[Difficulties] = []
        if self.filtering:
            moved = moved._filling(local_ids, targets, counts, ran_ahead)
        return Taken(self.curriculum.layout.ids(sources, local_ids), ran_ahead, moved)

    def skip(self, targets: Targets, counts: Array) -> "Members":
        """Move on as `take` would. Keyed sources need not be read for that."""
        if self.needs_reading:
            return self.take(targets, counts).members
        filtering = {
            number: source.skip(own_targets(targets, source), int(counts[number]), 1) if counts[number] else source
            for number, source in self.filtering.items()
        }
        return self._replace(given=self.given + counts, filtering=filtering)

    def _filling(self, local_ids: Array, targets: Targets, counts: Array, ran_ahead: list[Difficulties]) -> "Members":
        """Let each source that filters write its own part of `local_ids`."""
        filtering = dict(self.filtering)
        count_of = counts.tolist()
        end_of = counts.cumsum().tolist()
        for number, source in filtering.items():
            if count_of[number]:
                own_ids = local_ids[end_of[number] - count_of[number] : end_of[number]]
                filtering[number] = _fill(own_ids, source, targets, ran_ahead)
        return self._replace(filtering=filtering)

    def _work_out(self, counts: Array) -> _Block:
        """Work out the ids for some takes like this one."""
        sizes = self.curriculum.layout.sizes
        takes = min(_MOST_TAKES, _BLOCK_IDS // (int(counts.sum()) + len(counts)))
        wanted = takes * (counts + (sizes > 0)) if takes > 1 else counts
        shifts = wanted.cumsum() - wanted - self.given
        size_by_slot = sizes.repeat(wanted)
        passes, places = np.divmod(np.arange(wanted.sum()) - shifts.repeat(wanted), size_by_slot)
        local_ids = permute(places, size_by_slot, derive(self.keys.repeat(wanted), passes))
        return _Block(self.given + wanted, shifts, local_ids)


def own_targets(targets: Targets, order: Order) -> Targets:
    """Give the targets without the metrics of other sources."""
    if len(targets.difficulties) == len(order.difficulties):
        return targets
    return targets._replace(difficulties=order.curriculum.plan.as_listed(targets.difficulties))


def _saved_rows(saved: Mapping[str, Any]) -> dict[str, _Row]:
    """Give the row of each source that a state knows, by its name."""
    present = zip(*(saved[key] for key in _COLUMNS), strict=True)
    rows = map(_Row._make, (*present, *saved["absent"]))
    return {row.name: row for row in rows}


def saved_sizes(saved: Mapping[str, Any]) -> dict[str, int]:
    return {name: row.size for name, row in _saved_rows(saved).items()}


def changed_sources(curriculum: MixedCurriculum, saved: Mapping[str, Any]) -> list[str]:
    """List what differs in the data of the first few sources that cannot go on from a state."""
    data = curriculum.pool.data
    rows = _saved_rows(saved)
    faults = []
    for number, name in enumerate(data.layout.names):
        if name not in rows:
            continue
        old = rows[name]
        size = data.layout.listed[name]
        if old.size != size:
            faults.append(f"source {name!r} has {old.size:,} samples in the checkpoint and {size:,} here")
        elif old.score_digest != data.score_digests[number]:
            faults.append(f"source {name!r} has other scores or metrics, or another order")
    return faults[:_MOST_FAULTS]


def sources_with_other_lengths(curriculum: MixedCurriculum, saved: Mapping[str, Any]) -> list[str]:
    """Say so of the first few. Lengths that only one side has do not count."""
    data = curriculum.pool.data
    rows = _saved_rows(saved)
    faults = [
        f"source {name!r} has other lengths"
        for name, here in zip(data.layout.names, data.length_digests, strict=True)
        if name in rows and here and rows[name].length_digest not in ("", here)
    ]
    return faults[:_MOST_FAULTS]


def _decoded(member: Curriculum, step: int, place: list[Any]) -> Order:
    described, saved = place
    schedules = json.dumps(described, sort_keys=True)
    if schedules == member.fingerprint["schedules"]:
        return orders.decode(member, step, saved)
    return orders.rescheduled(orders.decode(member.as_saved(schedules), step, saved), member, step)


def _fill(ids: Array, source: Order, targets: Targets, ahead: list[Difficulties]) -> Order:
    """Fill `ids` from one source. Where an epoch is a pass, the source begins its next as soon as it needs to."""
    targets = own_targets(targets, source)
    if not source.epoch_is_a_pass:
        ids[:], source = source.take(targets, len(ids))
        return source
    while len(ids):
        source = source if source.left_in_pass else source.begin_epoch()
        count = min(len(ids), source.left_in_pass)
        ids[:count], source = source.take(targets, count)
        ids = ids[count:]
        if source.difficulties != targets.difficulties:
            ahead.append(source.difficulties)
    return source
