"""The examples for OLMo-core and torchtitan, by the rows that they deliver. `make test-pretrainers` runs this."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from curriculum_sampler import CurriculumSampler, TokenWindows

CONFIG = {"train_batch_size": 8, "data_efficiency": {"seed": 7}}


@pytest.fixture(autouse=True)
def _tokens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.random.default_rng(0).integers(1, 64, 16 * 44 + 1, np.uint32).tofile("tokens.bin")
    Path("config.json").write_text(json.dumps(CONFIG))


def launch(ranks, *arguments):
    line = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), "--master-addr", "127.0.0.1"]
    line += [str(Path(__file__).with_name("ranks_of.py")), *map(str, arguments)]
    return subprocess.run(line, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True)


def steps_of(ranks, framework, name, *arguments):
    done = launch(ranks, framework, name, *arguments)
    assert done.returncode == 0, done.stderr[-6000:]
    by_rank = [json.loads(Path(f"{name}-{rank}.json").read_text()) for rank in range(ranks)]
    return [sorted(step.tolist()) for step in np.concatenate(np.reshape(by_rank, (ranks, -1, 8 // ranks, 16)), axis=1)]


@pytest.mark.parametrize("framework", ["olmo_core", "torchtitan"])
def test_a_run_goes_on_with_other_ranks(framework):
    data = TokenWindows("tokens.bin", 16, "uint32")
    sampler = CurriculumSampler(CONFIG, len(data), 8, total_steps=8, drop_last=True)
    right = [sorted(data[window].tolist() for window in batch) for batch in sampler.until_done()]
    assert steps_of(2, framework, "first", 3) == right[:3]
    assert steps_of(1, framework, "second", 8, "first/step3") == right[3:] != right[:5]


def test_torchtitans_own_loader_does_not():
    assert launch(2, "torchtitans_own", "first", 3).returncode == 0
    assert "resharding is not supported" in launch(1, "torchtitans_own", "second", 8, "first/step3").stderr
