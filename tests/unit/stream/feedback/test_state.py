"""Feedback: adaptive levels, weights that are set, and the delay."""

import json
import math
import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from curriculum_sampler import CheckpointError, ConfigError, CurriculumLoader, CurriculumSampler

from support import (
    adaptive,
    batches,
    config,
    flat,
    metric,
    reward_at,
    scores,
    take,
    through_json,
    with_budget,
    with_delay,
    with_mixture,
)

SIZE, SOURCES = 120, {"x": 80, "y": 40}
A = scores("a", SIZE)
KINDS = ["alone", "window", "two metrics", "mixture", "budget", "mixture, budget"]


def make(kind="alone", delay=2, shape=(4, 2, 0, 1), metrics=None, **options):
    metrics = metrics or {"a": adaptive(window=30) if kind == "window" else adaptive()}
    metrics |= {"b": metric(low=60)} if kind == "two metrics" else {}
    whole = with_delay(config(metrics, epochs=10**6), delay)
    if "mixture" in kind:
        whole, options["sources"] = with_mixture(whole, weights=options.pop("weights", {"x": 1, "y": 1})), SOURCES
    if "budget" in kind:
        whole, options["lengths"] = with_budget(whole, 200, lookahead=16), scores("lengths", SIZE)
    return CurriculumSampler(whole, SIZE, *shape, scores={name: scores(name, SIZE) for name in metrics}, **options)


def give_feedback(source):
    sampler = getattr(source, "sampler", source)
    source.report({"a": reward_at(step := sampler.curriculum_step)})
    if sampler.current_weights and step % 3 == 0:
        source.set_weights({"x": 1 + step % 4, "y": step % 5})


def run(source, count):
    seen = []
    for batch in islice(batches(source), count):
        seen.append(batch)
        give_feedback(source)
    return seen


def thresholds(sampler, values):
    found = []
    for value in values:
        take(sampler, sampler.gradient_accumulation_steps)
        found.append(sampler.current_difficulties["a"])
        for each in value if isinstance(value, list) else [value]:
            sampler.report({"a": each})
    return found


@pytest.mark.parametrize("delay", [1, 2, 4])
def test_the_level_moves_by_gain_times_the_gap_after_the_delay(delay):
    found = thresholds(make(delay=delay), [1, 0.6, 0.525, [], [0, 0.5], 9, 0, -9] + [0.5] * delay)
    assert found == [20] * delay + [40, 40, 45, 45, 35, 100, 80, 20]


def test_a_loss_a_turned_metric_and_a_fine_grid():
    assert thresholds(make(delay=1, metrics={"a": adaptive(target=2, gain=-10)}), [1, 3, 0]) == [20, 30, 20]
    turned = make(delay=1, metrics={"a": adaptive(low=0, high=80, easy="high")})
    assert thresholds(turned, [0.8, 0.5]) == [80, 70]
    assert min(A[flat(take(turned, 20))]) in (70, 71, 72)
    tenths = make(delay=1, metrics={"a": adaptive("quantile", 0.1, 1, 0, 0.1, 0.1)})
    assert thresholds(tenths, [1] * 10) == [n / 10 for n in range(1, 11)]


def test_batches_keep_within_the_threshold_and_the_window():
    sampler = make("window")
    for batch in islice(batches(sampler), 80):
        assert all(0 <= sampler.current_difficulties["a"] - score < 30 for score in A[batch])
        give_feedback(sampler)


def test_weights_hold_until_set_again():
    sampler, found = make("mixture"), []
    for weights in ({"x": 3, "y": 1}, None, None, {"y": 5}, None, None):
        found.append(sum(sample < 80 for sample in flat(take(sampler, 2))))
        assert sampler.current_weights["x"] == found[-1] / 8
        if weights:
            sampler.set_weights({"x": 1})
            sampler.set_weights(weights)
    assert found == [4, 4, 6, 6, 6, 0]


def test_weights_may_be_set_before_the_first_batch():
    sampler = make("mixture", delay=1)
    sampler.set_weights({"y": 1})
    (resumed := make("mixture", delay=1)).load_state_dict(sampler.state_dict())
    assert min(flat(take(resumed, 4))) >= 80


@pytest.mark.slow
@settings(max_examples=40)
@given(st.sampled_from(KINDS), st.integers(1, 5), st.integers(1, 30))
def test_a_resume_is_exact_with_feedback_pending(kind, delay, cut):
    first, resumed, whole = make(kind, delay), make(kind, delay), run(make(kind, delay), cut + 24)
    run(first, cut)
    resumed.load_state_dict(through_json(first.state_dict()))
    copied = pickle.loads(pickle.dumps(first))
    assert run(resumed, 24) == run(copied, 24) == run(first, 24) == whole[cut:] != whole[:24]
    assert resumed.state_dict() == first.state_dict()
    assert whole != take(make(kind, delay), cut + 24)


