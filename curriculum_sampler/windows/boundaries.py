"""Finds where the documents of token files end: by an index beside a file, or else after each `eos`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from curriculum_sampler.errors import AnalysisError, ConfigError, IndexFileError
from curriculum_sampler.index.binidx import document_ends
from curriculum_sampler.support.cache import Cache
from curriculum_sampler.support.files import Array, digest
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.remote import concurrently
from curriculum_sampler.windows.formats import index_beside, local_copy
from curriculum_sampler.windows.token_file import Span, TokenFile

_SCANNED_AT_ONCE = 2**22  # tokens


class _Table(NamedTuple):
    ends: Array  # of each document, in tokens from the start of its file
    firsts: Array  # the number of each file's first document, and then the number of all


@dataclass(frozen=True)
class Boundaries:
    """The documents of some files, numbered in turn. They are found once, and processes map them from the cache."""

    files: Sequence[TokenFile]
    indexes: Sequence[Path | None]  # one for each file
    eos: int | None
    cache: Path
    name: str  # it stands for all that they depend on

    @classmethod
    def of(cls, files: Sequence[TokenFile], eos: int | None, cache: Path) -> "Boundaries":
        with concurrently() as pool:
            indexes = list(pool.map(lambda file: _index_of(file, cache), files))
        names = [_name_of(file, index, eos) for file, index in zip(files, indexes, strict=True)]
        return cls(files, indexes, eos, cache, digest(names))

    def only_indexed(self) -> "Boundaries":
        kept = [number for number, index in enumerate(self.indexes) if index is not None]
        files = [self.files[number] for number in kept]
        return Boundaries(files, [self.indexes[number] for number in kept], None, self.cache, digest(self.name, kept))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "table"}

    def kept(self, what: object, build: Any) -> list[Array]:
        """Map arrays that follow from these documents, and build them if no process has."""
        return Cache(self.cache, Messenger()).fetch(digest(self.name, what), build)

    @cached_property
    def table(self) -> _Table:
        def build() -> list[Array]:
            by_file = list(map(self._ends_in, self.files, self.indexes))
            return [np.concatenate(by_file), np.cumsum([0, *map(len, by_file)])]

        return _Table(*self.kept("ends", build))

    @cached_property
    def _numbers(self) -> dict[TokenFile, int]:
        return {file: number for number, file in enumerate(self.files)}

    def documents_of(self, file: TokenFile) -> range | None:
        """Give a file's documents, or None if it is not among these."""
        number = self._numbers.get(file)
        return None if number is None else range(*self.table.firsts[number : number + 2].tolist())

    def _ends_in(self, file: TokenFile, index: Path | None) -> Array:
        if index is not None:
            return _checked(_read_index(file, index), file, index)
        if self.eos is None:
            raise ConfigError(
                f"{file.path} has no index of its documents, and no eos is given.",
                "Pass the id of the token that ends a document (--eos), such as 50256 for GPT-2.",
            )
        eos = self.eos
        # Each file's are kept too, so that a further shard costs only its own scan.
        (ends,) = Cache(self.cache, Messenger()).fetch(_name_of(file, None, eos), lambda: [_scanned(file, eos)])
        return ends.copy()


def _index_of(file: TokenFile, cache: Path) -> Path | None:
    try:
        index = index_beside(file.location)
        return None if index is None else local_copy(index, cache)
    except OSError as error:
        raise AnalysisError(f"Cannot read the index of {file.path}: {error.strerror}.", "Check the path.") from None


def _name_of(file: TokenFile, index: Path | None, eos: int | None) -> str:
    found_by = eos if index is None else [str(index), index.stat().st_size, index.stat().st_mtime_ns]
    return digest("documents", file.path, file.content, file.version, found_by)


def _scanned(file: TokenFile, eos: int) -> Array:
    """Tokens after the last `eos` are a document too."""
    size = file.content.tokens
    ends = [np.zeros(0, np.int64)]
    for first in range(0, size, _SCANNED_AT_ONCE):
        tokens = Span(file, first, min(_SCANNED_AT_ONCE, size - first)).read()
        ends.append(first + 1 + np.flatnonzero(tokens == eos))
    found = np.concatenate(ends)
    return found if not size or (len(found) and found[-1] == size) else np.append(found, size)


def _read_index(file: TokenFile, index: Path) -> Array:
    if index.suffix == ".index":  # datatrove's, which holds just these numbers
        stored = index.read_bytes()
        return np.frombuffer(stored, "<i8", len(stored) // 8)
    try:
        return document_ends(str(index.with_suffix("")), file.header.dtype.itemsize)
    except IndexFileError as error:
        raise AnalysisError(error.cause, "Copy or write both files again.") from None


def _checked(ends: Array, file: TokenFile, index: Path) -> Array:
    last = int(ends[-1]) if len(ends) else 0
    if last != file.content.tokens or (np.diff(ends, prepend=0) < 0).any():
        raise AnalysisError(
            f"{index.name} is damaged or does not belong to {file.path}: its documents are out of order, or end at "
            f"token {last:,} of {file.content.tokens:,}.",
            "Copy or write both files again.",
        )
    return ends
