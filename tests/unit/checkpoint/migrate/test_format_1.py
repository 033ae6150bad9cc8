"""Format 1 is frozen. If a test here fails, stored checkpoints would go on with other batches: fix the code.

Each file in fixtures/format-1 holds a config, the state after 57 micro-batches, and the 80 that follow.
"""

import hashlib
import json

import numpy as np
import pytest

from curriculum_sampler import CurriculumSampler, write_index

from support import TESTS, config, filled, index_bytes, metric, stored_scores, summary_of, take

FOLDER = TESTS / "fixtures" / "format-1"


@pytest.mark.parametrize("name", ["deepspeed-order", "one-metric", "plain", "two-falling", "two-metrics"])
def test_stored_checkpoints_go_on_with_the_same_batches(name, monkeypatch):
    monkeypatch.chdir(FOLDER)
    stored = json.loads((FOLDER / f"{name}.json").read_text())
    resumed, fresh = (CurriculumSampler(filled(stored["config"]), 1500) for _ in range(2))
    resumed.load_state_dict(stored["state"])
    assert take(fresh, 57) != stored["batches"][:57]
    assert summary_of(fresh.state_dict()) == summary_of(stored["state"])
    assert take(resumed, 80) == take(fresh, 80) == stored["batches"]


def test_stored_indexes_open_and_are_written_alike(tmp_path):
    for name in "ab":
        write_index(stored_scores(FOLDER / "index", name), tmp_path, name)
    assert index_bytes(tmp_path) == index_bytes(FOLDER / "index") != {}


def large():
    values = np.arange(3_000_000, dtype=np.int64) * 7919 % 100 + 1
    return CurriculumSampler(config({"a": metric(difficulty_step=1)}), len(values), 512, 2, 1, 3, {"a": values})


@pytest.mark.parametrize(
    ("build", "golden"),
    [
        (large, "cd4a6e9bade207f6"),
        (lambda: CurriculumSampler(None, 2**40 + 1, 1024), "5f690d629eaa321d"),
        (lambda: CurriculumSampler(filled(), 7, 16), "4acfdc4901b0b24b"),
    ],
)
def test_golden_streams(build, golden):
    sampler = build()
    text = json.dumps([take(sampler, 100), sampler.state_dict()["np_rng_state"]], sort_keys=True)
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == golden