@pytest.mark.parametrize("kind", KINDS)
def test_a_skip_counts_what_is_pending(kind):
    skipping, walking = make(kind, 4), make(kind, 4)
    for sampler in (skipping, walking):
        run(sampler, 12)
    skipping.skip(9)
    take(walking, 18)
    assert run(skipping, 10) == run(walking, 10)
    assert skipping.state_dict() == walking.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "delay"), [("window", 1), ("mixture", 2), ("mixture, budget", 2), ("alone", 6)])
def test_workers_change_nothing(kind, delay):
    alone, loader = make(kind, delay), CurriculumLoader(range(SIZE), make(kind, delay), num_workers=4)
    assert run(loader, 70) == run(alone, 70)
    assert loader.state_dict() == alone.state_dict()


class Counted:
    def __init__(self, broken=()):
        self.reads, self.broken = torch.zeros(SIZE).share_memory_(), broken

    def __len__(self):
        return SIZE

    def __getitem__(self, sample):
        self.reads[sample] += 1
        return sample / (sample not in self.broken)


def test_a_delay_that_covers_the_workers_reads_nothing_twice():
    reads = []
    for delay in (3, 1):
        run(CurriculumLoader(dataset := Counted(), make(delay=delay), num_workers=1, prefetch_factor=4), 30)
        reads.append(dataset.reads.sum())
    assert reads[0] == SIZE < reads[1]


