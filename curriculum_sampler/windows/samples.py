"""Holds what the datasets over token files share: their files and sources, reading a batch, and splitting."""

import copy
import operator
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from curriculum_sampler.errors import ConfigError, show, whole_number
from curriculum_sampler.index.scored_windows import WindowsIdentity
from curriculum_sampler.support.cache import default_folder
from curriculum_sampler.support.files import Array, PathLike
from curriculum_sampler.support.remote import RemotePath, concurrently
from curriculum_sampler.windows.local_file import LocalFile, close_files
from curriculum_sampler.windows.paths import AnyPath, paths_by_source
from curriculum_sampler.windows.remote_file import RemoteFile
from curriculum_sampler.windows.token_file import Span, TokenFile, read_spans

Paths: TypeAlias = PathLike | Sequence[PathLike]
Dataset = TypeVar("Dataset", bound="TokenSamples")

MAX_LENGTH = 2**24
IGNORED_LABEL = -100


class Location(NamedTuple):
    path: str
    start: int  # in tokens


class Part(NamedTuple):
    """Holds what a dataset has of one file."""

    file: TokenFile
    source: str | None
    units: range  # the windows or documents


class TokenSamples(ABC):
    identity: WindowsIdentity
    _sample_word: str

    def __init__(self, key: str | None, eos: int | None, cache: PathLike | None) -> None:
        if key is not None and not isinstance(key, str):
            raise ConfigError(f"key is {show(key)}.", 'Give a name, such as "input_ids", or None for bare arrays.')
        self.key = key
        self.eos = None if eos is None else whole_number("eos", eos, 0, 2**63 - 1)
        self._cache = default_folder() if cache is None else Path(cache).absolute()

    def _open(
        self, paths: Any, dtype: DTypeLike | None, storage_options: Mapping[str, Any] | None
    ) -> list[tuple[TokenFile, str | None]]:
        """Give each file with its source."""
        if not isinstance(storage_options, Mapping | None):
            raise ConfigError(f"storage_options is a {type(storage_options).__name__}.", "Give a dict for fsspec.")
        bare_dtype = _integer_dtype(dtype)
        by_source = paths_by_source(paths, dict(storage_options or {}))
        self._source_names = [name for name in by_source if name is not None]
        sources = [source for source, own in by_source.items() for _ in own]
        files = self._opened([path for own in by_source.values() for path in own], bare_dtype)
        for file in files:
            if self.eos is not None and self.eos > np.iinfo(file.header.dtype).max:
                raise ConfigError(
                    f"eos is {self.eos:,}, which the {file.header.dtype.name} tokens of {file.path} cannot hold.",
                    "Give the id of the tokenizer that wrote the file, or check the dtype.",
                )
        return list(zip(files, sources, strict=True))

    def _opened(self, paths: list[AnyPath], dtype: np.dtype[Any] | None) -> list[TokenFile]:
        remote = {path for path in paths if isinstance(path, RemotePath)}
        with concurrently() as pool:
            opening = {path: pool.submit(RemoteFile.open, path, dtype, self._cache) for path in remote}
            return [
                opening[path].result() if isinstance(path, RemotePath) else LocalFile.open(path, dtype, self._cache)
                for path in paths
            ]

    def _take(self, parts: Iterable[Part]) -> None:
        """Make these its samples."""
        self._parts = [part for part in parts if self._samples_in(part)]
        self._starts = list(accumulate(map(self._samples_in, self._parts), initial=0))
        self.identity = self._identity()
        weakref.finalize(self, close_files)

    @abstractmethod
    def _samples_in(self, part: Part) -> int: ...

    @abstractmethod
    def _identity(self) -> WindowsIdentity: ...

    @abstractmethod
    def _span(self, part: Part, place: int) -> Span:
        """Give the tokens of the sample at this place in a part."""

    @abstractmethod
    def _item(self, tokens: Array, span: Span) -> Any: ...

    @property
    @abstractmethod
    def lengths(self) -> Array: ...

    @property
    def sources(self) -> dict[str, int] | None:
        """The sampler's `sources`: each source's number of samples. None where the paths have no names."""
        sizes = Counter[str | None]()
        for part in self._parts:
            sizes[part.source] += self._samples_in(part)
        return {name: sizes[name] for name in self._source_names} or None

    def __len__(self) -> int:
        return self._starts[-1]

    def where(self, sample: int) -> Location:
        """Give the file that a sample is in, as `path`, and the number of its first token there, as `start`."""
        span = self._span(*self._locate(sample))
        return Location(span.file.path, span.first)

    def _locate(self, sample: int) -> tuple[Part, int]:
        place = operator.index(sample)
        size = self._starts[-1]
        if place < 0:
            place += size
        if not 0 <= place < size:
            raise IndexError(f"There is no {self._sample_word} {sample} among {size:,}.")
        number = bisect_right(self._starts, place) - 1
        return self._parts[number], place - self._starts[number]

    def spans_of(self, samples: Iterable[int]) -> list[Span]:
        """Give where the samples' tokens lie, for scoring."""
        return [self._span(*self._locate(sample)) for sample in samples]

    def __getitem__(self, sample: int) -> Any:
        span = self._span(*self._locate(sample))
        return self._item(span.read().astype(np.int64), span)

    def __getitems__(self, samples: Sequence[int]) -> list[Any]:
        """A loader reads its batches through this."""
        if type(self).__getitem__ is not TokenSamples.__getitem__:  # a subclass of the user's has changed the items
            return [self[sample] for sample in samples]
        spans = self.spans_of(samples)
        return [self._item(each.astype(np.int64), span) for each, span in zip(read_spans(spans), spans, strict=True)]

    def split(self: Dataset, share: float) -> tuple[Dataset, Dataset]:
        """Give a dataset to train on, and one that holds out the last share of each file's windows or documents.

        A file's split does not depend on the others, so adding files moves nothing.
        """
        if isinstance(share, bool) or not isinstance(share, int | float | np.floating) or not 0 < share < 1:
            raise ConfigError(f"The share to hold out is {show(share)}.", "Give one above 0 and below 1, such as 0.01.")
        kept = [len(part.units) - round(share * len(part.units)) for part in self._parts]
        train, held_out = copy.copy(self), copy.copy(self)
        train._take(part._replace(units=part.units[:count]) for part, count in zip(self._parts, kept, strict=True))
        held_out._take(part._replace(units=part.units[count:]) for part, count in zip(self._parts, kept, strict=True))
        if not len(train) or not len(held_out):
            raise ConfigError(
                f"A share of {share} of each file leaves nothing to {'hold out' if len(train) else 'train on'}.",
                "Give another share, or use larger files.",
            )
        return train, held_out


def _integer_dtype(given: Any) -> np.dtype[Any] | None:
    if given is None:
        return None
    try:
        dtype: np.dtype[Any] | None = np.dtype(given)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.kind not in "iu":
        raise ConfigError(f"dtype is {show(given)}.", 'Give an integer type of NumPy, such as "uint16" or "uint32".')
    return dtype
