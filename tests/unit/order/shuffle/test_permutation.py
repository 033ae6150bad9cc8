import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency, chisquare

from curriculum_sampler.order.shuffle.permutation import SORTED_UP_TO, derive, permute, permute_runs


def keys(count):
    return derive(np.full(count, 7, np.uint64), np.arange(count))


def shuffled(size, count=None):
    count = count or size
    return permute(np.arange(count), np.full(count, size), np.repeat(keys(1), count))


@pytest.mark.parametrize("size", sorted({*range(1, 8), *(2**k + d for k in range(3, 19) for d in (-1, 0, 1))}))
def test_bijection(size):
    assert np.array_equal(np.sort(shuffled(size)), np.arange(size))


def test_mixed_sizes_give_what_each_gives_alone():
    sizes = [3, 5000, 1, 129, 128, 70]
    places = np.concatenate([np.arange(size) for size in sizes])
    together = permute(places, np.repeat(sizes, sizes), np.repeat(keys(1), len(places)))
    assert np.array_equal(together, np.concatenate([shuffled(size) for size in sizes]))


def in_plain_integers(place, size, key):
    """The frozen rounds, for one place of a size that is not tiny."""
    low_bits = (size - 1).bit_length() // 2
    high_count = ((size - 1) >> low_bits) + 1

    def hashed(part, turn):
        round_key = (key + turn * (key >> 32 | 1)) % 2**32
        mixed = (part ^ round_key) * 0x85EBCA6B % 2**32
        return (mixed ^ mixed >> 15) * 0xC2B2AE35 % 2**32

    high, low = divmod(place, 2**low_bits)
    for turn in range(1, 11, 2):
        low ^= hashed(high, turn) >> (32 - low_bits)
        high = (high + (hashed(low, turn + 1) >> 4)) % high_count
    result = high << low_bits | low
    return result if result < size else in_plain_integers(result, size, key)


@given(st.lists(st.integers(SORTED_UP_TO + 1, 300) | st.integers(301, 2**48), min_size=1, max_size=4))
def test_runs_of_places_go_where_plain_integers_take_them(sizes):
    run_keys = keys(len(sizes))
    places = [[size - 1 - step * (size // 40) for step in range(40)] for size in sizes]
    expected = [
        in_plain_integers(place, size, key)
        for own_places, size, key in zip(places, sizes, run_keys.tolist(), strict=True)
        for place in own_places
    ]
    assert permute_runs(np.ravel(places), np.array(sizes), run_keys, np.full(len(sizes), 40)).tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_all_orders_of_a_tiny_cluster_are_equally_likely(size):
    count = 30_000
    orders = permute(np.tile(np.arange(size), count), np.full(size * count, size), np.repeat(keys(count), size))
    seen = Counter(map(tuple, orders.reshape(count, size).tolist()))
    assert len(seen) == math.factorial(size)
    assert chisquare(list(seen.values())).pvalue > 1e-4


@pytest.mark.parametrize("size", [SORTED_UP_TO + 1, 256, 257, 1000])
@pytest.mark.parametrize("apart", [1, 16, 32])
def test_pairs_are_independent_in_the_smallest_feistel_domains(size, apart):
    count = 500_000
    first, second = (permute(np.full(count, place), np.full(count, size), keys(count)) for place in (0, apart))
    assert chisquare(np.bincount(first)).pvalue > 1e-4
    assert chisquare(np.bincount((first - second) % size)[1:]).pvalue > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("size", [2**22, 10**8, 2**33 + 1, 2**48])
@pytest.mark.parametrize("stride", [1, 2, 1024, 2**14])
def test_neither_low_nor_high_bits_correlate(size, stride):
    values = shuffled(size, 200_000)
    assert len(np.unique(values)) == len(values)
    for feature in (values % 16, values * 16 // size):
        for one, other in ((feature[:-stride], feature[stride:]), (feature, np.arange(len(values)) // stride % 8)):
            table = np.bincount(one * 16 + other, minlength=256).reshape(16, 16)
            assert chi2_contingency(table[:, table.any(axis=0)]).pvalue > 1e-4


def test_tiny_sizes_are_sorted_by_their_whole_hashes():
    count, size = 30_000, SORTED_UP_TO
    hashes = derive(keys(count)[:, None], np.arange(size)) >> np.uint64(7)
    upper = np.sort(hashes >> np.uint64(32))
    tied = np.flatnonzero((upper[:, 1:] == upper[:, :-1]).any(axis=1))
    right = np.argsort(hashes[tied], kind="stable")
    assert (right != np.argsort(hashes[tied] >> np.uint64(32), kind="stable")).any()
    found = permute(
        np.tile(np.arange(size), len(tied)), np.full(size * len(tied), size), keys(count)[tied].repeat(size)
    )
    assert found.tolist() == right.ravel().tolist()