@pytest.mark.slow
def test_a_fault_in_an_outdated_batch_does_no_harm():
    sampler = make("mixture", 1, weights={"x": 0, "y": 1})
    first = flat(take(make("mixture", 1, weights={"x": 0, "y": 1}), 2))
    loader = CurriculumLoader(Counted(set(range(80, SIZE)) - set(first)), sampler, num_workers=2)
    epoch = iter(loader)
    next(epoch), next(epoch)
    loader.set_weights({"x": 1})
    assert max(max(batch) for batch in epoch) < 80


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_a_dataloader_whose_look_ahead_the_delay_covers(persistent):
    sampler, alone, seen = make(delay=3), make(delay=3), []
    loader = DataLoader(range(SIZE), batch_sampler=sampler, num_workers=2, persistent_workers=persistent)
    for _ in range(2):
        for batch in loader:
            seen.append(batch.tolist())
            sampler.report({"a": reward_at((len(seen) + 1) // 2)})
    assert seen == run(alone, 60)


def test_a_state_from_torchdata_holds_the_reports_before_it_and_no_later_one():
    def opened():
        sampler = make(delay=3)
        return sampler, StatefulDataLoader(range(SIZE), batch_sampler=sampler, num_workers=1)

    sampler, loader = opened()
    states, texts = [], []
    for number, _ in enumerate(islice(loader, 8)):
        sampler.report({"a": reward_at(number // 2 + 1)})
        states.append(loader.state_dict())
        texts.append(json.dumps(states[-1]))
    assert [json.dumps(state) for state in states] == texts
    resumed, alone = make(delay=3), make(delay=3)
    resumed.load_state_dict(states[4])
    run(alone, 5)
    assert resumed.state_dict() == alone.state_dict()


def test_a_dataloader_that_reads_too_far_is_refused():
    with pytest.raises(ConfigError, match=r"DataLoader \(num_workers=2, prefetch_factor=2\).*feedback_delay to 3"):
        iter(DataLoader(range(SIZE), batch_sampler=make(), num_workers=2))
    sampler = make("mixture", metrics={"a": metric()})
    next(iter(DataLoader(range(SIZE), batch_sampler=sampler, num_workers=2)))
    with pytest.raises(ConfigError, match="reads 4 batches ahead"):
        sampler.set_weights({"x": 1})


def test_a_wrapped_sampler_must_name_the_step():
    class Wrapper:
        def __iter__(self):
            yield from sampler

    sampler = make(delay=9)
    next(iter(DataLoader(range(SIZE), batch_sampler=Wrapper(), num_workers=1)))
    sampler.report({"a": 1}, step=1)
    with pytest.raises(ConfigError, match="Pass step="):
        sampler.report({"a": 1})


@pytest.mark.slow
def test_the_state_stays_small_while_the_level_wanders():
    wandering = {"a": adaptive("quantile", 0.05, 1, gain=0.3, difficulty_step=0.05, window=0.3)}
    sampler, noise = make(shape=(4, 1), metrics=wandering), np.random.default_rng(0)
    assert len(set(thresholds(sampler, noise.random(9000).tolist()))) == 20
    assert len(json.dumps(sampler.state_dict())) < 3000
    assert len(sampler.cursor.position.feedback.log.entries) < 8500


def test_values_that_are_not_finite_are_left_out(warned):
    sampler = make("mixture", delay=1)
    values = [[math.nan, torch.tensor([1.0])], np.float32("inf"), [10**400, -1e308, 1e308], np.True_]
    assert thresholds(sampler, values) == [20, 40, 40, 100]
    sampler.set_weights({"x": math.nan, "y": 1})
    take(sampler, 4)
    assert sampler.current_weights == {"x": 0.5, "y": 0.5}
    assert ["not finite" in each for each in warned()] == [True, True]


def test_one_warning_if_no_report_comes(warned):
    run(make(), 300)
    (skipping := make()).skip(500)
    take(skipping, 9)
    assert warned() == []
    take(make(), 300)
    (warning,) = warned()
    assert "After 52 steps, no report has come for the adaptive metric 'a'" in warning


@pytest.mark.parametrize(("reward", "is_stuck"), [(0.3, True), (0.7, False)])
@pytest.mark.parametrize("noise", [0, 0.4])
def test_a_level_that_stays_at_its_easy_end_gets_one_warning(reward, is_stuck, noise, warned):
    level = adaptive("quantile", 0.1, 1, gain=0.1, difficulty_step=0.05)
    sampler = CurriculumSampler(config({"a": level}, epochs=3), 10_000, 50, scores={"a": range(10_000)})
    wobble, seen = np.random.default_rng(0), set()
    for batch in batches(sampler):
        seen.update(batch)
        sampler.report({"a": reward + wobble.uniform(-noise, noise)})
    assert len(seen) == pytest.approx(1000 if is_stuck else 10_000, rel=0.05)
    assert len(warned()) == is_stuck
    assert all("1,000 of 10,000 (10% of the data). Lower the target" in warning for warning in warned())


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda s: s.report({"c": 1}), "'c', which is no metric.*'a', 'b'"),
        (lambda s: s.report({"a": 1, "b": 1}), "'b', whose schedule_type is .fixed_linear"),
        (lambda s: s.report(0.5), "0.5.*dict"),
        (lambda s: s.report({"a": "0.5"}), "'a' is '0.5'.*one number"),
        (lambda s: s.report({"a": torch.ones(2)}), "one number"),
        (lambda s: s.report({"a": 1}, step=3), "too late.*feedback_delay 2.*to 3 or more"),
        (lambda s: s.report({"a": 1}, step=6), "future"),
        (lambda s: s.report({"a": 1}, step=4.0), "step is 4.0"),
        (lambda s: s.set_weights({"z": 1}), "'z', which is no source.*'x', 'y'"),
        (lambda s: s.set_weights({"x": -1, "y": 2}), "'x' a weight of -1"),
        (lambda s: s.set_weights({"x": 0}), "all weights are 0"),
        (lambda s: s.set_weights([1, 2]), "dict"),
        (lambda s: s.set_weights({"x": 1}, step=3), "feedback_delay"),
        (lambda s: make().report({"a": 1}), "before the first batch"),
        (lambda s: make().set_weights({"x": 1}), "no sources"),
        (lambda s: make(delay=0), "feedback_delay is 0"),
        (lambda s: make(delay=10**6), "1 to 10,000"),
        (lambda s: make(metrics={"a": adaptive(gain=0)}), "gain is 0"),
        (lambda s: make(metrics={"a": adaptive(target=None)}), "adaptive needs target"),
        (lambda s: make(metrics={"a": adaptive(low=0)}), "pool is empty at step 1"),
        (lambda s: CurriculumSampler(config({"a": adaptive()}, order="deepspeed"), 9, 1), "deepspeed.*adaptive"),
    ],
)
def test_bad_input_changes_nothing(call, named):
    sampler = make("mixture", metrics={"a": adaptive(), "b": metric(low=60)})
    take(sampler, 10)
    before = sampler.state_dict()
    with pytest.raises(ConfigError, match=named):
        call(sampler)
    assert sampler.state_dict() == before


def test_a_baseline_ignores_reports():
    sampler = CurriculumSampler(None, SIZE, 4)
    assert run(sampler, 9) == take(CurriculumSampler(None, SIZE, 4), 9)


def loaded(into, other, **options):
    into.load_state_dict(through_json(other.state_dict()), **options)
    return into


def test_a_changed_schedule_keeps_the_level():
    thresholds(first := make(), [1, 1, 1])
    with pytest.raises(CheckpointError, match="feedback_delay is 2 in the checkpoint and 1 here.*allow_changes"):
        loaded(make(delay=1), first)
    changes = {"allow_changes": {"schedule"}}
    assert thresholds(loaded(make(delay=1), first, **changes), [[]]) == [80]
    assert thresholds(loaded(make(delay=4), first, **changes), [[]] * 4) == [40, 40, 60, 80]
    assert thresholds(loaded(make(metrics={"a": adaptive(gain=10, high=48)}), first, **changes), [[]] * 2) == [45, 48]
    assert thresholds(loaded(make(seed=1), first, strict=False), [[]] * 2) == [60, 80]
    take(fixed := make(metrics={"a": metric()}), 12)
    assert thresholds(loaded(make(), fixed, **changes), [[]]) == [60]
    assert thresholds(loaded(make(metrics={"a": metric()}), first, **changes), [[]] * 3) == [40, 50, 60]


def test_new_weights_in_the_config_replace_those_that_were_set(noted, warned):
    run(first := make("mixture"), 12)
    second = loaded(make("mixture", weights={"x": 1, "y": 3}), first, allow_changes={"mixture"})
    take(second, 8)
    assert second.current_weights == {"x": 0.25, "y": 0.75}
    assert "replace those that set_weights gave" in noted()[0]
    assert warned() == []
