"""The `.bin`/`.idx` pair of DeepSpeed and Megatron: rows of numbers, and a table of where each row lies.

`.idx`, little-endian: magic, version (u64), dtype code (u8), rows (u64), documents (u64), then the row sizes (i32),
their byte offsets into `.bin` (i64), and the rows at which documents begin (i64).
"""

import os
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from curriculum_sampler.errors import IndexFileError
from curriculum_sampler.index.remote import fetched_prefix
from curriculum_sampler.index.replacing import undo_killed_replacement
from curriculum_sampler.support.files import Array, PathLike, durable_file, map_bytes, pieces, spots
from curriculum_sampler.support.remote import is_url
from curriculum_sampler.support.watched import WatchedFile

_MAGIC = b"MMIDIDX\0\0"
_FAIRSEQ_MAGIC = b"TNTIDX\0\0"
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
_UINT32_OR_FLOAT32 = 7
_UNSIGNED_IDS = (1, 6, 7)
LOOKS_LIKE_A_FLOAT = 2**29  # the uint32 values from here on
_OPENING_BYTES = 4096

# Up to this many entries, checks and fingerprints cover everything. Above it they cover `spot_check`.
SMALL = 2**21
_SPOT_LENGTH = 256

REBUILD = "Copy the index again, or rebuild it with `curriculum-sampler analyze` or write_index."


def spot_check(array: Array) -> Array:
    """The entries to look at. Part of format 1."""
    return spots(array, SMALL, _SPOT_LENGTH)


def prefix_of(path: PathLike) -> str:
    """Give the path without the suffix that people tend to leave on it. Every reader of an index begins here."""
    text = os.fspath(path)
    if is_url(text):
        return fetched_prefix(text)
    undo_killed_replacement(Path(text).parent)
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
        """Check that each row starts where the one before it ends."""

        def to_check(column: Array) -> list[Array]:
            return [piece for _, piece in pieces(column)] if whole else [spot_check(column)]

        all_sizes = to_check(self.sizes[:-1])
        all_starts = to_check(self.byte_offsets[:-1])
        all_ends = to_check(self.byte_offsets[1:])
        for sizes, starts, ends in zip(all_sizes, all_starts, all_ends, strict=True):
            widths = sizes.astype(np.int64) * self.data.itemsize
            if (widths < 0).any() or (starts + widths != ends).any():
                raise IndexFileError(
                    f"{self.prefix}.idx is damaged or does not belong to {self.prefix}.bin: its row sizes and offsets "
                    "disagree.",
                    REBUILD,
                )


@dataclass(frozen=True)
class _Table:
    """Describes an `.idx` file."""

    dtype_code: int
    sizes: Array
    byte_offsets: Array
    first_rows: Array  # of the documents, and then the number of rows

    def data_bytes(self, dtype: str) -> int:
        """The size of the `.bin`, if it holds this type."""
        if not len(self.sizes):  # Megatron's writer leaves such a shard where a worker had no documents
            return 0
        return int(self.byte_offsets[-1]) + int(self.sizes[-1]) * np.dtype(dtype).itemsize

    def fits(self, data_bytes: int, dtype: str) -> bool:
        return self.data_bytes(dtype) == data_bytes and data_bytes % np.dtype(dtype).itemsize == 0

    def begins_as(self, dtype: str) -> bool:
        """Tell whether the first rows follow one another, if they hold this type."""
        starts = self.byte_offsets[:_SPOT_LENGTH]
        widths = self.sizes[: len(starts)][:-1].astype(np.int64) * np.dtype(dtype).itemsize
        return bool((starts[:-1] + widths == starts[1:]).all())


def _read_table(content: Array, prefix: str) -> _Table:
    if content[: len(_FAIRSEQ_MAGIC)].tobytes() == _FAIRSEQ_MAGIC:
        raise IndexFileError(
            f"{prefix}.idx is in fairseq's old TNTIDX format, which is not read here.",
            "Write it again with --dataset-impl mmap.",
        )
    if not _MAGIC.startswith(content[: len(_MAGIC)].tobytes()):
        raise IndexFileError(f"{prefix}.idx is not an index file: it lacks the MMIDIDX header.", "Check the path.")
    if len(content) < _HEADER.size:
        raise IndexFileError(f"{prefix}.idx is truncated: it has only {len(content)} bytes.", REBUILD)
    _, version, code, rows, documents = _HEADER.unpack_from(content.data)
    if version != 1 or code not in _DTYPES:
        raise IndexFileError(f"{prefix}.idx has an unknown version ({version}) or dtype code ({code}).", REBUILD)
    sizes_end = _HEADER.size + 4 * rows
    offsets_end = sizes_end + 8 * rows
    needed = offsets_end + 8 * documents
    if len(content) < needed:
        raise IndexFileError(f"{prefix}.idx is truncated: {len(content):,} bytes of {needed:,}.", REBUILD)
    if rows and len(content) == needed + rows:  # a byte per row follows, which says what kind of data it is
        raise IndexFileError(
            f"{prefix}.idx is of a multimodal Megatron dataset, whose rows are not all tokens.",
            "Give a dataset of text alone.",
        )
    sizes = content[_HEADER.size : sizes_end].view("<i4")
    offsets = content[sizes_end:offsets_end].view("<i8")
    if rows and (offsets[0] != 0 or sizes[-1] < 0):
        raise IndexFileError(f"{prefix}.idx is damaged: its {rows:,} rows have wrong offsets or sizes.", REBUILD)
    return _Table(code, sizes, offsets, content[offsets_end:needed].view("<i8"))


