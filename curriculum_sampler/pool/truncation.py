"""What `truncate` or `reshape` leaves of a sample, for whoever counts its tokens."""

from typing import NamedTuple

import numpy as np

from curriculum_sampler.support.files import Array


class Truncation(NamedTuple):
    metric: str  # whose threshold is the length
    is_reshaped: bool = False  # rows of one length are cut into several, and only their rest is dropped


class LengthLimit(NamedTuple):
    """A truncation at one step."""

    tokens: int
    is_reshaped: bool = False


def limited(lengths: Array, limit: LengthLimit | None) -> Array:
    if limit is None:
        return lengths
    wide = lengths.astype(np.int64)
    if limit.is_reshaped:
        return np.where(wide > limit.tokens, wide - wide % limit.tokens, wide)
    return np.asarray(np.minimum(wide, limit.tokens))
