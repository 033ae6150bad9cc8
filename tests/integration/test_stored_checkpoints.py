"""The frameworks' checkpoints of each release go on with the batches of their runs."""

import json
import shutil

import pytest

from stored_checkpoints import FOLDERS, FRAMEWORKS, SAVED_BATCHES, run_in


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.__name__)
@pytest.mark.parametrize("release", FOLDERS)
def test_a_stored_checkpoint_goes_on(release, framework, tmp_path):
    folder = FOLDERS[release]
    run = json.loads((folder / "batches.json").read_text())[framework.__name__]
    shutil.copytree(folder / framework.__name__, tmp_path / "saved")
    assert run_in(tmp_path, framework, resumes=True) == run[SAVED_BATCHES:] != run[:-SAVED_BATCHES]
