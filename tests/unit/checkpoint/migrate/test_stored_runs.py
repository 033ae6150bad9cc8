"""The states of release f543ad9 open whole. If a test here fails, fix the code, not the record."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

from stored_runs import FOLDER, RUNS, SAVED_AFTER, SIZE, build, stored, with_feedback
from support import flat, with_sampling_keys

# Budgets that wrote format 2. Each of their two epochs is a pass.
DEALT_ANEW = ("budget-packed", "budget-once")


@pytest.mark.slow
@pytest.mark.parametrize("done", SAVED_AFTER)
@pytest.mark.parametrize("name", [name for name in RUNS if name not in DEALT_ANEW and "budget" not in name])
def test_a_stored_state_goes_on_with_the_same_batches(name, done, warned):
    record = stored(name)
    rest = record["batches"][done:]
    resumed = build(*RUNS[name])
    resumed.load_state_dict(record["states"][str(done)])
    assert list(islice(with_feedback(resumed), len(rest))) == rest
    assert list(islice(with_feedback(build(*RUNS[name])), len(rest))) != rest
    assert warned() == []


@pytest.mark.parametrize("done", SAVED_AFTER)
@pytest.mark.parametrize("name", DEALT_ANEW)
def test_a_stored_pass_loses_and_repeats_nothing(name, done, warned):
    record = stored(name)
    resumed = build(*RUNS[name])
    resumed.load_state_dict(record["states"][str(done)])
    ids = flat([*record["batches"][:done], *with_feedback(resumed)])
    assert sorted(ids[:SIZE]) == sorted(ids[SIZE:]) == list(range(SIZE))
    assert warned() == []


@pytest.mark.parametrize("done", SAVED_AFTER)
def test_each_source_of_a_stored_budget_goes_on_in_its_passes(done, warned):
    record = stored("budget-mixture")
    resumed = build(*RUNS["budget-mixture"])
    resumed.load_state_dict(record["states"][str(done)])
    ids = flat([*record["batches"][:done], *with_feedback(resumed)])
    assert resumed.consumed_by_source == Counter("xy"[sample >= 150] for sample in ids)
    waiting = resumed.cursor.position.waiting.ids.tolist()
    visits = np.bincount([*ids, *waiting])
    assert np.ptp(visits[:150]) <= 1 and np.ptp(visits[150:]) <= 1
    assert warned() == []


def test_every_stored_file_is_checked():
    assert {path.stem for path in FOLDER.iterdir()} == RUNS.keys()


@pytest.mark.parametrize("name", ["plain", "once-two-metrics"])
def test_under_the_new_default_only_the_repeats_of_last_steps_go(name):
    record = stored(name)
    settings, options = RUNS[name]
    resumed = build(with_sampling_keys(settings, last_step=None), options)
    resumed.load_state_dict(record["states"]["12"])
    rest = record["batches"][12:]
    ids = flat(islice(with_feedback(resumed), len(rest)))
    assert len(ids) < len(flat(rest))
    stored_ids = iter(flat(rest))
    assert all(sample in stored_ids for sample in ids)
    assert set(ids) == set(flat(rest))
