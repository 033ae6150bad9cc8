import json
import re
from pathlib import Path

import numpy as np
import pytest

from curriculum_sampler import ConfigError, CurriculumSampler, compare, one_pass, write_index
from curriculum_sampler.report.compare.speedup import judge

from support import config, flat, metric, parts_of, paths, scores, take, with_budget, with_mixture

SIZE = 200
DATA = {"micro_batch_size": 4, "scores": {"a": np.arange(SIZE)}}
STEPS = np.arange(1.0, 51)


def run(train, settings=None, **options):
    return compare(train, settings or one_pass("a", start=0.1, ramp="90%"), SIZE, **DATA | options)


def at_speeds(speeds, sign=1):
    def train(sampler, seed):
        noise, speed = np.random.default_rng([seed, len(sampler.arm)]), speeds.get(sampler.arm, 1)
        speed = speed[seed] if isinstance(speed, list) else speed
        return zip(STEPS, sign * (1 / (speed * STEPS) + noise.normal(0, 1e-4, 50)), strict=True)

    return train


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_it_finds_a_gain_and_a_loss(sign, capsys, tmp_path):
    result = run(
        at_speeds({"curriculum": 2, "reversed": 0.5}, sign), higher_is_better=sign < 0, plot=tmp_path / "p.svg"
    )
    arms = result["arms"]
    assert {name: arm["speedup"] for name, arm in arms.items()} == pytest.approx(
        {"curriculum": 2, "shuffle": 1, "random scores": 1, "reversed": 0.5}, rel=0.05
    )
    assert [arm["verdict"] for arm in arms.values()] == ["faster", *["no clear difference"] * 2, "slower"]
    assert 1 < arms["curriculum"]["interval"][0] <= arms["curriculum"]["speedup"] <= arms["curriculum"]["interval"][1]
    assert re.search(r"reversed +0.5\dx .* 0 of 5 .* slower", capsys.readouterr().out)
    assert (result["verdict"], json.loads(json.dumps(result))) == ("faster", result)
    assert "reversed" in (tmp_path / "p.svg").read_text()


def test_a_seed_that_never_gets_there_counts_against_its_arm():
    result = run(at_speeds({"curriculum": [3, 3, 3, 0.5, 0.5]}))
    assert (result["verdict"], result["arms"]["curriculum"]["reached"]) == ("no clear difference", 3)
    assert max(result["arms"]["curriculum"]["speedups"][3:]) < 1


def test_a_quick_start_that_ends_worse_is_not_faster():
    def train(sampler, seed):
        return zip(STEPS, np.maximum(0.1 / STEPS, 0.05) if sampler.arm == "curriculum" else 1 / STEPS, strict=True)

    assert run(train)["verdict"] == "slower"


NOISES = {
    "no learning": lambda draw: draw.normal(size=50),
    "a slope": lambda draw: -STEPS + draw.normal(0, 3, 50),
    "a plateau": lambda draw: np.exp(-STEPS / 3) + draw.normal(0, 0.01, 50),
    "a walk": lambda draw: draw.normal(-0.3, 1, 50).cumsum(),
    "a level per run": lambda draw: np.exp(-STEPS / 5) + draw.normal(0, 0.05),
    "a speed per run": lambda draw: 1 / (STEPS * draw.lognormal(0, 0.3)),
    "coarse values": lambda draw: np.round(3 / STEPS + draw.normal(0, 0.3, 50)),
}


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [3, 5, 12])
@pytest.mark.parametrize("noise", NOISES)
def test_pure_noise_is_no_clear_difference(noise, seeds):
    draw = np.random.default_rng(seeds)

    def curves():
        return [np.column_stack([STEPS, NOISES[noise](draw)]) for _ in range(seeds)]

    assert sum(judge(curves(), curves())["verdict"] != "no clear difference" for _ in range(300)) <= 15


def batches_by_arm(settings=None, count=50, **options):
    seen = {}

    def train(sampler, seed):
        seen[sampler.arm, seed] = take(sampler, count), sampler.state_dict()
        yield 1, 0

    run(train, settings, seeds=[7, 8, 9], **options)
    return seen


def test_the_arms():
    seen = batches_by_arm()
    assert seen["curriculum", 7][0] == take(
        CurriculumSampler(one_pass("a", start=0.1, ramp="90%", seed=7), SIZE, **DATA)
    )
    assert seen["shuffle", 8][0] == take(CurriculumSampler(None, SIZE, 4, seed=8), 50)
    assert seen["reversed", 7][0] == [[SIZE - 1 - id_ for id_ in batch] for batch in seen["curriculum", 7][0]]
    starts = [flat(seen["random scores", seed][0][:5]) for seed in (7, 8)]
    assert all(60 < np.mean(ids) < 140 for ids in starts)
    assert len(set(starts[0]) & set(starts[1])) < 10


