"""A cache, such as that under `data_cluster_path`: lists of arrays, named by content and never rewritten.

A file holds each array as NumPy's `.npy` format would, at an aligned place. A digest of all that ends it.
"""

import io
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from curriculum_sampler.support.files import Array, atomic_file, map_bytes
from curriculum_sampler.support.locks import locked_if_possible
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.numbers import divided_up
from curriculum_sampler.support.watched import WatchedFile

_DIGEST_BYTES = 16
_ALIGNMENT = 64
_MOST_HEADER_BYTES = 1024


def default_folder() -> Path:
    """Give the folder for what is too costly to make at each start, where the user has named none."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "curriculum_sampler"


@dataclass
class Cache:
    folder: Path | None
    messenger: Messenger
    writable: bool = True
    in_use: list[WatchedFile] = field(default_factory=list)  # the files whose arrays `fetch` has handed out

    def read(self, name: str) -> list[Array] | None:
        """A copy of the arrays under `name`, or None if they are missing or damaged."""
        if self.folder is None:
            return None
        file = _open(_path(self.folder, name))
        if file is None:
            return None
        return [array.copy() for array in _arrays(file)]

    def fetch(self, name: str, build: Callable[[], list[Array]]) -> list[Array]:
        """The arrays under `name`, mapped and so shared between ranks. Falls back to memory."""
        build = cache(build)  # a write may fail after the arrays were built
        file = self.publish(name, build)
        if file is None:
            return build()
        self.in_use.append(file)
        return _arrays(file)

    def publish(self, name: str, build: Callable[[], list[Array]]) -> WatchedFile | None:
        """Give the file under `name`. One process builds it while the others wait. Without locks, each builds it."""
        if self.folder is None:
            return None
        path = _path(self.folder, name)
        file = _open(path)
        if file is not None or not self.writable:
            return file
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with locked_if_possible(path.with_suffix(".lock")) as is_alone:
                file = _open(path)  # another process may have built it meanwhile
                if file is not None:
                    return file
                for leftover in self.folder.glob(f"{path.name}.*.partial") if is_alone else ():
                    leftover.unlink(missing_ok=True)
                _write(path, build())
            return _open(path)
        except OSError as error:
            self.messenger.info_once_in_run(
                f"Cannot write to the cache {self.folder} ({getattr(error, 'strerror', error)}). The batches "
                "are the same, but each process does the work itself and keeps it in memory."
            )
            return None


def _path(folder: Path, name: str) -> Path:
    return folder / f"curriculum-sampler-{name}.cache"


def _aligned(size: int) -> int:
    return divided_up(size, _ALIGNMENT) * _ALIGNMENT


def _write(path: Path, arrays: list[Array]) -> None:
    with atomic_file(path) as file:
        for array in arrays:
            np.save(file, array, allow_pickle=False)
            file.write(bytes(_aligned(file.tell()) - file.tell()))
        file.flush()
        file.write(xxhash.xxh3_128_digest(map_bytes(Path(file.name)).data))


def _open(path: Path) -> WatchedFile | None:
    try:
        file = WatchedFile(path)
    except OSError:
        return None
    is_whole = xxhash.xxh3_128_digest(file.data[:-_DIGEST_BYTES].data) == file.data[-_DIGEST_BYTES:].tobytes()
    return file if is_whole else None


def _arrays(file: WatchedFile) -> list[Array]:
    """`np.load` could map only the first."""
    arrays = []
    start = 0
    while start < len(file.data) - _DIGEST_BYTES:
        header = io.BytesIO(file.data[start : start + _MOST_HEADER_BYTES].tobytes())
        np.lib.format.read_magic(header)
        shape, _, dtype = np.lib.format.read_array_header_1_0(header)
        arrays.append(np.frombuffer(file.data, dtype, math.prod(shape), start + header.tell()).reshape(shape))
        start = _aligned(start + header.tell() + arrays[-1].nbytes)
    return arrays
