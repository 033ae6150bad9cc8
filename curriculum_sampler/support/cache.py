"""A cache, such as that under `data_cluster_path`: lists of arrays, named by content and never rewritten.

A file is a 32-character digest of the rest, an 8-byte header length, a JSON header, and the arrays, 8-byte aligned.
"""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from curriculum_sampler.support.files import Array, atomic_file
from curriculum_sampler.support.locks import locked_if_possible
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.numbers import divided_up
from curriculum_sampler.support.watched import WatchedFile

_DIGEST_END = 32
_HEADER_START = 40
_ALIGNMENT = 8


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
    header = json.dumps([[array.dtype.str, array.nbytes] for array in arrays]).encode()
    header = header.ljust(_aligned(len(header)))
    parts: list[bytes | memoryview] = [len(header).to_bytes(8, "little"), header]
    for array in arrays:
        padding = bytes(_aligned(array.nbytes) - array.nbytes)
        parts += [np.ascontiguousarray(array).data, padding]
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part)
    with atomic_file(path) as file:
        file.write(hasher.hexdigest().encode())
        file.writelines(parts)


def _open(path: Path) -> WatchedFile | None:
    try:
        file = WatchedFile(path)
    except OSError:
        return None
    saved_digest = file.data[:_DIGEST_END].tobytes()
    actual_digest = xxhash.xxh3_128_hexdigest(file.data[_DIGEST_END:].data).encode()
    return file if saved_digest == actual_digest else None


def _arrays(file: WatchedFile) -> list[Array]:
    data = file.data
    header_size = int.from_bytes(data[_DIGEST_END:_HEADER_START].tobytes(), "little")
    offset = _HEADER_START + header_size
    header = json.loads(data[_HEADER_START:offset].tobytes())
    arrays = []
    for dtype, size in header:
        arrays.append(data[offset : offset + size].view(dtype))
        offset += _aligned(size)
    return arrays
