"""`plan`, `batches` and `inspect` under a token budget."""

import json
from pathlib import Path

import numpy as np
import pytest

from curriculum_sampler import CurriculumSampler, batches, plan

from support import ROOT, config, flat, metric, take, with_budget

LENGTHS = np.clip(np.random.default_rng(0).lognormal(4, 0.8, 6000), 1, 500).astype(int)
RAMP = {"a": metric(low=30, high=500, total_curriculum_step=120, difficulty_step=50)}


@pytest.mark.slow
@pytest.mark.parametrize("cost", ["padded", "packed"])
@pytest.mark.parametrize("order", [None, "keyed", "once"])
def test_a_plan_has_the_figures_of_a_real_run(order, cost):
    whole = with_budget(order and config(RAMP, order=order), 1024, cost=cost) | {"gradient_accumulation_steps": 2}
    given = {"scores": {"a": LENGTHS}, "lengths": LENGTHS}
    sampler = CurriculumSampler(whole, 6000, num_epochs=2, **given)
    counted, estimated = (plan(whole, len(sampler), exact=exact, **given) for exact in (True, False))
    for stage in counted["stages"]:
        steps = stage["last_step"] - stage["first_step"] + 1
        ids = flat(take(sampler, 2 * steps))
        assert stage["difficulties"] == sampler.current_difficulties
        assert stage["samples_per_step"] == pytest.approx(len(ids) / steps)
        assert stage["tokens_per_step"] == pytest.approx(LENGTHS[ids].sum() / steps) == stage["fill"] * 2048
    assert counted["tokens_per_step"] == pytest.approx(sampler.consumed_tokens / sampler.curriculum_step)
    assert (counted["real_share"] < 1) == (cost == "padded")
    for key, error in (("samples_per_step", 0.1), ("fill", 0.03), ("real_share", 0.03)):
        assert estimated[key] == pytest.approx(counted[key], rel=error)


def test_batches_gives_each_ranks_micro_batches():
    whole = with_budget(config(RAMP), 1024) | {"gradient_accumulation_steps": 2}
    given = {"scores": {"a": LENGTHS}, "lengths": LENGTHS}
    run = take(CurriculumSampler(whole, 6000, rank=1, world_size=3, **given), 60)
    for rank in (1, None):
        (step,) = batches(whole, 30, rank=rank, world_size=3, **given)
        assert step["micro_batches"][slice(None) if rank else slice(1, None, 3)] == run[58:]
        assert (step["indices"], sum(step["tokens"])) == (flat(step["micro_batches"]), LENGTHS[step["indices"]].sum())


def test_on_the_command_line(made, command):
    path = ROOT / "configs" / "token_budget.json"
    printed = command("plan", path, "--plot", "p.png")
    assert "of 2 x 4,096 tokens" in printed
    assert "tokens/step" in printed and "of the padded tokens are real" in printed
    assert "it varies" in command("plan", path, "--global-batch-size", 8, code=1)
    sampler = CurriculumSampler(path, 1000, rank=0, world_size=2)
    take(sampler, 2)
    Path("s.json").write_text(json.dumps(sampler.state_dict()))
    report = json.loads(command("inspect", "s.json", "--config", path, "--json"))
    assert (report["resumes_exactly"], report["batches_per_step"], report["max_tokens"]) == (True, 4, 4096)
    lines = command("batches", path, "--steps", 2, "--checkpoint", "s.json").splitlines()
    assert (len(lines), [*map(int, lines[1].partition(":")[2].split())]) == (5, take(sampler, 1)[0])
