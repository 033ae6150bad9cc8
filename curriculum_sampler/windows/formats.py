"""Reads from a file's header where its tokens begin and what type they have. docs/pretraining.md lists the formats."""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from curriculum_sampler.errors import AnalysisError, IndexFileError
from curriculum_sampler.index.binidx import dtype_of_rows
from curriculum_sampler.support.files import digest
from curriculum_sampler.support.remote import RemotePath
from curriculum_sampler.windows.look_alikes import check_look_like_tokens, refuse_lfs_pointer, refuse_other_formats
from curriculum_sampler.windows.paths import AnyPath

_NPY_MAGIC = b"\x93NUMPY"
_LLM_C_HEADER_BYTES = 1024
_LLM_C_FIELDS = struct.Struct("<III")  # magic, version, tokens
_LLM_C_DTYPES: dict[bytes, np.dtype[Any]] = {
    struct.pack("<I", 20240520): np.dtype("<u2"),
    struct.pack("<I", 20240801): np.dtype("<u4"),
}
_DATATROVE_DTYPES: dict[bytes, np.dtype[Any]] = {b"2": np.dtype("<u2"), b"4": np.dtype("<u4")}
_OPENING_BYTES = 32
_COPY_AGAIN = "Copy or write the file again."


class Header(NamedTuple):
    size: int  # in bytes
    dtype: np.dtype[Any]
    row_length: int | None = None  # of a table of tokens


def read_header(path: AnyPath, file: BinaryIO, file_size: int, dtype: np.dtype[Any] | None, cache: Path) -> Header:
    """`dtype` is for a file that has none. `cache` is for the index of a remote file."""
    opening = file.read(_OPENING_BYTES)
    refuse_lfs_pointer(path, opening)
    if path.suffix == ".bin" and path.with_suffix(".idx").exists():
        return _megatron_header(path, file, file_size, cache)
    if opening.startswith(_NPY_MAGIC):
        return _npy_header(path, file, file_size)
    if opening[:4] in _LLM_C_DTYPES:
        return _llm_c_header(path, opening, file_size)
    refuse_other_formats(path, opening)
    header = _no_header(path, file_size, _datatroves_dtype(path, dtype) or dtype)
    check_look_like_tokens(path, file, file_size, header.dtype)
    return header


def index_beside(path: AnyPath) -> AnyPath | None:
    """Find the file in which Megatron or datatrove lists the documents."""
    suffix_of_index = {".bin": ".idx", ".ds": ".ds.index"}.get(path.suffix)
    index = None if suffix_of_index is None else path.with_suffix(suffix_of_index)
    return index if index is not None and index.exists() else None


def local_copy(path: AnyPath, cache: Path) -> Path:
    if not isinstance(path, RemotePath):
        return path
    copy = cache / "indexes" / digest(path.url, path.version()) / path.name
    path.fetch_to(copy)
    return copy


def _megatron_header(path: AnyPath, file: BinaryIO, file_size: int, cache: Path) -> Header:
    table = local_copy(path.with_suffix(".idx"), cache)
    try:
        dtype = dtype_of_rows(str(table.with_suffix("")), file, file_size)
    except IndexFileError as error:
        raise AnalysisError(error.cause, "Copy or write both files again.") from None
    _check_holds_ids(path, dtype)
    return Header(0, dtype)


def _npy_header(path: AnyPath, file: BinaryIO, file_size: int) -> Header:
    file.seek(0)
    npy = np.lib.format
    try:
        major_version, _ = npy.read_magic(file)
        read = npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0
        shape, is_by_columns, dtype = read(file)
    except Exception as error:  # NumPy's header parser raises many kinds
        raise AnalysisError(f"The header of {path} is truncated or damaged ({error}).", _COPY_AGAIN) from None
    _check_holds_ids(path, dtype)
    long_axes = [size for size in shape if size != 1]
    is_table = len(long_axes) > 1
    if is_table and is_by_columns:
        raise AnalysisError(f"{path} holds a table of shape {shape}, column by column.", "Save array.ravel().")
    header = Header(file.tell(), dtype, long_axes[-1] if is_table else None)
    _check_size(path, header, math.prod(shape), file_size)
    return header


def _llm_c_header(path: AnyPath, opening: bytes, file_size: int) -> Header:
    if file_size < _LLM_C_HEADER_BYTES:
        raise AnalysisError(f"{path} is truncated: it ends within its llm.c header.", _COPY_AGAIN)
    _, _, tokens = _LLM_C_FIELDS.unpack_from(opening)
    header = Header(_LLM_C_HEADER_BYTES, _LLM_C_DTYPES[opening[:4]])
    _check_size(path, header, tokens, file_size)
    return header


def _datatroves_dtype(path: AnyPath, given: np.dtype[Any] | None) -> np.dtype[Any] | None:
    """The first line of its `.metadata` ends with the bytes per token."""
    metadata = path.with_name(f"{path.name}.metadata")
    if path.suffix != ".ds" or not metadata.exists():
        return None
    first_line, _, _ = metadata.read_bytes().partition(b"\n")
    _, _, width = first_line.strip().rpartition(b"|")
    stated = _DATATROVE_DTYPES.get(width)
    if stated is not None and given is not None and given.itemsize != stated.itemsize:
        raise AnalysisError(
            f"{metadata} says that its tokens are {stated.name}, and dtype is {given.name}.", "Leave dtype out."
        )
    return stated


def _no_header(path: AnyPath, file_size: int, dtype: np.dtype[Any] | None) -> Header:
    if dtype is None:
        raise AnalysisError(
            f"{path} has no header, and no .idx beside it, to tell the type of its tokens.",
            'Pass the dtype (--dtype) that it was written with, such as "uint16" for nanoGPT.',
        )
    if file_size % dtype.itemsize:
        raise AnalysisError(
            f"{path} has {file_size:,} bytes, which is no whole number of {dtype.name} tokens.",
            "Check the dtype. If it is right, the file is truncated: copy it again.",
        )
    return Header(0, dtype)


def _check_holds_ids(path: AnyPath, dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "iu":
        raise AnalysisError(f"{path} holds {dtype.name} values, and no token ids.", "Give a file of integers.")


def _check_size(path: AnyPath, header: Header, tokens: int, file_size: int) -> None:
    expected = header.size + tokens * header.dtype.itemsize
    if file_size != expected:
        fault = "is truncated" if file_size < expected else "is longer than its header says"
        raise AnalysisError(
            f"{path} {fault}: {tokens:,} tokens of {header.dtype.name} and the header make {expected:,} bytes, and "
            f"it has {file_size:,}.",
            _COPY_AGAIN,
        )
