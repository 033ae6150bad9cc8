"""Format 2 is frozen. If a test here fails, stored checkpoints would go on with other batches: fix the code.

Each file in fixtures/format-2 holds a config, a state from inside a step, the batches that follow and the last state.
"""

import hashlib
import json

import numpy as np
import pytest

from curriculum_sampler import CurriculumSampler

from features import FOLDER, FORMAT_2, SAVED_AFTER, build, drive
from support import MIXTURE, QUANTILE, config, take, with_budget, with_mixture

# A fresh run of these takes the corrections of format 3.
CORRECTED = {"budget-keyed-skipping", "mixture-tokens-budget"}


def record_of(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


@pytest.mark.parametrize("name", FORMAT_2)
def test_stored_checkpoints_go_on_with_the_same_batches(name, warned):
    stored = record_of(name)
    run = stored["batches"]
    resumed, fresh = (build(stored["config"], stored["options"]) for _ in range(2))
    resumed.load_state_dict(stored["state"])
    assert drive(resumed, len(run)) == run != drive(fresh, len(run))
    assert (resumed.state_dict(), len(resumed)) == (stored["last_state"], stored["len"])
    assert sum("batches of format 2" in warning for warning in warned()) == (name in CORRECTED)


@pytest.mark.parametrize("name", sorted(FORMAT_2.keys() - CORRECTED))
def test_a_fresh_run_keeps_its_batches_and_its_format(name):
    stored = record_of(name)
    fresh = build(stored["config"], stored["options"])
    drive(fresh, SAVED_AFTER)
    assert (fresh.state_dict(), len(fresh), stored["state"]["format_version"]) == (stored["state"], stored["len"], 2)
    assert drive(fresh, len(stored["batches"])) == stored["batches"] != []
    assert fresh.state_dict() == stored["last_state"]


def test_every_stored_file_is_checked():
    assert {path.stem for path in FOLDER.iterdir()} == FORMAT_2.keys()


def large(settings, size=3_000_000, **options):
    values = np.arange(size, dtype=np.int64) * 7919 % 1000 + 1
    return CurriculumSampler(settings, size, 256, 2, 1, 3, {"a": values}, lengths=values[::-1], **options)


@pytest.mark.parametrize(
    ("make", "golden"),
    [
        (lambda: large(config({"a": QUANTILE}, order="once"), total_steps=60), "762f7cfd941cdf58"),
        (lambda: large(with_budget(None, 8192, cost="packed")), "6a42d4ec09e159b9"),
        (lambda: large(with_budget(config({"a": QUANTILE}, order="once"), 8192), 300_000), "52f4e6f73d038de1"),
        (
            lambda: CurriculumSampler(with_mixture(**MIXTURE), None, 1024, sources={"x": 2**40, "y": 77}),
            "199182dc32dc2a3c",
        ),
        (
            lambda: CurriculumSampler(None, None, 512, sources={f"s{n}": 1 + n**3 for n in range(300)}),
            "20c1c02cfa30b1b8",
        ),
    ],
)
def test_golden_streams(make, golden):
    sampler = make()
    text = json.dumps([take(sampler, 100), len(sampler), sampler.state_dict()], sort_keys=True)
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == golden
