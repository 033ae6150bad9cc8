"""Where each source's samples lie in the dataset.

Sources are numbered by name, and a sample's portable id is its place with the sources joined in that order. So nothing
that is drawn or saved depends on the order in which they lie in the dataset.
"""

from collections.abc import Iterable, Mapping, Sized
from functools import cached_property
from typing import Any

import numpy as np

from curriculum_sampler.config.mixture import MAX_SOURCES, source_name
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.errors import ConfigError, show, suggest, whole_number, wording_in_force
from curriculum_sampler.index.reader import Index
from curriculum_sampler.index.scores import run_starts
from curriculum_sampler.support.files import Array, digest
from curriculum_sampler.support.limits import MAX_SAMPLES

_FORMS = 'Give sizes, such as {"web": 6000, "code": 3000}, or one name or integer per sample.'


class Layout:
    """`labels` has each sample's place in `listed`, unless the sources lie one after another."""

    def __init__(self, listed: dict[str, int], labels: Array | None = None) -> None:
        self.listed, self.names = listed, sorted(listed)
        self.numbers = {name: number for number, name in enumerate(self.names)}
        self.sizes = np.array([listed[name] for name in self.names], np.int64)
        self.size, self._bases = sum(listed.values()), np.cumsum(self.sizes) - self.sizes
        self._in_turn = np.array([self.numbers[name] for name in listed], np.min_scalar_type(len(listed)))
        self._ends = np.cumsum(self.sizes[self._in_turn])
        self._starts = np.empty_like(self.sizes)
        self._starts[self._in_turn] = self._ends - self.sizes[self._in_turn]
        self._labels = None if labels is None or (labels[1:] >= labels[:-1]).all() else self._in_turn[labels]
        self._rows = None if self._labels is None else np.argsort(self._labels, kind="stable")

    @cached_property
    def fingerprint(self) -> str:
        return digest(list(self.listed.items())) if self._labels is None else digest(self._labels.astype("<u4"))

    def as_argument(self) -> Any:
        return self.listed if self._labels is None else np.array(self.names, object)[self._labels]

    def by_name(self, values: Array) -> dict[str, Any]:
        """From a value per source's number, in the dataset's order."""
        return dict(zip(self.listed, values[self._in_turn].tolist(), strict=True))

    def number_of(self, name: object, where: str) -> int:
        if (known := self.numbers.get(source_name(name))) is None:
            guess = suggest(name, self.names)
            raise ConfigError(
                f"{where} names {show(name)}, which is no source. The sources are {listing(self.listed)}.",
                guess if guess.endswith("?") else "Use one of those.",
            )
        return known

    def ids(self, sources: Array, local_ids: Array) -> Array:
        if self._rows is None:
            return np.asarray(self._starts.take(sources) + local_ids)
        return np.asarray(self._rows.take(self._bases.take(sources) + local_ids))

    def sources_of(self, ids: Array) -> Array:
        labels = self._labels
        return self._in_turn.take(self._ends.searchsorted(ids, "right")) if labels is None else labels.take(ids)

    def locate(self, ids: Array) -> tuple[Array, Array]:
        """The source and the local id of each."""
        sources = self.sources_of(ids)
        if self._labels is None:
            return sources, ids - self._starts.take(sources)
        return sources, self._portable_ids.take(ids) - self._bases.take(sources)

    @cached_property
    def _portable_ids(self) -> Array:
        ids = np.empty(self.size, np.int64)
        ids[self._rows] = np.arange(self.size)
        return ids

    def rows(self, source: int) -> slice | Array:
        start, size = int((self._starts if self._rows is None else self._bases)[source]), int(self.sizes[source])
        return slice(start, start + size) if self._rows is None else self._rows[start : start + size]

    def portable(self, ids: list[int]) -> list[int]:
        sources, local_ids = self.locate(np.array(ids, np.int64))
        return list((self._bases.take(sources) + local_ids).tolist())

    def from_portable(self, ids: list[int], names: list[str], sizes: list[int]) -> list[int]:
        """From those of a layout with these sources. A sample whose source is gone gets -1."""
        ends, given = np.cumsum(sizes), np.array(ids, np.int64)
        there = ends.searchsorted(given, "right")
        here = np.array([self.numbers.get(name, -1) for name in names])[there]
        found = np.full(len(given), -1)
        found[here >= 0] = self.ids(here[here >= 0], (given - (ends - sizes)[there])[here >= 0])
        return list(found.tolist())

    def split(self, index: Index) -> list[Index]:
        """From an index of the dataset to one per source, over its local ids."""
        index.check_all_ids()
        sources, local_ids = self.locate(index.ids)
        rows = np.arange(len(index.offsets)).repeat(np.diff(index.offsets // index.offset_scale, append=len(index)))
        parts = []
        for name, places in zip(self.names, np.split(np.argsort(sources, kind="stable"), self._bases[1:]), strict=True):
            starts = run_starts(own_rows := rows[places])[: len(places)]
            values = None if index.values is None else index.values[own_rows[starts]]
            parts.append(
                Index(f"source {name!r} of {index.origin}", local_ids[places].astype(index.ids.dtype), values, starts)
            )
        return parts


def listing(names: Iterable[str], most: int = 20) -> str:
    shown = [show(name) for name in names]
    return ", ".join(shown[:most]) + f" and {len(shown) - most:,} more" * (len(shown) > most)


def open_layout(settings: Settings, sources: Any, num_samples: int | None) -> Layout:
    configured = settings.mixture.sources if settings.mixture else {}
    sizes = {name: each.num_samples for name, each in configured.items() if each.num_samples is not None}
    if sources is not None:
        layout = _from_sizes(sources) if isinstance(sources, Mapping) else _from_labels(sources)
    elif lacking := configured.keys() - sizes.keys() if sizes else ["any source"]:
        named = f"source {listing(sorted(lacking))}" if sizes else "its sources"
        raise ConfigError(
            f"{settings.origin}: the mixture does not say where {named} lie{'s' * bool(sizes)} in the dataset.",
            f"Give each source its num_samples, in the dataset's order, or pass {wording_in_force().sources_keyword}=.",
        )
    else:
        layout = _from_sizes(sizes)
    for name in configured:
        layout.number_of(name, f"{settings.origin}: mixture.sources")
        if sizes.get(name, layout.listed[name]) != layout.listed[name]:
            raise ConfigError(
                f"{settings.origin}: source {name!r} has num_samples {sizes[name]:,}, but {layout.listed[name]:,} "
                "samples in sources=.",
                "Correct it, or leave it out.",
            )
    if num_samples not in (None, layout.size):
        raise ConfigError(
            f"The sources {show(layout.listed)} have {layout.size:,} samples, but the dataset has {num_samples:,}.",
            "Give every sample a source.",
        )
    whole_number("The sum of the sources' sizes", layout.size, 1, MAX_SAMPLES)
    return layout


def _from_sizes(sizes: Mapping[Any, Any]) -> Layout:
    _check_count(len(sizes))
    listed = {}
    for label, size in sizes.items():
        if (name := _checked_name(label, "sources")) in listed:
            raise ConfigError(f"sources has {name!r} both as a name and as an integer.", "Rename one of them.")
        size = (
            len(size)
            if isinstance(size, Sized) and not isinstance(size, str) and getattr(size, "shape", None) != ()
            else size
        )
        listed[name] = whole_number(f"The size of source {name!r}", size, 0, MAX_SAMPLES)
    whole_number("The sum of the sources' sizes", sum(listed.values()), 1, MAX_SAMPLES)
    return Layout(listed)


def _from_labels(labels: Any) -> Layout:
    if isinstance(labels, str | bytes | set) or not isinstance(labels, Sized) or getattr(labels, "ndim", 1) != 1:
        raise ConfigError(f"sources is {show(labels)}.", _FORMS)
    places: dict[str, int] = {}
    seen: dict[Any, int] = {}
    numbers = np.empty(len(labels), np.uint16)
    given: Any = labels
    for sample, label in enumerate(given.tolist() if hasattr(given, "tolist") else given):
        if type(label) not in (str, int) or label not in seen:
            name = _checked_name(label, f"Sample {sample} of sources")
            seen[label] = places.setdefault(name, len(places))
            _check_count(len(places))
        numbers[sample] = seen[label]
    _check_count(len(places))
    return Layout(dict(zip(places, np.bincount(numbers).tolist(), strict=True)), numbers)


def _checked_name(label: object, where: str) -> str:
    if not isinstance(name := source_name(label), str):
        raise ConfigError(f"{where} has the label {show(label)}.", _FORMS)
    return str(name)


def _check_count(count: int) -> None:
    if not 1 <= count <= MAX_SOURCES:
        raise ConfigError(
            f"sources has {'over ' * (count > 0)}{min(count, MAX_SOURCES):,} names.", f"Give 1 to {MAX_SOURCES:,}."
        )