def open_rows(path: PathLike, may_hold_floats: bool = False) -> Rows:
    prefix = prefix_of(path)
    table_file = watch(f"{prefix}.idx")
    data_file = watch(f"{prefix}.bin")
    table = _read_table(table_file.data, prefix)
    data = data_file.data
    meanings = _DTYPES[table.dtype_code]
    fitting = [dtype for dtype in meanings if table.fits(len(data), dtype)]
    for dtype in fitting:  # several fit if the last row is empty, and then only the table tells
        is_ambiguous = may_hold_floats and table.dtype_code == _UINT32_OR_FLOAT32 and dtype == "<u4"
        read_as = "<f4" if is_ambiguous and _are_floats(data, prefix) else dtype
        opened = Rows(prefix, data.view(read_as), table.sizes, table.byte_offsets, (table_file, data_file))
        try:
            opened.check_table(whole=False)
        except IndexFileError:
            if dtype == fitting[-1]:
                raise
        else:
            return opened
    raise _misfit(prefix, len(data), table.data_bytes(meanings[0]))


def dtype_of_rows(prefix: str, data_file: BinaryIO, data_bytes: int) -> np.dtype[Any]:
    """Find the dtype of a `.bin` of this size. It reads only the ends of the table, and keeps nothing open."""
    table = _read_table(map_bytes(Path(f"{prefix}.idx")), prefix)
    meanings = [dtype for dtype in _DTYPES[table.dtype_code] if table.begins_as(dtype)]
    if not meanings:
        raise IndexFileError(f"{prefix}.idx is damaged: its row sizes and offsets disagree.", REBUILD)
    for dtype in meanings:
        if table.fits(data_bytes, dtype):
            is_ambiguous = table.dtype_code == _UINT32_OR_FLOAT32 and dtype == "<u4"
            data_file.seek(0)
            holds_floats = is_ambiguous and _are_floats(np.frombuffer(data_file.read(_OPENING_BYTES), np.uint8), prefix)
            return np.dtype("<f4" if holds_floats else dtype)
    raise _misfit(prefix, data_bytes, table.data_bytes(meanings[0]))


def document_ends(prefix: str, item_bytes: int) -> Array:
    """Give where each document ends, in items. Where the table lists no documents, each row is one."""
    table = _read_table(map_bytes(Path(f"{prefix}.idx")), prefix)
    edges = np.append(0, table.byte_offsets // item_bytes + table.sizes)
    first_rows = table.first_rows
    if len(first_rows) < 2:
        return edges[1:]
    if first_rows[0] != 0 or first_rows[-1] != len(table.sizes) or (np.diff(first_rows) < 0).any():
        raise IndexFileError(f"{prefix}.idx is damaged: its documents do not fit its rows.", REBUILD)
    return np.asarray(edges[first_rows[1:]])


def _misfit(prefix: str, data_bytes: int, described_bytes: int) -> IndexFileError:
    return IndexFileError(
        f"{prefix}.bin is truncated or belongs to another index: it has {data_bytes:,} bytes, and {prefix}.idx "
        f"describes {described_bytes:,}.",
        REBUILD,
    )


def _are_floats(data: Array, prefix: str) -> bool:
    """Read as a float32, an integer under 2^29 is next to nothing. Neither analyzer writes floats in this format."""
    magnitudes = np.abs(spot_check(data.view("<f4")))
    magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes != 0)]
    if len(magnitudes) == 0 or magnitudes.max() >= 1e15 or np.median(magnitudes) <= 1e-12:
        return False
    return not _is_in_an_analyzers_index(prefix)


def _is_in_an_analyzers_index(prefix: str) -> bool:
    """Tell by the ids: both analyzers store the narrowest unsigned integers, and Megatron signed ones."""
    for suffix in ("_index_to_metric", "_sample_to_metric"):
        ids_table = Path(f"{prefix.removesuffix(suffix)}_index_to_sample.idx")
        if prefix.endswith(suffix) and ids_table.exists():
            return _read_table(map_bytes(ids_table), str(ids_table.with_suffix(""))).dtype_code in _UNSIGNED_IDS
    return False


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
                    f"{piece.max():,} samples are in one row of {path.name}, over the limit of {MAX_ROW_SIZE:,}.",
                    "Use a finer score.",
                )
            file.write(piece.astype("<i4").data)
        position = 0
        for piece in sizes():
            ends = position + np.cumsum(piece, dtype=np.int64)
            byte_offsets = (ends - piece) * dtype.itemsize
            file.write(byte_offsets.astype("<i8").data)
            position = int(ends[-1])
        file.write(struct.pack("<qq", 0, rows))
