"""What a batcher may count on, from every source."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler.stream.shuffle.generator import advanced, seed_state
from curriculum_sampler.stream.sources.source import Thresholds

from support import KINDS, ORDERS, flat, make


def start(kind, order="keyed"):
    source = make(kind, 300, order=order).cursor.position.source
    return source, Thresholds(1, source.difficulties)


@given(st.integers(0, 2**128 - 1), st.integers(-(2**70), 2**70))
def test_a_jump_of_the_generator_is_numpys(seed, draws):
    assert advanced(seed_state(seed), draws) == np.random.PCG64(seed).advance(draws % 2**128).state


@given(st.sampled_from(list(KINDS)), st.lists(st.tuples(st.integers(1, 200), st.booleans()), min_size=1, max_size=12))
def test_keyed_ids_do_not_depend_on_how_many_are_taken_at_a_time(kind, moves):
    source, thresholds = start(kind)
    whole, end = source.take(thresholds, sum(count for count, _ in moves), None)
    for count, is_skipped in moves:
        right, whole = whole[:count], whole[count:]
        ids, source = (right, source.skip(thresholds, count, 1)) if is_skipped else source.take(thresholds, count, None)
        assert ids.tolist() == right.tolist()
    assert source.encode() == end.encode()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_source_is_a_value(kind, order):
    source, thresholds = start(kind, order)
    before, slots = source.encode(), np.array([1, 4, 5])
    (ids, after), (some, same) = (source.take(thresholds, 8, chosen) for chosen in (None, slots))
    assert source.encode() == before != after.encode() == same.encode() == source.skip(thresholds, 8, 1).encode()
    assert some.tolist() == ids[slots].tolist()
    decoded = type(source).decode(source.curriculum, 1, after.encode())
    assert flat([decoded.last_taken(8, None), decoded.last_taken(8, slots)]) == flat([ids, some])
