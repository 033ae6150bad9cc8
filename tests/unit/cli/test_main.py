import json
from pathlib import Path

import numpy as np
import pytest

from curriculum_sampler import CurriculumSampler

from support import ROOT, flat, python, take

pytestmark = pytest.mark.usefixtures("made")
LEGACY = "0.19.6-seqlen"
CONFIG = f"{LEGACY}/ds_config.json"


@pytest.mark.slow
def test_commands_import_torch_only_when_they_need_it():
    imported = python("-X", "importtime", "-m", "curriculum_sampler", "plan", CONFIG).stderr.split()
    assert "numpy" in imported
    assert not {"torch", "matplotlib", "pyarrow"} & set(imported)


def test_the_one_pass_starter_sees_every_sample_best_first(command):
    quality = np.random.default_rng(0).random(1003)
    np.save("quality.npy", quality)
    options = ["index", "quality.npy", "--output", "out", "--overwrite", "--write-config", "c.json"]
    assert "It repeats easy samples" in command(*options, "--starter", "deepspeed")
    assert len(take(CurriculumSampler("c.json", 1003, 17))) == 3 * 59
    assert "--num-epochs is 0" in command(*options, "--num-epochs", 0, code=1)
    assert "high is easy" in command(*options, "--easy", "high", "--num-epochs", 2)
    run = take(CurriculumSampler("c.json", 1003, 17))
    assert sorted(flat(run)) == sorted([*range(1003)] * 2)
    assert quality[run[0]].min() > 0.45
    assert "quality (quantile)" in command("plan", "c.json", "--global-batch-size", 17, "--fail-on-warning")
    printed = command("batches", "c.json", "--steps", 70, "--global-batch-size", 17, "--json")
    assert json.loads(printed)["indices"] == run[69]


@pytest.mark.parametrize("file", ["c.json", "configs/deep/c.json"])
def test_the_written_config_moves_with_its_indexes(command, file, tmp_path, monkeypatch):
    np.save("quality.npy", np.random.default_rng(0).random(100))
    command("index", "quality.npy", "--output", tmp_path / "here" / "out", "--write-config", f"{tmp_path}/here/{file}")
    before = take(CurriculumSampler(tmp_path / "here" / file, 100, 10))
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert str(tmp_path) not in (moved / file).read_text()

    np.save("quality.npy", np.arange(100))
    command("index", "quality.npy", "--output", "out")  # another index, under the same name from here
    assert take(CurriculumSampler(moved / file, 100, 10)) == before
    monkeypatch.chdir((moved / file).parent)
    assert take(CurriculumSampler(json.loads(Path("c.json").read_text()), 100, 10)) == before


def test_inspect_and_batches_take_a_changed_schedule(command):
    whole = json.loads(Path(CONFIG).read_text())
    first = CurriculumSampler(whole, 1000)
    first.skip(9)
    Path("state.json").write_text(json.dumps(first.state_dict()))
    (settings,) = whole["data_efficiency"]["data_sampling"]["curriculum_learning"]["curriculum_metrics"].values()
    settings["schedule_config"]["total_curriculum_step"] = "30%"
    Path("c.json").write_text(json.dumps(whole))
    assert "pass --allow-changes" in command("inspect", "state.json", "--config", "c.json", code=1)
    options = ["--allow-changes", "schedule", "--total-steps", 50, "--json"]
    report = json.loads(command("inspect", "state.json", "--config", "c.json", *options))
    assert (report["loads"], report["resumes_exactly"], "and 15 here" in report["notes"][0]) == (True, False, True)
    second = CurriculumSampler(whole, 1000, 16, 1, total_steps=50, allow_changes={"schedule"})
    second.load_state_dict(first.state_dict())
    printed = command("batches", "c.json", "--steps", 10, "--checkpoint", "state.json", *options)
    assert [json.loads(printed)["indices"]] == take(second, 1)


def test_a_checkpoint_supplies_its_frameworks_count(command):
    sampler = CurriculumSampler(ROOT / "configs" / "one_pass.json", 1000)
    sampler.following.follow_run(50)
    sampler.skip(3)
    Path("state.json").write_text(json.dumps(sampler.state_dict()))
    assert json.loads(command("inspect", "state.json", "--config", ROOT / "configs" / "one_pass.json", "--json"))[
        "resumes_exactly"
    ]
