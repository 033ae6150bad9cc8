"""The cache under `data_cluster_path`: lists of arrays, named by content and never rewritten.

A file is a 32-character digest of the rest, an 8-byte header length, a JSON header, and the arrays, 8-byte aligned.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from curriculum_sampler.support.files import Array, atomic_file, map_bytes
from curriculum_sampler.support.messages import Messenger

_DIGEST_END = 32
_HEADER_START = 40


@dataclass(frozen=True)
class Cache:
    folder: Path | None
    messenger: Messenger
    writable: bool = True

    def read(self, name: str) -> list[Array] | None:
        """The arrays under `name`, or None if they are missing or damaged."""
        return None if self.folder is None else _read(_path(self.folder, name))

    def fetch(self, name: str, build: Callable[[], list[Array]]) -> list[Array]:
        """Read the arrays, or build and publish them while other processes wait. Falls back to memory."""
        if self.folder is None:
            return build()
        path = _path(self.folder, name)
        if (arrays := _read(path)) is not None:
            return arrays
        if not self.writable:
            return build()
        from filelock import FileLock  # slow to import, and most runs never get here

        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # The system frees this lock when its holder dies.
            with FileLock(path.with_suffix(".lock")):
                if (arrays := _read(path)) is not None:
                    return arrays
                arrays = build()
                for leftover in self.folder.glob(f"{path.name}.*.partial"):
                    leftover.unlink(missing_ok=True)
                _write(path, arrays)
            return _read(path) or arrays
        except (OSError, NotImplementedError) as error:
            self.messenger.warn_once(
                f"Cannot write to data_cluster_path {self.folder} ({getattr(error, 'strerror', error)}). The batches "
                "are the same, but each process does the work itself and keeps it in memory."
            )
            return build() if arrays is None else arrays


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


def _read(path: Path) -> list[Array] | None:
    try:
        data = map_bytes(path)
    except OSError:
        return None
    if data[:_DIGEST_END].tobytes() != xxhash.xxh3_128_hexdigest(data[_DIGEST_END:].data).encode():
        return None
    offset = _HEADER_START + int.from_bytes(data[_DIGEST_END:_HEADER_START].tobytes(), "little")
    arrays = []
    for dtype, size in json.loads(data[_HEADER_START:offset].tobytes()):
        arrays.append(data[offset : offset + size].view(dtype))
        offset += size + -size % 8
    return arrays
