"""Our own states, with NumPy's global generator in place of the sampler's."""

import json

import numpy as np
import pytest

from curriculum_sampler import CheckpointError, inspect

from support import KINDS, ORDERS, global_generators, make, take


def as_legacy(sampler, **form):
    return sampler.state_dict() | {"np_rng_state": np.random.get_state(**form)}


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", KINDS)
def test_it_goes_on_exactly_with_one_warning(kind, order, warned):
    for cut in (0, 5, 16, 34, 35):
        first, second = make(kind, order=order), make(kind, order=order)
        take(first, cut)
        state = as_legacy(first, legacy=cut != 5)
        np.random.rand()
        before = global_generators()
        second.load_state_dict(state)
        assert global_generators() == before
        assert second.state_dict() == first.state_dict()
        assert take(second) == take(first)
    assert ["legacy" in warning for warning in warned()] == [True]


def test_only_rank_0_warns(warned):
    make(rank=1, world_size=2).load_state_dict(as_legacy(make(world_size=2)))
    assert warned() == []


@pytest.mark.parametrize("order", ORDERS)
def test_another_run_and_plain_damage_are_still_refused(order):
    first, other = make(order=order), make(order=order, seed=5)
    take(first, 9)
    with pytest.raises(CheckpointError, match="seed is 1234"):
        other.load_state_dict(as_legacy(first))
    other.load_state_dict(as_legacy(first), strict=False)
    assert other.curriculum_step == 5
    for damage in ({"position": "{"}, {"epoch": -1}, {"current_difficulties": {}}):
        with pytest.raises(CheckpointError, match="damaged"):
            first.load_state_dict(as_legacy(first) | damage)


def test_inspect_says_so(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(as_legacy(make()), default=np.ndarray.tolist))
    report = inspect(tmp_path / "s.json")
    assert (report["resumes_exactly"], "legacy" in report["notes"][0]) == (False, True)
