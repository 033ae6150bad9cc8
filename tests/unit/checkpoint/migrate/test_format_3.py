"""States of format 3 open whole. If a test here fails, fix the code, not the record.

Each file in fixtures/format-3 holds a config, a state from inside a step, the batches that follow and the last state.
"""

import json

import pytest

from curriculum_sampler import CurriculumSampler, TokenWindows

from features import FOLDER_3, FORMAT_3, assert_carries_over, build, drive
from support import TESTS, counters_of, parts_of, take, through_json

TOKEN_FILES = TESTS / "fixtures" / "token-files"


def record_of(name):
    return json.loads((FOLDER_3 / f"{name}.json").read_text())


def without_recounts(order):
    """A load works these out anew."""
    return json.loads(json.dumps(order), object_hook=lambda part: part | {"credit": None, "pending": None})


# Their pending results have equal rows between the bounds, which are no longer mixed.
BY_RESULTS = [name for name in FORMAT_3 if name.startswith("results")]


@pytest.mark.parametrize("name", BY_RESULTS)
def test_stored_results_and_pending_ones_carry_over(name):
    stored = record_of(name)
    resumed = build(stored["config"], stored["options"])
    resumed.load_state_dict(stored["state"])
    before, after = parts_of(stored["state"]), parts_of(through_json(resumed.state_dict()))
    assert without_recounts(after["source"]) == without_recounts(before["source"])
    assert counters_of(resumed.state_dict()) == counters_of(stored["state"])
    assert after["cursor"]["pending"] == before["cursor"]["pending"] != []
    assert drive(resumed, 1) == stored["batches"][:1]


# Fixed sizes in the plain, keyed and sorted orders.
SAME_BATCHES = ["short-capped", "sorted", "sorted-high-first-short", "sorted-mixture", "total-tokens"]
DEALT_ANEW = sorted(FORMAT_3.keys() - {*BY_RESULTS, *SAME_BATCHES})


@pytest.mark.parametrize("name", SAME_BATCHES)
def test_stored_checkpoints_go_on_with_the_same_batches(name):
    stored = record_of(name)
    run = stored["batches"]
    resumed, fresh = (build(stored["config"], stored["options"]) for _ in range(2))
    resumed.load_state_dict(stored["state"])
    assert drive(resumed, len(run)) == run != drive(fresh, len(run))
    assert counters_of(resumed.state_dict()) == counters_of(stored["last_state"])


@pytest.mark.parametrize("name", DEALT_ANEW)
def test_any_other_stored_run_loses_and_repeats_nothing(name, warned):
    assert_carries_over(record_of(name), warned)


def test_every_stored_file_is_checked():
    assert {path.stem for path in FOLDER_3.iterdir()} == FORMAT_3.keys()


def windows_and_sampler():
    data = TokenWindows({name: TOKEN_FILES / f"megatron-{name}.bin" for name in ("int32", "uint16")}, 4)
    config = {"data_sampling": {"total_tokens": 400, "batch_schedule": "0:2 100:4"}}
    return data, CurriculumSampler(config, len(data), 4, sources=data.sources, lengths=data.lengths)


def test_a_stored_run_on_token_files_goes_on_with_the_same_tokens():
    stored = json.loads((TOKEN_FILES / "format-3-run.json").read_text())
    data, sampler = windows_and_sampler()
    sampler.load_state_dict(stored["state"])
    assert [[data[window].tolist() for window in batch] for batch in take(sampler)] == stored["tokens"] != []
