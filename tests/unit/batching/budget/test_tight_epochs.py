"""`tight_epochs`: an epoch has just the steps that its samples need, and the sampler still knows how many."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curriculum_sampler import CurriculumSampler, one_pass, sorted_pass

from support import flat, take, through_json, with_budget

LENGTHS = np.random.default_rng(1).lognormal(4.7, 0.7, 1200).astype(int).clip(2, 512)
CONFIGS = {"plain": None, "ramp": one_pass("a"), "sorted": sorted_pass("a")}


def sampler_of(kind, size, accumulation=2, cost="packed", tight_epochs=True):
    whole = with_budget(CONFIGS[kind], 512, cost=cost, tight_epochs=tight_epochs)
    data = {"scores": {"a": LENGTHS[:size]}, "lengths": LENGTHS[:size]}
    return CurriculumSampler(whole, size, None, accumulation, num_epochs=2, **data)


def test_a_ramp_by_length_is_packed_as_well_as_a_shuffle():
    fills = [LENGTHS.sum() / 512 / len(sampler_of("ramp", 1200, tight_epochs=each)) for each in (False, True)]
    assert fills[0] < 0.99 < fills[1]


def check_visits(batches, size, epochs, kind, accumulation=2):
    """Sorted by length, the last samples each fill a batch, so the next pass may have to complete the last step."""
    whole = batches[: len(batches) - accumulation + 1] if kind == "sorted" else batches
    assert np.bincount(flat(batches), minlength=size).min() == epochs
    assert np.bincount(flat(whole), minlength=size).max() == epochs


@pytest.mark.slow
@settings(max_examples=40)
@given(st.sampled_from(list(CONFIGS)), st.integers(30, 600), st.sampled_from(["packed", "padded"]), st.integers(1, 200))
def test_each_epoch_is_one_pass_of_the_promised_length(kind, size, cost, cut):
    sampler = sampler_of(kind, size, cost=cost)
    total_steps = sampler.total_steps
    run = []
    for epochs in (1, 2):
        promised = len(sampler)
        epoch = list(sampler)
        assert len(epoch) == promised
        run += epoch
        check_visits(run, size, epochs, kind)
    assert len(run) == 2 * total_steps

    first = sampler_of(kind, size, cost=cost)
    seen = take(first, cut % len(run))
    for accumulation in (2, 3):
        resumed = sampler_of(kind, size, accumulation, cost)
        resumed.load_state_dict(through_json(first.state_dict()))
        total_steps = resumed.total_steps
        rest = take(resumed)
        assert resumed.curriculum_step == total_steps
        assert accumulation == 3 or rest == run[len(seen) :]
        check_visits(seen + rest, size, 2, kind, accumulation)
