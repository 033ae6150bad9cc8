"""Keyed permutations of `range(size)`, computed element by element. Frozen as part of format 1.

A place is written as `high * 2**k + low`, with both parts near the square root of the size. Feistel rounds change
each part by a hash of the other, which is a bijection whatever the hash. The parts span less than a square root more
than the size, so few results fall outside it; those go through the rounds again until they are inside.

Feistel rounds are visibly biased when a part has only a few values, so tiny sizes sort hashed places instead.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from curriculum_sampler.support.files import Array

SORTED_UP_TO = 128
_DOUBLE_ROUNDS = 5
_HASHES_AT_ONCE = 2**14 - 256  # under 128 KiB, above which malloc gets fresh pages for each array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIX_64 = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_FIRST_MIX_32 = np.uint32(0x85EBCA6B)
_SECOND_MIX_32 = np.uint32(0xC2B2AE35)
_HASH_SHIFT = np.uint32(15)
_WEAK_BITS = np.uint32(4)
_COLUMN_MASK = SORTED_UP_TO - 1


def derive(keys: Array, counters: Array) -> Array:
    """An unrelated 64-bit value per key and counter: the counter-th output of SplitMix64 seeded with the key."""
    mixed = _derive_upper_bits(keys, counters)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def _derive_upper_bits(keys: Array, counters: Array) -> Array:
    """Do all but the last step of `derive`, which leaves the upper 31 bits alone."""
    mixed: Array = (counters.astype(np.uint64) + np.uint64(1)) * _GOLDEN + keys
    spare = np.empty_like(mixed)
    for shift, multiplier in zip((30, 27), _MIX_64, strict=True):
        mixed ^= np.right_shift(mixed, np.uint64(shift), out=spare)
        mixed *= multiplier
    return mixed


def permute(places: Array, sizes: Array, keys: Array) -> Array:
    """Give where each place goes under the permutation of its size and key. Places and sizes are int64, keys uint64.

    One size and one key may stand for all places, which is about twice as quick.
    """
    tiny = sizes <= SORTED_UP_TO
    if not tiny.any():
        return _by_feistel(places, _Network.of(sizes, keys), _run_rounds)
    if len(sizes) < len(places):
        tables, _ = _tiny_tables(sizes, keys)
        return np.asarray(tables[0].take(places), np.int64)
    result = np.empty_like(places)
    result[tiny] = _by_sorting(places[tiny], sizes[tiny], keys[tiny])
    if not tiny.all():
        large = ~tiny
        result[large] = _by_feistel(places[large], _Network.of(sizes[large], keys[large]), _run_rounds)
    return result


def permute_runs(places: Array, sizes: Array, keys: Array, runs: Array) -> Array:
    """Do as `permute`, with a size and a key for each run of places. `runs` has their lengths."""
    if sizes.min() <= SORTED_UP_TO:
        return permute(places, sizes.repeat(runs), keys.repeat(runs))
    return _by_feistel(places, _Network.of(sizes, keys).repeated(runs), _run_rounds)


def unpermute(results: Array, sizes: Array, keys: Array) -> Array:
    """Give the place that `permute` sends to each result. Each has a size and a key of its own."""
    places = np.empty_like(results)
    tiny = np.flatnonzero(sizes <= SORTED_UP_TO)
    if len(tiny):
        tiny = tiny[keys[tiny].argsort()]  # neighbours share their table
        tables, rows = _tiny_tables(sizes[tiny], keys[tiny])
        places[tiny] = tables.argsort(axis=1, kind="stable")[rows, results[tiny]]
    large = np.flatnonzero(sizes > SORTED_UP_TO)
    if len(large):
        places[large] = _by_feistel(results[large], _Network.of(sizes[large], keys[large]), _undo_rounds)
    return places


def _by_sorting(places: Array, sizes: Array, keys: Array) -> Array:
    tables, rows = _tiny_tables(sizes, keys)
    result: Array = tables[rows, places].astype(np.int64)
    return result


def _tiny_tables(sizes: Array, keys: Array) -> tuple[Array, Array]:
    """Whole tiny permutations, and the row of each size and key. Neighbours that are alike share one."""
    begins_row = np.append(True, (keys[1:] != keys[:-1]) | (sizes[1:] != sizes[:-1]))
    row_keys = keys[begins_row, None]
    row_sizes = sizes[begins_row, None]
    width = int(row_sizes.max())
    tables = np.empty((len(row_keys), width), np.uint8)
    rows_at_once = _HASHES_AT_ONCE // width
    for first in range(0, len(tables), rows_at_once):
        rows = slice(first, first + rows_at_once)
        _fill_tables(tables[rows], row_sizes[rows], row_keys[rows])
    tables &= _COLUMN_MASK
    return tables, np.cumsum(begins_row) - 1


def _fill_tables(tables: Array, sizes: Array, keys: Array) -> None:
    """Writes each row's sorted hashes, of which a table keeps the low byte. `sizes` and `keys` have a row each too."""
    columns = np.arange(tables.shape[1], dtype=np.uint32)
    # Sorting by the hashes' upper halves takes half the time, and settles all but one table in thousands.
    upper_halves = (_derive_upper_bits(keys, columns) >> np.uint64(32)).astype(np.uint32)
    hashes = _sorted(upper_halves, sizes)
    tables[:] = hashes
    ties = (hashes[:, 1:] ^ hashes[:, :-1]) <= _COLUMN_MASK  # neighbours that differ only in their column
    if not ties.any():
        return
    ties &= columns[1:] < sizes  # the filling beyond a row's size always ties
    tied_rows = np.flatnonzero(ties.any(axis=1))
    if len(tied_rows):
        tables[tied_rows] = _sorted(derive(keys[tied_rows], columns), sizes[tied_rows])


