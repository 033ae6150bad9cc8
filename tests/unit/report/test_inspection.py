import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from curriculum_sampler import CurriculumSampler, IndexFileError, inspect, write_index

from support import make, scores

pytestmark = pytest.mark.usefixtures("made")
LEGACY = "0.19.6-seqlen"
CURRENT = "0.20.3-voc"
CONFIG = f"{LEGACY}/ds_config.json"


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


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 0.5], ids=["whole", "fractional"])
def test_no_flipped_bit_in_ids_or_scores_passes(offset):
    folder = write_index(scores("a", 12) * 3 + offset, "small", "a")
    assert inspect(folder)["agrees_with"] == ["a_sample_to_metric", "a_index_to_sample_percentile_merged"]
    files = [*folder.glob("*.bin"), *folder.glob("*.npy")]
    assert len(files) == 4
    for file in files:
        whole = file.read_bytes()
        for bit in range(8 * 128 if file.suffix == ".npy" else 0, 8 * len(whole)):
            damaged = bytearray(whole)
            damaged[bit // 8] ^= 1 << bit % 8
            file.write_bytes(damaged)
            with pytest.raises(IndexFileError):
                inspect(folder)
        file.write_bytes(whole)


def test_an_index_with_fewer_files_is_checked_against_those_that_it_has(command):
    assert "agrees with:       none" in command("inspect", "index-0.8.0")
    for path in Path("index/voc").glob("*index_to_metric*"):
        path.unlink()
    assert "voc_sample_to_metric" in command("inspect", "index/voc")
    path = "index/voc/voc_index_to_sample.bin"
    np.fromfile(path, np.uint16)[::-1].tofile(path)
    assert "voc_sample_to_metric disagree" in command("inspect", "index/voc", code=1)


def test_the_state_is_found_under_a_scripts_own_keys(command):
    sampler = make()
    sampler.skip(3)
    outer = {"np_rng_state": np.random.get_state(), "epoch": 0, "format_version": 7}
    torch.save(outer | {"data": ({"sampler": sampler.state_dict() | {"mine": 1}},)}, "all.pt")
    report = inspect("all.pt")
    assert (report["step"], report["resumes_exactly"], "'mine'" in report["notes"][0]) == (3, True, True)
    torch.save({"np_rng_state": np.random.get_state()}, "none.pt")
    assert "holds no sampler state" in command("inspect", "none.pt", code=1)
