"""Says where each source's samples lie in the dataset.

Sources are numbered by name, and a sample's portable id is its place with the sources joined in that order. So nothing
that is drawn or saved depends on the order in which they lie in the dataset.
"""

from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from curriculum_sampler.config.mixture import MAX_SOURCES, source_name
from curriculum_sampler.config.settings import Settings
from curriculum_sampler.errors import ConfigError, show, suggest, whole_number
from curriculum_sampler.support.files import Array, digest
from curriculum_sampler.support.limits import MAX_SAMPLES

_LABELS_AT_ONCE = 2**16
_FORMS = 'Give sizes, such as {"web": 6000, "code": 3000}, or one name or integer per sample.'


class Layout:
    """`labels` has each sample's place in `listed`, unless the sources lie one after another."""

    def __init__(self, listed: dict[str, int], labels: Array | None = None) -> None:
        self.listed = listed
        self.names = sorted(listed)
        self.numbers = {name: number for number, name in enumerate(self.names)}
        self.sizes = np.array([listed[name] for name in self.names], np.int64)
        self.size = sum(listed.values())
        self._bases = np.cumsum(self.sizes) - self.sizes  # each source's first portable id

        # For sources that lie one after another: their numbers and ends in that order, and their starts by number.
        self._in_turn = np.array([self.numbers[name] for name in listed], np.min_scalar_type(len(listed)))
        self._ends = np.cumsum(self.sizes[self._in_turn])
        self._starts = np.empty_like(self.sizes)
        self._starts[self._in_turn] = self._ends - self.sizes[self._in_turn]

        # For sources that are interleaved: each sample's source, and the samples by their portable ids.
        self._labels: Array | None = None
        self._rows: Array | None = None
        if labels is not None and (labels[1:] < labels[:-1]).any():
            self._labels = self._in_turn[labels]
            self._rows = np.argsort(self._labels, kind="stable")

    @cached_property
    def fingerprint(self) -> str:
        return digest(list(self.listed.items())) if self._labels is None else digest(self._labels.astype("<u4"))

    @property
    def is_interleaved(self) -> bool:
        return self._labels is not None

    def has_order_of(self, sizes: Mapping[str, int]) -> bool:
        """Tell whether these sources, one after another, lie as the layout's do. An empty one lies anywhere."""
        theirs = [(name, size) for name, size in sizes.items() if size]
        own = [(name, size) for name, size in self.listed.items() if size]
        return theirs == own and not self.is_interleaved

    def as_argument(self) -> Any:
        return self.listed if self._labels is None else np.array(self.names, object)[self._labels]

    def by_name(self, values: Array) -> dict[str, Any]:
        """Turn a value per source's number into a dict by name, in the dataset's order."""
        return dict(zip(self.listed, values[self._in_turn].tolist(), strict=True))

    def number_of(self, name: object, where: str) -> int:
        known = self.numbers.get(source_name(name))
        if known is None:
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
        if self._labels is None:
            return self._in_turn.take(self._ends.searchsorted(ids, "right"))
        return self._labels.take(ids)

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
        size = int(self.sizes[source])
        if self._rows is None:
            start = int(self._starts[source])
            return slice(start, start + size)
        base = int(self._bases[source])
        return self._rows[base : base + size]

    def portable(self, ids: list[int]) -> list[int]:
        sources, local_ids = self.locate(np.array(ids, np.int64))
        return list((self._bases.take(sources) + local_ids).tolist())

    def from_portable(self, ids: list[int], names: list[str], sizes: list[int]) -> list[int]:
        """Translate the ids of a layout with these sources. A sample whose source is gone gets -1."""
        portable_ids = np.array(ids, np.int64)
        ends_there = np.cumsum(sizes)
        bases_there = ends_there - sizes
        sources_there = ends_there.searchsorted(portable_ids, "right")
        local_ids = portable_ids - bases_there[sources_there]

        numbers_here = np.array([self.numbers.get(name, -1) for name in names])
        sources = numbers_here[sources_there]
        is_kept = sources >= 0
        found = np.full(len(ids), -1)
        found[is_kept] = self.ids(sources[is_kept], local_ids[is_kept])
        return list(found.tolist())


def listing(names: Iterable[str], most: int = 20) -> str:
    shown = [show(name) for name in names]
    text = ", ".join(shown[:most])
    return f"{text} and {len(shown) - most:,} more" if len(shown) > most else text


