"""A token file behind a URL. Its tokens are read as byte ranges, many at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from curriculum_sampler.errors import AnalysisError
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.remote import RemotePath, Version, concurrently, read_ranges
from curriculum_sampler.windows.token_file import REOPEN, Span, TokenFile, describe

_TRY_AGAIN = "No batch is lost: go on once the storage answers again."


@dataclass(eq=False, slots=True)
class RemoteFile(TokenFile):
    remote: RemotePath
    opened_as: Version

    @classmethod
    def open(cls, path: RemotePath, dtype: np.dtype[Any] | None, cache: Path) -> "RemoteFile":
        try:
            version = path.version()
            with path.reader() as file:
                header, content = describe(path, file, version.size, dtype, cache)
        except OSError as error:
            raise AnalysisError(
                f"Cannot read {path}: {error.strerror}.", "Check the URL and storage_options."
            ) from None
        return cls(path.url, header, content, path, version)

    @property
    def location(self) -> RemotePath:
        return self.remote

    @property
    def version(self) -> Version:
        return self.opened_as

    @property
    def group(self) -> object:
        return self.path.partition("://")[0]

    @classmethod
    def read_all(cls, spans: Sequence[Span]) -> list[Array]:
        files: list[Any] = [span.file for span in spans]
        starts, sizes = zip(*(span.in_bytes for span in spans), strict=True)
        try:
            results = read_ranges([file.remote for file in files], list(starts), list(sizes))
        except OSError as error:
            raise files[0].unreachable(error) from None
        with concurrently() as pool:  # after the reads, so that it vouches for them
            list(pool.map(RemoteFile.check_unchanged, dict.fromkeys(files)))
        for file, result, size in zip(files, results, sizes, strict=True):
            if isinstance(result, OSError):
                raise file.unreachable(result)
            if len(result) != size:
                raise file.unreachable(OSError(None, f"it gave {len(result):,} bytes for a range of {size:,}"))
        return [np.frombuffer(result, file.header.dtype) for file, result in zip(files, results, strict=True)]  # type: ignore[arg-type]

    def check_unchanged(self) -> None:
        try:
            is_unchanged = self.remote.version() == self.opened_as
        except FileNotFoundError:
            raise AnalysisError(f"{self.path} has changed since it was opened: it is gone.", REOPEN) from None
        except OSError as error:
            raise self.unreachable(error) from None
        if not is_unchanged:
            raise AnalysisError(f"{self.path} has changed since it was opened: it was written again.", REOPEN)

    def unreachable(self, error: OSError) -> AnalysisError:
        return AnalysisError(f"Cannot read {self.path} any more: {error.strerror}.", _TRY_AGAIN)
