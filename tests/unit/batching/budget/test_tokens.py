"""The token budget, through the sampler."""

import copy
import json
import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from curriculum_sampler import (
    CheckpointError,
    ConfigError,
    CurriculumError,
    CurriculumLoader,
    CurriculumSampler,
    write_index,
)
from curriculum_sampler.testing import assert_resumes

from support import config, flat, metric, parts_of, scores, stages, take, through_json, with_budget

SOURCES = {"plain": None, "keyed": config({"a": metric()}), "once": config({"a": metric()}, order="once")}
LENGTHS = scores("lengths", 300)


def build(source="plain", lengths=LENGTHS, accumulation=2, placement=(0, 1), options=None, **keys):
    whole = with_budget(SOURCES[source] if isinstance(source, str) else source, **keys)
    given = {"scores": {"a": np.append(1, scores("a", len(lengths))[1:])}, "num_epochs": 3, **(options or {})}
    return CurriculumSampler(whole, len(lengths), None, accumulation, *placement, lengths=lengths, **given)


def cost_of(lengths, cost):
    return len(lengths) * max(lengths) if cost == "padded" else sum(lengths)


def log_normal(size=30_000):
    return np.clip(np.random.default_rng(0).lognormal(math.log(100), 0.9, size).round(), 1, 1024).astype(int)


@st.composite
def runs(draw):
    """Lengths, and keywords for `build`. Sets of 4 to 20 are the lumpy ones."""
    size = draw(st.integers(4, 20) | st.integers(21, 200))
    longest = draw(st.sampled_from([8, 30, 60]))
    lengths = np.random.default_rng(draw(st.integers(0, 999))).integers(0, longest + 1, size)
    keys = {"source": st.sampled_from(list(SOURCES)), "cost": st.sampled_from(["padded", "packed"])}
    keys |= {"lookahead": st.sampled_from([None, 1, 16]), "max_batch_size": st.sampled_from([None, None, 3])}
    return lengths, draw(st.fixed_dictionaries({"max_tokens": st.just(60), **keys}))


@pytest.mark.slow
@given(runs(), st.sampled_from([(1, 1), (2, 1), (1, 3), (2, 2)]))
def test_every_epoch_has_len_batches_within_the_budget_and_each_sample_once(run, shape):
    lengths, keys = run
    accumulation, world_size = shape
    ranks = [
        build(lengths=lengths, accumulation=accumulation, placement=(rank, world_size), **keys)
        for rank in range(world_size)
    ]
    length = len(ranks[0])
    visits = Counter()
    for epoch in range(1, 4):
        epochs = [list(rank) for rank in ranks]
        assert [len(batches) for batches in epochs] == [len(rank) for rank in ranks] == [length] * world_size
        for batch in flat(epochs):
            assert 1 <= len(batch) <= (keys["max_batch_size"] or 60)
            assert cost_of(lengths[batch], keys["cost"]) <= 60
        visits.update(flat(flat(epochs)))
        has_room = (length + accumulation) * world_size <= len(lengths)  # for a step more, had one been needed
        if keys["source"] != "keyed":
            assert max(visits.values()) <= epoch
            assert not has_room or visits == dict.fromkeys(range(len(lengths)), epoch)
    assert ranks[0].consumed_samples == visits.total()
    assert ranks[0].consumed_tokens == sum(lengths[sample] * count for sample, count in visits.items())
    assert len({json.dumps(rank.state_dict()) for rank in ranks}) == 1


