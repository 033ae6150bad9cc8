"""`total_steps`, steps as shares of the run, and the warning for a run that is too short."""

import copy
import re

import numpy as np
import pytest

from curriculum_sampler import CheckpointError, ConfigError, CurriculumLoader, CurriculumSampler

from support import (
    KINDS,
    NEW_KINDS,
    TOO_SHORT,
    batches,
    config,
    flat,
    lines,
    make,
    metric,
    scores,
    stages,
    take,
    through_json,
    with_budget,
    with_mixture,
)

SHARE = {"a": metric(total_curriculum_step="40%", difficulty_step=1)}


@pytest.mark.parametrize("kind", ["value", "plain", "once"])
@pytest.mark.parametrize("steps", [1, 5, 8, 30])
def test_total_steps_ends_the_run_whatever_the_epochs(kind, steps, warned):
    sampler, whole = make(kind, total_steps=steps, epochs=2), take(make(kind, epochs=9))
    per_epoch, epochs = len(sampler), sampler.num_epochs
    assert [batch for _ in range(epochs) for batch in sampler] == whole[: 2 * steps]
    assert sampler.epoch == sampler.num_epochs == epochs == -(-2 * steps // per_epoch)
    assert (sampler.total_steps, warned()) == (steps, [])
    assert list(sampler) == warned() == []
    longer = make(kind, total_steps=steps + 9)
    longer.load_state_dict(sampler.state_dict())
    assert take(CurriculumLoader(range(60), longer)) == whole[2 * steps : 2 * steps + 18]


def test_skip_stops_at_total_steps(noted, warned):
    sampler = make(total_steps=5)
    sampler.skip(9)
    assert (sampler.curriculum_step, "stopped at the end" in noted()[0]) == (5, True)
    assert warned() == []


@pytest.mark.parametrize(
    ("length", "steps"),
    [({"total_steps": 29}, 11), ({"epochs": 3}, 9), ({"total_steps": 2}, 1), ({"epochs": 5, "drop_last": True}, 14)],
)
def test_a_share_is_rounded_down_to_at_least_one(length, steps):
    by_share = make(SHARE, **length)
    in_steps = make({"a": metric(total_curriculum_step=steps, difficulty_step=1)}, **length)
    assert take(by_share, 3) == take(in_steps, 3)
    by_share.load_state_dict(in_steps.state_dict())
    assert take(copy.deepcopy(by_share)) == take(in_steps)


def test_every_kind_of_step_takes_a_share():
    for shares, steps in (
        (stages([30, 60, 100], [3, "12.5%"]), stages([30, 60, 100], [3, 5])),
        (lines([1, " 50 %", "100%"], [100, 100, 20]), lines([1, 20, 40], [100, 100, 20])),
    ):
        assert take(make({"a": shares}, total_steps=40)) == take(make({"a": steps}, total_steps=40))


def test_under_once_a_share_counts_the_admitted_samples():
    sampler = make({"a": metric(high=50, total_curriculum_step="100%")}, 800, order="once", epochs=1)
    assert sampler.total_steps == -(-int((scores("a", 800) <= 50).sum()) // 8)
    assert f'"total_curriculum_step": {sampler.total_steps}' in sampler.state_dict()["fingerprint"]["schedules"]


def test_a_share_needs_a_run():
    whole = config(SHARE)
    del whole["data_efficiency"]["data_sampling"]["num_epochs"]
    sampler = CurriculumSampler(whole, 60, 4, scores={"a": scores("a")})  # a framework may yet give the length
    for use in (list, lambda sampler: sampler.skip(1)):
        with pytest.raises(ConfigError, match="step of metric 'a' is '40%'.*no length. Set total_steps or num_ep"):
            use(sampler)
    with pytest.raises(ConfigError, match=r"step \[30, '50%'\], which is \[30, 20\] in this run of 40 steps"):
        make({"a": lines([30, "50%"], [20, 100])}, total_steps=40)


def test_another_length_is_another_schedule():
    first, longer = make(SHARE, total_steps=20), make(SHARE, total_steps=40)
    take(first, 8)
    with pytest.raises(CheckpointError, match="a run of 20 steps in the checkpoint and 40 here.*allow_changes"):
        longer.load_state_dict(first.state_dict())


@pytest.mark.parametrize("order", ["keyed", "once"])
def test_shares_follow_a_framework(order, noted, warned):
    sampler = make(SHARE, accumulation=1, order=order)
    sampler.following.follow_sizes(gradient_accumulation_steps=2)
    assert take(copy.deepcopy(sampler)) == take(make(SHARE, order=order))
    sampler.following.follow_run(10)
    assert (take(sampler, 6), noted()) == (take(make(SHARE, order=order, total_steps=10), 6), [])
    changed = make(SHARE, order=order, total_steps=20)
    changed.load_state_dict(sampler.state_dict(), allow_changes="schedule")
    sampler.following.follow_run(20)
    assert "now has 20 steps, not 10" in noted()[-1]
    assert take(copy.deepcopy(sampler), 30) == take(sampler, 30) == take(changed, 30)
    assert warned() == []


def short(warned):
    return [warning for warning in warned(short=True) if TOO_SHORT in warning]


@pytest.mark.parametrize("kind", ["value", "percentile", "two metrics", "two falling", "window", "quantile"])
def test_a_short_run_gets_one_warning_with_about_the_right_share(kind, warned):
    sampler = make(kind, 3000, 64, epochs=1)
    unseen = 1 - len(set(take(sampler, 1)[0] + flat(sampler))) / 3000
    (warning,) = short(warned)
    assert float(re.search(r"([\d.]+)% of the data is never seen", warning)[1]) == pytest.approx(100 * unseen, abs=2)
    assert "are repeats" in warning
    assert '"once"' in warning


def test_a_run_that_is_shorter_than_the_data_is_meant_to_be(warned):
    assert len(take(make(size=6400, total_steps=50))) == 100
    assert warned(short=True) == []


def test_other_runs_get_none(warned):
    resumed, first = make(size=3000, micro=64, epochs=1), make(size=3000, micro=64, epochs=3)
    take(first, 1)
    resumed.load_state_dict(first.state_dict())
    unbounded = config(KINDS["value"])
    del unbounded["data_efficiency"]["data_sampling"]["num_epochs"]
    others = [make("plain", total_steps=1), make("once", epochs=1), make(epochs=1, order="deepspeed")]
    for sampler in (resumed, *others, CurriculumSampler(unbounded, 60, 4, scores={"a": scores("a")})):
        assert take(sampler, 1)
    assert short(warned) == []


@pytest.mark.parametrize("kind", [kind for kind, (_, order) in NEW_KINDS.items() if order == "keyed"])
def test_the_deepspeed_order_takes_nothing_new(kind):
    with pytest.raises(ConfigError, match='order is "deepspeed".*has no .*metric \'a\'.*Set order to "keyed"'):
        make(NEW_KINDS[kind][0], order="deepspeed")
    for key, value in (("total_steps", 5), ("allow_changes", ["schedule"])):
        with pytest.raises(ConfigError, match=f"has no {key}"):
            make(order="deepspeed", **{key: value})


ONLY_B_LATER = with_mixture(weights={"a": 1, "b": 0}, stages=[{"from_step": "80%", "weights": {"b": 1}}])


@pytest.mark.parametrize("has_budget", [False, True])
@pytest.mark.parametrize(("before", "after", "steps"), [(8, 2, 280), (2, 8, 220)])
def test_a_stage_stays_at_its_share_of_the_data_when_the_batch_changes(before, after, steps, has_budget):
    def build(batch):
        data = {"sources": {"a": 400, "b": 400}, "num_epochs": 1}
        if has_budget:  # two samples on each rank
            return CurriculumSampler(with_budget(ONLY_B_LATER, 20), None, None, batch // 2, lengths=[10] * 800, **data)
        return CurriculumSampler(ONLY_B_LATER, None, batch, **data)

    first, second, third = build(before), build(after), build(after)
    seen = take(first, 160 if has_budget else 320 // before)
    second.load_state_dict(first.state_dict())
    seen += take(second, 8)
    third.load_state_dict(through_json(second.state_dict()))
    assert third.total_steps == steps
    ids = np.array(flat(seen + take(third)))
    # The stage's first step is the one that ends at 80%.
    assert ((ids < 400).sum(), len(ids), third.curriculum_step) == (640 - after, 800, steps)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["keyed", "once"])
@pytest.mark.parametrize("after", [2, 32])
@pytest.mark.parametrize(
    "schedule",
    [
        metric(low=50, total_curriculum_step="80%", difficulty_step=1),
        lines([1, "50%", "100%"], [60, 100, 70], difficulty_step=1),
        stages([60, 80, 100], ["30%", "60%"]),
    ],
)
def test_thresholds_go_by_the_data_when_the_batch_changes(schedule, after, order):
    def threshold_by_samples(sampler):
        found = {}
        for _ in batches(sampler):
            found[sampler.consumed_samples] = sampler.current_difficulties["a"]
        return found

    first, second, steady = (
        make({"a": schedule}, 1600, batch, 1, order=order, epochs=2) for batch in (8, after, after)
    )
    take(first, 100)
    second.load_state_dict(first.state_dict())
    found, right = threshold_by_samples(second), threshold_by_samples(steady)
    assert found == {samples: threshold for samples, threshold in right.items() if samples > 800}


def test_shares_of_total_steps_stay_steps_when_the_batch_changes():
    first, second = make(SHARE, 600, 4, total_steps=50), make(SHARE, 600, 16, total_steps=50)
    take(first, 20)
    second.load_state_dict(first.state_dict())
    take(second, 2)
    assert (second.current_difficulties, second.total_steps) == ({"a": 64}, 50)


def test_another_number_of_epochs_is_still_another_schedule():
    first = make(SHARE, 600, 4, epochs=2)
    take(first, 20)
    with pytest.raises(CheckpointError, match="allow_changes"):
        make(SHARE, 600, 2, epochs=1).load_state_dict(first.state_dict())
