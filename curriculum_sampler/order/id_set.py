"""A set of ids that is quick to ask, however large the dataset is."""

import base64
import zlib
from functools import cached_property

import numpy as np

from curriculum_sampler.support.files import Array

_BITS_PER_ID = 128
_BIT_MASKS = 1 << np.arange(8, dtype=np.uint8)
_BYTES_PER_ID = 8


class IdSet:
    """Holds an immutable set. `ids` are distinct, ascending and int64."""

    def __init__(self, ids: Array) -> None:
        self.ids = ids

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _may_hold(self) -> Array:
        """Bits by an id's low bits. They spare most ids the search, and all of them where the table spans the set."""
        table = np.zeros(2 ** (_BITS_PER_ID // 8 * len(self.ids)).bit_length(), np.uint8)
        np.bitwise_or.at(table, (self.ids >> 3) & (len(table) - 1), _BIT_MASKS.take(self.ids & 7))
        return table

    def holds(self, ids: Array) -> Array:
        ids = ids.astype(np.int64, copy=False)
        table = self._may_hold
        flags: Array = (table.take((ids >> 3) & (len(table) - 1)) & _BIT_MASKS.take(ids & 7)).astype(bool)
        if not len(self.ids) or self.ids[-1] < 8 * len(table):
            return flags & (ids < 8 * len(table))
        (doubtful,) = flags.nonzero()
        asked = ids.take(doubtful)
        flags[doubtful] = self.ids.take(self.ids.searchsorted(asked), mode="clip") == asked
        return flags

    def with_more(self, new_ids: Array) -> "IdSet":
        """`new_ids` ascend, and none is in the set yet."""
        return IdSet(np.insert(self.ids, self.ids.searchsorted(new_ids), new_ids))

    @cached_property
    def text(self) -> str:
        """Base64 of the compressed gaps between the ids: all their lowest bytes, then the next ones, and so on."""
        gaps = np.diff(self.ids, prepend=0).astype("<i8")
        by_byte = gaps.view(np.uint8).reshape(-1, _BYTES_PER_ID).T
        return base64.b64encode(zlib.compress(by_byte.tobytes(), 1)).decode()

    @classmethod
    def from_text(cls, text: str) -> "IdSet":
        by_byte = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(_BYTES_PER_ID, -1)
        found = cls(by_byte.T.flatten().view("<i8").cumsum(dtype=np.int64))
        found.text = text  # another build of zlib may write other bytes
        return found


EMPTY = IdSet(np.zeros(0, np.int64))
