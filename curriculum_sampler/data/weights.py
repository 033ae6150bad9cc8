"""A weight for each sample, counted in whole units so that every sum of them is exact."""

import math
import mmap
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from curriculum_sampler.errors import ConfigError, show
from curriculum_sampler.index.scores import to_numbers
from curriculum_sampler.support.files import Array

MAX_WEIGHTED_SAMPLES = 2**31  # and draws in an epoch, since the product of the two must fit into 64 bits
_TOTAL_BITS = 61
_LEAST_HIGHEST = 1e-250  # below it, no float could hold the units of one weight
_PIECE = 2**16  # it fits the processor's cache
_REMEDY = "Give each sample a finite number, 0 or more."


@dataclass(frozen=True, eq=False)
class Weights:
    values: Array
    units_per_weight: float  # a power of 2
    fingerprint: str
    path: str | None = None  # of the .npy file that the values are mapped from
    _derived: dict[object, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.values)

    def units(self, ids: Array | slice) -> Array:
        return in_units(self.values[ids], self.units_per_weight)

    @cached_property
    def total(self) -> int:
        return sum(int(self.units(piece).sum()) for piece in slices(len(self)))

    def derived(self, key: object, make: Callable[[], Any]) -> Any:
        """Keep what takes a read of all weights to make."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]


def in_units(values: Array, units_per_value: float) -> Array:
    return np.multiply(values, units_per_value, dtype=np.float64).astype(np.int64)


def slices(size: int) -> Iterator[slice]:
    return (slice(start, min(start + _PIECE, size)) for start in range(0, size, _PIECE))


def open_weights(given: Any, size: int | None, of_source: str = "") -> Weights:
    """`of_source` names the source in a message."""
    name = f"sample_weights{of_source}"
    if isinstance(given, str | os.PathLike):
        given = _mapped(given)
    try:
        values = to_numbers(given)
    except ValueError as error:
        raise ConfigError(f"{name} has {error}.", _REMEDY) from None
    _check_count(name, len(values), len(values) if size is None else size)
    is_mapped = isinstance(given, np.memmap)
    if values.flags.writeable and not is_mapped:  # a later write of the user's must not reach the batches
        values = values.copy()
    values = np.ascontiguousarray(values).view()
    values.flags.writeable = False
    highest, fingerprint = _checked(name, values)
    _, bits_of_highest = math.frexp(highest)
    doublings = _TOTAL_BITS - len(values).bit_length() - bits_of_highest
    return Weights(values, 2.0**doublings, fingerprint, _whole_file_of(given) if is_mapped else None)


def _mapped(path: str | os.PathLike[str]) -> Any:
    remedy = "Give the weights themselves, or the path of an .npy file."
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, or no .npy file of numbers"
        raise ConfigError(f"Cannot read {path}, which sample_weights names: {reason}.", remedy) from None
    if not isinstance(loaded, np.ndarray):
        raise ConfigError(f"sample_weights is {path}, which is an archive of arrays.", remedy)
    return loaded


def _whole_file_of(mapped: Any) -> str | None:
    """A slice of a mapped file has the file's name too, but not the map itself as its base."""
    is_whole = isinstance(mapped.base, mmap.mmap) and mapped.mode == "r" and str(mapped.filename).endswith(".npy")
    return str(mapped.filename) if is_whole and mapped.offset else None


def _check_count(name: str, count: int, size: int) -> None:
    if count != size:
        fault = f"row {count:,} has no weight" if count < size else f"row {size:,} has no sample"
        raise ConfigError(
            f"{name} has {count:,} rows, and the dataset has {size:,} samples, so {fault}.",
            "Give one weight for each sample. Weights of classes must be indexed by the labels first.",
        )
    if size > MAX_WEIGHTED_SAMPLES:
        raise ConfigError(
            f"{name} has {size:,} rows, over the limit of {MAX_WEIGHTED_SAMPLES:,}.",
            "Weigh whole sources in a mixture.",
        )


def _checked(name: str, values: Array) -> tuple[float, str]:
    """Give the highest weight, and a digest that does not depend on the array's type."""
    hasher = xxhash.xxh3_64()
    highest = 0.0
    for piece in slices(len(values)):
        floats = values[piece].astype("<f8")
        highest_here = float(floats.max())
        if not (floats.min() >= 0 and highest_here < math.inf):
            row = piece.start + int(np.argmin((floats >= 0) & (floats < math.inf)))
            raise ConfigError(f"{name} has {values[row]} in row {row:,}.", _REMEDY)
        highest = max(highest, highest_here)
        hasher.update(floats.data)
    if highest < _LEAST_HIGHEST:
        raise ConfigError(
            f"{name} is 0 in every row from row 0 on, or next to it.", "Give some samples a weight above 0."
        )
    return highest, hasher.hexdigest()


def balanced(labels: Any, power: float = 1) -> Array:
    """Give each sample its class's size to the minus `power`, for `sample_weights`.

    Args:
        labels: One class for each sample, as numbers or texts.
        power: With 1, all classes are drawn equally often. With 0, all samples are. 0.5 lies between.
    """
    if isinstance(power, bool) or not isinstance(power, int | float | np.number) or not math.isfinite(power):
        raise ConfigError(f"power is {show(power)}.", "Give a number, such as 1 or 0.5.")
    _, classes, sizes = np.unique(_checked_labels(labels), return_inverse=True, return_counts=True)
    return np.asarray((sizes.astype(np.float64) ** -float(power))[classes])


def _checked_labels(labels: Any) -> Array:
    remedy = "Give one class for each sample, as a number or a text."
    try:
        array = to_numbers(labels)
        missing = np.flatnonzero(array != array)
    except ValueError:
        array = np.array(labels[:] if hasattr(labels, "column_name") else labels, object)
        missing = np.flatnonzero([not isinstance(label, str | int) for label in array.ravel()])
    if array.ndim != 1 or not len(array):
        raise ConfigError(f"The labels for balanced are {show(labels)}.", remedy)
    if len(missing):
        raise ConfigError(f"The labels for balanced have {show(array.item(missing[0]))} in row {missing[0]:,}.", remedy)
    return array.astype(str) if array.dtype == object else array
