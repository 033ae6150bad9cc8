"""The "once" order, against a model that knows only the rules."""

import itertools
import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curriculum_sampler import ConfigError, CurriculumSampler

from support import config, filled, flat, lines, make, metric, scheduled_at, scores, stages, take, through_json


@st.composite
def schedules(draw, top=None):
    """Over scores from 1 to 12, which tie a lot. Each ends by admitting some."""
    low, length = draw(st.integers(0, 12)), draw(st.integers(1, 25))
    high = top or draw(st.integers(max(1, low), 12))
    ramp = {"total_curriculum_step": length, "difficulty_step": 1}
    forms = [metric(low=low, high=high, **ramp), lines([2, 2 + length], [low, high], difficulty_step=1)]
    return draw(st.sampled_from([*forms, stages([low, (low + high) // 2, high], [length // 2, length])]))


@st.composite
def runs(draw):
    names, size = draw(st.sampled_from(["a", "a", "ab"])), draw(st.integers(1, 150))
    given = {name: np.array([1, *(scores(name, size)[1:] % 12 + 1)]) for name in names}
    return given, {name: draw(schedules()) for name in names}, draw(st.integers(1, 4)), draw(st.booleans())


def build(given, metrics, micro, drop_last=False, accumulation=2, placement=(0, 1), **options):
    whole = filled(config(metrics, order="once", epochs=2, dataloader_drop_last=drop_last))
    return CurriculumSampler(whole, len(given["a"]), micro, accumulation, *placement, scores=given, **options)


def admitted(given, thresholds):
    return set(np.flatnonzero(np.all([given[name] <= thresholds[name] for name in given], axis=0)).tolist())


def follow_epoch(sampler, given, seen):
    """Checks each step to the end of an epoch that has `seen` these. Gives the ids, and those ever admitted."""
    schedule, total, epoch, ids = (
        partial(scheduled_at, sampler),
        sampler.global_batch_size,
        sampler.epoch,
        [],
    )
    ever, read_at = admitted(given, schedule(999)), 0
    while sampler.epoch == epoch:
        needed = min(total, len(ever - seen))
        later = itertools.count(max(read_at, sampler.curriculum_step + 1))
        read_at = next(step for step in later if len(admitted(given, schedule(step)) - seen) >= needed)
        in_force = schedule(read_at)
        step = flat(take(sampler, 2))
        assert sampler.current_difficulties == in_force
        assert len(set(step[:needed])) == needed > 0
        assert set(step[:needed]) <= admitted(given, in_force) - seen
        seen, ids = seen | set(step), ids + step
    return ids, ever


@pytest.mark.slow
@given(runs())
def test_an_epoch_visits_what_is_ever_admitted_once(run):
    given, _, micro, drop_last = run
    sampler, total = build(*run), 2 * micro
    for _ in range(2):
        ids, ever = follow_epoch(sampler, given, set())
        steps = max(1, len(ever) // total) if drop_last else math.ceil(len(ever) / total)
        assert len(ids) == steps * total == len(sampler) * micro
        assert len(set(ids)) == min(len(ever), len(ids))
        assert ids[len(ever) :] == (ids[: len(ever)] * total)[: max(0, len(ids) - len(ever))]
    assert list(sampler.until_done()) == []


@pytest.mark.slow
@settings(max_examples=25)
@given(runs())
def test_a_resume_at_every_batch_and_on_other_ranks(run):
    given, metrics, micro, drop_last = run
    first, states, whole = build(given, metrics, 2 * micro, drop_last), [], []
    while first.epoch < 2:
        states.append(through_json(first.state_dict()))
        whole += take(first, 1)
    ranks = [build(given, metrics, micro, drop_last, 2, (rank, 2)) for rank in range(2)]
    for done, state in enumerate(states):
        for rank in ranks:
            rank.load_state_dict(state)
            assert rank.state_dict() == state
        assert [left + right for left, right in zip(*(take(rank, 5) for rank in ranks), strict=True)] == whole[done:][
            :5
        ]
        skipping = build(given, metrics, 2 * micro, drop_last)
        if done % 6 == 0:
            skipping.skip(done // 2)
            assert skipping.state_dict() == state


@pytest.mark.slow
@given(runs(), st.data())
def test_nothing_repeats_across_changed_schedules(run, data):
    given, metrics, micro, _ = run
    sampler, seen = build(given, metrics, micro), []
    for _ in range(data.draw(st.integers(1, 3))):
        for _ in range(data.draw(st.integers(1, 12))):
            seen += flat(take(sampler, sampler.epoch == 0))
        state, rest_of_step = through_json(sampler.state_dict()), take(sampler, len(seen) // micro % 2)
        metrics = {name: data.draw(schedules()) for name in metrics}
        changed, sampler = build(given, metrics, micro), build(given, metrics, micro)
        changed.load_state_dict(state, allow_changes={"schedule"})
        sampler.load_state_dict(through_json(changed.state_dict()))
        assert take(sampler, len(rest_of_step)) == rest_of_step
        seen += flat(rest_of_step)
    ahead, twin = take(changed)[len(rest_of_step) :], build(given, metrics, micro)
    if sampler.epoch == 0:
        twin.load_state_dict(sampler.state_dict())
        rest, ever = follow_epoch(sampler, given, set(seen))
        assert ever <= {*seen, *rest}
        assert rest == flat(ahead)[: len(rest)]
        for batch in ahead:  # reloaded at every batch
            twin.load_state_dict(through_json(twin.state_dict()))
            assert take(twin, 1) == [batch]
    ids, ever = follow_epoch(sampler, given, set())
    assert set(ids) == ever


def test_a_longer_ramp_repeats_nothing_and_holds_at_once():
    first = make({"a": metric(low=10, total_curriculum_step=50, difficulty_step=7)}, 4000, 16, order="once")
    before, longer = flat(take(first, 60)), {"a": metric(low=10, total_curriculum_step=120, difficulty_step=3)}
    second = make(longer, 4000, 16, order="once", allow_changes=["schedule"])
    second.load_state_dict(first.state_dict())
    after = flat(take(second, 2))
    assert (first.current_difficulties, second.current_difficulties) == ({"a": 63}, {"a": 33})
    assert sorted(before + after + flat(second)) == list(range(4000))


@pytest.mark.slow
@pytest.mark.parametrize("size", [12, 400])
def test_each_slot_is_uniform_among_the_unseen(size):
    """Half are admitted and a third is drawn; then comes a slot among the rest of them and the other half."""
    settings, given, count = {"a": stages([1, 2], [1])}, {"a": np.repeat([1, 2], size // 2)}, size // 3
    firsts, is_old, seeds = Counter(), np.zeros(count), 1500
    for seed in range(seeds):
        sampler = CurriculumSampler(config(settings, order="once", seed=seed), size, count, scores=given)
        early, late = take(sampler, 2)
        firsts[early[0]] += 1
        is_old += np.array(late) < size // 2
    chi_squared = sum((firsts[sample] - seeds * 2 / size) ** 2 for sample in range(size // 2)) / (seeds * 2 / size)
    assert abs(chi_squared - (size // 2 - 1)) < 4 * math.sqrt(size)
    share = (size // 2 - count) / (size - count)
    assert np.abs(is_old / seeds - share).max() < 4.5 * math.sqrt(share * (1 - share) / seeds)
    assert abs(is_old.mean() / seeds - share) < 4 * math.sqrt(share * (1 - share) / seeds / count)


def test_epochs_differ_and_the_generator_moves():
    sampler = make("once", 500)
    states = {str(sampler.state_dict()["np_rng_state"]) for _ in range(9) if take(sampler, 2)}
    list(sampler)
    second, third = flat(sampler), flat(sampler)
    assert (len(states), second != third, set(second) == set(third)) == (9, True, True)


def test_a_huge_run_needs_no_memory_per_sample():
    whole = config({"a": metric(clustering_type="single_cluster")}, order="once")
    first, second = (CurriculumSampler(whole, 10**14, 512) for _ in range(2))
    take(first, 40)
    second.load_state_dict(first.state_dict())
    assert take(first, 40) == take(second, 40)


def test_a_very_fine_ramp_is_searched_and_not_walked():
    fine = metric(low=0, high=100, total_curriculum_step=10**12, difficulty_step=1e-9)
    assert sorted(flat(make({"a": fine}, 64, order="once"))) == list(range(64))


def test_a_pool_that_stays_empty_is_refused():
    with pytest.raises(ConfigError, match="pool is empty to the end.*Raise max_difficulty"):
        make({"a": metric(low=0, high=0)}, order="once")


@pytest.mark.slow
@given(st.lists(st.integers(30, 100), min_size=1, max_size=30), st.sampled_from(["a", "ab"]))
def test_under_a_function_no_sample_repeats_while_an_admitted_one_is_unseen(levels, names):
    def new():
        metrics = {"a": metric(schedule="custom"), "b": metric(low=70)}
        sampler = make({name: metrics[name] for name in names}, order="once", accumulation=1, epochs=9)
        sampler.set_custom_curriculum_learning_schedule({"a": lambda step: levels[step % len(levels)]})
        return sampler

    given, seen, state = {name: scores(name) for name in names}, set(), None
    for batch in take(new(), 25):
        resumed = new()
        if state is not None:
            resumed.load_state_dict(state)
        assert take(resumed, 1) == [batch]
        state, pool = through_json(resumed.state_dict()), admitted(given, resumed.current_difficulties)
        assert set(batch) <= pool
        assert len(set(batch) - seen) == min(len(batch), len(pool - seen))
        seen |= set(batch)
