"""A first-in, first-out queue of ids. It is immutable, and a move costs about as much as the ids that it moves."""

import base64
from typing import NamedTuple

import numpy as np

from curriculum_sampler.support.files import Array

NO_IDS = np.zeros(0, np.int64)
_SMALL_CHUNK = 2048  # which takes further ids in, so that chunks stay few


class IdQueue(NamedTuple):
    chunks: tuple[Array, ...] = ()
    size: int = 0

    @classmethod
    def of(cls, ids: Array) -> "IdQueue":
        return cls((ids,), len(ids)) if len(ids) else cls()

    @property
    def ids(self) -> Array:
        return np.concatenate([NO_IDS, *self.chunks])

    def with_last(self, ids: Array) -> "IdQueue":
        if not len(ids):
            return self
        size = self.size + len(ids)
        if self.chunks and len(self.chunks[-1]) < _SMALL_CHUNK:
            return IdQueue((*self.chunks[:-1], np.concatenate([self.chunks[-1], ids])), size)
        return IdQueue((*self.chunks, ids), size)

    def split(self, count: int) -> tuple[Array, "IdQueue"]:
        """Split into up to `count` ids from the front, and the rest."""
        count = min(count, self.size)
        front = [NO_IDS]
        missing = count
        for number, chunk in enumerate(self.chunks):
            front.append(chunk[:missing])
            if missing < len(chunk):
                return np.concatenate(front), IdQueue((chunk[missing:], *self.chunks[number + 1 :]), self.size - count)
            missing -= len(chunk)
        return np.concatenate(front), IdQueue()

    def without(self, unwanted: Array) -> tuple[Array, "IdQueue"]:
        """Split into the unwanted ids that it held, and a queue of the others. This reads all of it."""
        ids = self.ids
        is_unwanted = np.isin(ids, unwanted)
        return ids[is_unwanted], IdQueue.of(ids[~is_unwanted])


def _bytes_per_id(num_samples: int) -> int:
    return max(1, ((num_samples - 1).bit_length() + 7) // 8)


def ids_to_text(ids: Array, num_samples: int) -> str:
    """Base64 of each id's low bytes. Up to 16 million samples, that is 4 characters an id."""
    as_bytes = ids.astype("<u8").view(np.uint8).reshape(-1, 8)
    return base64.b64encode(as_bytes[:, : _bytes_per_id(num_samples)].tobytes()).decode()


def ids_from_text(text: str, num_samples: int) -> Array:
    width = _bytes_per_id(num_samples)
    low_bytes = np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, width)
    as_bytes = np.zeros((len(low_bytes), 8), np.uint8)
    as_bytes[:, :width] = low_bytes
    return as_bytes.view("<u8").ravel().astype(np.int64)
