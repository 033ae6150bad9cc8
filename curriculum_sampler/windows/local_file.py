"""A token file on a file system, which is opened on demand and notices being changed.

It is read by position, and not through a map. A map of a file that is cut short kills the process, and making one
costs several reads, which counts where a shuffle hops among more files than can stay open.
"""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, cast

import numpy as np

from curriculum_sampler.errors import AnalysisError
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.remote import Version
from curriculum_sampler.windows.token_file import REOPEN, WHOLE_UP_TO, Span, TokenFile, describe, read_at, spot_digest

_MOST_IN_ONE_CALL = 2**30  # bytes; the system reads at most 2 GiB
_HANDLES_LEFT_TO_OTHERS = 512
_USUAL_LIMIT_OF_HANDLES = 512  # on Windows, which does not tell it
_CLOCK_TICK_NS = 50_000_000  # a file that changed so lately may change again with no new time


@dataclass(eq=False, slots=True)
class LocalFile(TokenFile):
    size: int  # in bytes
    modified_ns: int
    checked_at_ns: int | None  # the file's time of last change, when it was last compared with all of this

    @classmethod
    def open(cls, path: Path, dtype: np.dtype[Any] | None, cache: Path) -> "LocalFile":
        """Read the file's header, and leave no handle open."""
        try:
            with path.open("rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                is_settled = time.time_ns() - status.st_ctime_ns > _CLOCK_TICK_NS
                header, content = describe(path, file, status.st_size, dtype, cache)
        except OSError as error:
            remedy = "Check the path and its permissions."
            raise AnalysisError(f"Cannot read {path}: {error.strerror}.", remedy) from None
        checked_at_ns = status.st_ctime_ns if is_settled else None
        return cls(str(path.absolute()), header, content, status.st_size, status.st_mtime_ns, checked_at_ns)

    @property
    def location(self) -> Path:
        return Path(self.path)

    @property
    def version(self) -> Version:
        return Version(self.size, str(self.modified_ns))

    @property
    def group(self) -> object:
        return self

    @classmethod
    def read_all(cls, spans: Sequence[Span]) -> list[Array]:
        file = cast(LocalFile, spans[0].file)
        try:
            handle = _kept_handles()(file)
            stored = [handle.read(*span.in_bytes) for span in spans]
            status = os.fstat(handle.descriptor)  # after the reads, so that it vouches for them
            if status.st_ctime_ns != file.checked_at_ns or status.st_size != file.size:
                handle = file._checked_handle(handle, status)
                stored = [handle.read(*span.in_bytes) for span in spans]
        except OSError as error:
            raise AnalysisError(f"Cannot read {file.path} any more: {error.strerror}.", REOPEN) from None
        return [np.frombuffer(each, file.header.dtype, span.tokens) for each, span in zip(stored, spans, strict=True)]

    def _checked_handle(self, kept: "_Handle", status: os.stat_result) -> "_Handle":
        handle = kept
        if not os.path.samestat(Path(self.path).stat(), status):  # another file has taken its name
            close_files()
            handle = _kept_handles()(self)
            status = os.fstat(handle.descriptor)
        change = self._change(handle, status)
        if change:
            raise AnalysisError(f"{self.path} has changed since it was opened: {change}.", REOPEN)
        self.checked_at_ns = status.st_ctime_ns
        return handle

    def _change(self, handle: "_Handle", status: os.stat_result) -> str | None:
        if status.st_size != self.size:
            return f"it had {self.size:,} bytes, and now has {status.st_size:,}"
        if spot_digest(handle.read, self.header.size, self.size) != self.content.spot_digest:
            return "it holds other tokens"
        may_differ_between_spots = self.size - self.header.size > WHOLE_UP_TO
        if may_differ_between_spots and status.st_mtime_ns != self.modified_ns:
            return "it has another modification time"
        return None


class _Handle:
    """Closes a file when its last user lets go, so that no thread reads from a descriptor that another has closed."""

    descriptor = -1

    def __init__(self, file: LocalFile) -> None:
        self._path = file.path
        self.descriptor = os.open(file.path, os.O_RDONLY)

    def read(self, start: int, size: int) -> bytes:
        if size <= _MOST_IN_ONE_CALL and hasattr(os, "pread"):  # Windows has none
            return os.pread(self.descriptor, size, start)
        with Path(self._path).open("rb") as file:  # threads and forked workers would share the descriptor's position
            return read_at(file, start, size)

    def __del__(self, close: Any = os.close) -> None:  # at exit, `os` may be gone before this is
        if self.descriptor >= 0:
            close(self.descriptor)


@cache
def _kept_handles() -> Callable[[LocalFile], _Handle]:
    """Give the handles that all datasets in the process share."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else _USUAL_LIMIT_OF_HANDLES
    return lru_cache(max(limit // 2, limit - _HANDLES_LEFT_TO_OTHERS))(_Handle)


def close_files() -> None:
    """Close all files. Those that are still in use open again at their next read."""
    _kept_handles.cache_clear()
