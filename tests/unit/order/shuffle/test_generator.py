import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler.order.shuffle.generator import advanced, first_draw, seed_state


@given(st.integers(0, 2**64), st.integers(0, 200))
def test_a_draw_from_a_state_is_numpys(seed, skipped):
    draws = np.random.PCG64(seed).random_raw(skipped + 1)
    assert first_draw(advanced(seed_state(seed), skipped)) == int(draws[-1])
