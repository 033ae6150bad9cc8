"""Each source's part of a take, against plain calculations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler.order.quotas import by_cost, debts, sums_by_source, whole_samples

SOURCES = 4


def per_source(values):
    return st.lists(values, min_size=SOURCES, max_size=SOURCES).map(np.array)


mixes = per_source(st.integers(1, 100)).map(lambda weights: weights / weights.sum())


@given(mixes, per_source(st.integers(-3, 3)), st.integers(0, 100))
def test_a_debt_does_not_lose_the_credit(shares, credit, amount):
    expected = [carried + share * amount for carried, share in zip(credit, shares, strict=True)]
    assert debts(credit, shares, amount, None).tolist() == expected


@given(mixes, per_source(st.integers(0, 30)), st.data())
def test_what_a_source_cannot_give_is_not_lost_or_passed_on_unevenly(shares, room, data):
    amount = data.draw(st.integers(0, int(room.sum())))
    # All sources fill at the pace of their shares, each until it is full. Bisect for the level that gives the amount.
    low, high = 0, 1e5
    for _ in range(60):
        level = (low + high) / 2
        if np.minimum(level * shares, room).sum() < amount:
            low = level
        else:
            high = level
    assert debts(np.zeros(SOURCES), shares, amount, room) == pytest.approx(np.minimum(high * shares, room), abs=1e-6)


def test_a_paused_source_takes_over_no_debt():
    owed = debts(np.zeros(3), np.array([0.5, 0.5, 0]), 10, np.array([2, 100, 100]))
    assert owed.tolist() == [2, 8, 0]


def test_debts_stay_finite_when_every_source_runs_out():
    assert debts(np.zeros(2), np.array([0.5, 0.5]), 10, np.array([1, 2])).tolist() == [1, 2]


@given(per_source(st.floats(-5, 30)), per_source(st.integers(0, 20)), st.data())
def test_counts_neither_miss_the_total_nor_pass_a_limit(owed, most, data):
    count = data.draw(st.integers(0, int(most.sum())))
    counts = whole_samples(owed, count, most)
    assert counts.sum() == count
    assert all(counts >= 0)
    assert all(counts <= most)


@given(mixes, st.integers(0, 100))
def test_no_sample_goes_to_a_source_while_another_owes_more(shares, count):
    owed = shares * count
    expected = [0] * SOURCES
    for _ in range(count):
        owes_most = max(range(SOURCES), key=lambda source: owed[source] - expected[source])
        expected[owes_most] += 1
    assert whole_samples(owed, count, np.full(SOURCES, count)).tolist() == expected


def test_a_sample_too_many_is_not_taken_from_the_source_that_owes_most():
    assert whole_samples(np.array([2.9, 2.1, -2.0]), 3, np.full(3, 9)).tolist() == [2, 1, 0]


@given(mixes, st.integers(1, 9))
def test_rounding_errors_do_not_add_up_over_takes(shares, count):
    credit = np.zeros(SOURCES)
    given_so_far = np.zeros(SOURCES)
    for takes in range(1, 41):
        owed = debts(credit, shares, count, None)
        counts = whole_samples(owed, count, np.full(SOURCES, count))
        credit = owed - counts
        given_so_far += counts
        assert max(abs(given_so_far - takes * count * shares)) < 1.5


@given(mixes, per_source(st.integers(0, 8)), per_source(st.booleans()), st.data())
def test_counts_by_cost_neither_miss_the_total_nor_pass_the_offer(shares, offered, is_all, data):
    total = int(offered.sum())
    costs = np.array(data.draw(st.lists(st.integers(0, 50), min_size=total, max_size=total)), np.int64)
    count = data.draw(st.integers(0, total))
    counts = by_cost(np.zeros(SOURCES), shares, count, offered, costs, is_all)
    assert counts.sum() == count
    assert all(counts <= offered)


@given(mixes, per_source(st.integers(1, 30)), st.integers(1, 9))
def test_a_mix_of_tokens_does_not_drift_toward_the_long_samples(shares, lengths, count):
    offered = np.full(SOURCES, count)
    credit = np.zeros(SOURCES)
    tokens = np.zeros(SOURCES)
    for _ in range(25):
        counts = by_cost(credit, shares, count, offered, lengths.repeat(count), np.zeros(SOURCES, bool))
        tokens += counts * lengths
        credit = shares * tokens.sum() - tokens
    assert max(abs(credit)) <= 2 * max(lengths)


def test_equal_shares_of_tokens_are_not_equal_counts():
    offered = np.array([10, 10])
    costs = np.array([1, 4]).repeat(offered)
    assert by_cost(np.zeros(2), np.array([0.5, 0.5]), 10, offered, costs, np.zeros(2, bool)).tolist() == [8, 2]


@pytest.mark.parametrize(("debt", "counts"), [(5, [0, 1]), (7, [1, 0])])
def test_a_long_sample_comes_neither_before_half_of_it_is_owed_nor_long_after(debt, counts):
    credit = np.array([debt, 0.5])
    costs = np.array([12, 1])
    assert by_cost(credit, np.array([0.5, 0.5]), 1, np.array([1, 1]), costs, np.zeros(2, bool)).tolist() == counts


def test_a_large_share_does_not_crowd_out_the_source_that_owes_most():
    # The first source falls due sooner, but this take is too small to lift its debt above the other's.
    credit = np.array([-3, -1])
    counts = by_cost(credit, np.array([0.9, 0.1]), 1, np.array([1, 1]), np.array([1, 1]), np.zeros(2, bool))
    assert counts.tolist() == [0, 1]


def test_the_tokens_of_a_spent_source_are_not_passed_on_unevenly():
    offered = np.array([0, 20, 20])
    is_all = np.array([True, False, False])
    counts = by_cost(np.zeros(3), np.array([0.6, 0.3, 0.1]), 16, offered, np.full(40, 5), is_all)
    assert counts.tolist() == [0, 12, 4]


@given(st.lists(st.lists(st.integers(0, 99), max_size=4), min_size=1))
def test_a_source_with_no_values_does_not_shift_the_sums(values_by_source):
    values = np.array([value for own in values_by_source for value in own], np.int64)
    counts = np.array([len(own) for own in values_by_source])
    assert sums_by_source(values, counts).tolist() == [sum(own) for own in values_by_source]
