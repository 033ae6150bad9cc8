import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler.order.results.id_queue import IdQueue, ids_from_text, ids_to_text


@given(st.lists(st.integers(-3000, 3000), max_size=20))
def test_it_behaves_as_a_list(moves):
    queue = IdQueue()
    plain = []
    added = 0
    for count in moves:
        before = queue
        ids_before = list(plain)
        if count > 0:
            queue = queue.with_last(np.arange(added, added + count))
            plain += range(added, added + count)
            added += count
        else:
            front, queue = queue.split(-count)
            assert front.tolist() == plain[:-count]
            del plain[:-count]
        assert (queue.ids.tolist(), queue.size) == (plain, len(plain))
        assert before.ids.tolist() == ids_before


@given(st.integers(1, 2**48).flatmap(lambda size: st.tuples(st.just(size), st.lists(st.integers(0, size - 1)))))
def test_ids_survive_as_text_in_8_characters_each(size_and_ids):
    size, ids = size_and_ids
    text = ids_to_text(np.array(ids, np.int64), size)
    assert ids_from_text(text, size).tolist() == ids
    assert len(text) <= 8 * len(ids)
