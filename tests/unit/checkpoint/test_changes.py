"""`allow_changes={"schedule"}` in the keyed order. The "once" order has its own tests."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler import CheckpointError, ConfigError, CurriculumLoader, CurriculumSampler
from curriculum_sampler.checkpoint.files import read_state

from support import (
    KINDS,
    QUANTILE,
    flat,
    lines,
    make,
    metric,
    parts_of,
    scheduled_at,
    scores,
    stages,
    take,
    through_json,
)

LONGER = {"a": metric(total_curriculum_step=80)}


def saved(kind="value", count=14, size=60, **options):
    sampler = make(kind, size, **options)
    take(sampler, count)
    return sampler.state_dict()


def test_a_longer_ramp_goes_on_with_every_pass(noted, warned):
    first, second = make(size=4000, micro=16), make(LONGER, 4000, 16)
    before = flat(take(first, 16))
    with pytest.raises(CheckpointError, match='12 in the checkpoint and 80 here.*allow_changes={"schedule"}.*strict'):
        second.load_state_dict(first.state_dict())
    CurriculumLoader(range(4000), second).load_state_dict(first.state_dict(), allow_changes={"schedule"})
    assert "after step 8 under a new schedule" in noted()[0]
    after = flat(take(second, 30))
    assert (second.curriculum_step, second.current_difficulties) == (23, {"a": 40})
    assert max(Counter(before + after).values()) == 1
    assert scores("a", 4000)[after].max() == 40
    assert warned() == []


def test_only_a_cluster_that_is_split_starts_again():
    state, sampler = (
        saved({"a": stages([30, 60, 100], [2, 4])}),
        make({"a": stages([45], [])}, allow_changes=["schedule"]),
    )
    sampler.load_state_dict(state)
    take(sampler, 1)
    keys, (first, second, third) = (parts_of(each)["source"]["cluster_keys"] for each in (sampler.state_dict(), state))
    assert (len(keys), keys[0], keys[3], second in keys) == (4, first, third, False)


VALUES = [metric(low=40), metric(low=45, total_curriculum_step=30, difficulty_step=5), stages([90, 50], [9])]
VALUES += [metric(low=60, window=55), lines([1, "50%"], [100, 55], window=70), metric(low=40, high=80, window=90)]
SHARES = [
    metric("percentile", 60),
    metric("percentile", 40, 50, difficulty_step=5),
    metric("percentile", 70, window=65),
]


@pytest.mark.slow
@given(st.data(), st.sampled_from([{"a": VALUES}, {"a": SHARES}, {"a": VALUES, "b": SHARES}]))
def test_a_run_that_changes_often_resumes_at_every_batch(data, choices):
    state, rest_of_step = None, []
    for _ in range(4):
        metrics = {name: data.draw(st.sampled_from(each)) for name, each in choices.items()}
        sampler, reloaded = make(metrics, 200, allow_changes={"schedule"}), make(metrics, 200)
        if state:
            sampler.load_state_dict(state)
        for number in range(data.draw(st.integers(0, 9))):
            reloaded.load_state_dict(through_json(sampler.state_dict()))
            batch = take(sampler, 1)
            assert take(reloaded, 1) == batch
            assert number > 0 or rest_of_step in ([], batch)
            assert reloaded.state_dict() == sampler.state_dict()
        state = through_json(sampler.state_dict())
        rest_of_step = take(sampler, state["step_samples"] > 0)
        if sampler.curriculum_step > 9:
            take(sampler, 1)
            pool = sampler.cursor.position.order.block.clusters.pool()
            fresh = make(metrics, 200)
            fresh.skip(sampler.curriculum_step)
            assert sampler.current_difficulties == scheduled_at(sampler, sampler.curriculum_step)
            assert sorted(pool) == sorted(fresh.cursor.position.order.block.clusters.pool())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"seed": 5}, "the seed"),
        ({"size": 59}, "num_samples"),
        ({"order": "once"}, 'order is "keyed" in the checkpoint and "once" here'),
        ({"kind": {"a": metric(easy="high")}}, "easy 'low' in the checkpoint and 'high' here"),
        ({"kind": {"a": metric("percentile")}}, "difficulty_type"),
        ({"kind": KINDS["two metrics"]}, "metrics are"),
    ],
)
def test_all_else_is_still_refused_and_changes_nothing(options, named):
    sampler, twin = (make(**{"kind": LONGER, **options}, allow_changes=["schedule", "mixture"]) for _ in range(2))
    with pytest.raises(CheckpointError, match=named) as refusal:
        sampler.load_state_dict(saved())
    assert "allow_changes" not in str(refusal.value)
    assert take(sampler) == take(twin)


def test_the_argument_replaces_the_default():
    for words in ((), ["mixture"]):
        with pytest.raises(CheckpointError, match="total_curriculum_step"):
            make(LONGER, allow_changes=["schedule"]).load_state_dict(saved(), allow_changes=words)


def test_a_checkpoint_in_deepspeeds_order_takes_nothing_new(made):
    with pytest.raises(CheckpointError, match='"deepspeed" order.*no change of schedule'):
        make(LONGER).load_state_dict(saved(order="deepspeed"), allow_changes=["schedule"])
    with pytest.raises(CheckpointError, match='"deepspeed" order, which has no total_steps'):
        make(total_steps=50).load_state_dict(saved(order="deepspeed"))
    sampler = CurriculumSampler("0.20.3-voc/ds_config.json", 1000, total_steps=500)
    with pytest.raises(CheckpointError, match='"deepspeed" order, which has no total_steps'):
        sampler.load_state_dict(read_state("0.20.3-voc/data_sampler.pt")[1])


def test_an_override_joins_once_with_a_whole_pass():
    sampler = make({"a": QUANTILE}, order="once")
    sampler.load_state_dict(saved(), strict=False)
    assert (sampler.curriculum_step, set(flat(sampler))) == (7, set(range(60)))


@pytest.mark.parametrize(
    ("words", "named"),
    [({"schedules"}, "'schedules'.*Did you mean 'schedule'"), (True, "True.*set of words"), ([[]], "known")],
)
def test_an_unknown_word(words, named):
    with pytest.raises(ConfigError, match=f"allow_changes .*{named}"):
        make(allow_changes=words)
    with pytest.raises(ConfigError, match=named):
        make().load_state_dict(saved(), allow_changes=words)
