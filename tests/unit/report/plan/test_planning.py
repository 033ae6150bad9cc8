import json
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from curriculum_sampler import ConfigError, plan

from support import KINDS, NEW_KINDS, config, flat, lines, make, metric, paths, scores, snapshot, stages, take

pytestmark = pytest.mark.usefixtures("made")
LEGACY = "0.19.6-seqlen"
CURRENT = "0.20.3-voc"
CONFIG = f"{LEGACY}/ds_config.json"


def plan_of(metrics, size=2000, batch=16, epochs=2, order=None, drop_last=False, **options):
    given = {name: scores(name, size) for name in metrics}
    return plan(
        config(metrics, epochs=epochs, order=order, dataloader_drop_last=drop_last),
        num_samples=size,
        global_batch_size=batch,
        scores=given,
        **options,
    )


@pytest.mark.parametrize("kind", [kind for kind in KINDS if KINDS[kind]])
def test_a_plan_has_the_figures_of_a_real_run(kind):
    counted, estimated = (plan_of(KINDS[kind], batch=100, exact=exact) for exact in (True, False))
    sampler = make(kind, 2000, 100, 1, epochs=2)
    visits = Counter()
    easiest = None
    for stage, estimate in zip(counted["stages"], estimated["stages"], strict=True):
        visits.update(flat(take(sampler, stage["last_step"] - stage["first_step"] + 1)))
        clusters = sampler.cursor.position.order.block.clusters
        easiest = easiest or clusters.members(0).tolist()
        assert stage["difficulties"] == sampler.current_difficulties
        assert (stage["pool_size"], stage["clusters"]) == (clusters.pool_size, clusters.admitted.sum())
        assert stage["easiest_visits"] == pytest.approx(sum(visits[sample] for sample in easiest) / len(easiest))
        assert stage["never_seen_share"] == pytest.approx(1 - len(visits) / 2000)
        assert estimate["easiest_visits"] == pytest.approx(stage["easiest_visits"], rel=0.1)
        assert estimate["never_seen_share"] == pytest.approx(stage["never_seen_share"], abs=0.02)
    assert (sampler.curriculum_step, sampler.epoch) == (counted["steps"], 2)


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        (metric(), {}, []),
        (stages([1, 100], [1]), {"batch": 64}, ["fewer than a batch"]),
        (metric(low=70, total_curriculum_step=1200), {"epochs": 4}, ["longer than the run"]),
        (metric(high=90), {}, ["never admits everything"]),
        (metric(low=100), {}, ["filters nothing"]),
        (stages([2, 100], [80]), {}, ["Heavy repetition"]),
        (
            metric(total_curriculum_step=120),
            {"epochs": 1},
            ['draws of its 125 steps are repeats. Set "order" to "once"'],
        ),
        (metric(total_curriculum_step=120), {"epochs": 1, "order": "once"}, []),
        (
            metric(),
            {"steps": 15, "size": 6400},
            [],
        ),
        (metric(), {"steps": 15, "order": "once"}, []),
        (metric("percentile", 70, total_curriculum_step=1200), {"epochs": 4}, ["at 80%, not 100%"]),
        (metric(low=10, high=80, easy="high"), {}, ["minimum of 'a', 10, never admits everything"]),
        (lines([1, "80%", "100%"], [100, 100, 20]), {}, []),
        (lines([1, "80%", "100%"], [100, 100, 1], difficulty_step=1), {"batch": 64}, ["At step 64 the pool has"]),
    ],
)
def test_each_mistake_gets_its_warning_alone(settings, options, expected):
    warnings = plan_of({"a": settings}, **options)["warnings"]
    assert len(warnings) == len(expected)
    assert all(part in warning for part, warning in zip(expected, warnings, strict=True))


@pytest.mark.slow
def test_plan_on_the_command_line(command):
    files = snapshot(".")
    result = json.loads(command("plan", "0.19.6-two-metrics/ds_config.json", "--json"))
    assert (result["num_samples"], result["global_batch_size"], result["steps"]) == (1000, 16, 630)
    assert snapshot(".") == files
    assert "longer than the run" in command("plan", CONFIG, "--steps", 9, "--fail-on-warning", code=1)
    assert "10,000,000,000 steps of 64" in command("plan", CONFIG, "--steps", 10**10, "--global-batch-size", 64)
    for name, start in (("p.png", b"\x89PNG"), ("p.svg", b"<?xml")):
        command("plan", f"{CURRENT}/ds_config.json", "--plot", name)
        assert Path(name).read_bytes().startswith(start)
    assert ".png or .svg" in command("plan", CONFIG, "--plot", "p.gif", code=1)
    assert "nowhere\\n.json" in command("plan", "nowhere\n.json", code=1)


