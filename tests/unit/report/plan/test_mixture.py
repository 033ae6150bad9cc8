import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from curriculum_sampler import ConfigError, CurriculumSampler, batches, plan

from support import ROOT, config, metric, scores, take, with_budget, with_mixture, with_sampling_keys

SIZES = {"web": 600, "code": 300, "math": 100}
KEYS = {"weights": {"web": 6, "code": 3, "math": 1}}
KEYS["stages"] = [{"from_step": "80%", "ramp_steps": 10, "weights": {"web": 2, "code": 4, "math": 4}}]
DATA = {"sources": SIZES, "scores": {"a": scores("a", 1000)}, "lengths": scores("lengths", 1000)}


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["samples", "tokens"])
@pytest.mark.parametrize("whole", [None, config(), config(order="once"), with_budget(None, 900, lookahead=32)])
def test_a_plan_counts_the_run_and_its_estimate_is_close(whole, unit):
    whole = with_mixture(whole, unit=unit, **KEYS, sources={"code": {"max_epochs": 3}}) | {"train_batch_size": 16}
    sampler = CurriculumSampler(whole, total_steps=300, **DATA)
    take(sampler)
    counted, estimated = (plan(whole, 300, exact=exact, **DATA) for exact in (True, False))
    sources = counted["mixture"]["sources"]
    assert {name: each["samples"] for name, each in sources.items()} == sampler.consumed_by_source
    assert (sum(each["tokens"] for each in sources.values()), sources["code"]["passes"]) == (sampler.consumed_tokens, 3)
    assert [(each["first_step"], each["last_step"]) for each in counted["mixture"]["stages"]] == [(1, 239), (240, 300)]
    for name, each in estimated["mixture"]["sources"].items():
        assert each == pytest.approx(sources[name], rel=0.05)
    for result in (counted, estimated):
        assert any(each.startswith("Source 'math' is repeated") for each in result["warnings"])
        assert not any("'code' is repeated" in each for each in result["warnings"])
    assert estimated["never_seen_share"] == pytest.approx(counted["never_seen_share"], abs=0.02)


@pytest.mark.parametrize("exact", [True, False])
def test_a_run_that_its_caps_end(exact, warned):
    whole = with_mixture(sources={name: {"max_epochs": 1} for name in SIZES}) | {"train_batch_size": 16}
    result = plan(whole, 500, sources=SIZES, exact=exact)
    assert (result["steps"], warned()) == (62, []) and "ends after step 62 of 500" in result["warnings"][0]
    with pytest.raises(ConfigError, match="ends at step 62.*max_epochs"):
        list(batches(whole, 60, 70, sources=SIZES))


def test_the_commands(made, command):
    path = ROOT / "configs" / "mixture.json"
    assert "80-100     web             23.8%       80    0.13" in command("plan", path)
    sampler = CurriculumSampler(path)
    sampler.skip(89)
    Path("state.json").write_text(json.dumps(sampler.state_dict()))
    ids = take(sampler, 1)[0]
    names = np.repeat(list(SIZES), list(SIZES.values()))
    assert " ".join(f"{names[sample]}:{sample}" for sample in ids) in command("batches", path, "--steps", 90)
    found = json.loads(command("batches", path, "--steps", 90, "--json", "--checkpoint", "state.json"))
    assert (found["sources"], found["weights"]) == (names[ids].tolist(), sampler.current_weights)
    assert json.loads(command("inspect", "state.json", "--config", path, "--json"))["resumes_exactly"]
    Path("other.json").write_text(path.read_text().replace('"web": 6,', '"web": 5,'))
    assert "weights differ" in command("inspect", "state.json", "--config", "other.json", code=1)
    assert "under a new mixture" in command(
        "inspect", "state.json", "--config", "other.json", "--allow-changes", "mixture"
    )


def test_names_are_text(tmp_path, command):
    names = ["$x_{$", "_hidden", "<b>&\x1b[2J\n", *map(str, range(12))]
    sources = {name: {"num_samples": 99 - place} for place, name in enumerate(names)}
    sources[names[2]]["curriculum_metrics"] = {"m\x07": metric(clustering_type="single_cluster")}
    path = tmp_path / "c.json"
    path.write_text(json.dumps(with_mixture(sources=sources) | {"train_batch_size": 8}))
    printed = command("plan", path, "--steps", 50, "--plot", tmp_path / "p.svg") + command(
        "batches", path, "--steps", "1-9"
    )
    assert "\x1b" not in printed and "<b>&\\x1b[2J\\n" in printed
    assert ElementTree.parse(tmp_path / "p.svg") and "_hidden" in (tmp_path / "p.svg").read_text()


@pytest.mark.slow
def test_two_trillion_tokens_are_planned_and_looked_up():
    sizes = {"web": 400_000_000, "math": 20_000_000}
    anneal = {"from_step": "90%", "weights": {"web": 1, "math": 1}}
    whole = with_mixture(weights={"web": 19, "math": 1}, stages=[anneal], sources={"math": {"max_epochs": 2}})
    whole = with_sampling_keys(whole, total_tokens="2T") | {"train_batch_size": 1024}
    data = {"sources": sizes, "lengths": np.broadcast_to(4096, sum(sizes.values()))}
    (warning,) = [each for each in plan(whole, **data)["warnings"] if "'math'" in each]
    assert "max_epochs" in warning
    early, late = (next(batches(whole, step, **data))["sources"] for step in (400_000, 470_000))
    assert (early.count("math"), late.count("math")) in ((51, 0), (52, 0))
