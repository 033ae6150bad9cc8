import json
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

import curriculum_sampler
from curriculum_sampler import CurriculumSampler, plan

from support import KINDS, ORDERS, config, flat, make, metric, python, scores, snapshot, stages, take

pytestmark = pytest.mark.usefixtures("made")
LEGACY, CURRENT = "0.19.6-seqlen", "0.20.3-voc"
CONFIG = f"{LEGACY}/ds_config.json"


def plan_of(metrics, size=2000, batch=16, epochs=2, **options):
    given = {name: scores(name, size) for name in metrics}
    return plan(config(metrics, epochs=epochs), num_samples=size, global_batch_size=batch, scores=given, **options)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if KINDS[kind]])
def test_a_plan_has_the_figures_of_a_real_run(kind):
    counted, estimated = (plan_of(KINDS[kind], batch=100, exact=exact) for exact in (True, False))
    sampler, visits, easiest = make(kind, 2000, 100, 1, epochs=2), Counter(), None
    for stage, estimate in zip(counted["stages"], estimated["stages"], strict=True):
        visits.update(flat(take(sampler, stage["last_step"] - stage["first_step"] + 1)))
        clusters = sampler.cursor.position.source.block.clusters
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
        (metric(total_curriculum_step=120), {"epochs": 1}, ["never seen"]),
    ],
)
def test_each_mistake_gets_its_warning_alone(settings, options, expected):
    warnings = plan_of({"a": settings}, **options)["warnings"]
    assert len(warnings) == len(expected)
    assert all(part in warning for part, warning in zip(expected, warnings, strict=True))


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
    saw = lines(command("batches", CONFIG, "--steps", "1-72", "--sample", run[0][0], "--json"))
    assert [line["step"] for line in saw] == [step for step, batch in enumerate(run, 1) if run[0][0] in batch]
    assert "ends at step 630" in command("batches", CONFIG, "--steps", "630-631", code=1)
    assert "--world-size" in command("batches", CONFIG, "--steps", 1, "--rank", 1, code=1)


def test_batches_from_a_checkpoint(command):
    job = ["batches", CONFIG, "--checkpoint", f"{LEGACY}/data_sampler.pt", "--json", "--steps"]
    resumed = json.loads(Path(LEGACY, "batches.json").read_text())["after_deepspeed_resume"]
    assert flat(line["indices"] for line in lines(command(*job, "27-28"))) == flat(resumed[3:11])
    assert "begun step 26" in command(*job, 26, code=1)


@pytest.mark.parametrize("order", ORDERS)
def test_batches_as_a_function(order):
    found = curriculum_sampler.batches(config(order=order), 9, 24, global_batch_size=8, scores={"a": scores("a")})
    assert flat(batch["indices"] for batch in found) == flat(take(make(order=order))[16:])


def test_inspect_an_index(command):
    true = sorted(json.loads(Path("scores.json").read_text())["seqlen"])
    for path in ("index/seqlen", "index-0.8.0", "index/seqlen/seqlen_index_to_metric.bin"):
        report = json.loads(command("inspect", path, "--json"))
        assert (report["samples"], report["id_dtype"], report["quantiles"]["50%"]) == (1000, "uint16", true[499])
    assert "exactly once" in command("inspect", "index/voc/voc_index_to_sample_percentile_merged")
    assert "88 distinct" in command("inspect", "index-corrupt/seqlen", code=1)
    assert "several indexes" in command("inspect", "index", code=1)


def test_inspect_a_checkpoint(command):
    def report(*arguments, code=0):
        found = json.loads(command("inspect", *arguments, "--json", code=code))
        return found["step"], found["epoch"], found["resumes_exactly"], found.get("loads"), " ".join(found["notes"])

    sampler = CurriculumSampler(CONFIG, 1000)
    sampler.skip(70)
    Path("ours.json").write_text(json.dumps(sampler.state_dict()))
    Path("run/step70").mkdir(parents=True)
    Path("run/latest").write_text("step70\n")
    torch.save(
        {"module": {"w": torch.ones(1)}, "data_sampler": sampler.state_dict()}, "run/step70/mp_rank_00_model_states.pt"
    )
    assert report("ours.json") == report("run") == report("run/step70") == (70, 1, True, None, "")
    assert report("run", "--config", CONFIG) == (70, 1, True, True, "")
    Path("other.json").write_text(Path(CONFIG).read_text().replace("1234", "99"))
    assert "seed is 1234 in the checkpoint and 99 here" in report("run", "--config", "other.json", code=1)[4]
    assert report(f"{LEGACY}/data_sampler.pt", "--config", CONFIG)[:4] == (26, 0, False, True)
    assert report(f"{CURRENT}/data_sampler.pt", "--config", f"{CURRENT}/ds_config.json") == (26, 0, True, True, "")
    assert "legacy" in command("inspect", f"{LEGACY}/data_sampler.pt")
    assert "no sampler state" in command("inspect", "scores.json", code=1)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_runs_from_a_checkpoint(command, zipped):
    torch.save({"data_sampler": Payload()}, "bad.pt", _use_new_zipfile_serialization=zipped)
    assert "mkdir" in command("inspect", "bad.pt", code=1)
    assert "mkdir" in command("recover", "bad.pt", "--config", CONFIG, "--output", "out.json", code=1)
    assert not Path("ran").exists()


@pytest.mark.parametrize("folder", [LEGACY, "0.19.6-two-metrics", CURRENT])
def test_recover(command, folder):
    shutil.rmtree(f"{folder}/clusters")
    files = snapshot(folder)
    job = ["recover", f"{folder}/data_sampler.pt", "--config", f"{folder}/ds_config.json", "--output"]
    Path("other.json").write_text(Path(job[3]).read_text().replace("1234", "99"))
    assert "disagrees" in command(*job, "out.json", "--config", "other.json", code=1)
    assert "disagrees" in command(*job, "out.json", "--global-batch-size", 32, code=1)
    assert not Path("out.json").exists()
    command(*job, "out.json")
    assert "already exists" in command(*job, "out.json", code=1)
    assert "never changed" in command(*job, job[1], "--overwrite", code=1)
    assert snapshot(folder) == files
    sampler = CurriculumSampler(job[3], 1000)
    sampler.load_state_dict(json.loads(Path("out.json").read_text()))
    assert take(sampler, 200) == json.loads(Path(folder, "batches.json").read_text())["uninterrupted"][101:]


def test_commands_import_torch_only_when_they_need_it():
    imported = python("-X", "importtime", "-m", "curriculum_sampler", "plan", CONFIG).stderr.split()
    assert "numpy" in imported
    assert not {"torch", "matplotlib", "pyarrow"} & set(imported)
