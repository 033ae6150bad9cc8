"""Plans under which a budget's waiting samples are far from what the next steps need."""

from itertools import islice

import numpy as np
import pytest

from curriculum_sampler import CurriculumSampler, one_pass, plan

from support import config, flat, metric, stages, with_budget, with_mixture, with_sampling_keys


def test_the_mix_holds_where_a_cut_jumps():
    lengths = np.repeat([8, 256], 4000)
    cut = stages([8, 256], [28], clustering_type="single_cluster")
    whole = config({"a": metric(low=100), "cut": cut}, order="once")
    whole = with_mixture(with_budget(whole, 1024, cost="packed"), unit="tokens", weights={"short": 3, "long": 1})
    whole = with_sampling_keys(whole, truncated_by="cut")
    sources = {"short": 4000, "long": 4000}
    sampler = CurriculumSampler(whole, sources=sources, lengths=lengths, scores={"a": np.ones(8000)})
    tokens = []
    for step, batch in enumerate(islice(sampler.until_done(), 60), 1):
        delivered = np.minimum(lengths[batch], 8 if step <= 28 else 256)
        tokens.append([delivered[np.array(batch) >= 4000].sum(), delivered.sum()])
    for first in range(40):
        of_long, of_all = np.sum(tokens[first : first + 20], axis=0)
        assert of_long / of_all == pytest.approx(0.25, abs=0.05)


def test_a_rise_shows_soon_after_a_tiny_source_gains_weight():
    lengths = np.repeat([40, 2], [1000, 20])
    scores = np.r_[np.arange(1000) % 2, np.zeros(20)]
    whole = with_budget(config({"a": stages([0, 1], [31])}, epochs=999), 1024)
    later = {"from_step": 30, "weights": {"large": 1, "tiny": 3}}
    whole = with_mixture(whole, unit="tokens", weights={"large": 1, "tiny": 0}, stages=[later])
    sampler = CurriculumSampler(whole, sources={"large": 1000, "tiny": 20}, lengths=lengths, scores={"a": scores})
    steps = list(islice(sampler.until_done(), 51))
    assert not scores[flat(steps[:31])].any()
    assert scores[flat(steps[31:])].any()


@pytest.mark.parametrize("cost", ["padded", "packed"])
def test_a_short_pass_has_its_curriculum(cost):
    generator = np.random.default_rng(0)
    data = {"scores": {"a": generator.permutation(200)}, "lengths": generator.integers(10, 60, 200)}
    whole = with_budget(one_pass("a"), 512, cost=cost)
    in_turn = data["scores"]["a"][flat(CurriculumSampler(whole, 200, **data))]
    assert sorted(in_turn) == list(range(200))
    assert in_turn[:100].mean() < 75
    assert in_turn[-50:].mean() > 130
    assert not any("min_difficulty" in warning for warning in plan(whole, num_samples=200, **data)["warnings"])