def open_layout(settings: Settings, sources: Any, num_samples: int | None) -> Layout:
    configured = settings.mixture.sources if settings.mixture else {}
    sizes = {name: each.num_samples for name, each in configured.items() if each.num_samples is not None}
    if sources is None:
        _check_sizes_are_configured(settings, sizes, lacking=configured.keys() - sizes.keys())
        layout = _from_sizes(sizes)
    elif isinstance(sources, Mapping):
        layout = _from_sizes(sources)
    else:
        layout = _from_labels(sources)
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


def _check_sizes_are_configured(settings: Settings, sizes: Mapping[str, int], lacking: set[str]) -> None:
    if sizes and not lacking:
        return
    unplaced = f"source {listing(sorted(lacking))} lies" if sizes else "its sources lie"
    raise ConfigError(
        f"{settings.origin}: the mixture does not say where {unplaced} in the dataset.",
        lambda wording: (
            f"Give each source its num_samples, in the dataset's order, or pass {wording.sources_keyword}=."
        ),
    )


def _from_sizes(sizes: Mapping[Any, Any]) -> Layout:
    _check_count(len(sizes))
    listed = {}
    for label, given in sizes.items():
        name = _checked_name(label, "sources")
        if name in listed:
            raise ConfigError(f"sources has {name!r} both as a name and as an integer.", "Rename one of them.")
        size = len(given) if _is_a_dataset(given) else given
        listed[name] = whole_number(f"The size of source {name!r}", size, 0, MAX_SAMPLES)
    whole_number("The sum of the sources' sizes", sum(listed.values()), 1, MAX_SAMPLES)
    return Layout(listed)


def _is_a_dataset(value: object) -> bool:
    is_scalar_array = getattr(value, "shape", None) == ()
    return isinstance(value, Sized) and not isinstance(value, str) and not is_scalar_array


class _PlaceOfLabel(dict[object, int]):
    """Lists each name when it is first asked for. The labels 1 and "1" have one name."""

    def __init__(self) -> None:
        self.names: dict[str, int] = {}

    def __missing__(self, label: object) -> int:
        self[label] = self.names.setdefault(_checked_name(label, "sources"), len(self.names))
        _check_count(len(self.names))
        return self[label]


def _from_labels(labels: Any) -> Layout:
    if isinstance(labels, str | bytes | set) or not isinstance(labels, Sized) or getattr(labels, "ndim", 1) != 1:
        raise ConfigError(f"sources is {show(labels)}.", _FORMS)
    place_of_label = _PlaceOfLabel()
    places = np.empty(len(labels), np.uint16)
    has_one_type = isinstance(labels, np.ndarray) and labels.dtype.kind in "Uiu"
    for start, piece in _lists_of(labels):
        if not has_one_type and not set(map(type, piece)) <= {str, int}:  # a dict would take True and 1.0 for 1
            piece = [_checked_name(label, f"Sample {sample} of sources") for sample, label in enumerate(piece, start)]
        places[start : start + len(piece)] = np.fromiter(map(place_of_label.__getitem__, piece), np.uint16, len(piece))
    _check_count(len(place_of_label.names))
    sizes = np.bincount(places).tolist()
    return Layout(dict(zip(place_of_label.names, sizes, strict=True)), places)


def _lists_of(labels: Any) -> Iterator[tuple[int, list[Any]]]:
    """Yield lists of labels, each after its first sample's id.

    An array's names are never all Python objects at once.
    """
    starts = range(0, len(labels), _LABELS_AT_ONCE)
    if isinstance(labels, np.ndarray):
        return ((start, labels[start : start + _LABELS_AT_ONCE].tolist()) for start in starts)
    rest = iter(labels.tolist() if hasattr(labels, "tolist") else labels)
    return ((start, list(islice(rest, _LABELS_AT_ONCE))) for start in starts)


def _checked_name(label: object, where: str) -> str:
    name = source_name(label)
    if not isinstance(name, str):
        raise ConfigError(f"{where} has the label {show(label)}.", _FORMS)
    return str(name)


def _check_count(count: int) -> None:
    if not 1 <= count <= MAX_SOURCES:
        found = f"over {MAX_SOURCES:,}" if count else "0"
        raise ConfigError(f"sources has {found} names.", f"Give 1 to {MAX_SOURCES:,}.")
