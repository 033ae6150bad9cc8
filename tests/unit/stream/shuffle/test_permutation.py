import math
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chi2_contingency, chisquare

from curriculum_sampler.stream.shuffle.permutation import SORTED_UP_TO, derive, permute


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
