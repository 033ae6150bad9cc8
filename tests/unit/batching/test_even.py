"""`last_step: "even"`."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler import CheckpointError, ConfigError, CurriculumSampler, one_pass, sorted_pass

from support import config, flat, scores, take, through_json, with_mixture, with_sampling_keys

PASSES = {"plain": None, "once": one_pass("a"), "sorted": sorted_pass("a")}
EPOCHS = 3


def build(whole, last_step, size, *shape, **options):
    data = {"scores": {"a": scores("a", size)}, "num_epochs": EPOCHS}
    return CurriculumSampler(with_sampling_keys(whole, last_step=last_step), size, *shape, **data | options)


def steps_of(whole, last_step, size, micro, accumulation, world_size):
    """Each step's micro-batches, rank after rank and then batch after batch."""
    by_rank = [take(build(whole, last_step, size, micro, accumulation, rank, world_size)) for rank in range(world_size)]
    in_turn = flat(zip(*by_rank, strict=True))
    per_step = accumulation * world_size
    return [in_turn[first : first + per_step] for first in range(0, len(in_turn), per_step)]


@pytest.mark.slow
@given(st.sampled_from(list(PASSES)), st.integers(2, 70), st.integers(1, 5), st.integers(1, 3), st.integers(1, 3))
def test_it_is_the_full_run_without_the_repeats_that_no_micro_batch_needs(order, size, micro, accumulation, world_size):
    batches = accumulation * world_size
    even, full = (steps_of(PASSES[order], kind, size, micro, accumulation, world_size) for kind in ("even", "fill"))
    steps_per_epoch = math.ceil(size / (micro * batches))
    assert len(even) == len(full) == EPOCHS * steps_per_epoch
    for number, (step, full_step) in enumerate(zip(even, full, strict=True)):
        left = size - number % steps_per_epoch * micro * batches
        rows = min(micro, math.ceil(left / batches))
        assert [len(batch) for batch in step] == [rows] * batches
        assert flat(step) == flat(full_step)[: rows * batches]
    assert set(flat(flat(even[:steps_per_epoch]))) == set(range(size))


@pytest.mark.parametrize(
    "whole", [config(), with_mixture(sources={"x": {"num_samples": 30}, "y": {"num_samples": 20}})]
)
def test_where_an_epoch_is_no_pass_every_step_is_full(whole):
    assert take(build(whole, "even", 50, 8)) == take(build(whole, "fill", 50, 8))


@pytest.mark.parametrize("steps", [1, 3, 4, 5, 9])
def test_a_skip_ends_where_the_batches_do(steps):
    skipped, drawn = (build(None, "even", 53, 8, 2) for _ in range(2))
    skipped.skip(steps)
    assert len(flat(take(drawn, 2 * steps))) == skipped.consumed_samples
    assert take(skipped) == take(drawn) != []


def test_other_ranks_take_over_the_rest_of_a_last_step():
    alone = build(None, "even", 42, 8, 4)
    take(alone, 6)
    state = through_json(alone.state_dict())
    ranks = [build(None, "even", 42, 8, 2, rank, 2) for rank in range(2)]
    for rank in ranks:
        rank.load_state_dict(state)
    rest = take(alone)
    assert flat(zip(*map(take, ranks), strict=True)) == rest
    assert [len(batch) for batch in rest[:3]] == [3, 3, 8]
    with pytest.raises(CheckpointError, match="6 samples left.*cannot share"):
        build(None, "even", 42, 4, 8).load_state_dict(state)


@pytest.mark.parametrize(("options", "named"), [({"drop_last": True}, "drop_last"), ({"num_generations": 2}, "groups")])
def test_what_it_cannot_go_with_is_refused(options, named):
    with pytest.raises(ConfigError, match=f'last_step.*"even".*{named}'):
        build(None, "even", 50, 8, **options)
