"""Defines what a state keeps of its data's content, so that a load can tell that data from other or reordered data."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

TOKEN_FILES = "token files"
ROWS = "rows"
WHOLE = "the dataset"
# One digest that is found at another place may be chance.
_FEWEST_MOVED = 2


class Digests(NamedTuple):
    """Digests of one source's token files, or of its rows at evenly spread places."""

    kind: str
    by_place: Mapping[int, str]  # a place is the number of a sample in its source
    size: int  # of the source
    read: Callable[[list[int]], Mapping[int, str]] | None = None  # gives those of any rows, while the data is at hand
    paths: Mapping[int, str] | None = None  # of token files, for messages
    is_from_a_state: bool = False  # and the data at hand has not been compared with it


class Difference(NamedTuple):
    words: str
    is_an_edit: bool  # the samples may well be where they were


@dataclass(frozen=True)
class Contents:
    samples: Mapping[str, Digests] = field(default_factory=dict)  # by words that name the source
    indexes: Mapping[str, str] = field(default_factory=dict)  # of those that are too large for the fingerprint

    @cached_property
    def text(self) -> str:
        samples = {
            source: {
                "kind": each.kind,
                "size": each.size,
                "places": list(each.by_place),
                "digests": " ".join(each.by_place.values()),
            }
            for source, each in self.samples.items()
        }
        return json.dumps({"samples": samples, "indexes": self.indexes}, sort_keys=True, separators=(",", ":"))

    @classmethod
    def decode(cls, saved: Mapping[str, Any]) -> "Contents":
        samples = {}
        for source, each in saved.get("samples", {}).items():
            by_place = dict(zip(each["places"], each["digests"].split(), strict=True))
            samples[source] = Digests(each["kind"], by_place, each["size"], is_from_a_state=True)
        return cls(samples, saved.get("indexes", {}))

    def only(self, is_from_a_state: bool) -> "Contents":
        kept = {source: each for source, each in self.samples.items() if each.is_from_a_state == is_from_a_state}
        return Contents(kept, self.indexes)

    def over(self, earlier: "Contents") -> "Contents":
        """Complete these with what only the earlier ones know."""
        return Contents({**earlier.samples, **self.samples}, {**earlier.indexes, **self.indexes})

    def differences_from(self, saved: "Contents") -> list[Difference]:
        """Compare what both know."""
        found = [
            Difference(f"the index (scores) of {name} has other content", is_an_edit=False)
            for name, digest in self.indexes.items()
            if saved.indexes.get(name, digest) != digest
        ]
        for source, here in self.samples.items():
            there = saved.samples.get(source)
            if there is None:
                continue
            has_moved_later_parts = here.size != there.size and _next_part(source) in saved.samples
            if has_moved_later_parts:
                words = f"{source} has {there.size:,} samples in the checkpoint and {here.size:,} here"
                found.append(Difference(f"{words}, which moves the parts after it", is_an_edit=False))
            elif (difference := _difference(source, there, _as_far_as(there, here))) is not None:
                found.append(difference)
        return found


def part_name(number: int) -> str:
    """Name one of a `ConcatDataset`'s parts."""
    return f"part {number} of {WHOLE}"


def _next_part(name: str) -> str | None:
    return part_name(int(name.split()[1]) + 1) if name.startswith("part ") else None


def _as_far_as(there: Digests, here: Digests) -> Digests:
    """Give today's digests at the saved places, if samples were added since."""
    if here.size <= there.size or here.kind != there.kind:
        return here
    if here.read is not None:
        return here._replace(by_place=here.read(list(there.by_place)))
    return here._replace(by_place={place: digest for place, digest in here.by_place.items() if place < there.size})


def _difference(source: str, there: Digests, here: Digests) -> Difference | None:
    if there.kind != here.kind:
        return Difference(f"{source} was read from {there.kind}, and is now read from {here.kind}", is_an_edit=True)
    if here.kind == ROWS:  # how many places are looked at depends on the number of sources
        places = there.by_place.keys() & here.by_place.keys()
    else:
        places = there.by_place.keys() | here.by_place.keys()
    changed = sorted(place for place in places if there.by_place.get(place) != here.by_place.get(place))
    if not changed:
        return None
    if _have_moved(there, here, changed):
        return Difference(f"the {here.kind} of {source} are in another order", is_an_edit=False)
    if here.paths is None:
        words = f"{source} has other content in {len(changed)} of {len(places)} compared rows, such as row {changed[0]}"
        return Difference(words, is_an_edit=True)
    file_start = max(place for place in here.paths if place <= changed[0])
    return Difference(f"{here.paths[file_start]} holds other tokens than the file in its place did", is_an_edit=True)


def _have_moved(there: Digests, here: Digests, changed: list[int]) -> bool:
    """Tell whether changed places now hold what other changed places held. Content that repeats shows nothing."""
    times_saved = Counter(there.by_place.values())
    left = {there.by_place[place] for place in changed if place in there.by_place}
    arrived = {here.by_place[place] for place in changed if place in here.by_place}
    return sum(times_saved[digest] == 1 for digest in left & arrived) >= _FEWEST_MOVED
