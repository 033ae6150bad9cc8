"""The states of release f543ad9 open whole. If a test here fails, fix the code, not the record."""

from itertools import islice

import pytest

from stored_runs import FOLDER, RUNS, SAVED_AFTER, build, stored, with_feedback


@pytest.mark.parametrize("done", SAVED_AFTER)
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_state_goes_on_with_the_same_batches(name, done, warned):
    record = stored(name)
    rest = record["batches"][done:]
    resumed = build(*RUNS[name])
    resumed.load_state_dict(record["states"][str(done)])
    assert list(islice(with_feedback(resumed), len(rest))) == rest
    assert list(islice(with_feedback(build(*RUNS[name])), len(rest))) != rest
    assert warned() == []


def test_every_stored_file_is_checked():
    assert {path.stem for path in FOLDER.iterdir()} == RUNS.keys()
