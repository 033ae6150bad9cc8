"""States of format 4 open whole. If a test here fails, fix the code, not the record."""

import json

import pytest

from features import drive
from format_4 import FOLDER, NAMES, build
from support import counters_of


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_goes_on_with_the_same_batches(name, warned):
    stored = json.loads((FOLDER / f"{name}.json").read_text())
    batches = stored["batches"]
    resumed, fresh = build(name), build(name)
    earlier_warnings = warned()
    resumed.load_state_dict(stored["state"])
    assert warned() == earlier_warnings
    assert drive(resumed, len(batches)) == batches != drive(fresh, len(batches))
    assert counters_of(resumed.state_dict()) == counters_of(stored["last_state"])


def test_every_stored_file_is_checked():
    assert {path.stem for path in FOLDER.iterdir()} == set(NAMES)
