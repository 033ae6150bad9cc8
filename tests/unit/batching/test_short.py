"""`last_step: "short"`."""

import copy
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import curriculum_sampler
from curriculum_sampler import CheckpointError, ConfigError, CurriculumSampler

from support import (
    config,
    filled,
    flat,
    metric,
    scores,
    stages,
    take,
    through_json,
    with_budget,
    with_mixture,
    with_short_steps,
)

KINDS = {
    "plain": None,
    "once": config({"a": metric(low=50)}, order="once"),
    "keyed": config({"a": metric(low=50)}),
    "falling": config({"a": stages([100, 50], [3])}, order="once"),
    "mixture": with_mixture(),
}


def build(kind, size, *shape, is_short=True, **options):
    data = {"scores": {"a": np.append(1, scores("a", size)[1:])}, "num_epochs": 2}
    data |= {"sources": {"x": size - size // 3, "y": size // 3}} if kind == "mixture" else {}
    return CurriculumSampler(
        with_short_steps(KINDS[kind]) if is_short else filled(KINDS[kind]), size, *shape, **data | options
    )


def sizes_by_rank(size, micro, ranks, kind="plain"):
    return [list(map(len, build(kind, size, micro, 1, rank, ranks))) for rank in range(ranks)]


@pytest.mark.parametrize("kind", KINDS)
def test_the_last_step_is_dealt_evenly_and_shared_if_too_few_are_left(kind):
    assert sizes_by_rank(10, 3, 4, kind) == [[3], [3], [2], [2]]
    assert sizes_by_rank(25, 3, 4, kind) == [[3, 2, 2], [3, 2, 2], [3, 2, 1], [3, 1, 1]]


shapes = st.tuples(st.integers(2, 4), st.integers(1, 2), st.integers(1, 3))


@pytest.mark.slow
@given(st.sampled_from(list(KINDS)), st.integers(6, 60), shapes)
def test_an_epoch_holds_the_size_of_the_data_in_as_many_steps_as_before(kind, size, shape):
    micro, accumulation, world_size = shape
    lengths = scores("lengths", size)
    ranks = [build(kind, size, micro, accumulation, rank, world_size, lengths=lengths) for rank in range(world_size)]
    length = len(build(kind, size, micro, accumulation, 0, world_size, is_short=False))
    for epoch in range(1, 3):
        ids = []
        for done in range(0, length, accumulation):
            assert ranks[0].batches_done_in_epoch == done
            step = flat(take(rank, accumulation) for rank in ranks)
            assert 1 <= max(map(len, step)) - 1 <= min(map(len, step)) or set(map(len, step)) == {1}
            assert (ranks[0].samples_in_step, ranks[0].tokens_in_step) == (len(flat(step)), lengths[flat(step)].sum())
            ids += flat(step)
        assert (len(ids), len(ranks[0]), ranks[0].epoch, ranks[0].consumed_samples) == (
            size,
            length,
            epoch,
            epoch * size,
        )
        assert kind not in ("plain", "once") or sorted(ids) == list(range(size))


@pytest.mark.slow
@settings(max_examples=40)
@given(st.sampled_from(list(KINDS)), st.integers(4, 40), st.booleans())
def test_a_resume_at_every_batch_on_other_ranks_and_a_skip(kind, size, has_lengths):
    options = {"lengths": scores("lengths", size) if has_lengths else None}
    first, states, run = build(kind, size, 2, 4, **options), [], []
    while first.epoch < 2:
        states.append(through_json(first.state_dict()))
        run += take(first, 2)
    for done, state in enumerate(states):
        for number in range(2):
            rank = build(kind, size, 2, 2, number, 2, **options)
            rank.load_state_dict(state)
            assert rank.state_dict() == state
            assert take(rank) == run[2 * done + number :: 2]
        if done % 2 == 0:
            skipping = build(kind, size, 2, 4, **options)
            skipping.skip(done // 2)
            assert skipping.state_dict() == state


@given(st.sampled_from(["plain", "once"]), st.integers(20, 60), st.integers(0, 4), st.integers(2, 9), st.booleans())
def test_another_size_or_a_change_from_fill_loses_and_repeats_nothing(kind, size, done, micro, was_short):
    first, second = build(kind, size, 4, is_short=was_short), build(kind, size, micro)
    seen = take(first, done)
    second.load_state_dict(first.state_dict())
    assert sorted(flat(seen + take(second))) == sorted([*range(size)] * 2)


def capped(sizes, **keys):
    return with_mixture(sources={name: {"max_epochs": 1} for name in sizes}, **keys)


def test_the_end_of_capped_sources_is_a_short_step():
    sizes = {"a": 3, "b": 4, "c": 3}
    assert len(flat(take(CurriculumSampler(capped(sizes), None, 4, sources=sizes)))) == 8
    run = take(CurriculumSampler(with_short_steps(capped(sizes)), None, 4, sources=sizes))
    assert (list(map(len, run)), sorted(flat(run))) == ([4, 4, 2], list(range(10)))


@given(st.integers(5, 30), st.integers(5, 30), st.sampled_from([0.5, 1, 1.1, 2]), shapes)
def test_capped_sources_give_all_that_they_may(first, second, epochs, shape):
    micro, accumulation, world_size = shape
    sizes, caps = {"a": first, "b": second}, {"a": {"max_epochs": 1}, "b": {"max_epochs": epochs}}
    assume(first + int(second * epochs) >= accumulation * world_size)
    whole = with_short_steps(with_mixture(sources=caps))
    ranks = [
        CurriculumSampler(whole, None, micro, accumulation, rank, world_size, sources=sizes)
        for rank in range(world_size)
    ]
    run = flat(take(rank) for rank in ranks)
    assert all(1 <= len(batch) <= micro for batch in run)
    assert Counter(sample < first for sample in flat(run)) == {True: first, False: int(second * epochs + 1e-9)}


def test_under_a_budget_it_changes_nothing():
    runs = [with_budget(None, cost="packed"), with_short_steps(with_budget(None, cost="packed"))]
    for sampler in (CurriculumSampler(each, 300, lengths=scores("lengths", 300)) for each in runs):
        assert sorted(flat(sampler)) == list(range(300))


def test_plan_and_batches_know_it():
    whole = with_short_steps(KINDS["once"]) | {"train_micro_batch_size_per_gpu": 3}
    given = {"scores": {"a": np.append(1, scores("a", 25)[1:])}, "world_size": 4}
    for rank in range(4):
        steps = curriculum_sampler.batches(whole, 1, 6, rank=rank, **given)
        assert [step["indices"] for step in steps] == take(build("once", 25, 3, 1, rank, 4))
    plan = curriculum_sampler.plan(whole, 3, **given)
    assert (plan["repeats"], plan["never_seen_share"]) == (0, 0)


def test_a_step_that_other_sizes_cannot_finish(warned):
    first = build("plain", 10, 4, 2)
    take(first, 3)
    for other, named in (
        (build("plain", 10, 1, 4, 0, 2, is_short=False), "short step"),
        (build("plain", 10, 5, 2), "cannot share"),
    ):
        with pytest.raises(CheckpointError, match=named):
            other.load_state_dict(first.state_dict())
        other.load_state_dict(first.state_dict(), strict=False)
        assert (other.epoch, other.consumed_samples) == (1, 10)


def test_a_rest_too_small_for_the_new_step_is_filled(noted):
    first, second = build("plain", 13, 4), build("plain", 13, 2, 4)
    take(first, 3)
    second.load_state_dict(first.state_dict())
    assert list(map(len, copy.deepcopy(second))) == [1] * 4
    assert "1 samples left for 4 micro-batches" in noted()[-1]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: build("plain", 10, 1, 4), "leaves 2 for a last step of 4 micro-batches.*larger micro-batch"),
        (lambda: build("plain", 3, 2, 4), "leaves 3 for a last step of 4"),
        (lambda: build("plain", 10, 4, drop_last=True), "drop_last drops them"),
        (lambda: build("plain", 10, 4, num_generations=2), "groups of generations need as many rows"),
        (lambda: CurriculumSampler(with_short_steps(config(order="deepspeed")), 9, 2), "deepspeed.*last_step"),
        (lambda: CurriculumSampler({"data_sampling": {"last_step": "shrot"}}, 9, 2), "Did you mean 'short'"),
    ],
)
def test_what_makes_no_sense(make, named):
    with pytest.raises(ConfigError, match=named):
        make()
