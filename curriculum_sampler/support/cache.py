"""The cache under `data_cluster_path`: lists of arrays, named by content and never rewritten.

A file is a 32-character digest of the rest, an 8-byte header length, a JSON header, and the arrays, 8-byte aligned.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from curriculum_sampler.support.files import Array, atomic_file
from curriculum_sampler.support.messages import Messenger
from curriculum_sampler.support.watched import WatchedFile

_DIGEST_END = 32
_HEADER_START = 40


@dataclass
class Cache:
    folder: Path | None
    messenger: Messenger
    writable: bool = True
    in_use: list[WatchedFile] = field(default_factory=list)  # the files whose arrays `fetch` has handed out

    def read(self, name: str) -> list[Array] | None:
        """A copy of the arrays under `name`, or None if they are missing or damaged."""
        file = None if self.folder is None else _open(_path(self.folder, name))
        return None if file is None else [array.copy() for array in _arrays(file)]

    def fetch(self, name: str, build: Callable[[], list[Array]]) -> list[Array]:
        """The arrays under `name`, mapped and so shared between ranks. Falls back to memory."""
        build = cache(build)
        if (file := self.publish(name, build)) is None:
            return build()
        self.in_use.append(file)
        return _arrays(file)

    def publish(self, name: str, build: Callable[[], list[Array]]) -> WatchedFile | None:
        """The file under `name`. If there is none, one process builds it while the others wait."""
        if self.folder is None:
            return None
        path = _path(self.folder, name)
        if (file := _open(path)) is not None or not self.writable:
            return file
        from filelock import FileLock  # slow to import, and most runs never get here

        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # The system frees this lock when its holder dies.
            with FileLock(path.with_suffix(".lock")):
                if (file := _open(path)) is not None:
                    return file
                for leftover in self.folder.glob(f"{path.name}.*.partial"):
                    leftover.unlink(missing_ok=True)
                _write(path, build())
            return _open(path)
        except (OSError, NotImplementedError) as error:
            self.messenger.warn_once(
                f"Cannot write to data_cluster_path {self.folder} ({getattr(error, 'strerror', error)}). The batches "
                "are the same, but each process does the work itself and keeps it in memory."
            )
            return None


def _path(folder: Path, name: str) -> Path:
    return folder / f"curriculum-sampler-{name}.cache"


def _write(path: Path, arrays: list[Array]) -> None:
    header = json.dumps([[array.dtype.str, array.nbytes] for array in arrays]).encode()
    header += b" " * (-len(header) % 8)
    parts: list[bytes | memoryview] = [len(header).to_bytes(8, "little"), header]
    for array in arrays:
        parts += [np.ascontiguousarray(array).data, bytes(-array.nbytes % 8)]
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
    is_whole = file.data[:_DIGEST_END].tobytes() == xxhash.xxh3_128_hexdigest(file.data[_DIGEST_END:].data).encode()
    return file if is_whole else None


def _arrays(file: WatchedFile) -> list[Array]:
    data = file.data
    offset = _HEADER_START + int.from_bytes(data[_DIGEST_END:_HEADER_START].tobytes(), "little")
    arrays = []
    for dtype, size in json.loads(data[_HEADER_START:offset].tobytes()):
        arrays.append(data[offset : offset + size].view(dtype))
        offset += size + -size % 8
    return arrays
