"""Under a token budget, the plan holds for what is delivered. tests/unit/test_plan_is_delivered.py has combinations."""

import json
import math
from collections import Counter

import numpy as np
import pytest

from curriculum_sampler import ConfigError, CurriculumSampler, write_index

from support import (
    adaptive,
    config,
    flat,
    lines,
    metric,
    parts_of,
    paths,
    scores,
    stages,
    take,
    through_json,
    with_budget,
    with_mixture,
)

pytestmark = pytest.mark.parametrize("cost", ["padded", "packed"])
HALVES = {"a": 5000, "b": 5000}


def log_normal(size):
    return np.random.default_rng(0).lognormal(math.log(100), 0.9, size).round().clip(1, 1024).astype(int)


def counts_by_half(batches, half=5000):
    return np.bincount(np.array(flat(batches)) // half, minlength=2).tolist()


def test_a_stage_counts_from_its_step(cost):
    mixture = with_mixture(weights={"a": 1, "b": 0}, stages=[{"from_step": "50%", "weights": {"b": 1}}])
    settings = with_budget(mixture, 1000, cost=cost)
    sampler = CurriculumSampler(settings, sources=HALVES, lengths=[100] * 10_000, total_steps=100)
    assert counts_by_half(take(sampler)) == [490, 510]
    assert sampler.consumed_by_source == {"a": 490, "b": 510}


@pytest.mark.slow
@pytest.mark.parametrize("order", ["keyed", "once"])
def test_an_anneal_ends_on_the_best_alone(cost, order):
    quality = np.random.default_rng(0).permutation(100_000)
    best = metric("quantile", 0.2, 1, "fixed_discrete", difficulty=[1, 0.2], max_step=[800], easy="high")
    settings = with_budget(config({"a": best}, order=order), 1024, cost=cost)
    sampler = CurriculumSampler(settings, 100_000, scores={"a": quality}, lengths=[128] * 100_000, total_steps=1000)
    ids = flat(take(sampler))
    assert (len(ids), quality[ids[-1600:]].min() >= 80_000) == (8000, True)
    assert order == "keyed" or len(set(ids)) == 8000


@pytest.mark.slow
@pytest.mark.parametrize("order", ["keyed", "once"])
@pytest.mark.parametrize("ramp", [300, "75%"])
def test_the_longest_sample_keeps_up_with_a_length_ramp(cost, order, ramp):
    lengths = np.arange(40_000) % 400 + 1
    settings = config({"a": metric(low=80, high=400, total_curriculum_step=ramp, difficulty_step=20)}, order=order)
    data = {"scores": {"a": lengths}, "lengths": lengths}
    sampler = CurriculumSampler(with_budget(settings, 2048, cost=cost), 40_000, total_steps=400, **data)
    longest = np.maximum.accumulate([lengths[batch].max() for batch in take(sampler)])
    thresholds = np.minimum(400, (80 + 320 * np.arange(1, 401) // 300) // 20 * 20)
    assert (longest <= thresholds).all()
    assert (longest[20:] > thresholds[:-20] - 20).all()


def test_a_pause_counts_after_its_delay_and_loses_nothing(cost):
    sizes = {"a": 400, "b": 400}
    lengths = scores("lengths", 800)
    settings = with_budget(with_mixture(sources={name: {"max_epochs": 1} for name in sizes}), 400, cost=cost)
    sampler = CurriculumSampler(settings, sources=sizes, lengths=lengths)
    run = take(sampler, 10)
    sampler.set_weights({"b": 1})
    run += take(sampler, 1)
    paused = take(sampler, 10)
    assert counts_by_half(paused, 400)[0] == 0
    assert list(sampler.consumed_by_source.values()) == counts_by_half(run + paused, 400)
    sampler.set_weights({"a": 1, "b": 1})
    resumed = CurriculumSampler(settings, sources=sizes, lengths=lengths)
    resumed.load_state_dict(through_json(sampler.state_dict()))
    assert sorted(flat(run + paused + take(resumed))) == list(range(800))


def test_a_sample_that_a_fall_shuts_out_comes_when_it_is_admitted_again(cost):
    levels = scores("a", 2000)
    settings = with_budget(config({"a": stages([100, 50, 100], [20, 40])}, order="once"), 400, cost=cost)
    run = take(CurriculumSampler(settings, 2000, scores={"a": levels}, lengths=scores("lengths", 2000)))
    assert levels[flat(run[20:40])].max() <= 50
    assert sorted(flat(run)[:2000]) == list(range(2000))


def test_a_capped_source_comes_at_its_share_until_it_runs_out(cost):
    mixture = with_mixture(weights={"a": 1, "b": 1}, sources={"a": {"max_epochs": 0.04}})
    sampler = CurriculumSampler(with_budget(mixture, 1000, cost=cost), sources=HALVES, lengths=[100] * 10_000)
    assert counts_by_half(take(sampler, 30)) == pytest.approx([150, 150], abs=5)
    assert sampler.current_weights == {"a": 0.5, "b": 0.5}
    assert counts_by_half(take(sampler, 30))[0] == pytest.approx(50, abs=5)
    assert (sampler.consumed_by_source["a"], sampler.current_weights) == (200, {"a": 0, "b": 1})


def test_sources_of_other_lengths_take_turns_and_no_rank_keeps_one(cost):
    lengths = np.array([50] * 5000 + [*range(100, 200)])
    settings = with_budget(with_mixture(weights={"a": 1, "b": 1}), 1000, cost=cost)
    ranks = [
        CurriculumSampler(settings, None, None, 1, rank, 2, sources={"a": 5000, "b": 100}, lengths=lengths)
        for rank in (0, 1)
    ]
    by_rank = [take(rank, 200) for rank in ranks]
    run = flat(zip(*by_rank, strict=True))
    assert cost == "packed" or all(len(set(batch)) == len(batch) for batch in run)
    for first in range(0, 360, 2):
        from_a, from_b = counts_by_half(run[first : first + 40])
        assert abs(from_a - from_b) / 2 <= 20
    for batches in by_rank:
        assert np.mean(np.array(flat(batches)) < 5000) == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("order", [None, "keyed", "once", "mixture"])
@pytest.mark.parametrize(("size", "budget"), [(12, 40), (2000, 20_000)])
def test_small_epochs_are_grouped_anew(cost, order, size, budget):
    settings = config({"a": metric(low=100)}, order=order) if order in ("keyed", "once") else None
    data = {"scores": {"a": np.ones(size)}, "sources": {"all": size} if order == "mixture" else None}
    sampler = CurriculumSampler(with_budget(settings, budget, cost=cost), size, lengths=range(1, size + 1), **data)
    epochs = [{frozenset(batch) for batch in sampler} for _ in range(3)]
    assert len(set.union(*epochs)) > 2 * len(epochs[0])


def test_a_minimum_size_that_only_copies_could_reach(cost):
    settings = with_budget(config({"a": stages([2, 100], [50])}), 400, cost=cost, min_batch_size=3)
    sampler = CurriculumSampler(settings, 100, scores={"a": range(1, 101)}, lengths=[10] * 100)
    if cost == "packed":
        assert set(take(sampler, 1)[0]) == {0, 1}
        return
    with pytest.raises(ConfigError, match="too few different samples.*min_batch_size 3.*Lower min_batch_size"):
        take(sampler, 1)


@pytest.mark.slow
def test_a_resume_under_a_slower_ramp_holds_back_what_waits(cost):
    levels = scores("a", 3000)
    data = {"lengths": scores("lengths", 3000), "num_epochs": 1}

    def build(schedule):
        return CurriculumSampler(
            with_budget(config({"a": schedule}, order="once"), 400, cost=cost), 3000, scores={"a": levels}, **data
        )

    first = build(stages([50, 100], [5]))
    second = build(stages([50, 100], [60]))
    seen = take(first, 30)
    second.load_state_dict(first.state_dict(), allow_changes={"schedule"})
    rest = take(second)
    assert levels[flat(rest[:30])].max() <= 50
    assert sorted(flat(seen + rest)) == list(range(3000))


def test_once_does_not_run_ahead_while_the_schedule_has_unseen_samples(cost):
    levels = np.arange(1000)
    settings = with_budget(
        config(
            {"a": metric(low=119, high=999, schedule="fixed_discrete", difficulty=[119, 999], max_step=[500])},
            order="once",
        ),
        1000,
        cost=cost,
    )
    run = take(CurriculumSampler(settings, 1000, scores={"a": levels}, lengths=[100] * 1000, num_epochs=1))
    assert max(flat(run)[:110]) < 120
    assert sorted(flat(run)) == list(range(1000))


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["still", "ramp", "window", "anneal", "adaptive"])
def test_batches_stay_full(cost, plan):
    lengths = log_normal(100_000)
    noise = np.random.default_rng(1)
    metrics = {
        "still": metric(low=100),
        "ramp": metric(total_curriculum_step=600, difficulty_step=1),
        "window": metric(total_curriculum_step=600, difficulty_step=1, window=30),
        "anneal": lines([100, 600], [100, 20], difficulty_step=1),
        "adaptive": adaptive(gain=5, window=40),
    }
    settings = with_budget(with_mixture(config({"a": metrics[plan]}), weights={"a": 1, "b": 1}), 4096, cost=cost)
    data = {"scores": {"a": noise.integers(1, 101, 100_000)}, "sources": {"a": 70_000, "b": 30_000}}
    sampler = CurriculumSampler(settings, lengths=lengths, **data)
    run = []
    for _ in range(600):
        run += take(sampler, 1)
        if plan == "adaptive":
            sampler.report({"a": noise.random()})
    room = len(run) * 4096 if cost == "packed" else sum(len(batch) * lengths[batch].max() for batch in run)
    least = {"packed": (0.998, 0.99), "padded": (0.97, 0.9)}[cost][plan != "still"]
    assert lengths[flat(run)].sum() / room > least


@pytest.mark.slow
def test_the_reserve_does_not_grow_while_feedback_swings(cost):
    settings = with_budget(with_mixture(config({"a": adaptive(window=30)})), 200, cost=cost, lookahead=64)
    data = {"scores": {"a": scores("a", 2000)}, "lengths": scores("lengths", 2000), "sources": {"a": 1000, "b": 1000}}
    sampler = CurriculumSampler(settings, num_epochs=99, **data)
    noise = np.random.default_rng(0)
    sizes = []
    seen = []
    for step in range(900):
        seen += take(sampler, 1)
        sampler.report({"a": noise.random()})
        sampler.set_weights({"a": step // 7 % 2, "b": noise.random()})
        sizes.append(len(json.dumps(parts_of(sampler.state_dict())["batcher"])))
    assert max(sizes[600:]) < 1.3 * max(sizes[:600])
    assert Counter(sampler.consumed_by_source) == Counter("ab"[sample // 1000] for sample in flat(seen))


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [metric(low=100), stages([100, 50], [10_000])])
def test_under_once_a_source_ends_its_pass_before_it_repeats(cost, schedule, warned):
    settings = with_budget(
        with_mixture(config({"a": schedule}, order="once"), weights={"a": 3, "b": 1}), 1000, cost=cost
    )
    data = {"scores": {"a": scores("a", 10_000)}, "lengths": scores("lengths", 10_000)}
    sampler = CurriculumSampler(settings, sources=HALVES, **data)
    from_a = [sample for sample in flat(take(sampler, 300)) if sample < 5000]
    assert warned() == []
    from_a += [sample for sample in flat(take(sampler, 100)) if sample < 5000]
    assert len(set(from_a[:5000])) >= 4998


def test_a_cap_is_announced_when_its_last_sample_is_delivered(cost, noted, warned):
    mixture = with_mixture(weights={"a": 1, "b": 1}, sources={"a": {"max_epochs": 0.04}})
    sampler = CurriculumSampler(with_budget(mixture, 1000, cost=cost), sources=HALVES, lengths=[100] * 10_000)
    while sampler.consumed_by_source["a"] < 200:
        assert noted() == []
        take(sampler, 1)
    take(sampler, 1)
    assert ["'a' has given its max_epochs" in warning for warning in noted()] == [True]
    assert warned() == []


def test_a_custom_schedule_and_a_second_metric_from_files(cost, tmp_path):
    first = scores("a", 3000)
    second = scores("b", 3000)
    write_index(first, tmp_path, "a")
    custom = metric(schedule="custom", easy="high", **paths(tmp_path, "a"))
    settings = with_budget(config({"a": custom, "b": stages([100, 50], [30], "percentile")}), 400, cost=cost)
    sampler = CurriculumSampler(settings, 3000, scores={"b": second}, lengths=scores("lengths", 3000))
    sampler.set_custom_curriculum_learning_schedule({"a": lambda step: 70 if 10 < step <= 50 else 1})
    run = take(sampler, 70)
    assert first[flat(run[10:50])].min() >= 70 > first[flat(run[50:])].min()
    assert second[flat(run[30:])].max() <= np.sort(second)[1499] < second[flat(run[:30])].max()
