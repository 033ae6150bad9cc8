"""Rearranging a window's batches."""

from itertools import chain

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler.batching.budget.delivery_order import (
    balanced,
    by_visits,
    extremes_first,
    shuffled_within_steps,
)

LENGTHS = np.arange(50) * 13 % 50

windows = st.lists(st.lists(st.integers(0, 49), min_size=1, max_size=4), min_size=1, max_size=12)


def one_sample_each(sources, shares, debts=None, amounts=None):
    """The sources of such batches, as `balanced` delivers them."""
    sources = np.array(sources)
    amounts = np.ones(len(sources), np.int64) if amounts is None else np.array(amounts)
    debts = np.zeros(len(shares)) if debts is None else np.array(debts)
    batches = [[sample] for sample in range(len(sources))]
    return [int(sources[sample]) for (sample,) in balanced(batches, sources, amounts, np.array(shares), debts)]


@given(windows)
def test_neither_the_widest_batch_nor_the_narrowest_comes_late(batches):
    delivered = extremes_first(batches, LENGTHS)
    widths = [max(LENGTHS[batch]) for batch in delivered]
    assert sorted(delivered) == sorted(batches)
    assert widths[0] == max(widths)
    assert min(widths[:2]) == min(widths)


@given(windows)
def test_no_batch_of_repeats_comes_before_one_of_first_visits(batches):
    def earlier_visits(number):
        before = list(chain(*batches[:number]))
        return max(before.count(sample) for sample in batches[number])

    assert by_visits(batches) == [batches[number] for number in sorted(range(len(batches)), key=earlier_visits)]


@given(windows, st.sampled_from([1, 3, 50]))
def test_balancing_loses_no_batch_however_many_sources_there_are(batches, count):
    ids = np.array(list(chain(*batches)))
    delivered = balanced(batches, ids % count, LENGTHS[ids], np.full(count, 1 / count), np.zeros(count))
    assert sorted(delivered) == sorted(batches)


@given(st.lists(st.integers(1, 15), min_size=2, max_size=4))
def test_no_source_strays_from_its_share_though_its_batches_came_together(counts):
    shares = np.array(counts) / sum(counts)
    sources = np.arange(len(counts)).repeat(counts)
    tokens = np.full(len(sources), 1000)  # so many that rounding the debts does not show
    delivered = one_sample_each(sources, shares, amounts=tokens)
    for end in range(1, len(delivered) + 1):
        given_so_far = np.bincount(delivered[:end], minlength=len(counts))
        assert max(abs(given_so_far - end * shares)) < 1.5


def test_a_debt_from_the_last_window_is_not_forgotten():
    assert one_sample_each([0, 0, 0, 1, 1, 1], [0.5, 0.5], debts=[-1.5, 1.5])[:3] == [1, 1, 1]


def test_a_mix_of_tokens_is_not_balanced_by_samples():
    assert one_sample_each([0, 0, 0, 0, 1], [0.5, 0.5], amounts=[1, 1, 1, 1, 4]) == [0, 0, 1, 0, 0]


@given(windows, st.integers(1, 5), st.integers(0, 2**64 - 1))
def test_shuffling_moves_no_batch_to_another_step(batches, per_step, key):
    delivered = shuffled_within_steps(batches, per_step, key)
    for first in range(0, len(batches), per_step):
        step = slice(first, first + per_step)
        assert sorted(delivered[step]) == sorted(batches[step])


def test_a_rank_does_not_keep_getting_the_same_source():
    taking_turns = [[number % 2] for number in range(400)]
    first_ranks = shuffled_within_steps(taking_turns, 2, key=1)[::2]
    assert 70 < first_ranks.count([0]) < 130
