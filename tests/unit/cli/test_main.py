import pytest

from support import python

pytestmark = pytest.mark.usefixtures("made")
LEGACY = "0.19.6-seqlen"
CONFIG = f"{LEGACY}/ds_config.json"


def test_commands_import_torch_only_when_they_need_it():
    imported = python("-X", "importtime", "-m", "curriculum_sampler", "plan", CONFIG).stderr.split()
    assert "numpy" in imported
    assert not {"torch", "matplotlib", "pyarrow"} & set(imported)
