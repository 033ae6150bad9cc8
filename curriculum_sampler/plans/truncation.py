"""Says what `truncate` or `reshape` leaves of a sample, for whoever counts its tokens."""

from typing import NamedTuple

import numpy as np

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.support.files import Array

_LONGEST = 2**63 - 1  # lengths are 64-bit integers


class Truncation(NamedTuple):
    metric: str  # whose threshold is the length
    is_reshaped: bool = False  # rows of one length are cut into several, and only their rest is dropped


class LengthLimit(NamedTuple):
    """A truncation at one step."""

    tokens: int
    is_reshaped: bool = False

    @classmethod
    def at(cls, threshold: float, is_reshaped: bool = False) -> "LengthLimit":
        """Give the limit at a threshold.

        Before step 1, a custom schedule stands at its `min_difficulty`, which may be 0.
        """
        return cls(max(1, int(min(threshold, _LONGEST))), is_reshaped)


def no_length_error(metric: str, threshold: float) -> ConfigError:
    return ConfigError(f"Metric {metric!r} gives a length of {threshold}.", "Raise its min_difficulty to 1 or more.")


def limited(lengths: Array, limit: LengthLimit | None) -> Array:
    if limit is None:
        return lengths
    wide = lengths.astype(np.int64)
    if limit.is_reshaped:
        return np.where(wide > limit.tokens, wide - wide % limit.tokens, wide)
    return np.asarray(np.minimum(wide, limit.tokens))
