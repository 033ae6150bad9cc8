"""`sample_weights`, by the ids that come, against each sample's expected count."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from curriculum_sampler import (
    CheckpointError,
    ConfigError,
    CurriculumSampler,
    balanced,
    batches,
    one_pass,
    plan,
    sorted_pass,
)

from support import (
    config,
    flat,
    metric,
    scores,
    take,
    through_json,
    with_budget,
    with_mixture,
    with_results,
    with_sampling_keys,
)

SIZE = 120
WEIGHTS = np.resize([1, 0, 2.5, 0.3, 1, 6, 1], SIZE)
ROUNDING = 1e-9


def two_metrics():
    return config({"a": metric(low=30), "b": metric(low=60)}, order="once")


PASSES = {
    "plain": lambda: None,
    "once": lambda: one_pass("a"),
    "high first": lambda: one_pass("a", easy="high"),
    "two metrics": two_metrics,
    "sorted": lambda: sorted_pass("a"),
    "sorted, high first": lambda: sorted_pass("a", easy="high"),
    "packed": lambda: with_budget(None, 80, cost="packed"),
    "padded, once": lambda: with_budget(one_pass("a"), 80),
    "padded, sorted": lambda: with_budget(sorted_pass("a"), 80),
}
each_pass = pytest.mark.parametrize("kind", PASSES)


def build(whole, weights=WEIGHTS, micro=4, num_epochs=5, **keys):
    size = len(weights)
    whole = with_sampling_keys(whole, num_epochs=num_epochs, **keys)
    metrics = whole["data_efficiency"]["data_sampling"].get("curriculum_learning", {}).get("curriculum_metrics", {})
    own_scores = {name: scores(name, 400)[:size] // 10 * 10 for name in metrics}
    lengths = 1 + scores("length", 400)[:size] // 5
    return CurriculumSampler(whole, size, micro, scores=own_scores, lengths=lengths, sample_weights=weights)


def counts_in(some_batches, size=SIZE):
    return np.bincount(flat(some_batches), minlength=size)


def expected(weights, draws):
    return np.asarray(weights) / np.sum(weights) * draws


def assert_rounded(counts, weights, draws):
    assert (np.abs(counts - expected(weights, draws)) < 1 - ROUNDING).all()


@pytest.mark.slow
@each_pass
@pytest.mark.parametrize("draws", [None, 37, 301])
def test_each_epoch_gives_each_sample_its_count_rounded(kind, draws):
    sampler = build(PASSES[kind](), samples_per_epoch=draws)
    epochs = []
    for _ in range(3):
        length = len(sampler)
        epochs.append(list(sampler))
        assert len(epochs[-1]) == length
        assert counts_in(epochs[-1]).sum() == (draws or SIZE)
        assert_rounded(counts_in(epochs[-1]), WEIGHTS, draws or SIZE)
    assert len({tuple(counts_in(epoch)) for epoch in epochs}) > 1


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([0, 1, 2, 3, 1 / 3, 1e-9, 1e5]), min_size=1, max_size=70),
    st.sampled_from([1e-200, 1, 1e300]),
    st.integers(1, 200),
)
def test_any_weights_at_any_scale(weights, scale, draws):
    assume(any(weights))
    sampler = CurriculumSampler(
        {"data_sampling": {"samples_per_epoch": draws}}, len(weights), 16, sample_weights=np.multiply(weights, scale)
    )
    counts = counts_in(sampler, len(weights))
    assert counts.sum() == draws
    assert (np.abs(counts - expected(weights, draws)) < 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "once", "sorted"])
def test_the_rounding_has_no_bias(kind):
    sampler = build(PASSES[kind](), micro=50, num_epochs=600, samples_per_epoch=50)
    assert np.abs(counts_in(sampler.until_done()) / 600 - expected(WEIGHTS, 50)).max() < 0.07


def test_a_pattern_in_the_data_does_not_fall_in_with_the_draws():
    sampler = CurriculumSampler({"data_sampling": {"samples_per_epoch": 1000}}, 2000, 100, sample_weights=[1] * 2000)
    for _ in range(5):
        assert np.mean(np.array(flat(sampler)) % 2) == pytest.approx(0.5, abs=0.05)


def test_the_copies_of_a_sample_are_spread_over_the_epoch():
    ids = np.array(flat(CurriculumSampler(None, 2000, 100, sample_weights=[2000] + [1] * 1999)))
    assert np.histogram(np.flatnonzero(ids == 0), 4, (0, 2000))[0] == pytest.approx([250] * 4, abs=40)


def test_a_curriculum_decides_when():
    values = scores("a", 400)[:SIZE] // 10 * 10
    sampler = build(config({"a": metric(low=30, total_curriculum_step=10)}, order="once"))
    thresholds = []
    for batch in sampler:
        thresholds.append(sampler.current_difficulties["a"])
        assert values[batch].max() <= thresholds[-1]
    assert thresholds[0] < 50
    assert (np.diff(values[flat(build(sorted_pass("a")))]) >= 0).all()
    assert (np.diff(values[flat(build(sorted_pass("a", easy="high")))]) <= 0).all()


def test_samples_that_are_never_admitted_take_no_draws():
    is_admitted = scores("a", 400)[:SIZE] // 10 * 10 <= 50
    counts = counts_in(build(config({"a": metric(low=30, high=50)}, order="once")))
    assert_rounded(counts, WEIGHTS * is_admitted, is_admitted.sum())


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("names", ["a", "ab"])
def test_the_keyed_order_draws_by_weight_within_its_pool(names, window):
    metrics = {name: metric(low=30, high=70, total_curriculum_step=5, window=window) for name in names}
    sampler = build(config(metrics), micro=100, num_epochs=400)
    sampler.skip(5)
    values = np.array([scores(name, 400)[:SIZE] // 10 * 10 for name in names])
    in_pool = ((values <= 70) & (values > (-1 if window is None else 30))).all(axis=0)
    counts = counts_in(take(sampler, 600))
    means = expected(WEIGHTS * in_pool, 60_000)
    assert (np.abs(counts - means) <= 4 * np.sqrt(means)).all()


@pytest.mark.parametrize("kind", ["plain", "once", "sorted"])
def test_in_a_mixture_they_hold_within_each_source(kind):
    labels = np.resize(["x", "y", "y"], SIZE)
    weights = WEIGHTS * np.where(labels == "x", 1000, 1)
    whole = with_mixture(PASSES[kind](), weights={"x": 1, "y": 1})
    options = {"scores": {"a": scores("a", SIZE)}, "sources": labels, "sample_weights": weights, "num_epochs": 4}
    ids = np.array(flat(CurriculumSampler(whole, SIZE, 8, **options).until_done()))
    for name, size in {"x": 40, "y": 80}.items():
        own = ids[labels[ids] == name]
        assert len(own) == 240
        for one_pass_of_it in own.reshape(-1, size):
            assert_rounded(counts_in([one_pass_of_it]), weights * (labels == name), size)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_padded_batch_holds_no_sample_twice(accumulation):
    weights = np.array([40] + [1] * (SIZE - 1))
    options = {"gradient_accumulation_steps": accumulation, "lengths": [5] * SIZE, "sample_weights": weights}
    run = list(CurriculumSampler(with_budget(None, 100), SIZE, num_epochs=4, **options).until_done())
    assert all(len(set(batch)) == len(batch) for batch in run)
    assert counts_in(run)[0] == pytest.approx(expected(weights, 4 * SIZE)[0], abs=5)


@pytest.mark.slow
@each_pass
def test_it_resumes_at_any_batch(kind):
    run = list(build(PASSES[kind](), num_epochs=2).until_done())
    first = build(PASSES[kind](), num_epochs=2)
    for done, _ in enumerate(first.until_done(), 1):
        if done % 5 == 0:
            resumed = build(PASSES[kind](), num_epochs=2)
            resumed.load_state_dict(through_json(first.state_dict()))
            assert list(resumed.until_done()) == run[done:] != run


@each_pass
def test_an_excluded_sample_loses_its_draws_and_no_other_does(kind):
    bad = [2, 5, 12, 3]
    whole_epochs = build(PASSES[kind]())
    by_config = build(PASSES[kind](), exclude=bad)
    counts = counts_in(by_config)
    assert counts.tolist() == np.where(np.isin(np.arange(SIZE), bad), 0, counts_in(whole_epochs)).tolist()

    running = build(PASSES[kind]())
    head = take(running, 3)
    resumed = build(PASSES[kind](), exclude=bad)
    resumed.load_state_dict(running.state_dict())
    assert (counts_in(head + list(resumed)) == np.maximum(counts, counts_in(head))).all()
    length = len(resumed)
    later = list(resumed)
    assert len(later) == length and not counts_in(later)[bad].any()


@each_pass
def test_growth_gives_each_sample_its_count_less_what_it_has_had(kind):
    weights = np.resize([1, 0, 2, 1], 200)
    sampler = build(PASSES[kind](), weights[:80])
    run = []
    for size in (120, 200):
        run += take(sampler, 4)
        state = through_json(sampler.state_dict())
        sampler = build(PASSES[kind](), weights[:size])
        sampler.load_state_dict(state, allow_changes={"grow", "schedule"})
    run += take(sampler, 2)
    again = build(PASSES[kind](), weights)
    again.load_state_dict(through_json(sampler.state_dict()))
    rest = list(sampler)
    assert list(again) == rest
    assert counts_in(run + rest, 200).tolist() == counts_in(sampler, 200).tolist() == weights.tolist()


def test_a_slower_schedule_keeps_the_counts():
    first = build(one_pass("a", ramp=2))
    head = take(first, 8)
    slower = build(one_pass("a", ramp=25))
    slower.load_state_dict(first.state_dict(), allow_changes={"schedule"})
    assert counts_in(head + list(slower)).tolist() == counts_in(build(one_pass("a", ramp=2))).tolist()


@pytest.mark.parametrize("kind", ["plain", "once", "sorted"])
@pytest.mark.parametrize("before", [WEIGHTS, None], ids=["other", "none"])
def test_new_weights_share_out_the_rest_of_the_epoch(kind, before):
    first = build(PASSES[kind]())
    if before is None:
        first = CurriculumSampler(
            PASSES[kind](), SIZE, 4, scores={"a": scores("a", 400)[:SIZE] // 10 * 10}, num_epochs=5
        )
    take(first, 10)
    new_weights = WEIGHTS[::-1]
    resumed = build(PASSES[kind](), new_weights)
    with pytest.raises(CheckpointError, match=r'sample_weights.*allow_changes=\{"mixture"\}'):
        resumed.load_state_dict(first.state_dict())
    resumed.load_state_dict(first.state_dict(), allow_changes={"mixture"})
    head = take(resumed, 2)
    again = build(PASSES[kind](), new_weights)
    again.load_state_dict(through_json(resumed.state_dict()))
    assert_rounded(counts_in(head + list(again)), new_weights, SIZE - 40)
    assert_rounded(counts_in(again), new_weights, SIZE)


def test_weights_cannot_be_taken_away_in_silence():
    with pytest.raises(CheckpointError, match="give each sample a weight of 1"):
        CurriculumSampler(None, SIZE, 4).load_state_dict(build(None).state_dict(), allow_changes={"mixture"})


def test_all_forms_give_the_same_run(tmp_path):
    weights = np.resize([1, 0, 2, 5], SIZE)
    path = tmp_path / "weights.npy"
    np.save(path, weights.astype(">f4"))
    column = Dataset.from_dict({"weight": weights})["weight"]
    forms = [weights.tolist(), torch.tensor(weights).bfloat16(), column, path, str(path), np.load(path, mmap_mode="r")]
    first = CurriculumSampler(None, SIZE, 4, sample_weights=weights)
    next(iter(first))
    state = first.state_dict()
    weights[:] = 1  # which must not reach the sampler
    rest = list(first)
    for form in forms:
        sampler = CurriculumSampler(None, SIZE, 4, sample_weights=form)
        sampler.load_state_dict(state)
        assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler) == rest


def test_neither_a_state_nor_a_pickle_of_a_mapped_file_grows_with_the_data(tmp_path):
    np.save(tmp_path / "weights.npy", np.random.default_rng(0).random(10**6, np.float32))
    mapped = np.load(tmp_path / "weights.npy", mmap_mode="r")
    sampler = CurriculumSampler(None, 10**6, 1000, sample_weights=mapped)
    take(sampler, 300)
    assert len(json.dumps(sampler.state_dict())) < 2500 and len(pickle.dumps(sampler)) < 5000
    part = CurriculumSampler(None, 100, 10, sample_weights=mapped[100:200])
    assert list(pickle.loads(pickle.dumps(part))) == list(part)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2, -1, -3], "-1 in row 2"),
        ([1, float("nan"), 1, -1], "nan in row 1"),
        ([1, 1, 1, float("inf")], "inf in row 3"),
        ([0, 0, 0, 0], "0 in every row"),
        ([1, 1, 1], "row 3 has no weight"),
        ([1] * 5, "row 4 has no sample"),
        (["a"] * 4, "not all numbers"),
        ([[1, 2]] * 4, "shape"),
        ("missing.npy", "Cannot read missing.npy"),
        (__file__, "no .npy file"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ConfigError, match=message):
        CurriculumSampler(None, 4, 2, sample_weights=weights)


@pytest.mark.parametrize(
    ("whole", "message"),
    [
        (with_results(None), "Both say how often"),
        (config({"a": metric(window=20)}, order="once"), 'Set order to "keyed"'),
        (config({"a": metric()}, order="deepspeed"), "has no .*sample_weights"),
        (with_sampling_keys(None, exclude=np.flatnonzero(WEIGHTS).tolist()), "whose weight is 0"),
    ],
)
def test_what_makes_no_sense_is_refused(whole, message):
    with pytest.raises(ConfigError, match=message):
        build(whole)


def test_a_pool_with_nothing_to_draw_is_an_error():
    values = scores("a", 400)[:SIZE] // 10 * 10
    with pytest.raises(ConfigError, match="in the pool has a weight of 0"):
        take(build(config({"a": metric(low=30)}), values > 60))
    with pytest.raises(ConfigError, match="is excluded"):
        take(build(config({"a": metric(low=30)}), exclude=np.flatnonzero((WEIGHTS > 0) & (values < 60)).tolist()))
    with pytest.raises(ConfigError, match="source 'y' is 0 in every row"):
        CurriculumSampler(None, 4, 2, sources={"x": 2, "y": 2}, sample_weights=[1, 1, 0, 0])
    with pytest.raises(ConfigError, match="there are no sample_weights"):
        CurriculumSampler({"data_sampling": {"samples_per_epoch": 3}}, 4, 2)


def test_balanced():
    for labels in (["a", "b", "b", "b", "b"], torch.tensor([7, 0, 0, 0, 0]), Dataset.from_dict({"y": [*"abbbb"]})["y"]):
        assert balanced(labels).tolist() == [1, 0.25, 0.25, 0.25, 0.25]
        assert balanced(labels, power=0.5).tolist() == [1, 0.5, 0.5, 0.5, 0.5]
    labels = np.repeat([0, 1, 2], [1000, 170, 30])
    ids = flat(CurriculumSampler(None, 1200, 100, sample_weights=balanced(labels)))
    assert np.bincount(labels[ids]) == pytest.approx([400] * 3, abs=3)
    for bad, message in ((["a", None], "None in row 1"), ([1, float("nan")], "nan in row 1"), ([[1, 0]] * 2, "are")):
        with pytest.raises(ConfigError, match=message):
            balanced(bad)


@pytest.mark.parametrize("exact", [True, False])
def test_plan_shows_the_visits(exact):
    weights = np.random.default_rng(0).choice([0, 1, 3], 30_000)
    whole = {"train_batch_size": 100, "data_efficiency": {"data_sampling": {"num_epochs": 4}}}
    result = plan(whole, sample_weights=weights, exact=exact)
    groups = result["visits_by_weight"]
    assert [each["highest_weight"] for each in groups] == [0, 1, 3]
    assert [each["mean_visits"] for each in groups] == pytest.approx([0, 3, 9], rel=0.05)
    assert [each["samples"] for each in groups] == pytest.approx([10_000] * 3, rel=0.05)
    assert result["warnings"] == []


def test_the_commands_take_a_file_of_weights(command, tmp_path):
    np.save(tmp_path / "weights.npy", WEIGHTS)
    (tmp_path / "config.json").write_text(json.dumps({"data_sampling": {"num_epochs": 5}}))
    flags = ("--global-batch-size", 4, "--sample-weights", tmp_path / "weights.npy")
    assert "mean visits" in command("plan", tmp_path / "config.json", *flags)
    (seventh,) = islice(build(None), 6, 7)
    assert (
        json.loads(command("batches", tmp_path / "config.json", "--steps", 7, "--json", *flags))["indices"] == seventh
    )
    assert next(batches(None, 7, global_batch_size=4, sample_weights=WEIGHTS))["indices"] == seventh
