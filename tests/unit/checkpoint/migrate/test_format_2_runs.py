"""States of format 2 open whole. If a test here fails, fix the code, not the record.

Each file in fixtures/format-2 holds a config, a state from inside a step, the batches that follow and the last state.
"""

import hashlib
import json

import numpy as np
import pytest

from curriculum_sampler import CurriculumSampler

from features import FOLDER, FORMAT_2, assert_a_fresh_run_is_like, assert_carries_over, build, drive
from support import MIXTURE, QUANTILE, config, summary_of, take, with_mixture

# Fixed sizes in the plain and keyed orders.
SAME_BATCHES = [name for name in FORMAT_2 if "budget" not in name and "once" not in name]


def record_of(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


@pytest.mark.parametrize("name", SAME_BATCHES)
def test_stored_checkpoints_go_on_with_the_same_batches(name, warned):
    stored = record_of(name)
    run = stored["batches"]
    resumed, fresh = (build(stored["config"], stored["options"]) for _ in range(2))
    earlier_warnings = warned()
    resumed.load_state_dict(stored["state"])
    assert warned() == earlier_warnings
    assert drive(resumed, len(run)) == run != drive(fresh, len(run))
    assert (summary_of(resumed.state_dict()), len(resumed)) == (summary_of(stored["last_state"]), stored["len"])


@pytest.mark.parametrize("name", sorted(FORMAT_2.keys() - SAME_BATCHES))
def test_any_other_stored_run_loses_and_repeats_nothing(name, warned):
    assert_carries_over(record_of(name), warned)


@pytest.mark.parametrize("name", SAME_BATCHES)
def test_a_fresh_run_has_the_same_batches(name):
    assert_a_fresh_run_is_like(record_of(name))


def test_every_stored_file_is_checked():
    assert {path.stem for path in FOLDER.iterdir()} == FORMAT_2.keys()


def large(settings, size=3_000_000, **options):
    values = np.arange(size, dtype=np.int64) * 7919 % 1000 + 1
    return CurriculumSampler(settings, size, 256, 2, 1, 3, {"a": values}, lengths=values[::-1], **options)


@pytest.mark.parametrize(
    ("make", "golden"),
    [
        (lambda: large(config({"a": QUANTILE}, order="once"), total_steps=60), "19ef82efe729726c"),
        (
            lambda: CurriculumSampler(with_mixture(**MIXTURE), None, 1024, sources={"x": 2**40, "y": 77}),
            "697b8a979bb92e0d",
        ),
        (
            lambda: CurriculumSampler(None, None, 512, sources={f"s{n}": 1 + n**3 for n in range(300)}),
            "c35d14380cbb207d",
        ),
    ],
)
def test_golden_streams(make, golden):
    sampler = make()
    text = json.dumps([take(sampler, 100), len(sampler), sampler.state_dict()["np_rng_state"]], sort_keys=True)
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == golden
