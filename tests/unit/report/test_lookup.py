import json
from pathlib import Path

import pytest

import curriculum_sampler
from curriculum_sampler import CurriculumSampler

from support import ORDERS, config, flat, make, scores, take

pytestmark = pytest.mark.usefixtures("made")
LEGACY = "0.19.6-seqlen"
CONFIG = f"{LEGACY}/ds_config.json"


def lines(printed):
    return [json.loads(line) for line in printed.splitlines()]


def test_batches_are_those_of_training(command):
    sampler = CurriculumSampler(CONFIG, 1000)
    run = [flat(take(sampler, 4)) for _ in range(72)]
    found = lines(command("batches", CONFIG, "--steps", "70-72", "--json"))
    assert [(line["step"], line["indices"]) for line in found] == [(step, run[step - 1]) for step in (70, 71, 72)]
    assert found[0]["difficulties"] == sampler.current_difficulties
    assert command("batches", CONFIG, "--steps", 1).split(": ")[1].split() == list(map(str, run[0]))
    (own,) = lines(command("batches", CONFIG, "--steps", 70, "--rank", 1, "--world-size", 2, "--json"))
    assert own["indices"] == flat(take(CurriculumSampler(CONFIG, 1000, 4, 2, 1, 2), 140)[-2:])
    sample, *_ = run[0]
    saw = lines(command("batches", CONFIG, "--steps", "1-72", "--sample", sample, "--json"))
    assert [line["step"] for line in saw] == [step for step, batch in enumerate(run, 1) if sample in batch]
    assert "ends at step 630" in command("batches", CONFIG, "--steps", "630-631", code=1)
    assert "--world-size" in command("batches", CONFIG, "--steps", 1, "--rank", 1, code=1)


def test_batches_from_a_checkpoint(command):
    job = ["batches", CONFIG, "--checkpoint", f"{LEGACY}/data_sampler.pt", "--json", "--steps"]
    resumed = json.loads(Path(LEGACY, "batches.json").read_text())["uninterrupted"][-200:]
    assert flat(line["indices"] for line in lines(command(*job, "27-28"))) == flat(resumed[3:11])
    assert "begun step 26" in command(*job, 26, code=1)


@pytest.mark.parametrize("order", ORDERS)
def test_batches_as_a_function(order):
    found = curriculum_sampler.batches(config(order=order), 9, 24, global_batch_size=8, scores={"a": scores("a")})
    assert flat(batch["indices"] for batch in found) == flat(take(make(order=order))[16:])


def test_a_state_need_not_be_saved_first():
    sampler = make()
    take(sampler, 6)
    state, data = sampler.state_dict(), {"num_samples": 60, "scores": {"a": scores("a")}}
    report = curriculum_sampler.inspect(state, config(), **data)
    assert (report["path"], report["loads"]) == (None, True)
    (found,) = curriculum_sampler.batches(config(), 4, checkpoint={"model": {}, "sampler": state}, **data)
    assert found["indices"] == flat(take(sampler, 2))
    with pytest.raises(curriculum_sampler.CheckpointError, match="holds no sampler state"):
        curriculum_sampler.inspect({"model": {}})
    with pytest.raises(curriculum_sampler.CheckpointError, match="The checkpoint is already in our format"):
        curriculum_sampler.recover(state, config=config(), **data)
