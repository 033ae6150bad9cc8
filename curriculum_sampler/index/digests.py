"""Digests of a whole index. Hashing a large one takes too long for each start, so they are kept beside it."""

import json
from pathlib import Path
from typing import NamedTuple

import xxhash

from curriculum_sampler.errors import IndexFileError
from curriculum_sampler.index.binidx import REBUILD, SMALL
from curriculum_sampler.index.reader import Index
from curriculum_sampler.support.files import Array, digest, pieces

DIGESTS_SUFFIX = "_index_to_digests.json"


class IndexDigests(NamedTuple):
    spots: str  # tells that the record is of the index beside it, which another tool may have replaced
    ids: str
    values: str
    row_starts: str

    @classmethod
    def of(cls, index: Index) -> "IndexDigests":
        return cls(
            spots=index.fingerprint(with_values=False),
            ids=_hashed(index.ids, "<i8"),
            values="" if index.values is None else _hashed(index.values, "<f8"),
            row_starts=_hashed(index.offsets, "<i8", index.offset_scale),
        )

    def record(self) -> bytes:
        return json.dumps(self._asdict(), indent=1).encode()


def _hashed(array: Array, dtype: str, unit: int = 1) -> str:
    hasher = xxhash.xxh3_128()
    for _, piece in pieces(array):
        in_units = piece if unit == 1 else piece // unit
        hasher.update((in_units.astype(dtype) + 0).data)  # the sum turns -0.0 into 0.0
    return hasher.hexdigest()


def recorded_digests(index: Index) -> IndexDigests | None:
    stem = index.origin.removesuffix("_percentile_merged").removesuffix("_index_to_sample")
    path = Path(stem + DIGESTS_SUFFIX)
    if not path.exists():
        return None
    try:
        recorded = IndexDigests(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise IndexFileError(f"Cannot read {path} ({error}).", REBUILD) from None
    return recorded if recorded.spots == index.fingerprint(with_values=False) else None


def whole_fingerprint(index: Index, with_values: bool, with_ties: bool) -> str | None:
    """Give what `Index.fingerprint` would if it saw every entry. It is None where it does, or no record is there."""
    if len(index) <= SMALL:
        return None
    digests = IndexDigests.of(index) if index.paths is None else recorded_digests(index)
    if digests is None:
        return None
    return digest(digests.ids, with_values and digests.values, (with_values or with_ties) and digests.row_starts)
