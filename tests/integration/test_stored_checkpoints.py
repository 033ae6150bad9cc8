"""The frameworks' checkpoints of release f543ad9 go on with the batches of their runs."""

import json
import shutil

import pytest

from stored_checkpoints import FOLDER, FRAMEWORKS, SAVED_BATCHES, run_in


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.__name__)
def test_a_stored_checkpoint_goes_on(framework, tmp_path):
    run = json.loads((FOLDER / "batches.json").read_text())[framework.__name__]
    shutil.copytree(FOLDER / framework.__name__, tmp_path / "saved")
    assert run_in(tmp_path, framework, resumes=True) == run[SAVED_BATCHES:] != run[:-SAVED_BATCHES]
