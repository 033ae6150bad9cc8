"""`batch_schedule_grows: "accumulation"` in a loop of one's own, and a warm-up of groups."""

from itertools import groupby

import pytest

from curriculum_sampler import ConfigError, CurriculumSampler

from support import flat, take, with_sampling_keys

LENGTH = 2**20  # so that the marks are a few steps apart
MEGATRON = with_sampling_keys(
    None, batch_schedule="0:256 500M:512 2B:1024", batch_schedule_grows="accumulation", total_steps=7
)


def on_rank(rank, world_size, micro=1):
    return CurriculumSampler(MEGATRON, 9000, micro, rank=rank, world_size=world_size, lengths=[LENGTH] * 9000)


def steps_of(sampler):
    return [list(own) for _, own in groupby(sampler.until_done(), lambda _: sampler.curriculum_step)]


def test_64_ranks_warm_up_with_micro_batches_of_one():
    by_rank = [steps_of(on_rank(rank, 64)) for rank in range(64)]
    assert [len(step) for step in by_rank[63]] == [4, 4, 8, 8, 8, 16, 16]
    on_one_rank = [flat(step) for step in steps_of(on_rank(0, 1, micro=256))]
    for number, ids in enumerate(on_one_rank):
        turns = zip(*(steps[number] for steps in by_rank), strict=True)
        assert flat(flat(turns)) == ids


def test_the_sampler_tells_each_steps_accumulation_and_end():
    sampler = on_rank(0, 64)
    told = [(sampler.gradient_accumulation_steps, sampler.ends_step) for _ in sampler.until_done()]
    assert told == [(size, batch == size - 1) for size in (4, 4, 8, 8, 8, 16, 16) for batch in range(size)]
    assert sampler.global_batch_size == 1024


def test_it_resumes_inside_a_step_on_other_ranks():
    first, resumed = on_rank(0, 64), on_rank(0, 32, micro=2)
    take(first, 11)
    resumed.load_state_dict(first.state_dict())
    assert take(resumed) == take(on_rank(0, 32, micro=2))[11:]


def test_a_size_must_fit_the_ranks():
    with pytest.raises(ConfigError, match="size of 256, which is no multiple of 512"):
        on_rank(0, 64, micro=8)


def test_groups_warm_up_by_their_prompts():
    sizes = [{"from_step": 1, "batch_size": 2}, {"from_step": 3, "batch_size": 4}]
    whole = with_sampling_keys(None, batch_schedule=sizes, total_steps=4)
    prompts = take(CurriculumSampler(whole, 50, 4))
    ranks = [take(CurriculumSampler(whole, 50, 6, 1, rank, 2, num_generations=3)) for rank in range(2)]
    assert [first + second for first, second in zip(*ranks, strict=True)] == [
        [prompt for prompt in step for _ in range(3)] for step in prompts
    ]
    with pytest.raises(ConfigError, match="size of 4 prompts, of 3 rows each"):
        CurriculumSampler(whole, 50, 6, num_generations=3)