@pytest.mark.slow
@settings(max_examples=40)
@given(runs())
def test_a_resume_at_every_batch_and_on_other_ranks(run):
    lengths, keys = run
    first = build(lengths=lengths, accumulation=4, **keys)
    ranks = [build(lengths=lengths, placement=(rank, 2), **keys) for rank in range(2)]
    states = []
    whole = []
    figures = []
    while first.epoch < 3 and len(whole) < 60:
        states.append(through_json(first.state_dict()))
        whole += take(first, 2)
        figures.append((first.tokens_in_step, first.samples_in_step, first.consumed_tokens))
    for done, state in enumerate(states):
        for rank in ranks:
            rank.load_state_dict(state)
            assert rank.state_dict() == state
        assert take(ranks[0], 1) + take(ranks[1], 1) == whole[2 * done :][:2]
        assert (ranks[1].tokens_in_step, ranks[1].samples_in_step, ranks[1].consumed_tokens) == figures[done]
        step = flat(whole[done // 2 * 4 :][:4])
        assert figures[done][:2] == (lengths[step].sum(), len(step))
    skipping = build(lengths=lengths, accumulation=4, **keys)
    skipping.skip((len(states) - 1) // 2)
    assert skipping.state_dict() == states[(len(states) - 1) // 2 * 2]


@pytest.mark.slow
@given(runs(), st.integers(0, 30), st.sampled_from([60, 90, 400]), st.sampled_from([1, 2, 3]))
def test_another_budget_or_step_loses_and_repeats_nothing(run, done, max_tokens, accumulation):
    lengths, keys = run
    assume(keys["source"] != "keyed")
    first = build(lengths=lengths, **keys)
    changed, second = (
        build(lengths=lengths, accumulation=accumulation, **keys | {"max_tokens": max_tokens}) for _ in range(2)
    )
    seen = take(first, min(done, len(first)))
    changed.load_state_dict(first.state_dict())
    second.load_state_dict(through_json(changed.state_dict()))
    rest = take(second)
    assert rest == take(changed)
    assert all(batch and cost_of(lengths[batch], keys["cost"]) <= max_tokens for batch in rest)
    assert len(rest) % accumulation == 0 or (max_tokens, accumulation) == (60, 2)
    visits = Counter(flat(seen + rest))
    assert max(visits.values()) <= 3 and len(visits) == len(lengths)
    assert (len(second) + accumulation) > len(lengths) or set(visits.values()) == {3}


@pytest.mark.parametrize("source", SOURCES)
def test_a_changed_budget_warns_and_ends_its_epoch_with_its_pass(source, warned):
    first = build(source, lookahead=64)
    second = build(source, accumulation=3, max_tokens=333, lookahead=64)
    seen = take(first, 21)
    second.load_state_dict(first.state_dict())
    assert "2 micro-batches of 200 tokens, and is now 3 of 333. No sample is lost" in warned()[0]
    waiting = Counter(parts_of(second.state_dict())["batcher"]["samples"]) - Counter(seen[-1])
    rest = flat(second)
    assert waiting and waiting <= Counter(rest)
    assert source == "keyed" or sorted(flat(seen) + rest) == sorted(flat(second)) == list(range(300))


@pytest.mark.parametrize("cost", ["padded", "packed"])
@pytest.mark.parametrize("source", ["plain", "keyed"])
def test_every_drawn_sample_comes_within_twice_the_lookahead(source, cost):
    lengths = log_normal(6000)
    whole = config({"a": metric(low=100)}) if source == "keyed" else None
    came = flat(build(whole, lengths, cost=cost, max_tokens=2048, lookahead=256))[:5000]
    drawn = flat(CurriculumSampler(whole, 6000, 10, scores={"a": np.append(1, scores("a", 6000)[1:])}))
    delays = np.arange(5000) - np.argsort(drawn[:6000])[came]
    assert (len(set(came)), delays.min() >= -256, delays.max() <= 512) == (5000, True, True)
    assert abs(np.corrcoef(delays, np.log(lengths[came]))[0, 1]) < 0.1


@pytest.mark.parametrize("cost", ["padded", "packed"])
def test_batches_are_full_and_length_has_no_pattern(cost):
    lengths = log_normal()
    epoch = list(build(lengths=lengths, accumulation=1, max_tokens=4096, cost=cost))
    assert sorted(flat(epoch)) == list(range(30_000))
    assert lengths.sum() / len(epoch) / 4096 > (0.998 if cost == "packed" else 0.92)
    assert lengths.sum() / sum(cost_of(lengths[batch], cost) for batch in epoch) > 0.97
    assert [lengths[part].mean() for part in np.array_split(flat(epoch), 4)] == pytest.approx(
        [lengths.mean()] * 4, rel=0.05
    )
    means = [lengths[batch].mean() for batch in epoch]
    assert abs(np.corrcoef(means[1:], means[:-1])[0, 1]) < 0.1
    assert 0.45 < np.mean([early < late for early, late in pairwise(means)]) < 0.55


@pytest.mark.parametrize("order", ["keyed", "once"])
def test_a_length_curriculum_fills_its_early_steps(order):
    lengths = log_normal(8000)
    whole = config({"a": metric(low=40, high=1024, total_curriculum_step=150, difficulty_step=8)}, order=order)
    sampler = build(whole, lengths, 1, options={"scores": {"a": lengths}}, max_tokens=2048, cost="packed")
    sizes = []
    for batch in sampler:
        assert lengths[batch].max() <= sampler.current_difficulties["a"]
        assert (
            order == "once"
            or sampler.current_difficulties["a"] == min(1024, 40 + 984 * (len(sizes) + 1) // 150) // 8 * 8
        )
        assert len(sizes) > 100 or sampler.tokens_in_step > 1950
        sizes.append(len(batch))
    assert np.mean(sizes[:10]) > 3 * np.mean(sizes[-100:])


def test_a_changed_schedule_under_once_repeats_nothing():
    slower = config({"a": metric(total_curriculum_step=900, difficulty_step=7)}, order="once")
    narrower = config({"a": metric(high=60)}, order="once")
    for done in (5, 30, len(build("once", lookahead=32))):
        first = build("once", lookahead=32)
        seen = flat(take(first, done))
        for whole, top in ((slower, 100), (narrower, 60)):
            second = build(whole, lookahead=32, options={"allow_changes": ["schedule"]})
            second.load_state_dict(first.state_dict())
            ids = seen + (flat(second) if second.epoch == 0 else [])
            ever = {0, *np.flatnonzero(scores("a", 300) <= top)}
            assert len(ids) == len(set(ids)) and ever <= set(ids)
            assert sorted(flat(second)) == sorted(ever)


def test_an_epoch_that_overflows_opens_the_next(warned):
    sampler = build(lengths=[200] * 5, options={"num_epochs": 5})
    epochs = [flat(sampler) for _ in range(5)]
    assert ([len(epoch) for epoch in epochs], Counter(flat(epochs))) == ([4] * 5, dict.fromkeys(range(5), 4))
    first, second, *_ = epochs
    assert {*first, second[0]} == set(range(5))
    assert "open the next epoch" in warned()[0]


@pytest.mark.parametrize("cost", ["padded", "packed"])
@pytest.mark.parametrize("source", SOURCES)
def test_samples_that_are_too_long(source, cost, noted, warned):
    lengths = np.where(np.arange(300) % 50 == 7, 201, LENGTHS)
    keys = {"cost": cost, "lookahead": 64}
    with pytest.raises(ConfigError, match=r"Sample 7 has 201 tokens, over max_tokens 200 \(6 in all\).*too_long"):
        build(source, lengths, **keys)
    alone, skipping = (take(build(source, lengths, too_long=policy, **keys)) for policy in ("alone", "skip"))
    assert {len(batch) for batch in alone if lengths[batch].max() > 200} == {1}
    assert lengths[flat(skipping)].max() <= 200
    assert ["6 of the samples will never" in each for each in noted()] == [True]
    if source != "keyed":
        assert sorted(flat(alone)) == sorted([*range(300)] * 3)
        assert sorted(flat(skipping)) == sorted([*np.flatnonzero(lengths <= 200)] * 3)
    assert warned() == []


@pytest.mark.parametrize("order", ["keyed", "once"])
def test_a_long_sample_that_is_never_admitted_is_no_fault(order):
    lengths = np.append(LENGTHS, 999)
    options = {"options": {"scores": {"a": lengths}}}
    assert 300 not in flat(take(build(config({"a": metric()}, order=order), lengths, **options)))
    with pytest.raises(ConfigError, match="Sample 300 has 999"):
        build(config({"a": stages([50, 999, 60], [2, 4])}), lengths, **options)


def test_a_pool_of_skipped_samples_is_an_error():
    whole = config({"a": stages([1, 100], [9])})
    sampler = build(whole, np.array([999, 5, 5, 5]), options={"scores": {"a": [1, 2, 2, 2]}}, too_long="skip")
    with pytest.raises(ConfigError, match="Every sample in the pool is over"):
        take(sampler, 1)


@pytest.mark.parametrize("cost", ["padded", "packed"])
@pytest.mark.parametrize("size", [13, 300])
def test_deepspeeds_batch_sizes(cost, size):
    sampler = build(lengths=LENGTHS[:size], cost=cost, max_tokens=300, min_batch_size=3, max_batch_size=5, lookahead=40)
    run = take(sampler)
    assert {len(batch) for batch in run} <= {3, 4, 5}
    assert max(cost_of(LENGTHS[batch], cost) for batch in run) <= 300
    assert sorted(flat(run)) == sorted([*range(size)] * 3)


@pytest.mark.parametrize(("method", "power"), [(None, 0), ("None", 0), ("linear", 1), ("sqrt", 0.5)])
def test_lr_scale(method, power):
    sampler = build({**with_budget(), "train_batch_size": 6}, **{"lr_scaling_method": method} if method else {})
    assert sampler.lr_scale == 1
    for _ in sampler:
        assert sampler.lr_scale == pytest.approx((sampler.samples_in_step / 6) ** power)


def test_lengths_from_files_and_of_any_dtype_are_the_same_run(tmp_path, monkeypatch):
    write_index(LENGTHS, tmp_path / "index", "seqlen")
    monkeypatch.chdir(tmp_path)
    from_files = CurriculumSampler(with_budget(metrics_path="index"), 300, None, 2, num_epochs=3)
    monkeypatch.chdir("/")
    take(from_files, 5)
    right = take(copy.deepcopy(from_files))
    for lengths in (LENGTHS.tolist(), LENGTHS.astype(np.float32), LENGTHS.astype(">u8")):
        sampler = build(lengths=lengths)
        sampler.load_state_dict(from_files.state_dict())
        lengths[:] = [1] * 300
        assert take(copy.deepcopy(sampler)) == take(sampler) == right


@pytest.mark.slow
def test_a_loader_with_workers_and_seeded_batches():
    import torch

    def make():
        collate = lambda ids: (ids, torch.rand(1))  # noqa: E731
        return CurriculumLoader(
            range(40), build("once", LENGTHS[:40]), collate_fn=collate, seed_batches=True, num_workers=1
        )

    assert len({noise.item() for _, noise in assert_resumes(make, 16)}) == 16


def test_a_state_does_not_grow_and_a_batch_is_the_users():
    sampler = build(lookahead=64, options={"num_epochs": 99})
    for batch in take(sampler, 3000):
        batch.clear()
    assert len(json.dumps(sampler.state_dict())) < 2000
    assert sampler.samples_in_step == sum(parts_of(sampler.state_dict())["batcher"]["batch_sizes"][:2]) > 0


def test_a_fixed_size_counts_tokens_too():
    def make(*shape, **options):
        return CurriculumSampler(SOURCES["keyed"], 300, *shape, scores={"a": scores("a", 300)}, **options)

    plain = make(8, 2)
    rank = make(4, 2, 1, 2, lengths=LENGTHS)
    skipping = make(8, 2, lengths=LENGTHS)
    run = take(plain, 50)
    assert (plain.samples_in_step, plain.tokens_in_step, plain.consumed_tokens) == (16, None, None)
    for done, batch in enumerate(run, 1):
        assert take(rank, 1) == [batch[4:]]
        rank = copy.deepcopy(rank)
        assert rank.tokens_in_step == LENGTHS[flat(run[(done - 1) // 2 * 2 :][:2])].sum()
        assert rank.consumed_tokens == LENGTHS[flat(run[:done])].sum()
    skipping.skip(25)
    assert skipping.state_dict() == rank.state_dict()


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"lengths": [5, -1, 5, 5]}, "gives sample 1 a length of -1"),
        ({"lengths": [5, 5, 2.5, 5]}, "gives sample 2 a length of 2.5"),
        ({"lengths": [5, 5, 5, float("nan")]}, "gives sample 3 a length of nan"),
        ({"lengths": [[1, 2], [3]]}, "lengths has rows of unequal length"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"max_tokens": 2**40}, "max_tokens is .*at most"),
        ({"cost": "pakced"}, "Did you mean 'packed'"),
        ({"too_lng": "skip"}, "Did you mean 'too_long'"),
        ({"lr_scaling_method": "cubic"}, "'cubic'.*linear, sqrt, none"),
        ({"lr_scaling_method": "linear"}, "no batch size to scale against"),
        ({"min_batch_size": 3}, "min_batch_size is 3, but that many like sample"),
        ({"lengths": [5, 5, 5], "placement": (0, 2)}, "3 samples are too few to give each rank a batch"),
        ({"source": config(order="deepspeed")}, '"deepspeed".*has no dynamic_batching'),
    ],
)
def test_bad_input(keys, named):
    with pytest.raises(ConfigError, match=named):
        build(**keys)


def test_missing_lengths():
    for keys, options, named in (
        ({}, {}, "needs each sample's length.*lengths="),
        ({}, {"lengths": [1, 2]}, "2 entries, but the dataset has 9"),
        ({"metrics_path": "nowhere"}, {}, "nowhere, which has no seqlen/.*analyze"),
    ):
        with pytest.raises(CurriculumError, match=named):
            CurriculumSampler(with_budget(**keys), 9, **options)


def test_a_budget_that_would_be_ignored():
    section = with_budget()["data_efficiency"]["data_sampling"]["dynamic_batching"]
    with pytest.raises(ConfigError, match="beside data_sampling.*Move it inside"):
        CurriculumSampler({"data_efficiency": {"dynamic_batching": section}}, 9, 2)
    assert len(CurriculumSampler(with_budget(enabled=False, cost=5), 9, 2)) == 5


def test_other_lengths_or_a_fixed_size_are_another_run():
    first = build()
    fixed = CurriculumSampler(None, 300, 4)
    take(first, 5), take(fixed, 5)
    for sampler, state, named in (
        (build(lengths=LENGTHS[::-1]), first.state_dict(), "other lengths"),
        (build(), fixed.state_dict(), "fixed size"),
        (fixed, first.state_dict(), "budget of tokens"),
    ):
        before = sampler.state_dict()
        with pytest.raises(CheckpointError, match=named):
            sampler.load_state_dict(state)
        assert sampler.state_dict() == before
        sampler.load_state_dict(state, strict=False)
        assert (sampler.curriculum_step, sorted(flat(sampler))) == (state["curriculum_step"], list(range(300)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_counts_are_those_of_the_step_that_a_loader_with_workers_has_delivered(kind, accumulation):
    sampler = build(accumulation=accumulation)
    loader = kind(range(300), batch_sampler=sampler, num_workers=1)
    for _ in range(2):
        run = [(batch.tolist(), (sampler.tokens_in_step, sampler.samples_in_step)) for batch in loader]
        for number, (_, counts) in enumerate(run):
            step = flat(ids for ids, _ in run[number - number % accumulation :][:accumulation])
            assert counts == (LENGTHS[step].sum(), len(step))


def test_counts_that_a_wrapper_hides_are_an_error():
    class Wrapper:
        def __iter__(self):
            yield from sampler

    sampler = build()
    next(iter(DataLoader(range(300), batch_sampler=Wrapper(), num_workers=1)))
    with pytest.raises(ConfigError, match="does not show which batch.*Use CurriculumLoader"):
        print(sampler.tokens_in_step)


def test_a_subclass_cannot_be_batched_twice_either():
    class Mine(CurriculumSampler):
        def __iter__(self):
            return super().__iter__()

    with pytest.raises(ConfigError, match="batching them again"):
        next(iter(DataLoader(range(300), sampler=Mine(None, 300, 4), batch_size=2)))
