"""A mapped file that notices being written over.

A map shows the file as it is now. Written in place, it would give other ids in silence; cut short, it kills the
process. A file that is deleted or replaced by a rename is harmless, since the map keeps the old one.
"""

import os
import weakref
from pathlib import Path

import xxhash

from curriculum_sampler.errors import IndexFileError
from curriculum_sampler.support.files import map_descriptor, spots

_WHOLE_UP_TO = 2**23  # bytes; a larger file is compared in spots
_SPOT_BYTES = 1024


class WatchedFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._read_stamp()
        self.data = map_descriptor(self._descriptor)
        self._content = self._read_content()

    def check(self) -> None:
        """Check the file with one system call. If it was touched, as a backup may do, its content decides."""
        stamp = self._read_stamp()
        if stamp == self._stamp:
            return
        size, _modified, _changed = stamp
        if size != len(self.data) or self._read_content() != self._content:
            raise IndexFileError(
                f"{self._path} was written over while this run was using it, so the batches would be wrong.",
                "Put it back as it was, or delete it if it is a cache, and resume from a checkpoint. To replace an "
                "index that is in use, write it with write_index or --overwrite.",
            )
        self._stamp = stamp

    def _read_stamp(self) -> tuple[int, int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _read_content(self) -> int:
        return xxhash.xxh3_64_intdigest(spots(self.data, _WHOLE_UP_TO, _SPOT_BYTES).data)
