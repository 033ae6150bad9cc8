"""The packer, against what a batch may hold."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler.batching.budget.packing import Candidates, Packer

from support import flat

BUDGET = 64
COSTS = st.lists(st.integers(1, BUDGET), min_size=1, max_size=80).map(np.array)


def cost_of(batch, costs, is_padded):
    return len(batch) * costs[batch].max() if is_padded else costs[batch].sum()


@pytest.mark.slow
@given(COSTS, st.booleans(), st.integers(1, 20))
def test_the_tightest_batches_hold_each_sample_once(costs, is_padded, most):
    batches = Packer(BUDGET, is_padded, 1, most, 1).tightest(costs)
    assert sorted(flat(batches)) == list(range(len(costs)))
    assert all(len(batch) <= most and cost_of(batch, costs, is_padded) <= BUDGET for batch in batches)


@pytest.mark.slow
@given(COSTS, st.booleans(), st.integers(1, 6), st.sampled_from([None, 7]))
def test_a_step_has_its_batches_wherever_there_are_enough_samples(costs, is_padded, count, key):
    candidates = Candidates(np.arange(len(costs)), costs, np.zeros(len(costs), bool), key)
    batches = Packer(BUDGET, is_padded, 1, 99, 1).step(candidates, count, len(costs))
    if len(costs) < count:
        assert batches is None
        return
    assert len(batches) == count
    assert len(set(flat(batches))) == len(flat(batches))
    assert all(0 < cost_of(batch, costs, is_padded) <= BUDGET for batch in batches)
