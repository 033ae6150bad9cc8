"""Packing a window, against plain calculations."""

import math
from dataclasses import replace
from functools import cache
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler.batching.budget.packing import Packer, TrimmingPacker

PADDED = Packer(budget=20, is_padded=True, fewest=1, most=100, multiple=1)
PACKED = replace(PADDED, is_padded=False)


@st.composite
def windows(draw, is_padded=None, fewest=None):
    """A packer, and costs of which `fewest` always fit."""
    is_padded = draw(st.booleans()) if is_padded is None else is_padded
    fewest = fewest or draw(st.integers(1, 3))
    packer = Packer(draw(st.integers(6, 60)), is_padded, fewest, most=draw(st.sampled_from([3, 5, 100])), multiple=1)
    size = draw(st.integers(0, 40))
    costs = draw(st.lists(st.integers(1, packer.budget // fewest), min_size=size, max_size=size))
    return packer, np.array(costs, np.int64)


def cost_of(batch, costs, packer):
    return len(batch) * max(costs[batch]) if packer.is_padded else sum(costs[batch])


def costs_by_batch(batches, costs):
    return [sorted(costs[batch].tolist(), reverse=True) for batch in batches]


def check_is_a_packing(batches, left_over, costs, packer):
    assert sorted(chain(*batches, left_over)) == list(range(len(costs)))
    for batch in batches:
        assert packer.fewest <= len(batch) <= packer.most
        assert cost_of(batch, costs, packer) <= packer.budget


@given(st.lists(st.integers(0, 255)), st.sampled_from([1, 8, 64]))
def test_a_cost_is_the_padded_length_and_never_zero_or_over_the_budget(lengths, multiple):
    packer = replace(PADDED, budget=128, multiple=multiple)
    expected = [min(128, math.ceil(max(1, length) / multiple) * multiple) for length in lengths]
    assert packer.costs(np.array(lengths, np.uint8)).tolist() == expected


@given(windows(), st.integers(0, 40))
def test_pack_most_loses_no_sample_and_breaks_no_limit(window, overdue):
    packer, costs = window
    check_is_a_packing(*packer.pack_most(costs, overdue), costs, packer)


@given(windows(), st.integers(0, 45))
def test_pack_all_loses_no_sample_and_breaks_no_limit(window, count):
    packer, costs = window
    batches, left_over = packer.pack_all(costs, count)
    check_is_a_packing(batches, left_over, costs, packer)
    assert len(left_over) < packer.fewest


@given(windows(fewest=1), st.integers(0, 40))
def test_pack_all_gives_no_other_count_than_a_reachable_one_that_was_asked_for(window, further):
    packer, costs = window
    count = min(len(costs), packer.fewest_batches(costs) + further)
    batches, _ = packer.pack_all(costs, count)
    assert len(batches) == count


@given(windows(), st.randoms(use_true_random=False))
def test_the_fewest_batches_do_not_depend_on_the_draw(window, random):
    packer, costs = window
    shuffled = np.array(random.sample(costs.tolist(), len(costs)), np.int64)
    assert packer.fewest_batches(shuffled) == packer.fewest_batches(costs)


@given(windows(is_padded=True, fewest=1))
def test_no_cutting_of_the_sorted_samples_gives_fewer_padded_batches(window):
    packer, costs = window
    ascending = sorted(costs)

    @cache
    def fewest_for(end):
        if end == 0:
            return 0
        sizes = range(1, min(end, packer.most) + 1)
        return 1 + min(fewest_for(end - size) for size in sizes if size * ascending[end - 1] <= packer.budget)

    assert packer.fewest_batches(costs) == fewest_for(len(costs))


@given(windows(is_padded=False, fewest=1))
def test_no_packed_batch_closes_while_a_later_sample_would_fit(window):
    packer, costs = window
    batches, _ = packer.pack_most(costs, overdue=len(costs))
    for number, batch in enumerate(batches):
        gap = packer.budget - cost_of(batch, costs, packer)
        later = list(chain(*batches[number + 1 :]))
        assert len(batch) == packer.most or all(costs[later] > gap)


@given(windows(fewest=1), st.integers(0, 40))
def test_an_overdue_sample_does_not_wait_again(window, overdue):
    packer, costs = window
    if packer.is_padded:
        packer = TrimmingPacker(**vars(packer))
    _, waiting = packer.pack_most(costs, overdue)
    assert all(place >= overdue for place in waiting)


@given(windows(is_padded=True, fewest=1))
def test_trimming_holds_back_no_more_than_saves_a_batch(window):
    packer, costs = window
    batches, waiting = TrimmingPacker(**vars(packer)).pack_most(costs, 0)
    kept = len(costs) - len(waiting)
    assert waiting == list(range(kept, len(costs)))
    if waiting:
        assert len(batches) < packer.fewest_batches(costs[: kept + 1]) == packer.fewest_batches(costs)
    else:
        assert len(batches) == packer.fewest_batches(costs)


@pytest.mark.parametrize(("size", "waiting"), [(8, []), (9, [8]), (11, [8, 9, 10]), (3, [])])
def test_trimming_keeps_a_full_or_only_batch_and_no_other(size, waiting):
    assert TrimmingPacker(**vars(PADDED)).pack_most(np.full(size, 5), 0)[1] == waiting


def test_the_last_padded_batch_is_no_scrap():
    batches, _ = PADDED.pack_most(np.full(11, 4), 0)
    assert [len(batch) for batch in batches] == [5, 3, 3]


@pytest.mark.parametrize(("overdue", "waiting"), [(2, [2]), (3, [])])
def test_the_unfilled_packed_batch_waits_unless_it_is_overdue(overdue, waiting):
    assert PACKED.pack_most(np.array([10, 10, 3]), overdue)[1] == waiting


def test_a_packed_batch_is_not_sorted_by_length():
    costs = np.array([1, 2, 3, 6, 6, 6, 6, 2])
    batches, _ = PACKED.pack_most(costs, len(costs))
    assert costs_by_batch(batches, costs)[0] == [6, 6, 3, 2, 2, 1]


def test_a_gap_is_not_left_where_a_trade_would_close_it():
    costs = np.array([1, 9, 8, 2])
    batches, _ = replace(PACKED, budget=19).pack_most(costs, len(costs))
    assert costs_by_batch(batches, costs) == [[9, 8, 2], [1]]


def test_mixing_lengths_does_not_cost_a_batch_that_cannot_be_spared():
    costs = np.array([6, 8, 9, 3, 4, 6, 4])
    mixed, _ = PACKED.pack_most(costs, len(costs))
    tight, _ = PACKED.pack_all(costs, 2)
    assert len(mixed) == 3
    assert [cost_of(batch, costs, PACKED) for batch in tight] == [20, 20]


def test_more_batches_than_are_needed_are_not_uneven():
    batches, _ = PACKED.pack_all(np.full(30, 2), 5)
    assert [len(batch) for batch in batches] == [6, 6, 6, 6, 6]


def test_a_batch_under_the_fewest_borrows_rather_than_waits():
    costs = np.array([6, 6, 6, 1, 1, 1, 1, 1])
    batches, left_over = replace(PACKED, fewest=3, most=6).pack_most(costs, len(costs))
    assert sorted(map(len, batches)) == [3, 5]
    assert left_over == []
