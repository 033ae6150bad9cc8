"""One file of tokens, which is opened on demand and notices being changed.

It is read by position, and not through a map. A map of a file that is cut short kills the process, and making one
costs several reads, which counts where a shuffle hops among more files than can stay open.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from curriculum_sampler.errors import AnalysisError
from curriculum_sampler.index.scored_windows import TokenContent
from curriculum_sampler.support.files import Array
from curriculum_sampler.windows.formats import Header, read_header

MOST_OPEN_FILES = 64  # in a process, over all datasets
# Recorded in indexes, so these cannot change.
_WHOLE_UP_TO = 2**17  # bytes; a larger file is compared in spots
_SPOTS = 4
_SPOT_BYTES = 1024

_MOST_IN_ONE_CALL = 2**30  # bytes; the system reads at most 2 GiB
_REOPEN = "Put it back as it was, or start again with the files as they are now. A resume needs the same tokens."


@dataclass(eq=False, slots=True)
class TokenFile:
    path: str  # absolute
    header: Header
    content: TokenContent
    size: int  # in bytes
    modified_ns: int
    checked_at_ns: int | None = None  # the file's time of last change, when it was last compared with all of this

    def read(self, first: int, count: int) -> Array:
        """Tokens in the file's own type, read-only."""
        header_size, dtype, _ = self.header
        start = header_size + first * dtype.itemsize
        size = count * dtype.itemsize
        try:
            handle = _handle_of(self)
            data = handle.read(start, size)
            status = os.fstat(handle.descriptor)  # after the read, so that it vouches for it
            if status.st_ctime_ns != self.checked_at_ns or status.st_size != self.size:
                handle = self._checked_handle(status)
                data = handle.read(start, size)
        except OSError as error:
            raise AnalysisError(f"Cannot read {self.path} any more: {error.strerror}.", _REOPEN) from None
        return np.frombuffer(data, dtype, count)

    def _checked_handle(self, of_kept_handle: os.stat_result) -> "_Handle":
        handle = _Handle(self.path)
        status = os.fstat(handle.descriptor)
        if not os.path.samestat(status, of_kept_handle):  # another file has taken its name
            close_files()
        change = self._change(handle, status)
        if change:
            raise AnalysisError(f"{self.path} has changed since it was opened: {change}.", _REOPEN)
        self.checked_at_ns = status.st_ctime_ns
        return handle

    def _change(self, handle: "_Handle", status: os.stat_result) -> str | None:
        if status.st_size != self.size:
            return f"it had {self.size:,} bytes, and now has {status.st_size:,}"
        if _spot_digest(handle.read, self.header.size, self.size) != self.content.spot_digest:
            return "it holds other tokens"
        may_differ_between_spots = self.size - self.header.size > _WHOLE_UP_TO
        if may_differ_between_spots and status.st_mtime_ns != self.modified_ns:
            return "it has another modification time"
        return None


def open_token_file(path: Path, dtype: np.dtype[Any] | None) -> TokenFile:
    """It leaves no handle open."""
    try:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            header = read_header(path, file, status.st_size, dtype)
            spot_digest = _spot_digest(partial(_read_at, file), header.size, status.st_size)
    except OSError as error:
        raise AnalysisError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None
    tokens = (status.st_size - header.size) // header.dtype.itemsize
    content = TokenContent(str(header.dtype), tokens, spot_digest)
    return TokenFile(str(path.absolute()), header, content, status.st_size, status.st_mtime_ns)


def _read_at(file: BinaryIO, start: int, size: int) -> bytes:
    file.seek(start)
    return file.read(size)


def _spot_digest(read: Callable[[int, int], bytes], start: int, end: int) -> str:
    size = end - start
    if size <= _WHOLE_UP_TO:
        return xxhash.xxh3_64_hexdigest(read(start, size))
    places = [start + spot * (size - _SPOT_BYTES) // (_SPOTS - 1) for spot in range(_SPOTS)]
    return xxhash.xxh3_64_hexdigest(b"".join(read(place, _SPOT_BYTES) for place in places))


class _Handle:
    """It closes when its last user lets go, so no thread reads from a descriptor that another has closed."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        self._path = path
        self.descriptor = os.open(path, os.O_RDONLY)

    def read(self, start: int, size: int) -> bytes:
        if size <= _MOST_IN_ONE_CALL and hasattr(os, "pread"):  # Windows has none
            return os.pread(self.descriptor, size, start)
        with Path(self._path).open("rb") as file:  # threads and forked workers would share the descriptor's position
            return _read_at(file, start, size)

    def __del__(self, close: Any = os.close) -> None:  # at exit, `os` may be gone before this is
        if self.descriptor >= 0:
            close(self.descriptor)


@lru_cache(MOST_OPEN_FILES)
def _handle_of(file: TokenFile) -> _Handle:
    return _Handle(file.path)


def close_files() -> None:
    """Those that are still in use open again at their next read."""
    _handle_of.cache_clear()
