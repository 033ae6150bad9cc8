"""Files behind an fsspec URL, such as `s3://bucket/web/000.bin`."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

from curriculum_sampler.errors import CurriculumError, require
from curriculum_sampler.support.files import atomic_file, digest
from curriculum_sampler.support.locks import locked_if_possible

REQUESTS_AT_ONCE = 64
_SCHEME = re.compile(r"[A-Za-z][\w+.-]+://")
# botocore would keep only 10 connections.
_DEFAULTS_OF_S3 = {"max_pool_connections": 2 * REQUESTS_AT_ONCE}


def is_url(path: object) -> bool:
    return isinstance(path, str) and _SCHEME.match(path) is not None


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Turn the exceptions of each storage library into an OSError."""
    try:
        yield
    except CurriculumError:
        raise
    except Exception as error:
        words = f"{type(error).__name__}: {str(error).strip()[:300].rstrip('.')}"
        raise OSError(None, words) from None


class Version(NamedTuple):
    size: int  # in bytes
    stamp: str  # it changes with the file's content


@dataclass(frozen=True)
class RemotePath:
    """Offers what the readers of headers ask of a `Path`. Its methods fail with an OSError."""

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)  # which may hold keys

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    def with_name(self, name: str) -> "RemotePath":
        return replace(self, url=self.url.removesuffix(self.name) + name)

    def with_suffix(self, suffix: str) -> "RemotePath":
        return replace(self, url=self.url.removesuffix(self.suffix) + suffix)

    @property
    def system(self) -> Any:
        """fsspec keeps one for each process, so a worker never uses its parent's connections."""
        fsspec = require("fsspec", "remote", f"Reading {self.url}")
        options = {"use_listings_cache": False, **self.options}
        if self.url.startswith(("s3://", "s3a://")):
            options["config_kwargs"] = _DEFAULTS_OF_S3 | options.get("config_kwargs", {})
        return fsspec.url_to_fs(self.url, **options)[0]

    def exists(self) -> bool:
        try:
            self.version()
        except FileNotFoundError:
            return False
        return True

    def version(self) -> Version:
        with as_os_errors():
            try:
                facts = self.system.info(self.url)
            except FileNotFoundError:
                facts = {"type": "missing"}
        if facts["type"] != "file":
            raise FileNotFoundError(None, "there is no such file")
        # An ETag stays when the same bytes are put back, or moved to another class of storage.
        stamp = facts.get("ETag") or sorted((key, str(value)) for key, value in facts.items())
        return Version(facts["size"], digest(stamp))

    def matches(self) -> list["RemotePath"]:
        """Take it as a glob, and give its files by name."""
        with as_os_errors():
            system = self.system
            found = system.glob(self.url, detail=True)
        names = sorted(name for name, facts in found.items() if facts["type"] == "file")
        return [replace(self, url=system.unstrip_protocol(name)) for name in names]

    def read_bytes(self) -> bytes:
        with as_os_errors():
            return cast(bytes, self.system.cat_file(self.url))

    @contextmanager
    def reader(self) -> Iterator[BinaryIO]:
        """Open the file so that each read fetches just its own bytes."""
        with as_os_errors(), self.system.open(self.url, "rb", cache_type="none") as file:
            yield file

    def fetch_to(self, copy: Path) -> None:
        """Fetch a copy, unless it is there. One process fetches it, while the others wait."""
        if copy.exists():
            return
        copy.parent.mkdir(parents=True, exist_ok=True)
        with locked_if_possible(copy.with_name(f"{copy.name}.lock")):
            if not copy.exists():
                with atomic_file(copy) as file, as_os_errors():
                    self.system.get_file(self.url, file.name)


def read_ranges(paths: Sequence[RemotePath], starts: list[int], sizes: list[int]) -> list[bytes | OSError]:
    """Read them all at once. The paths are of one file system."""
    ends = [start + size for start, size in zip(starts, sizes, strict=True)]
    with as_os_errors():
        results = paths[0].system.cat_ranges([path.url for path in paths], starts, ends, on_error="return")
    return [each if isinstance(each, bytes) else _as_os_error(each) for each in results]


def _as_os_error(error: Exception) -> OSError:
    try:
        with as_os_errors():
            raise error
    except OSError as translated:
        return translated


def concurrently() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS_AT_ONCE)
