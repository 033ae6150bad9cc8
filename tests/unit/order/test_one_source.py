"""`"batches": "one_source"`: each step is of one source on all ranks, and the sources keep to their totals."""

from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curriculum_sampler import CheckpointError, CurriculumSampler

from support import config, flat, metric, take, with_budget, with_mixture, with_sampling_keys

SIZE = 50  # of each source
BUDGET = 200


def names_of(weights):
    return {f"s{number}": weight for number, weight in enumerate(weights)}


def lengths_of(count):
    return (1 + np.arange(count) * 7 % 30).repeat(SIZE) + np.arange(count * SIZE) % 5


def ranks_of(whole, count, world_size=2, **options):
    options |= {"sources": names_of([SIZE] * count), "lengths": lengths_of(count)}
    return [CurriculumSampler(whole, None, 3, 2, rank, world_size, **options) for rank in range(world_size)]


def steps_of(ranks):
    """Give each step's ids on all ranks, and the sources that the ranks have named."""
    turns = zip(*(rank.until_done() for rank in ranks), strict=True)
    for _, own in groupby(turns, lambda _: ranks[0].curriculum_step):
        seen = [(flat(turn), {rank.current_source for rank in ranks}) for turn in own]
        yield np.array(flat(ids for ids, _ in seen)), set().union(*(named for _, named in seen))


@st.composite
def two_mixes(draw):
    count = draw(st.integers(2, 12))
    weights = st.lists(st.sampled_from([0, 0.01, 1, 1, 3, 20]), min_size=count, max_size=count).filter(any)
    return draw(weights), draw(weights)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    two_mixes(), st.integers(2, 30), st.sampled_from(["samples", "tokens"]), st.sampled_from([None, "packed", "padded"])
)
def test_steps_are_pure_and_totals_stay_within_two_of_them(mixes, change, unit, cost):
    stages = [{"from_step": change, "weights": names_of(mixes[1])}]
    whole = with_sampling_keys(cost and with_budget(None, BUDGET, cost=cost), total_steps=60)
    whole = with_mixture(whole, weights=names_of(mixes[0]), stages=stages, unit=unit, batches="one_source")
    count = len(mixes[0])
    owed = np.zeros(count)
    largest_step = worst = 0
    for step, (ids, named) in enumerate(steps_of(ranks_of(whole, count)), 1):
        (source,) = set(ids // SIZE)
        weights = np.array(mixes[step >= change])
        assert named == {f"s{source}"} and weights[source]
        amount = len(ids) if unit == "samples" else lengths_of(count)[ids].sum()
        owed += amount * weights / weights.sum()
        owed[source] -= amount
        largest_step = max(largest_step, amount)
        worst = max(worst, np.abs(owed).max())
    assert step == 60 and worst <= 2 * largest_step


@pytest.mark.parametrize("cost", [None, "packed"])
def test_a_source_is_spent_once_it_cannot_fill_a_step(cost):
    caps = {"s0": {"max_epochs": 1}, "s1": {"max_epochs": 2}}
    whole = with_mixture(cost and with_budget(None, BUDGET, cost=cost), sources=caps, batches="one_source")
    steps = [ids for ids, _ in steps_of(ranks_of(whole, 2))]
    assert all(len(set(ids // SIZE)) == 1 for ids in steps)
    given_by_source = np.bincount(np.concatenate(steps) // SIZE)
    assert ((given_by_source <= [50, 100]) & (given_by_source > [38, 88])).all()


def test_a_rise_shows_soon_under_a_budget():
    jump = metric(schedule="fixed_discrete", difficulty=[50, 100], max_step=[30])
    whole = with_mixture(with_budget(config({"a": jump}), BUDGET), weights={"x": 1, "y": 3}, batches="one_source")
    values = np.arange(20_000) % 100
    options = {"scores": {"a": values}, "lengths": 1 + np.arange(20_000) % 37, "sources": {"x": 10_000, "y": 10_000}}
    run = take(CurriculumSampler(whole, **options), 50)
    assert values[flat(run[:30])].max() == 50
    ids = np.array(flat(run[30:]))
    assert set(ids[values[ids] > 50] // 10_000) == {0, 1}


def test_the_source_is_known_after_a_load_and_the_key_is_part_of_the_mixture():
    pure, resumed = (ranks_of(with_mixture(None, batches="one_source"), 3, world_size=1)[0] for _ in range(2))
    (mixed,) = ranks_of(with_mixture(None), 3, world_size=1)
    assert pure.current_source is None
    last = take(pure, 4)[-1]
    resumed.load_state_dict(pure.state_dict())
    assert resumed.current_source == f"s{last[0] // SIZE}"
    with pytest.raises(CheckpointError, match="one_source"):
        mixed.load_state_dict(pure.state_dict())
    mixed.load_state_dict(pure.state_dict(), allow_changes={"mixture"})
    assert len(set(np.array(take(mixed, 12)[-1] + take(mixed, 1)[0]) // SIZE)) > 1 and mixed.current_source is None
