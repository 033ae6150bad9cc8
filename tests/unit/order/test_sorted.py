"""The "sorted" order, against `sorted`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler import ConfigError, CurriculumSampler, sorted_pass, write_index

from support import (
    config,
    filled,
    flat,
    metric,
    paths,
    scores,
    stages,
    take,
    through_json,
    with_budget,
    with_mixture,
    with_short_steps,
)


def sampler_of(levels, micro=8, whole=None, **options):
    return CurriculumSampler(whole or sorted_pass("level"), len(levels), micro, scores={"level": levels}, **options)


def test_sorted_rows_come_in_their_order():
    assert take(sampler_of(range(1000))) == [list(range(8 * k, 8 * k + 8)) for k in range(125)]


@given(
    st.lists(st.integers(0, 5) | st.floats(0, 1), min_size=1, max_size=400),
    st.sampled_from(["low", "high"]),
    st.integers(1, 9),
)
def test_each_epoch_has_every_sample_by_its_score(levels, easy, micro):
    sampler = sampler_of(levels, micro, with_short_steps(sorted_pass("level", easy=easy, num_epochs=2)))
    for _ in range(2):
        ids = flat(sampler)
        assert sorted(ids) == list(range(len(levels)))
        assert [levels[sample] for sample in ids] == sorted(levels, reverse=easy == "high")


def test_ties_are_shuffled_anew_in_each_epoch_and_by_the_seed():
    levels = np.arange(20_000) // 2_000
    sampler = sampler_of(levels, 100, sorted_pass("level", num_epochs=2))
    orders = [flat(sampler), flat(sampler), flat(sampler_of(levels, 100, sorted_pass("level", seed=1)))]
    for order in orders:
        assert levels[order].tolist() == levels.tolist()
        assert sorted(order) == list(range(20_000))
    for first, second in ((0, 1), (0, 2)):
        assert np.mean(np.equal(orders[first], orders[second])) < 0.01
    by_level = np.reshape(orders[0], (10, 2_000)) % 2_000
    assert np.mean(by_level[0] == by_level[1]) < 0.01


def test_a_pass_ends_on_its_hardest_samples_unless_it_is_filled():
    assert take(sampler_of(range(270), 128))[-1] == list(range(256, 270))
    assert take(sampler_of(range(10), 4, filled(sorted_pass("level"))))[-1] == [8, 9, 0, 1]


@pytest.mark.parametrize("easy", ["low", "high"])
def test_an_index_gives_the_order_that_its_scores_do(tmp_path, easy):
    levels = scores("level", 500)
    write_index(levels, tmp_path, "level")
    whole = sorted_pass("level", easy=easy)
    given_scores = take(sampler_of(levels, whole=whole))
    learning = whole["data_efficiency"]["data_sampling"]["curriculum_learning"]
    learning["curriculum_metrics"]["level"] |= paths(tmp_path, "level")
    assert take(CurriculumSampler(whole, 500, 8)) == given_scores


@pytest.mark.parametrize("cut", [1, 2, 25, 26, 31])
def test_it_resumes_on_other_ranks(cut):
    levels = scores("level", 100) // 10
    whole = sorted_pass("level", num_epochs=2)
    straight = take(sampler_of(levels, 4, whole, gradient_accumulation_steps=2))
    stopped = sampler_of(levels, 4, whole, gradient_accumulation_steps=2)
    take(stopped, cut)
    halves = []
    for rank in (0, 1):
        resumed = sampler_of(levels, 2, whole, gradient_accumulation_steps=2, rank=rank, world_size=2)
        resumed.load_state_dict(through_json(stopped.state_dict()))
        halves.append(take(resumed))
    assert [own + other for own, other in zip(*halves, strict=True)] == straight[cut:] != straight[:-cut]


def test_each_source_of_a_mixture_is_sorted():
    whole = with_mixture(sorted_pass("level"), weights={"a": 1, "b": 1})
    ids = flat(take(sampler_of(np.arange(200)[::-1], whole=whole, sources={"a": 100, "b": 100})))
    assert [sample for sample in ids if sample < 100] == list(range(99, -1, -1))
    assert [sample for sample in ids if sample >= 100] == list(range(199, 99, -1))


@pytest.mark.parametrize("cost", ["padded", "packed"])
def test_under_a_budget_a_sample_is_a_few_steps_from_its_place(cost):
    lengths = scores("lengths", 3000)
    steps = take(sampler_of(range(3000), whole=with_budget(sorted_pass("level"), 1000, cost=cost), lengths=lengths))
    ids = flat(steps)
    assert sorted(ids) == list(range(3000))
    assert np.abs(np.array(ids) - np.arange(3000)).max() <= 4 * max(map(len, steps))


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [
        ({"a": metric()}, "the threshold of metric 'a' moves"),
        ({"a": stages([50], []), "b": stages([50], [])}, "2 metrics filter"),
        ({"a": stages([50], [], "percentile")}, 'is a "percentile"'),
    ],
)
def test_a_config_that_has_no_one_order_is_refused(metrics, cause):
    with pytest.raises(ConfigError, match=cause):
        CurriculumSampler(config(metrics, order="sorted"), 60, 4, scores={name: scores(name) for name in metrics})


def test_a_bad_argument_fails_at_once():
    with pytest.raises(ConfigError, match="sorted_pass.*easy"):
        sorted_pass("level", easy="short")


@pytest.mark.slow
@pytest.mark.parametrize("easy", ["low", "high"])
def test_under_a_budget_large_ties_are_packed_tightly_and_stay_apart(easy):
    lengths = np.random.default_rng(1).lognormal(4.7, 0.7, 3000).astype(int).clip(2, 512)
    levels = np.arange(3000) // 1000
    sampler = sampler_of(levels, whole=with_budget(sorted_pass("level", easy), 512, cost="packed"), lengths=lengths)
    promised = len(sampler)
    steps = take(sampler)
    assert len(steps) == promised < lengths.sum() / 512 / 0.985
    in_turn = levels[flat(steps)] if easy == "low" else 2 - levels[flat(steps)]
    assert np.abs(np.flatnonzero(in_turn != levels)[:, None] - [1000, 2000]).min(axis=1).max(initial=0) < 30


@pytest.mark.slow
def test_under_a_budget_no_sample_is_left_for_the_next_epoch():
    """Rows of one length pack worse than the mixed ones by which an epoch's steps were once planned."""
    lengths = np.random.default_rng(1).lognormal(5.8, 0.7, 20_000).astype(int).clip(2, 2048)
    sampler = sampler_of(
        lengths,
        whole=with_budget(sorted_pass("level"), 2048, cost="packed"),
        lengths=lengths,
        gradient_accumulation_steps=2,
    )
    assert set(flat(sampler)) == set(range(20_000))
