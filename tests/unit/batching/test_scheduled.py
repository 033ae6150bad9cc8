"""`batch_schedule`: the size of each step, against Megatron's rule and a plain count."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curriculum_sampler import CheckpointError, ConfigError, CurriculumLoader, CurriculumSampler

from support import (
    batches,
    config,
    filled,
    flat,
    scores,
    stages,
    take,
    through_json,
    with_budget,
    with_sampling_keys,
)

SIZE = 200
WARM_UP = "0:4 400:8 1.2K:16"


def sampler_of(schedule, *shape, whole=None, size=SIZE, **options):
    options = {"scores": {"a": scores("a", size)}, "lengths": np.full(size, 10), **options}
    return CurriculumSampler(with_sampling_keys(whole, batch_schedule=schedule), size, *(shape or (16,)), **options)


def sizes_of(sampler):
    return [len(ids) for ids in batches(sampler)]


@pytest.mark.parametrize("written", [WARM_UP, "400:8,0:4, 1200:0.016k", "  0:4\n0.4K:8 1.2k:16 "])
def test_megatrons_string_gives_megatrons_sizes(written):
    consumed_samples = 0
    for size in sizes_of(sampler_of(written, whole=filled(), total_steps=50)):
        in_samples = [(tokens // 10, size) for tokens, size in ((0, 4), (400, 8), (1200, 16))]
        assert size == [each for threshold, each in in_samples if consumed_samples >= threshold][-1]
        consumed_samples += size
    assert consumed_samples == 10 * 4 + 10 * 8 + 30 * 16


def test_the_micro_batches_grow_and_the_accumulation_stays():
    whole = flat(take(sampler_of(WARM_UP), 25))
    ranks = [take(sampler_of(WARM_UP, 4, 2, rank, 2), 50) for rank in range(2)]
    assert [len(ids) for ids in ranks[1]] == [1] * 20 + [2] * 20 + [4] * 10
    assert flat(flat(zip(*ranks, strict=True))) == whole


@pytest.mark.parametrize("whole", [None, config(order="once")])
def test_a_pass_holds_the_same_samples(whole):
    sampler = sampler_of(WARM_UP, whole=with_sampling_keys(whole, last_step="short"), num_epochs=3)
    for _ in range(3):
        promised = len(sampler)
        epoch = list(sampler)
        assert len(epoch) == promised
        assert sorted(flat(epoch)) == list(range(SIZE))


@pytest.mark.parametrize(
    ("listed", "length", "right"),
    [
        ([(1, 4), (3, 8)], {"total_steps": 4}, [4, 4, 8, 8]),
        ([(3, 8)], {"total_steps": 4}, [16, 16, 8, 8]),
        ([(0, 4), ("50%", 8)], {"total_steps": 6}, [4, 4, 8, 8, 8, 8]),
        ([("0%", 4), ("20%", 16)], {"num_epochs": 1}, [4] * 10 + [16] * 10),
    ],
)
def test_a_list_needs_no_lengths(listed, length, right):
    schedule = [{"from_step": mark, "batch_size": size} for mark, size in listed]
    sampler = sampler_of(schedule, lengths=None, **length)
    assert sampler.total_steps == len(right)
    assert sizes_of(sampler) == right


def test_a_share_of_epochs_is_a_share_of_the_data():
    sampler = sampler_of(WARM_UP, whole=config({"a": stages([50, 100], ["50%"])}, epochs=2))
    consumed = [sampler.consumed_samples for _ in batches(sampler) if sampler.current_difficulties["a"] == 50]
    assert consumed[-2:] == [200, 216]


@pytest.mark.slow
@settings(max_examples=40)
@given(
    size=st.integers(5, 90),
    sizes=st.lists(st.integers(1, 16), min_size=1, max_size=4),
    gap=st.integers(1, 900),
    ending=st.sampled_from([{"num_epochs": 5}, {"total_tokens": 3333}, {"total_steps": 41}]),
    drop_last=st.booleans(),
    order=st.sampled_from(["plain", "keyed", "once"]),
)
def test_lengths_are_foreseen_at_every_step(size, sizes, gap, ending, drop_last, order):
    schedule = " ".join(f"{number * gap}:{each}" for number, each in enumerate(sizes))
    whole = None if order == "plain" else config({"a": stages([100], [])}, order=order)
    options = {"whole": with_sampling_keys(whole, **ending), "size": size, "drop_last": drop_last}
    sampler = sampler_of(schedule, **options)
    foreseen = set()
    epochs = 0
    while sampler.epoch < sampler.num_epochs:
        promised = len(sampler)
        steps = 0
        for _ in sampler:
            steps += 1
            resumed = sampler_of(schedule, **options)
            resumed.load_state_dict(sampler.state_dict())
            foreseen.add((resumed.total_steps, resumed.num_epochs))
        epochs += 1
        assert steps == promised or ("num_epochs" not in ending and sampler.epoch == sampler.num_epochs)
    assert foreseen == {(sampler.curriculum_step, epochs)}


@pytest.mark.slow
@pytest.mark.parametrize("whole", [None, config(order="once"), with_budget(config(), 80, cost="packed")])
def test_it_resumes_at_every_micro_batch_across_a_boundary(whole):
    right = take(sampler_of(WARM_UP, 4, 4, whole=whole), 120)
    first = sampler_of(WARM_UP, 4, 4, whole=whole)
    for done in range(2, 100, 2):
        take(first, 2)
        ranks = [sampler_of(WARM_UP, 4, 2, rank, 2, whole=whole) for rank in range(2)]
        for rank in ranks:
            rank.load_state_dict(through_json(first.state_dict()))
            assert rank.samples_in_step == first.samples_in_step
        assert flat(zip(*(take(rank, 10) for rank in ranks), strict=True)) == right[done : done + 20] != right[:20]


def test_loader_workers_change_nothing():
    loader = CurriculumLoader(range(SIZE), sampler_of(WARM_UP, num_epochs=2), num_workers=2)
    seen = [(ids, loader.sampler.samples_in_step) for ids in batches(loader)]
    assert seen == [(ids, len(ids)) for ids in take(sampler_of(WARM_UP, num_epochs=2))]


@pytest.mark.parametrize(
    "keys", [{"lr_scaling_method": "sqrt"}, {"dynamic_batching": {"enabled": False, "lr_scaling_method": "sqrt"}}]
)
def test_the_learning_rate_is_scaled_against_the_largest_size(keys):
    sampler = sampler_of(WARM_UP, whole=with_sampling_keys(None, **keys), total_steps=25)
    scales = [sampler.lr_scale for _ in batches(sampler)]
    assert scales == [0.5] * 10 + [math.sqrt(0.5)] * 10 + [1] * 5


@pytest.mark.parametrize("too_long", ["error", "skip"])
def test_a_budget_is_scaled_and_loses_no_sample_that_fits_the_whole_one(too_long):
    lengths = scores("lengths", SIZE)
    whole = with_budget(None, 200, cost="packed", too_long=too_long)
    sampler = sampler_of("0:1 3K:4", whole=whole, lengths=lengths, num_epochs=1)
    seen = []
    for ids in batches(sampler):
        budget = 50 if lengths[seen].sum() < 3000 else 200
        assert lengths[ids].sum() <= budget or len(ids) == 1
        seen += ids
    assert sorted(seen) == list(range(SIZE))


def test_without_batch_keys_the_largest_size_is_the_batch():
    sampler = CurriculumSampler(with_sampling_keys(None, batch_schedule=WARM_UP), SIZE, lengths=np.full(SIZE, 10))
    assert sampler.global_batch_size == 16


@pytest.mark.parametrize(("before", "after"), [(WARM_UP, "0:4 800:16"), (None, WARM_UP), (WARM_UP, None)])
def test_another_schedule_must_be_allowed_and_loses_nothing(before, after):
    whole = with_sampling_keys(None, last_step="short")
    first = sampler_of(before, whole=whole, num_epochs=1)
    seen = flat(take(first, 5))
    second = sampler_of(after, whole=whole, num_epochs=1)
    with pytest.raises(CheckpointError, match=r"batch_schedule is .* in the checkpoint.*allow_changes"):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict(), allow_changes={"schedule"})
    rest = take(second)
    assert len(rest[0]) == {"0:4 800:16": 4, WARM_UP: 8, None: 16}[after]
    assert sorted(seen + flat(rest)) == list(range(SIZE))


def test_a_load_that_is_not_strict_keeps_the_place_in_the_schedule():
    first = sampler_of(WARM_UP, 8, 2)
    take(first, 23)
    other = sampler_of(WARM_UP, 8, 2, seed=5)
    other.load_state_dict(first.state_dict(), strict=False)
    assert [len(ids) for ids in take(other, 2)] == [4, 4]
    assert other.curriculum_step == 13


@pytest.mark.parametrize(
    ("schedule", "shape", "options", "message"),
    [
        ("0:6 1K:8", (2, 2, 0, 2), {}, r"size of 6, which is no multiple of 4 \(2 ranks x an accumulation of 2\)"),
        ("0:4 1K:32", (8, 2), {}, "size of 32, which needs micro-batches of 16, and micro_batch_size is 8"),
        ("1K:8", (), {}, 'Begin with the first size, as in "0:8"'),
        ("0:4 0:8", (), {}, "each number of tokens once"),
        ("0:4 1X:8", (), {}, "'1X:8' is not understood"),
        ("0:0", (), {}, "'0:0' is not understood"),
        ("", (), {}, "TOKENS:SIZE"),
        ([], (), {}, "Give 1 to 1,000 sizes"),
        ([{"from_step": 1, "size": 4}], (), {}, "size is not a known key.*batch_size"),
        ([{"from_step": 5, "batch_size": 4}, {"from_step": 2, "batch_size": 8}], (), {}, "order of their from_step"),
        (WARM_UP, (), {"lengths": None}, "no lengths to count tokens by"),
        (WARM_UP, (), {"num_generations": 2}, "size of 16 prompts"),
        (WARM_UP, (), {"whole": config(order="deepspeed")}, "has no batch_schedule"),
        (None, (), {"whole": with_sampling_keys(None, lr_scaling_method="linear")}, "there is no batch_schedule"),
    ],
)
def test_mistakes_are_named(schedule, shape, options, message):
    with pytest.raises(ConfigError, match=message):
        sampler_of(schedule, *shape, **options)
