"""States of format 1 that hold NumPy's global generator, or do not say whether they drop an epoch's last step."""

from itertools import islice

import numpy as np
import pytest

from curriculum_sampler import CheckpointError

from stored_runs import RUNS, SAVED_AFTER, build, stored, with_feedback

OF_FORMAT_1 = ["plain", "keyed-three-metrics", "keyed-custom", "deepspeed-two-metrics"]


def as_legacy(name, done):
    return stored(name)["states"][str(done)] | {"np_rng_state": np.random.get_state()}


@pytest.mark.parametrize("done", SAVED_AFTER)
@pytest.mark.parametrize("name", OF_FORMAT_1)
def test_the_generator_is_worked_out_from_the_seed(name, done, warned):
    resumed = build(*RUNS[name])
    resumed.load_state_dict(as_legacy(name, done))
    assert list(islice(with_feedback(resumed), 30)) == stored(name)["batches"][done : done + 30]
    assert ["legacy" in warning for warning in warned()] == [True]


@pytest.mark.parametrize("damage", [{"cluster_draws": [1] * 99}, {"epoch": -1}, {"journal": "{"}])
@pytest.mark.parametrize("name", OF_FORMAT_1)
def test_plain_damage_is_still_refused(name, damage):
    with pytest.raises(CheckpointError, match="damaged"):
        build(*RUNS[name]).load_state_dict(as_legacy(name, 12) | damage)


def test_a_changed_drop_last_is_seen_from_the_first_epochs_end(warned):
    states = stored("plain")["states"]
    build(None, {"drop_last": True}).load_state_dict(states["12"])
    assert warned() == []
    build(None, {"drop_last": True}).load_state_dict(states["53"])
    assert "drop_last is True here, and was False" in warned()[0]
