import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler.order.shuffle.lottery import Holders


@given(st.lists(st.integers(0, 20_000), min_size=1, max_size=9).filter(sum))
def test_each_ticket_goes_to_the_holder_of_its_run(counts):
    holders = Holders(np.cumsum(counts) - 1).of(np.arange(sum(counts)))
    assert np.array_equal(holders, np.arange(len(counts)).repeat(counts))
