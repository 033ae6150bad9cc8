"""Digests, memory maps and writes that a crash cannot leave half done."""

import json
import mmap
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
PathLike: TypeAlias = str | os.PathLike[str]

# Large arrays are worked on in pieces of this many elements, to bound temporary memory.
PIECE = 2**21
_SPOTS = 256


def pieces(array: Array) -> Iterator[tuple[int, Array]]:
    for start in range(0, len(array), PIECE):
        yield start, array[start : start + PIECE]


def spots(array: Array, whole_up_to: int, run: int) -> Array:
    """Give all of a short array, else evenly spread stretches of `run` elements, with one at each of its ends."""
    if len(array) <= whole_up_to:
        return array
    starts = np.arange(_SPOTS) * (len(array) - run) // (_SPOTS - 1)
    runs: Array = np.lib.stride_tricks.sliding_window_view(array, run)[starts]
    return runs.ravel()


def digest(*parts: object) -> str:
    """A 128-bit name for arrays (by their bytes) and JSON values. It detects accidents, not forgery."""
    hasher = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray):
            data = np.ascontiguousarray(part).data
        else:
            data = memoryview(json.dumps(part, sort_keys=True).encode())
        hasher.update(data.nbytes.to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()


def map_bytes(path: Path) -> Array:
    """A file's bytes, read-only and shared between processes."""
    with path.open("rb") as file:
        return map_descriptor(file.fileno())


def map_descriptor(descriptor: int) -> Array:
    if os.fstat(descriptor).st_size == 0:
        return np.empty(0, np.uint8)
    return np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), np.uint8)


@contextmanager
def durable_file(path: Path) -> Iterator[BinaryIO]:
    """A new file whose bytes are on the disk when the block ends."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that appears under `path` whole, or not at all."""
    partial = partial_path(path)
    try:
        with durable_file(partial) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