def test_a_metrics_name_is_text_in_a_plot():
    plan_of({"$\\bad{$ <b>": metric()}, plot="p.svg")
    assert "<b>" not in Path("p.svg").read_text()


@pytest.mark.slow
def test_too_many_stages_are_refused_before_any_is_worked_out():
    fine = config({"a": metric(low=1, high=10**5, difficulty_step=1, total_curriculum_step=10**5)})
    with pytest.raises(ConfigError, match="20,001 stages .different pools: 20,001.*difficulty_step"):
        plan(fine, global_batch_size=8, scores={"a": np.arange(10**5)})


@pytest.mark.slow
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("kind", [*(kind for kind in NEW_KINDS if "mixture" not in kind), "slow"])
def test_a_plan_knows_the_newer_kinds_of_run(kind, drop_last):
    metrics, order = NEW_KINDS.get(kind) or ({"a": metric(low=0, total_curriculum_step="90%")}, "once")
    counted, estimated = (
        plan_of(metrics, batch=90, epochs=3, order=order, drop_last=drop_last, exact=exact) for exact in (True, False)
    )
    sampler = make(metrics, 2000, 90, 1, order=order, drop_last=drop_last)
    seen = set()
    for stage, estimate in zip(counted["stages"], estimated["stages"], strict=True):
        for _ in range(stage["first_step"], stage["last_step"] + 1):
            seen.update(*take(sampler, 1))
            assert stage["difficulties"] == sampler.current_difficulties
        assert stage["never_seen_share"] == pytest.approx(1 - len(seen) / 2000)
        assert estimate["easiest_visits"] == pytest.approx(stage["easiest_visits"], rel=0.15)
        assert estimate["never_seen_share"] == pytest.approx(stage["never_seen_share"], abs=0.02)
    assert sampler.epoch == 3
    assert any(stage["runs_ahead"] for stage in counted["stages"]) >= (kind == "slow")


def test_the_table_has_units_and_the_longest_stage(command):
    settings = lines([1, 40, 900, 940], [10, 50, 50, 100], "percentile", 1) | paths("index", "voc")
    Path("c.json").write_text(json.dumps(config({"voc": settings}, train_batch_size=8)))
    printed = command("plan", "c.json", "--steps", 950)
    assert "voc (percentile)" in printed
    assert ["40-900", "50%", "500"] in [line.split()[:3] for line in printed.splitlines()]


def test_steps_are_the_run_unless_the_config_has_total_steps():
    whole = config({"a": metric(total_curriculum_step="50%")}, train_batch_size=8)
    given = {"a": scores("a")}
    sampling = whole["data_efficiency"]["data_sampling"]
    assert plan(whole, 80, scores=given)["stages"][-1]["first_step"] == 40
    del sampling["num_epochs"]
    with pytest.raises(ConfigError, match="no length. Pass --steps"):
        plan(whole, scores=given)
    sampling["total_steps"] = 20
    assert [plan(whole, steps, scores=given)["steps"] for steps in (None, 80, 15)] == [20, 20, 15]
    assert plan(whole, 15, scores=given)["stages"][-1]["first_step"] == 10


def test_a_control_character_in_a_name_leaves_the_svg_whole(tmp_path):
    name = "a\x01\x1b<b>"
    plan(config({name: metric()}), 9, global_batch_size=4, scores={name: range(50)}, plot=tmp_path / "plan.svg")
    assert "svg" in ElementTree.parse(tmp_path / "plan.svg").getroot().tag


def test_the_picture_has_an_axis_of_tokens_where_they_are_the_clock(tmp_path):
    data = {"num_samples": 500, "global_batch_size": 10, "lengths": [1000] * 500}
    plan({"data_sampling": {"total_tokens": "2M"}}, plot=tmp_path / "tokens.svg", **data)
    plan({"data_sampling": {"total_steps": 200}}, plot=tmp_path / "steps.svg", **data)
    assert "1.5M" in (tmp_path / "tokens.svg").read_text()
    assert "1.5M" not in (tmp_path / "steps.svg").read_text()
