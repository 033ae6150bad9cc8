"""A set of ids that is quick to ask, however large the dataset is."""

import base64
import zlib
from functools import cached_property

import numpy as np

from curriculum_sampler.support.files import Array

_TABLE_PER_ID = 16
_BYTES_PER_ID = 8


class IdSet:
    """It is immutable. `ids` are distinct, ascending and int64."""

    def __init__(self, ids: Array) -> None:
        self.ids = ids

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _may_hold(self) -> Array:
        """Flags by an id's low bits. They spare most ids the search."""
        table = np.zeros(2 ** (_TABLE_PER_ID * len(self.ids)).bit_length(), bool)
        table[self.ids & (len(table) - 1)] = True
        return table

    def holds(self, ids: Array) -> Array:
        ids = ids.astype(np.int64, copy=False)
        flags: Array = self._may_hold.take(ids & (len(self._may_hold) - 1))
        (doubtful,) = flags.nonzero()
        if len(doubtful):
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
