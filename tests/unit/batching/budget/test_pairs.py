"""A budget over the two padded sides of an encoder-decoder batch."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler import ConfigError, CurriculumSampler, plan

from support import flat, take, with_budget, with_sampling_keys

PAIRS = st.lists(st.tuples(st.integers(0, 56), st.integers(0, 200)), min_size=4, max_size=80).map(np.array)


@pytest.mark.slow
@given(PAIRS, st.sampled_from([1, 8]), st.integers(1, 2))
def test_both_padded_sides_fit(pairs, multiple, accumulation):
    whole = with_sampling_keys(with_budget(None, 256, pad_to_multiple_of=multiple), num_epochs=1)
    sampler = CurriculumSampler(whole, len(pairs), None, accumulation, lengths=pairs)
    copy = pickle.loads(pickle.dumps(sampler))
    batches = take(sampler)
    padded = pairs + -pairs % multiple
    assert all(len(batch) * padded[batch].max(axis=0).sum() <= 256 for batch in batches)
    assert sampler.consumed_tokens == pairs[flat(batches)].sum()
    assert take(copy) == batches


def test_batches_of_pairs_are_not_much_thinner_than_they_must_be():
    generator = np.random.default_rng(0)
    inputs = generator.integers(20, 400, 5000)
    pairs = np.c_[inputs, inputs // 4 + generator.integers(0, 10, 5000)]
    whole = with_sampling_keys(with_budget(None, 4096), num_epochs=1)
    batches = take(CurriculumSampler(whole, 5000, lengths=pairs.tolist()))
    assert sorted(flat(batches)) == list(range(5000))
    assert pairs.sum() > 0.85 * 4096 * len(batches)
    assert plan(whole, num_samples=5000, lengths=pairs, exact=False)["steps"] == len(batches)


def test_a_pair_over_the_budget_is_named():
    with pytest.raises(ConfigError, match="Sample 1 has 300 tokens"):
        CurriculumSampler(with_budget(None, 256), 2, lengths=[(10, 10), (100, 200)])


def test_a_state_of_the_inputs_lengths_goes_on_under_pairs():
    pairs = np.c_[np.arange(1, 61), np.full(60, 40)]
    whole = with_sampling_keys(with_budget(None, 256), num_epochs=1)
    first, resumed = (CurriculumSampler(whole, 60, lengths=lengths) for lengths in (pairs[:, 0], pairs))
    seen = take(first, 3)
    resumed.load_state_dict(first.state_dict())
    assert sorted(flat(seen + take(resumed))) == list(range(60))
