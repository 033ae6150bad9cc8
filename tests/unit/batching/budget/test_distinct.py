"""Padded batches with no id twice, in groups that vary."""

from dataclasses import replace
from itertools import chain

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler.batching.budget.distinct import packer_for
from curriculum_sampler.batching.budget.packing import Packer

PADDED = Packer(budget=60, is_padded=True, fewest=1, most=8, multiple=1)
COST_OF_ID = np.arange(40) * 7 % 20 + 1

keys = st.integers(0, 2**64 - 1)


def groups(ids, key):
    batches, _ = packer_for(PADDED, ids, key).pack_all(COST_OF_ID[ids], 0)
    return {frozenset(ids[batch].tolist()) for batch in batches}


@given(st.lists(st.integers(0, 11), min_size=10, max_size=50), st.integers(1, 3), st.none() | keys)
def test_no_batch_holds_an_id_twice_and_no_copy_is_lost(ids, fewest, key):
    ids = np.array(ids)
    costs = COST_OF_ID[ids]
    batches, left_over = packer_for(replace(PADDED, fewest=fewest), ids, key).pack_most(costs, 0)
    assert sorted(chain(*batches, left_over)) == list(range(len(ids)))
    for batch in batches:
        assert fewest <= len(set(ids[batch])) == len(batch) <= PADDED.most
        assert len(batch) * max(costs[batch]) <= PADDED.budget


@given(st.integers(1, 40), keys)
def test_varied_groups_cost_no_batch_and_break_no_budget(size, key):
    varied = groups(np.arange(size), key)
    assert sorted(chain(*varied)) == list(range(size))
    assert sorted(map(len, varied)) == sorted(map(len, groups(np.arange(size), None)))
    assert all(len(group) * max(COST_OF_ID[list(group)]) <= PADDED.budget for group in varied)


def test_two_keys_do_not_give_the_same_groups():
    ids = np.arange(40)
    assert groups(ids, 1) == groups(ids, 1) != groups(ids, 2)


def test_a_window_with_no_copies_and_no_key_is_packed_as_any_other():
    ids = np.arange(40)
    assert packer_for(PADDED, ids).pack_all(COST_OF_ID, 0) == PADDED.pack_all(COST_OF_ID, 0)


def test_the_copies_of_a_frequent_id_do_not_end_up_alone():
    ids = np.array([1, 2, 3, 0, 0, 0])
    batches, _ = packer_for(replace(PADDED, most=2), ids).pack_all(np.full(6, 5), 0)
    assert [ids[batch].tolist() for batch in batches] == [[0, 1], [0, 2], [0, 3]]


def test_packed_batches_are_not_kept_from_holding_copies():
    packer = packer_for(replace(PADDED, is_padded=False), np.zeros(3, np.int64))
    assert packer.pack_all(np.full(3, 5), 1) == ([[0, 1, 2]], [])
