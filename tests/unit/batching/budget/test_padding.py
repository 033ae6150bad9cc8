"""`pad_to_multiple_of`: what the collator pads counts against the budget, and not as tokens."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curriculum_sampler import ConfigError, CurriculumSampler
from curriculum_sampler.testing import assert_resumes

from support import config, flat, metric, scores, with_budget

SIZE = 300
LENGTHS = [1 + sample * 7 % 40 for sample in range(SIZE)]
PLANS = {"plain": None, "keyed": config({"a": metric()}), "once": config({"a": metric()}, order="once")}


def sampler_for(plan="plain", max_tokens=200, **keys):
    whole = with_budget(PLANS[plan], max_tokens, **keys)
    by_metric = {"a": scores("a", SIZE)} if PLANS[plan] else None
    return CurriculumSampler(whole, SIZE, lengths=LENGTHS, scores=by_metric, num_epochs=1)


def cells(batch, cost, multiple):
    lengths = [LENGTHS[sample] for sample in batch]
    rows, width = (len(batch), max(lengths)) if cost == "padded" else (1, sum(lengths))
    return rows * len(range(0, width, multiple)) * multiple


@pytest.mark.slow
@settings(max_examples=40)
@given(
    plan=st.sampled_from(list(PLANS)),
    cost=st.sampled_from(["padded", "packed"]),
    multiple=st.integers(2, 64),
    max_tokens=st.integers(160, 400),
    fewest=st.integers(1, 2),
)
def test_padded_batches_fit_and_tokens_stay_real(plan, cost, multiple, max_tokens, fewest):
    sampler = sampler_for(plan, max_tokens, cost=cost, pad_to_multiple_of=multiple, min_batch_size=fewest)
    batches = list(sampler)
    assert max(cells(batch, cost, multiple) for batch in batches) <= max_tokens
    assert sampler.consumed_tokens == sum(LENGTHS[sample] for sample in flat(batches))
    if plan != "keyed" and fewest == 1:
        assert sorted(flat(batches)) == list(range(SIZE))


def test_without_the_key_the_same_batches_would_not_fit():
    assert max(cells(batch, "padded", 16) for batch in sampler_for()) > 200


def test_it_resumes():
    assert_resumes(lambda: sampler_for("once", pad_to_multiple_of=16), 20)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_tokens": 50, "pad_to_multiple_of": 64}, "pad_to_multiple_of 64 is above max_tokens 50"),
        ({"max_tokens": 50, "pad_to_multiple_of": 32}, "over max_tokens 50 once padded to a multiple of 32"),
        ({"max_tokens": 100, "pad_to_multiple_of": 32, "min_batch_size": 2}, "min_batch_size is 2.*multiple of 32"),
    ],
)
def test_what_fits_only_unpadded_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        sampler_for(**keys)
