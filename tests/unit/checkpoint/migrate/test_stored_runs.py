"""The states of release f543ad9 open whole. If a test here fails, fix the code, not the record."""

from itertools import islice

import pytest

from stored_runs import FOLDER, RUNS, SAVED_AFTER, SIZE, build, stored, with_feedback
from support import flat

# Budgets that wrote format 2. Each of their two epochs is a pass.
DEALT_ANEW = ("budget-packed", "budget-once")


@pytest.mark.parametrize("done", SAVED_AFTER)
@pytest.mark.parametrize("name", [name for name in RUNS if name not in DEALT_ANEW])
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


def test_every_stored_file_is_checked():
    assert {path.stem for path in FOLDER.iterdir()} == RUNS.keys()