def _sorted(hashes: Array, sizes: Array) -> Array:
    """Sort each row's hashes, with the column in their low bits, which breaks ties and is what we read back."""
    columns = np.arange(hashes.shape[1], dtype=hashes.dtype)
    hashes &= ~hashes.dtype.type(_COLUMN_MASK)
    hashes |= columns
    if sizes.min() < len(columns):
        hashes[columns.astype(np.int64) >= sizes] = np.iinfo(hashes.dtype).max
    hashes.sort(axis=1)
    return hashes


class _Network(NamedTuple):
    """Holds what the rounds need of sizes and keys. Each field has a value per place, or one for all."""

    low_bits: Array
    high_count: Array
    last_low: Array  # where `high` is at its last value
    first_key: Array
    key_step: Array

    @classmethod
    def of(cls, sizes: Array, keys: Array) -> "_Network":
        last_places = sizes - 1
        _, bit_lengths = np.frexp(last_places)  # exact for sizes below 2**53
        low_bits = bit_lengths >> 1
        last_high = last_places >> low_bits
        return cls(
            low_bits=low_bits.astype(np.uint32),
            high_count=last_high.astype(np.uint32) + np.uint32(1),
            last_low=(last_places - (last_high << low_bits)).astype(np.uint32),
            first_key=keys.astype(np.uint32),
            key_step=(keys >> np.uint64(32)).astype(np.uint32) | np.uint32(1),
        )

    def repeated(self, runs: Array) -> "_Network":
        return _Network(*(values.repeat(runs) for values in self))

    def of_some(self, places: Array) -> "_Network":
        return self if len(self.low_bits) == 1 else _Network(*(values.take(places) for values in self))


_Rounds = Callable[[Array, Array, _Network], None]


def _by_feistel(places: Array, network: _Network, rounds: _Rounds) -> Array:
    high = (places >> network.low_bits).astype(np.uint32)
    low = places.astype(np.uint32) - (high << network.low_bits)  # both may wrap around, and alike
    _scramble(high, low, network, rounds)
    result: Array = high.astype(np.int64)
    result <<= network.low_bits
    result |= low
    return result


def _scramble(high: Array, low: Array, network: _Network, rounds: _Rounds) -> None:
    """Scramble in place, until each place is inside its size."""
    rounds(high, low, network)
    is_last_high = high + np.uint32(1) == network.high_count
    outside = np.flatnonzero(is_last_high & (low > network.last_low))
    if len(outside):
        outer_high = high[outside]
        outer_low = low[outside]
        _scramble(outer_high, outer_low, network.of_some(outside), rounds)
        high[outside] = outer_high
        low[outside] = outer_low


def _run_rounds(high: Array, low: Array, network: _Network) -> None:
    """Run the rounds in place, with `spare` as scratch space, since a new array costs more than the arithmetic."""
    high_count = network.high_count
    first_count = high_count[:1]
    has_one_count = (high_count == first_count).all()
    surplus_bits = np.uint32(32) - network.low_bits  # of a hash, over those of `low`
    round_key = network.first_key.copy()
    hashed: Array = np.empty_like(low)
    spare = np.empty_like(low)

    def hash_of(part: Array) -> Array:
        np.add(round_key, network.key_step, out=round_key)
        np.bitwise_xor(part, round_key, out=hashed)
        np.multiply(hashed, _FIRST_MIX_32, out=hashed)
        np.right_shift(hashed, _HASH_SHIFT, out=spare)
        np.bitwise_xor(hashed, spare, out=hashed)
        np.multiply(hashed, _SECOND_MIX_32, out=hashed)
        return hashed

    for _ in range(_DOUBLE_ROUNDS):
        # The lowest bits of a product depend on little of its input, so neither half uses them.
        low ^= np.right_shift(hash_of(high), surplus_bits, out=spare)
        high += np.right_shift(hash_of(low), _WEAK_BITS, out=spare)
        if has_one_count:  # NumPy divides by one number in SIMD, but takes no remainder that way
            np.floor_divide(high, first_count, out=spare)
            high -= np.multiply(spare, first_count, out=spare)
        else:
            high %= high_count


def _undo_rounds(high: Array, low: Array, network: _Network) -> None:
    """Undo `_run_rounds`, in place."""

    def hash_of(part: Array, number: int) -> Array:
        hashed = (part ^ (network.first_key + network.key_step * np.uint32(number))) * _FIRST_MIX_32
        return np.asarray((hashed ^ (hashed >> _HASH_SHIFT)) * _SECOND_MIX_32)

    for double_round in range(_DOUBLE_ROUNDS, 0, -1):
        high += network.high_count - (hash_of(low, 2 * double_round) >> _WEAK_BITS) % network.high_count
        high %= network.high_count
        low ^= hash_of(high, 2 * double_round - 1) >> (np.uint32(32) - network.low_bits)
