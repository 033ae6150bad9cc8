"""Records which windows of which token files an index has scored, so that it is never used for others.

The record holds no folders and no dates, since data gets copied to other machines.
"""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise, starmap, zip_longest
from pathlib import Path
from typing import NamedTuple

from curriculum_sampler.errors import IndexFileError, show

RECORD_SUFFIX = "_sample_to_window.json"
_PART = ", part "


class TokenContent(NamedTuple):
    """Describes what a file holds, whatever its name."""

    dtype: str
    tokens: int
    spot_digest: str

    def of_a_part(self, units: range) -> "TokenContent":
        """Name some of its windows or documents."""
        return self._replace(spot_digest=f"{self.spot_digest}{_PART}{units.start}-{units.stop}")


class FileIdentity(NamedTuple):
    path: str
    content: TokenContent
    source: str | None = None
    pieces: int | None = None  # where the samples are pieces of documents, and `length` is their most


@dataclass(frozen=True)
class WindowsIdentity:
    length: int
    overlap: int
    files: tuple[FileIdentity, ...]

    @property
    def is_of_documents(self) -> bool:
        return any(file.pieces is not None for file in self.files[:1])

    def of_source(self, name: str) -> "WindowsIdentity | None":
        files = tuple(file for file in self.files if file.source == name)
        return replace(self, files=files) if files else None

    def _windows_in(self, file: FileIdentity) -> int:
        return (file.content.tokens - self.overlap) // self.length if file.pieces is None else file.pieces

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(map(self._windows_in, self.files), initial=0))

    def stretches(self) -> Iterator[tuple[FileIdentity, range]]:
        return zip(self.files, starmap(range, pairwise(self._starts)), strict=True)

    def files_within(self, windows: range) -> Iterator[tuple[int, FileIdentity]]:
        """Give each file that holds some of these windows, after the number of its first."""
        first = bisect_right(self._starts, windows.start) - 1
        end = bisect_left(self._starts, windows.stop)
        return zip(self._starts[first:end], self.files[first:end], strict=False)

    def sizes_of(self, names: Collection[str]) -> dict[str, int] | None:
        """Give the sources' numbers of windows in the files' order. It is None unless each file is of a named one."""
        sizes: dict[str, int] = {}
        for file in self.files:
            if file.source is None or file.source not in names:
                return None
            sizes[file.source] = sizes.get(file.source, 0) + self._windows_in(file)
        return sizes | {name: 0 for name in names if name not in sizes}

    def record(self, scorer: str | None = None) -> bytes:
        """`scorer` names all that a window's score depends on, where that is nothing in other windows."""
        files = [{"name": Path(file.path).name, **file.content._asdict()} for file in self.files]
        if self.is_of_documents:
            files = [described | {"pieces": file.pieces} for described, file in zip(files, self.files, strict=True)]
        named = {} if scorer is None else {"scorer": scorer}
        return json.dumps({"length": self.length, "overlap": self.overlap, "files": files} | named, indent=1).encode()


def check_scored(index_prefix: str, windows: WindowsIdentity) -> None:
    """An index with no record passes."""
    stem = index_prefix.removesuffix("_percentile_merged").removesuffix("_index_to_sample")
    record_path = Path(stem + RECORD_SUFFIX)
    if not record_path.exists():
        return
    difference = _difference(_read_record(record_path), windows)
    if difference:
        raise IndexFileError(
            f"{index_prefix} holds the scores of other windows: {difference}.",
            "Open the files that were scored, in the same order and with the same settings, or score these again.",
        )


def scored_stretches(record_path: Path, windows: WindowsIdentity, scorer: str) -> list[tuple[range, int]]:
    """Give the windows of each file that this scorer has scored, with the number that its first had then.

    There are none unless a file was added, so that scoring the same files again starts afresh.
    """
    try:
        then = _read_record(record_path)
        is_alike = json.loads(record_path.read_bytes()).get("scorer") == scorer
    except IndexFileError:
        return []
    if not is_alike or (then.length, then.overlap) != (windows.length, windows.overlap):
        return []
    starts_then = {file: stretch.start for file, stretch in then.stretches()}
    found = [
        (stretch, starts_then.get(file._replace(path=Path(file.path).name, source=None)))
        for file, stretch in windows.stretches()
    ]
    known = [(stretch, start) for stretch, start in found if start is not None]
    return known if len(known) < len(found) else []


def _read_record(path: Path) -> WindowsIdentity:
    try:
        record = json.loads(path.read_bytes())
        files = tuple(
            FileIdentity(
                file["name"],
                TokenContent(file["dtype"], int(file["tokens"]), file["spot_digest"]),
                None,
                file.get("pieces"),
            )
            for file in record["files"]
        )
        return WindowsIdentity(record["length"], record["overlap"], files)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise IndexFileError(f"Cannot read {path} ({error}).", "Copy the index again, or score again.") from None


def _difference(scored: WindowsIdentity, given: WindowsIdentity) -> str | None:
    if scored.is_of_documents != given.is_of_documents:
        then, now = ("pieces of documents" if each.is_of_documents else "windows" for each in (scored, given))
        return f"those were {then}, and these are {now}"
    if (scored.length, scored.overlap) != (given.length, given.overlap):
        return (
            f"those had a length of {scored.length} and an overlap of {scored.overlap}, and these have "
            f"{given.length} and {given.overlap}"
        )
    for old, new in zip_longest(scored.files, given.files):
        if new is None:
            return f"{show(old.path)} was scored, and is not among these files"
        if old is None:
            return f"{new.path} was not scored"
        if old.content != new.content:
            return _file_difference(old, new, scored)
        if old.pieces != new.pieces:
            return f"{new.path} had {old.pieces:,} pieces when it was scored, and now has {new.pieces:,}"
    return None


def _file_difference(old: FileIdentity, new: FileIdentity, scored: WindowsIdentity) -> str:
    was_scored_elsewhere = any(file.content == new.content for file in scored.files)
    if was_scored_elsewhere or Path(new.path).name != old.path:
        return f"{new.path} stands where another file, {show(old.path)}, was scored"
    (old_digest, _, old_part), (new_digest, _, new_part) = (f.content.spot_digest.partition(_PART) for f in (old, new))
    if old_digest == new_digest and old_part != new_part:
        return f"{new.path} was scored under another split (--split)"
    if old.content.dtype != new.content.dtype:
        return f"{new.path} was scored as {old.content.dtype}, and is now read as {new.content.dtype}"
    if old.content.tokens != new.content.tokens:
        return f"{new.path} had {old.content.tokens:,} tokens when it was scored, and now has {new.content.tokens:,}"
    return f"{new.path} has changed since it was scored"
