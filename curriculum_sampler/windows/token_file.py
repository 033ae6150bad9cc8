"""Describes one file of tokens, wherever it lies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from curriculum_sampler.index.scored_windows import TokenContent
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.remote import Version
from curriculum_sampler.windows.formats import Header, read_header
from curriculum_sampler.windows.paths import AnyPath

# Recorded in indexes, so these cannot change.
WHOLE_UP_TO = 2**17  # bytes; a larger file is compared in spots
_SPOTS = 4
_SPOT_BYTES = 1024

REOPEN = "Put it back as it was, or start again with the files as they are now. A resume needs the same tokens."


@dataclass(eq=False, slots=True)
class TokenFile(ABC):
    path: str  # absolute, or a URL
    header: Header
    content: TokenContent

    @property
    @abstractmethod
    def location(self) -> AnyPath: ...

    @property
    @abstractmethod
    def version(self) -> Version:
        """Give that which the file had when it was opened."""

    @property
    @abstractmethod
    def group(self) -> object:
        """Name the files that are read together."""

    @classmethod
    @abstractmethod
    def read_all(cls, spans: Sequence["Span"]) -> list[Array]:
        """Give the tokens of spans from one group, read-only and in their files' own types."""


class Span(NamedTuple):
    """Some consecutive tokens of a file."""

    file: TokenFile
    first: int
    tokens: int

    @property
    def in_bytes(self) -> tuple[int, int]:
        """Give its start and its size."""
        header_size, dtype, _ = self.file.header
        return header_size + self.first * dtype.itemsize, self.tokens * dtype.itemsize

    def read(self) -> Array:
        return self.file.read_all([self])[0]


def read_spans(spans: Sequence[Span]) -> list[Array]:
    places_by_group: dict[object, list[int]] = {}
    for place, span in enumerate(spans):
        places_by_group.setdefault(span.file.group, []).append(place)
    by_place: dict[int, Array] = {}
    for places in places_by_group.values():
        own = [spans[place] for place in places]
        by_place.update(zip(places, own[0].file.read_all(own), strict=True))
    return [by_place[place] for place in range(len(spans))]


def describe(
    path: AnyPath, file: BinaryIO, size: int, dtype: np.dtype[Any] | None, cache: Path
) -> tuple[Header, TokenContent]:
    header = read_header(path, file, size, dtype, cache)
    tokens = (size - header.size) // header.dtype.itemsize
    return header, TokenContent(str(header.dtype), tokens, spot_digest(partial(read_at, file), header.size, size))


def read_at(file: BinaryIO, start: int, size: int) -> bytes:
    file.seek(start)
    return file.read(size)


def spot_digest(read: Callable[[int, int], bytes], start: int, end: int) -> str:
    size = end - start
    if size <= WHOLE_UP_TO:
        return xxhash.xxh3_64_hexdigest(read(start, size))
    places = [start + spot * (size - _SPOT_BYTES) // (_SPOTS - 1) for spot in range(_SPOTS)]
    return xxhash.xxh3_64_hexdigest(b"".join(read(place, _SPOT_BYTES) for place in places))