def test_controls_keep_the_pacing_of_an_index_with_ties(tmp_path):
    write_index(scores("a", SIZE) // 30, tmp_path, "a")
    for each in (metric(low=0, high=3, difficulty_step=1), metric("quantile", 0.1, 1, difficulty_step=0.1)):
        seen = batches_by_arm(config({"a": each | paths(tmp_path, "a")}), scores=None)
        assert (
            len(
                {
                    str(parts_of(state)["source"]["cluster_sizes"])
                    for (arm, _), (_, state) in seen.items()
                    if arm != "shuffle"
                }
            )
            == 1
        )
        assert min(scores("a", SIZE)[seen["reversed", 7][0][0]]) >= 60


def test_every_arm_keeps_a_mixture_and_a_budget():
    own = {"y": {"curriculum_metrics": {"b": metric()}}}
    mixed = with_mixture(config({"a": metric(low=30)}), weights={"x": 3, "y": 1}, sources=own)
    data = {"sources": {"x": 150, "y": 50}, "scores": {"a": np.arange(SIZE), "y/b": np.arange(50)}}
    assert {sum(id_ < 150 for id_ in flat(ids)) for ids, _ in batches_by_arm(mixed, **data).values()} == {150}
    seen = batches_by_arm(with_budget(one_pass("a"), 100), 5, lengths=[10] * SIZE)
    assert {len(ids[0]) for ids, _ in seen.values()} == {10}
    seen = batches_by_arm(with_budget(None, 100), 1, lengths=[10] * SIZE, baseline={"train_batch_size": 4})
    assert {arm: len(ids[0]) for (arm, _), (ids, _) in seen.items()} == {"curriculum": 10, "shuffle": 4}


def test_runs_of_another_train_are_not_used(tmp_path):
    def verdict(speed, **options):
        return run(at_speeds({"curriculum": speed}), folder=tmp_path, **options)["verdict"]

    assert [verdict(2), verdict(0.5), verdict(2)] == ["faster", "slower", "faster"]
    assert len(list(tmp_path.iterdir())) == 2 * 20
    assert [verdict(2, version="1"), verdict(0.5, version="1"), verdict(0.5, version="2")] == [
        "faster",
        "faster",
        "slower",
    ]


def test_a_killed_comparison_goes_on(tmp_path, noted, warned):
    calls, steady = [], at_speeds({"curriculum": 2})

    def train(sampler, seed):
        calls.append(seed)
        if len(calls) == 7:
            raise KeyboardInterrupt
        return steady(sampler, seed)

    with pytest.raises(KeyboardInterrupt):
        run(train, folder=tmp_path)
    next(tmp_path.iterdir()).write_text("[[1,")
    assert run(train, folder=tmp_path) == run(steady)
    assert (len(calls), any("damaged" in each for each in noted())) == (7 + 15, True)
    run(train, one_pass("a", start=0.2), folder=tmp_path)
    assert len(calls) == 22 + 15
    assert all("finished runs are kept" in each for each in warned())


@pytest.mark.parametrize(
    ("pairs", "named"),
    [
        ([], "yields nothing"),
        (None, "returned None"),
        ([(1, float("nan"))], "NaN"),
        ([(10**400, 1)], "too large for a float"),
        ([(1, -(10**400))], "too large for a float"),
        ([(2, 1), (1, 1)], "falls from 2 to 1"),
        ([(0, 1)], "every cost is 0"),
        ([0.5], "yields 0.5"),
        ([(1, "0.5")], "pair of numbers"),
    ],
)
def test_a_bad_run_is_named_and_loses_no_other(pairs, named, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(ConfigError, match=f"arm 'reversed', seed 0.*{named}.*folder=") as caught:
        run(lambda sampler, seed: pairs if sampler.arm == "reversed" else [(0, 2), (1, 1)])
    assert len(list(Path(caught.value.remedy.split("'")[-2]).iterdir())) == 3


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"seeds": 2}, "too few"),
        ({"seeds": [1, 1, 1]}, "too few"),
        ({"seed": 3}, "seeds="),
        ({"plot": "p.pdf"}, ".png"),
        ({"folder": __file__}, "Cannot write"),
        ({"settings": {"train_batch_size": 4}}, "no curriculum"),
    ],
)
def test_bad_arguments_fail_before_any_training(options, named):
    with pytest.raises(ConfigError, match=named):
        run(lambda sampler, seed: pytest.fail("it trains"), **options)


def test_a_folder_notices_a_changed_custom_schedule(tmp_path):
    trained = []

    def train(sampler, seed):
        trained.append(sampler.arm)
        yield 1, max(flat(take(sampler, 9)))

    def hardest_seen(schedule):
        trained.clear()
        whole = config({"a": metric(schedule="custom")})
        result = run(train, whole, seeds=3, folder=tmp_path, schedules={"a": schedule})
        return result["arms"]["curriculum"]["last_value"]

    assert hardest_seen(lambda step: 20) == 20
    assert (hardest_seen(lambda step: 20 if step < 10 else 1 / 0), trained) == (20, [])
    assert hardest_seen(lambda step: 20 if step < 5 else 150) > 100
    assert set(trained) == {"curriculum", "random scores", "reversed"}


def test_weights_are_compared_with_a_shuffle_that_has_none():
    seen = {}

    def train(sampler, seed):
        seen[sampler.arm] = np.bincount(flat(sampler), minlength=SIZE).tolist()
        return zip(STEPS, 1 / STEPS, strict=True)

    weights = [2, 0] * (SIZE // 2)
    compare(train, None, SIZE, micro_batch_size=4, sample_weights=weights, num_epochs=1)
    assert seen == {"curriculum": weights, "shuffle": [1] * SIZE}
