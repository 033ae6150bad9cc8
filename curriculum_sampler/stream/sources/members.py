"""The sources of a mixture, each at its place in its own passes.

One that filters is a Source of its own. One that does not needs only a key and a count, since its n-th sample is
`permute(n % size)` under `derive(key, n // size)`. So any number of those are read at once.

A source's key derives from the mixture's key and its name. What it gives does not depend on the others.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from curriculum_sampler.errors import mismatch_error
from curriculum_sampler.pool.curriculum import Curriculum, Difficulties
from curriculum_sampler.pool.mixture import MixedCurriculum
from curriculum_sampler.stream.shuffle.generator import seed_state
from curriculum_sampler.stream.shuffle.permutation import derive, permute
from curriculum_sampler.stream.sources.orders import ORDERS, rescheduled
from curriculum_sampler.stream.sources.reserve import Reserve
from curriculum_sampler.stream.sources.source import Source, Thresholds
from curriculum_sampler.support.files import Array

# What a state holds per source, as a list for each.
_COLUMNS = ("names", "sizes", "scores", "lengths", "given", "skipped", "places")
_MOST_FAULTS = 5
_BLOCK_IDS, _MOST_TAKES = 2**14, 15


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
    skipped: Array  # of those given, the samples that were too long to train on
    filtering: dict[int, Source]  # never changed in place
    absent: list[list[Any]]  # the columns of each source that has left the mixture, for when it comes back
    block: _Block | None = None
    reserve: Reserve | None = None  # for the time of one call

    @classmethod
    def start(cls, curriculum: MixedCurriculum, step: int, key: int, known: Mapping[str, list[Any]]) -> "Members":
        """`known` has the saved columns by name."""
        names = curriculum.layout.names
        hashes = [xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass")) for name in names]
        keys = derive(np.array([key], np.uint64), np.array(hashes, np.uint64))
        given, skipped = (np.array([known[n][at] if n in known else 0 for n in names], np.int64) for at in (4, 5))
        filtering = {
            number: _decoded(member, step, known[names[number]][-1])
            if names[number] in known
            else ORDERS[member.order].start(member, step, seed_state(int(keys[number])))
            for number, member in curriculum.members.items()
        }
        absent = [columns for name, columns in sorted(known.items()) if name not in curriculum.layout.numbers]
        return cls(curriculum, key, keys, given, skipped, filtering, absent)

    @classmethod
    def decode(cls, curriculum: MixedCurriculum, step: int, saved: Mapping[str, Any]) -> "Members":
        if faults := changed_sources(curriculum, saved):
            raise mismatch_error(faults)
        return cls.start(curriculum, step, saved["key"], _saved_rows(saved))

    def encode(self) -> dict[str, Any]:
        curriculum, places = self.curriculum, [""] * len(self.given)
        for number, source in self.filtering.items():  # as text, since torch would take a dict in a list apart
            places[number] = json.dumps([source.curriculum.fingerprint["schedules"], source.encode()], sort_keys=True)
        layout = curriculum.layout
        columns = layout.names, layout.sizes.tolist(), curriculum.score_digests, curriculum.length_digests
        columns += self.given.tolist(), self.skipped.tolist(), places  # type: ignore[assignment]
        absent = [list(row) for row in self.absent]
        return {"key": self.key, "absent": absent, **dict(zip(_COLUMNS, map(list, columns), strict=True))}

    def rescheduled(self, curriculum: MixedCurriculum, step: int) -> "Members":
        moved = {number: rescheduled(each, curriculum.members[number], step) for number, each in self.filtering.items()}
        return self._replace(curriculum=curriculum, filtering=moved)

    @property
    def spent(self) -> Array:
        """What counts toward each source's cap."""
        return self.given if self.reserve is None else self.given - self.reserve.counts(len(self.given))

    def at(self, thresholds: Thresholds) -> "Members":
        """Those that run ahead, as far as they have to under these thresholds."""
        filtering = {
            number: source.at(_own(thresholds, source)) if source.epoch_is_a_pass else source
            for number, source in self.filtering.items()
        }
        return self._replace(filtering=filtering)

    def take(self, thresholds: Thresholds, counts: Array) -> tuple[Array, list[Difficulties], "Members"]:
        """Each source's ids in turn, and the thresholds of those that ran ahead."""
        if self.reserve is None:
            return self._take_new(thresholds, counts)
        reserved, rest = self.reserve.split(counts)
        new_counts = counts - reserved.counts(len(counts))
        new_ids, ahead, moved = self._take_new(thresholds, new_counts)
        sources = np.concatenate([reserved.sources, np.arange(len(counts)).repeat(new_counts)])
        ids = np.concatenate([reserved.ids, new_ids])[sources.argsort(kind="stable")]
        return ids, ahead, moved._replace(reserve=rest)

    def _take_new(self, thresholds: Thresholds, counts: Array) -> tuple[Array, list[Difficulties], "Members"]:
        ends, given, filtering, block = counts.cumsum(), self.given + counts, self.filtering, self.block
        sources, ahead = np.arange(len(counts)).repeat(counts), list[Difficulties]()
        if len(filtering) < len(counts):
            block = self._work_out(counts) if block is None or (given > block.ends).any() else block
            local_ids = block.local_ids.take(np.arange(len(sources)) + (given - ends + block.shifts).repeat(counts))
        else:
            local_ids = np.empty_like(sources)
        if filtering:
            filtering, wanted, lasts = filtering.copy(), counts.tolist(), ends.tolist()
            for number, source in self.filtering.items():
                if count := wanted[number]:
                    filtering[number] = _fill(
                        local_ids[lasts[number] - count : lasts[number]], source, thresholds, ahead
                    )
        moved = Members(*self[:3], given, self.skipped, filtering, self.absent, block)
        return self.curriculum.layout.ids(sources, local_ids), ahead, moved

    def _work_out(self, counts: Array) -> _Block:
        """For some takes like this one."""
        sizes = self.curriculum.layout.sizes
        takes = min(_MOST_TAKES, _BLOCK_IDS // (int(counts.sum()) + len(counts)))
        lengths = takes * (counts + (sizes > 0)) if takes > 1 else counts
        ends, shifts = self.given + lengths, lengths.cumsum() - lengths - self.given
        passes, places = np.divmod(np.arange(lengths.sum()) - shifts.repeat(lengths), sizes := sizes.repeat(lengths))
        return _Block(ends, shifts, permute(places, sizes, derive(self.keys.repeat(lengths), passes)))


def _saved_rows(saved: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The columns of each source that a state knows, by its name."""
    present = zip(*(saved[key] for key in _COLUMNS), strict=True)
    return {row[0]: list(row) for row in (*present, *saved["absent"])}


def changed_sources(curriculum: MixedCurriculum, saved: Mapping[str, Any]) -> list[str]:
    """What differs in the data of the first few sources that cannot go on from a state."""
    rows = _saved_rows(saved)
    faults = []
    for number, name in enumerate(curriculum.layout.names):
        if name not in rows:
            continue
        old = dict(zip(_COLUMNS, rows[name], strict=True))
        size = curriculum.layout.listed[name]
        both_have_lengths = old["lengths"] and curriculum.lengths is not None
        if old["sizes"] != size:
            faults.append(f"source {name!r} has {old['sizes']:,} samples in the checkpoint and {size:,} here")
        elif old["scores"] != curriculum.score_digests[number]:
            faults.append(f"source {name!r} has other scores or metrics, or another order")
        elif both_have_lengths and old["lengths"] != curriculum.length_digests[number]:
            faults.append(f"source {name!r} has other lengths")
    return faults[:_MOST_FAULTS]


def _decoded(member: Curriculum, step: int, place: str) -> Source:
    schedules, saved = json.loads(place)
    if schedules == member.fingerprint["schedules"]:
        return ORDERS[member.order].decode(member, step, saved)
    return rescheduled(ORDERS[member.order].decode(member.as_saved(schedules), step, saved), member, step)


def _own(thresholds: Thresholds, source: Source) -> Thresholds:
    """Without the metrics of other sources."""
    if len(thresholds.values) == len(source.difficulties):
        return thresholds
    return thresholds._replace(values=source.curriculum.in_order(thresholds.values))


def _fill(ids: Array, source: Source, thresholds: Thresholds, ahead: list[Difficulties]) -> Source:
    """Where an epoch is a pass, the source begins its next as soon as it needs to."""
    thresholds = _own(thresholds, source)
    if not source.epoch_is_a_pass:
        ids[:], source = source.take(thresholds, len(ids), None)
        return source
    while len(ids):
        source = source if source.left_in_pass else source.begin_epoch()
        count = min(len(ids), source.left_in_pass)
        ids[:count], source = source.take(thresholds, count, None)
        ids = ids[count:]
        if source.difficulties != thresholds.values:
            ahead.append(source.difficulties)
    return source
