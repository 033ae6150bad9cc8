import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler.order.shuffle.permutation import permute
from curriculum_sampler.order.shuffle.tables import Tables

# Few choices, so that a cluster comes again with the same or another key and size.
slots = st.tuples(st.integers(0, 5), st.integers(0, 2), st.sampled_from([1, 7, 128, 129]), st.integers(0, 128))


@pytest.mark.slow
@given(st.lists(st.lists(slots, min_size=1, max_size=12), min_size=1, max_size=12))
def test_what_is_kept_changes_no_result(blocks):
    tables = Tables()
    for block in blocks * 2:
        clusters, keys, sizes, places = np.array(sorted(block)).T
        asked = places % sizes, sizes, keys.astype(np.uint64)
        assert tables.permute(clusters, *asked).tolist() == permute(*asked).tolist()
