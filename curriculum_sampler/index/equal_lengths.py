"""Lengths that know their token files. Where they are all the same, they take no memory."""

from typing import Any

import numpy as np

from curriculum_sampler.index.scored_windows import WindowsIdentity
from curriculum_sampler.support.files import Array


class EqualLengths(np.ndarray[Any, Any]):
    """A read-only view of one number. Whatever is computed from it is a plain array.

    NumPy's own `take` and pickle would first write out every entry.
    """

    windows: WindowsIdentity | None = None  # those that these are the lengths of

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def take(self, indices: Any, *options: Any, **named_options: Any) -> Any:
        if options or named_options:
            return np.asarray(self).take(indices, *options, **named_options)
        return self[np.asarray(indices, np.intp)]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        plain = np.asarray(array)
        return plain[()] if plain.ndim == 0 else plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not is_one_number(self):  # a copy
            return np.asarray(self).__reduce_ex__(protocol)
        return equal_lengths, (self.item(0), len(self), self.windows)

    def __deepcopy__(self, memo: Any) -> Any:
        return self if is_one_number(self) else np.array(self)


def equal_lengths(length: int, count: int, windows: WindowsIdentity | None = None) -> EqualLengths:
    lengths = np.broadcast_to(np.int64(length), count).view(EqualLengths)
    lengths.windows = windows
    return lengths


def is_one_number(values: Array) -> bool:
    """Tell whether all entries lie at one place in memory, as those of `np.broadcast_to` do."""
    return values.strides == (0,) and len(values) > 0


class _PieceLengths(np.ndarray[Any, Any]):
    """Names the pieces that these are the lengths of. A copy or a part of the array does not."""

    windows: WindowsIdentity | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        plain = np.asarray(array)
        return plain[()] if plain.ndim == 0 else plain


def lengths_of_pieces(values: Array, identity: WindowsIdentity) -> Array:
    lengths = values.view(_PieceLengths)
    lengths.flags.writeable = False
    lengths.windows = identity
    return lengths


def windows_of(lengths: object) -> WindowsIdentity | None:
    """Tell which samples of token files these are the lengths of."""
    return lengths.windows if isinstance(lengths, EqualLengths | _PieceLengths) else None
