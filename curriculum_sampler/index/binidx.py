"""The `.bin`/`.idx` pair of DeepSpeed and Megatron: rows of numbers, and a table of where each row lies.

`.idx`, little-endian: magic, version (u64), dtype code (u8), rows (u64), documents (u64), then the row sizes (i32),
their byte offsets into `.bin` (i64), and document boundaries (i64), which nothing here needs.
"""

import os
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from curriculum_sampler.errors import IndexFileError
from curriculum_sampler.support.files import Array, PathLike, durable_file, pieces, spots
from curriculum_sampler.support.watched import WatchedFile

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
MAX_ROW_SIZE = 2**31 - 1

# DeepSpeed 0.13.3 gave codes 6 to 8 new meanings. Today's meaning comes first, and the widths tell it from the earlier
# ones, which are also Megatron's. Only Megatron's 7, float32, is as wide as today's: see `_are_floats`.
_DTYPES = {
    1: ["u1"],
    2: ["i1"],
    3: ["<i2"],
    4: ["<i4"],
    5: ["<i8"],
    6: ["<u2", "<f8"],
    7: ["<u4", "<f8"],
    8: ["<u8", "<u2"],
    9: ["<u4"],
    10: ["<u8"],
}

# Up to this many entries, checks and fingerprints cover everything. Above it they cover `spot_check`.
SMALL = 2**21
_SPOT_LENGTH = 256

REBUILD = "Copy the index again, or rebuild it with `curriculum-sampler analyze` or write_index."


def spot_check(array: Array) -> Array:
    """The entries to look at. Part of format 1."""
    return spots(array, SMALL, _SPOT_LENGTH)


def prefix_of(path: PathLike) -> str:
    """The path without the suffix that people tend to leave on it."""
    text = os.fspath(path)
    has_suffix = text.endswith((".bin", ".idx", ".npy")) and not Path(f"{text}.idx").exists()
    return text[:-4] if has_suffix else text


@dataclass(frozen=True)
class Rows:
    prefix: str
    data: Array  # all rows, end to end
    sizes: Array
    byte_offsets: Array
    files: tuple[WatchedFile, ...]

    def __len__(self) -> int:
        return len(self.sizes)

    def row(self, number: int) -> Array:
        start = int(self.byte_offsets[number]) // self.data.itemsize
        return self.data[start : start + int(self.sizes[number])]

    def check_table(self, whole: bool) -> None:
        """Each row must start where the one before it ends."""
        columns = self.sizes[:-1], self.byte_offsets[:-1], self.byte_offsets[1:]
        parts = ([piece for _, piece in pieces(column)] if whole else [spot_check(column)] for column in columns)
        for sizes, starts, ends in zip(*parts, strict=True):
            widths = sizes.astype(np.int64) * self.data.itemsize
            if (widths < 0).any() or (starts + widths != ends).any():
                raise IndexFileError(
                    f"{self.prefix}.idx is damaged or does not belong to {self.prefix}.bin: its row sizes and offsets "
                    "disagree.",
                    REBUILD,
                )


def open_rows(path: PathLike, may_hold_floats: bool = False) -> Rows:
    prefix = prefix_of(path)
    files = watch(f"{prefix}.idx"), watch(f"{prefix}.bin")
    table, data = (file.data for file in files)
    if not _MAGIC.startswith(table[: len(_MAGIC)].tobytes()):
        raise IndexFileError(f"{prefix}.idx is not an index file: it lacks the MMIDIDX header.", "Check the path.")
    if len(table) < _HEADER.size:
        raise IndexFileError(f"{prefix}.idx is truncated: it has only {len(table)} bytes.", REBUILD)
    _, version, code, rows, documents = _HEADER.unpack_from(table.data)
    if version != 1 or code not in _DTYPES:
        raise IndexFileError(f"{prefix}.idx has an unknown version ({version}) or dtype code ({code}).", REBUILD)
    offsets_start = _HEADER.size + 4 * rows
    if len(table) < (needed := offsets_start + 8 * rows + 8 * documents):
        raise IndexFileError(f"{prefix}.idx is truncated: {len(table):,} bytes of {needed:,}.", REBUILD)
    sizes = table[_HEADER.size : offsets_start].view("<i4")
    offsets = table[offsets_start : offsets_start + 8 * rows].view("<i8")
    if rows == 0 or offsets[0] != 0 or sizes[-1] < 0:
        raise IndexFileError(f"{prefix}.idx is empty or damaged: it lists {rows:,} rows.", REBUILD)
    lengths = {dtype: int(offsets[-1]) + int(sizes[-1]) * np.dtype(dtype).itemsize for dtype in _DTYPES[code]}
    fitting = [
        dtype for dtype, length in lengths.items() if length == len(data) and length % np.dtype(dtype).itemsize == 0
    ]
    for dtype in fitting:  # several fit if the last row is empty, and then only the table tells
        is_float = may_hold_floats and code == 7 and dtype == "<u4" and _are_floats(data, prefix)
        opened = Rows(prefix, data.view("<f4" if is_float else dtype), sizes, offsets, files)
        try:
            opened.check_table(whole=False)
        except IndexFileError:
            if dtype == fitting[-1]:
                raise
        else:
            return opened
    raise IndexFileError(
        f"{prefix}.bin is truncated or belongs to another index: it has {len(data):,} bytes, and {prefix}.idx "
        f"describes {lengths[_DTYPES[code][0]]:,}.",
        REBUILD,
    )


def _are_floats(data: Array, prefix: str) -> bool:
    """Read as a float32, an integer under 2^29 is next to nothing. Neither analyzer writes floats in this format."""
    sizes = np.abs(spot_check(data.view("<f4")))
    sizes = sizes[np.isfinite(sizes) & (sizes != 0)]
    is_an_analyzers = any(Path(prefix).parent.glob("*_index_to_sample_percentile_merged.idx"))
    return bool(len(sizes) and sizes.max() < 1e15 and np.median(sizes) > 1e-12 and not is_an_analyzers)


def watch(path: str) -> WatchedFile:
    try:
        return WatchedFile(Path(path))
    except (OSError, ValueError) as error:
        raise IndexFileError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}.",
            "Check the path; a relative one starts from the working directory.",
        ) from None


def smallest_dtype(lowest: int, highest: int) -> np.dtype[Any]:
    """The narrowest integer type that holds the range."""
    kind = "u" if lowest >= 0 else "i"
    for width in (1, 2, 4):
        limits = np.iinfo(f"{kind}{width}")
        if limits.min <= lowest and highest <= limits.max:
            return np.dtype(f"<{kind}{width}")
    return np.dtype(f"<{kind}8")


def write_table(path: Path, dtype: np.dtype[Any], rows: int, sizes: Callable[[], Iterable[Array]]) -> None:
    """Write an `.idx`. `sizes` gives the row sizes in pieces, and is called twice."""
    code = next(code for code, meanings in _DTYPES.items() if np.dtype(meanings[0]) == dtype)
    with durable_file(path) as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, rows, 2))
        for piece in sizes():
            if piece.max() > MAX_ROW_SIZE:
                raise IndexFileError(
                    f"{piece.max():,} samples share a row of {path.name}, over the format's limit of {MAX_ROW_SIZE:,}.",
                    "Use a finer score.",
                )
            file.write(piece.astype("<i4").data)
        position = 0
        for piece in sizes():
            ends = position + np.cumsum(piece, dtype=np.int64)
            file.write(((ends - piece) * dtype.itemsize).astype("<i8").data)
            position = int(ends[-1])
        file.write(struct.pack("<qq", 0, rows))
