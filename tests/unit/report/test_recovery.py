import json
import shutil
from pathlib import Path

import pytest

from curriculum_sampler import CurriculumSampler

from support import snapshot, take

pytestmark = pytest.mark.usefixtures("made")
LEGACY = "0.19.6-seqlen"
CURRENT = "0.20.3-voc"
CONFIG = f"{LEGACY}/ds_config.json"


@pytest.mark.parametrize("folder", [LEGACY, "0.19.6-two-metrics", CURRENT])
def test_recover(command, folder):
    shutil.rmtree(f"{folder}/clusters")
    files = snapshot(folder)
    job = ["recover", f"{folder}/data_sampler.pt", "--config", f"{folder}/ds_config.json", "--output"]
    Path("other.json").write_text(Path(job[3]).read_text().replace("1234", "99"))
    assert "disagrees" in command(*job, "out.json", "--config", "other.json", code=1)
    assert "disagrees" in command(*job, "out.json", "--global-batch-size", 32, code=1)
    assert not Path("out.json").exists()
    command(*job, "out.json")
    assert "already exists" in command(*job, "out.json", code=1)
    assert "never changed" in command(*job, job[1], "--overwrite", code=1)
    assert snapshot(folder) == files
    sampler = CurriculumSampler(job[3], 1000)
    sampler.load_state_dict(json.loads(Path("out.json").read_text()))
    assert take(sampler, 200) == json.loads(Path(folder, "batches.json").read_text())["uninterrupted"][101:]
