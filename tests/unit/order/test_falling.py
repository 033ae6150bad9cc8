"""The "once" order under schedules that fall and under windows, against a model that knows only the rules."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curriculum_sampler import ConfigError, CurriculumSampler, plan

from support import config, flat, lines, metric, scheduled_at, scores, stages, take, through_json

BEST_FIFTH = metric("quantile", 0.2, 1, "fixed_discrete", difficulty=[1, 0.2], max_step=[400], easy="high")


@st.composite
def schedules(draw, may_only_rise=False):
    """Over scores from 1 to 12."""
    levels = draw(st.lists(st.integers(1, 12), min_size=3, max_size=3))
    forms = [stages([12, *levels], [2, 5, 9]), lines([1, 6, 14], [levels[0], 12, 1], difficulty_step=1)]
    forms += [metric(low=levels[0], high=12, difficulty_step=1, window=draw(st.integers(1, 6)))]
    forms += [metric(low=levels[0], high=12, difficulty_step=1)] * may_only_rise
    return draw(st.sampled_from(forms).filter(lambda form: may_only_rise or form != stages([12] * 4, [2, 5, 9])))


def levels_of(size):
    return {"a": np.arange(size) % 12 + 1, "b": np.where(np.arange(size) < 12, 1, scores("b", size) % 12 + 1)}


def build(metrics, size, *shape):
    whole = config(metrics, order="once", epochs=999)
    return CurriculumSampler(whole, size, *shape, scores={name: levels_of(size)[name] for name in metrics})


def admitted(metrics, size, thresholds):
    flags = np.ones(size, bool)
    for name, keys in metrics.items():
        levels = levels_of(size)[name]
        flags &= (levels <= thresholds[name]) & (levels > thresholds[name] - keys.get("window", math.inf))
    return set(np.flatnonzero(flags).tolist())


class Model:
    def __init__(self):
        self.seen = set()
        self.done = set()

    def follow(self, ids, pool):
        for sample in ids:
            if pool <= self.done:
                self.done -= pool
            assert sample in (pool - self.seen or pool - self.done)
            self.seen.add(sample)
            self.done.add(sample)


@pytest.mark.slow
@given(schedules(), st.booleans(), st.integers(12, 90), st.integers(1, 9))
def test_unseen_samples_come_first_and_then_whole_passes(schedule, has_second, size, micro):
    metrics = {"a": schedule} | ({"b": stages([12, 4, 9], [3, 7])} if has_second else {})
    sampler = build(metrics, size, micro)
    model = Model()
    assert len(sampler) == math.ceil(size / micro)
    for step in range(1, 30):
        (ids,) = take(sampler, 1)
        assert sampler.current_difficulties == scheduled_at(sampler, step)
        model.follow(ids, admitted(metrics, size, sampler.current_difficulties))


@pytest.mark.slow
@settings(max_examples=25)
@given(schedules(), st.integers(12, 60))
def test_a_resume_at_every_batch_on_other_ranks_and_a_skip(schedule, size):
    first = build({"a": schedule}, size, 4, 2)
    states = []
    run = []
    for _ in range(30):
        states.append(through_json(first.state_dict()))
        run += take(first, 1)
    ranks = [build({"a": schedule}, size, 2, 2, rank, 2) for rank in range(2)]
    for done, state in enumerate(states[:-3]):
        for rank in ranks:
            rank.load_state_dict(state)
            assert rank.state_dict() == state
        assert [left + right for left, right in zip(*(take(rank, 3) for rank in ranks), strict=True)] == run[done:][:3]
    skipping = build({"a": schedule}, size, 4, 2)
    skipping.skip(14)
    assert skipping.state_dict() == states[28]


@pytest.mark.slow
@given(st.booleans(), st.lists(st.tuples(schedules(may_only_rise=True), st.integers(1, 9)), max_size=3), schedules())
def test_the_rules_hold_across_changed_schedules(begins_rising, changes, first_change):
    size = 120
    model = Model()
    metrics = {"a": metric(low=6, high=12, difficulty_step=1) if begins_rising else stages([12, 6], [2])}
    sampler = build(metrics, size, 3, 2)
    pool = set()
    for schedule, batches in [(None, 5), (first_change, 6), *changes]:
        if schedule is not None:
            changed, sampler, before = build({"a": schedule}, size, 3, 2), build({"a": schedule}, size, 3, 2), sampler
            changed.load_state_dict(through_json(before.state_dict()), allow_changes={"schedule"})
            sampler.load_state_dict(through_json(changed.state_dict()))
            metrics = {"a": schedule}
        for _ in range(batches):
            begins_step = sampler.batches_done_in_epoch % 2 == 0
            (ids,) = take(sampler, 1)
            pool = admitted(metrics, size, sampler.current_difficulties) if begins_step else pool
            model.follow(ids, pool)


def anneal(order):
    return config({"a": BEST_FIFTH}, order=order), {"a": np.random.default_rng(0).permutation(100_000)}


def test_an_anneal_repeats_nothing_while_some_of_the_best_are_unseen(warned):
    whole, quality = anneal("once")
    ids = flat(take(CurriculumSampler(whole, 100_000, 100, scores=quality, total_steps=500)))
    assert (len(set(ids)), quality["a"][ids[40_000:]].min() >= 80_000, warned()) == (50_000, True, [])


@pytest.mark.parametrize("order", ["keyed", "once"])
def test_plan_counts_the_repeats(order):
    whole, quality = anneal(order)
    ids = flat(take(CurriculumSampler(whole, 100_000, 100, scores=quality, total_steps=500)))
    counted, estimated = (plan(whole, 500, global_batch_size=100, scores=quality, exact=flag) for flag in (True, False))
    assert [stage["repeats"] for stage in counted["stages"]] == [0, len(ids) - len(set(ids))]
    assert estimated["repeats"] == pytest.approx(counted["repeats"], rel=0.05)
    assert (
        (counted["repeats"] > 3000) == ('Set "order" to "once"' in " ".join(counted["warnings"])) == (order == "keyed")
    )


def test_another_pass_gets_one_note_and_the_state_does_not_grow(noted, warned):
    sampler = build({"a": stages([12, 2], [2])}, 120, 6)
    take(sampler, 3)
    assert noted() == []
    size = len(json.dumps(sampler.state_dict()))
    visits = Counter(flat(take(sampler, 600)))
    assert max(visits.values()) - min(visits.values()) <= 2  # the first and the last pass are partial
    assert len(json.dumps(sampler.state_dict())) < size + 50
    (warning,) = noted()
    assert "has been seen, so those start another pass" in warning
    assert warned() == []


@pytest.mark.slow
def test_each_slot_is_uniform_among_the_unseen():
    firsts = Counter()
    for seed in range(600):
        whole = config({"a": stages([12, 3, 8], [1, 2])}, order="once", seed=seed)
        firsts.update(take(CurriculumSampler(whole, 24, 1, scores={"a": levels_of(24)["a"]}), 1)[0])
    assert sum((firsts[sample] - 25) ** 2 / 25 for sample in range(24)) < 23 + 4 * math.sqrt(46)


def test_what_cannot_be_planned():
    with pytest.raises(ConfigError, match="pool is empty at step 3"):
        take(build({"a": stages([12, 0], [2])}, 24, 2), 3)
    with pytest.raises(ConfigError, match="change over 16,384 times.*Raise difficulty_step"):
        build({"a": metric(low=1, high=12, total_curriculum_step=20_000, difficulty_step=1e-6, window=3)}, 24, 2)
