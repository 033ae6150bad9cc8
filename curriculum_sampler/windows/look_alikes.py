"""Refusing files that are no bare tokens, or no tokens of the given type. Any bytes would pass for those."""

import json
import re
import struct
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np

from curriculum_sampler.errors import AnalysisError
from curriculum_sampler.support.files import Array
from curriculum_sampler.support.remote import RemotePath
from curriculum_sampler.windows.paths import AnyPath

_GIT_LFS_POINTER = b"version https://git-lfs"

# Such files lie beside token files, and a wide glob finds them.
_OTHER_SUFFIXES = {
    *(".gz", ".zst", ".zstd", ".xz", ".bz2", ".lz4", ".zip", ".tar", ".npz"),
    *(".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".log", ".py"),
    *(".parquet", ".arrow", ".pkl", ".pt", ".safetensors", ".h5", ".index", ".metadata"),
}
_FORMAT_OF_SUFFIX = {
    ".pbin": "a .pbin file of Modalities, with a header of 12 bytes and an index at its end",
    ".mds": "an .mds shard of Mosaic Streaming, with a header before its samples",
    ".loss": "a .loss file of datatrove, which holds a mask",
}
_FORMAT_OF_OPENING = {
    re.escape(b"LITPKDS"): "a LITPKDS file of litgpt, with a header before its tokens",
    re.escape(struct.pack("<I", 20240522)): "an evaluation file of llm.c (20240522), which holds questions and answers",
    rb"\x1f\x8b\x08[\x00-\x1f]": "compressed with gzip",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"\xfd7zXZ\x00": "compressed with xz",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2",
    rb"\x04\x22\x4d\x18": "compressed with lz4",
    rb"PK\x03\x04[\x00-\x3f]\x00": "a zip archive, as torch.save and numpy.savez write",
    rb"PAR1\x15": "a Parquet file",
    rb"ARROW1": "an Arrow file",
}

_SAMPLED_BYTES = 1024
_WIDEST_TOKEN = 8  # bytes
_FEWEST_IDS_TO_JUDGE = 4  # different ones
_MOST_IN_AN_UPPER_HALF = 4  # of a uint32 id, in a vocabulary of up to 327,680
_LARGEST_VOCABULARY = 2**22


def refuse_lfs_pointer(path: AnyPath, opening: bytes) -> None:
    if opening.startswith(_GIT_LFS_POINTER):
        raise AnalysisError(f"{path} is a Git LFS pointer, and holds no tokens.", "Run `git lfs pull`.")


def refuse_other_formats(path: AnyPath, opening: bytes) -> None:
    found = _format_of(path, opening)
    if found is not None:
        raise AnalysisError(
            f"{path} is {found}. It is no plain array of token ids.",
            "Leave it out, or unpack its tokens alone into a .bin or .npy file.",
        )


def _format_of(path: AnyPath, opening: bytes) -> str | None:
    suffix = path.suffix.lower()
    if suffix in _OTHER_SUFFIXES:
        return f"a {path.suffix} file"
    if suffix in _FORMAT_OF_SUFFIX:
        return _FORMAT_OF_SUFFIX[suffix]
    for pattern, name in _FORMAT_OF_OPENING.items():
        if re.match(pattern, opening):
            return name
    listing = path.with_name("index.json")
    if listing.exists() and path.name in _litdata_chunks(listing, _version_of(listing)):
        return "a chunk of litdata, as the index.json beside it says, with a header before its items"
    return None


def _version_of(path: AnyPath) -> object:
    return path.version() if isinstance(path, RemotePath) else path.stat().st_mtime_ns


@lru_cache(1)
def _litdata_chunks(listing: AnyPath, version: object) -> frozenset[str]:
    try:
        return frozenset(chunk["filename"] for chunk in json.loads(listing.read_bytes())["chunks"])
    except (ValueError, KeyError, TypeError):  # it is another program's file
        return frozenset()


def check_look_like_tokens(path: AnyPath, file: BinaryIO, file_size: int, dtype: np.dtype[Any]) -> None:
    """Refuse a file that seems to hold no tokens. It judges by different ids, so runs of padding do not count."""
    sampled = _sampled_bytes(file, file_size)
    if max(sampled, default=0) == 1 and b"\1" * 4 in sampled:
        raise AnalysisError(f"{path} holds a boolean mask, and no token ids.", "Leave it out.")
    ids = np.frombuffer(sampled, dtype).astype(np.int64)
    wrong_dtype = f"{path} holds no {dtype.name} tokens"
    if dtype.itemsize > 1 and _are_halves_of_ids(ids, dtype):
        raise AnalysisError(
            f"{wrong_dtype}: read as those, every other id is 0 or next to it.",
            f'Pass the wider dtype that it was written with, such as "uint{16 * dtype.itemsize}".',
        )
    different = np.unique(ids)
    too_large = np.abs(different) > _LARGEST_VOCABULARY
    if len(different) >= _FEWEST_IDS_TO_JUDGE and too_large.mean() > 1 / 2:
        raise AnalysisError(
            f"{wrong_dtype}: read as those, it has ids such as {different[too_large][-1]:,}.",
            f'Pass the narrower dtype that it was written with, such as "uint{4 * dtype.itemsize}".',
        )


def _sampled_bytes(file: BinaryIO, file_size: int) -> bytes:
    """Read from its start, middle and end, in pieces that no token crosses."""
    usable = file_size - file_size % _WIDEST_TOKEN
    size = min(_SAMPLED_BYTES, usable)
    middle = (usable - size) // 2 // _WIDEST_TOKEN * _WIDEST_TOKEN
    pieces = []
    for start in sorted({0, middle, usable - size}):
        file.seek(start)
        pieces.append(file.read(size))
    return b"".join(pieces)


def _are_halves_of_ids(ids: Array, dtype: np.dtype[Any]) -> bool:
    if dtype.itemsize == _WIDEST_TOKEN:
        return False
    lower_halves = ids[::2]
    upper_halves = ids[1::2]
    most_in_upper = _MOST_IN_AN_UPPER_HALF if dtype.itemsize == 2 else 0
    is_padding = (upper_halves == -1) | (upper_halves == np.iinfo(dtype).max)  # the upper half of a negative number
    are_upper_halves = ((upper_halves >= 0) & (upper_halves <= most_in_upper)) | is_padding
    varied = np.unique(lower_halves[np.abs(lower_halves) > _MOST_IN_AN_UPPER_HALF])
    return bool(are_upper_halves.all()) and len(varied) >= _FEWEST_IDS_TO_JUDGE
