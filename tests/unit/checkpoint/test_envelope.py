import io
import json
import pickle

import numpy as np
import pytest
import torch

from curriculum_sampler import CheckpointError, CurriculumLoader, inspect
from curriculum_sampler.testing import assert_resumes

from features import FEATURES, build, drive
from support import NEW_KINDS, make, take, through_json

each_kind = pytest.mark.parametrize("kind", NEW_KINDS)


def key_paths(node):
    return (
        {(key, *path) for key, value in node.items() for path in key_paths(value)} if isinstance(node, dict) else {()}
    )


@pytest.mark.slow
@each_kind
def test_it_resumes_at_every_batch(kind):
    assert_resumes(lambda: CurriculumLoader(range(60), make(kind)), 20)


@each_kind
def test_a_state_is_plain_with_fixed_keys_and_the_same_on_every_rank(kind):
    ranks = [make(kind, micro=2, rank=rank, world_size=2, last_step="fill") for rank in range(2)]
    fresh = ranks[0].state_dict()
    whole = make(kind, last_step="fill")
    assert [left + right for left, right in zip(*(take(rank, 19) for rank in ranks), strict=True)] == take(whole, 19)
    state = whole.state_dict()
    file = io.BytesIO()
    assert state == ranks[0].state_dict() == ranks[1].state_dict() == through_json(state)
    assert (state["format_version"], key_paths(state)) == (4, key_paths(fresh))
    assert (state["curriculum_step"], state["current_difficulties"]) == (10, whole.current_difficulties)
    np.random.PCG64().state = state["np_rng_state"]
    torch.save(state, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state
    assert take(pickle.loads(pickle.dumps(whole))) == take(whole)


@pytest.mark.slow
@each_kind
def test_a_state_does_not_grow_with_the_step(kind):
    sampler = make(kind, total_steps=4000)
    sampler.skip(3999)
    assert len(json.dumps(sampler.state_dict())) < 4000


@each_kind
def test_a_legacy_generator_loses_nothing(kind, warned):
    first = make(kind)
    second = make(kind)
    take(first, 9)
    second.load_state_dict(first.state_dict() | {"np_rng_state": np.random.get_state()})
    assert (take(second), len(warned())) == (take(first), 1)


@each_kind
def test_an_edit_is_damage(kind):
    state = make(kind).state_dict()
    for edit in (
        {"epoch": 1},
        {"position": state["position"].replace("0", "1")},
        {"contents": ""},
        {"format_version": 1},
    ):
        with pytest.raises(CheckpointError, match="damaged"):
            make(kind).load_state_dict(state | edit, strict=False)


@each_kind
def test_inspect_finds_it_in_a_larger_checkpoint(kind, tmp_path):
    sampler = make(kind)
    take(sampler, 6)
    torch.save({"loops": [{"loader": sampler.state_dict()}]}, tmp_path / "all.pt")
    report = inspect(tmp_path / "all.pt")
    assert (report["written_by"][-8:], report["step"], report["order"]) == (
        "format 4",
        3,
        "mixture" if "mixture" in kind else NEW_KINDS[kind][1],
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", FEATURES)
def test_every_feature_has_fixed_keys_and_loads_on_other_ranks(name):
    whole, ranks = build(*FEATURES[name]), [build(*FEATURES[name], rank, 2) for rank in range(2)]
    fresh = whole.state_dict()
    drive(whole, 36)
    state = whole.state_dict()
    assert (key_paths(state), through_json(state)) == (key_paths(fresh), state)
    for rank in ranks:
        rank.load_state_dict(state)
    assert ranks[0].state_dict() == ranks[1].state_dict()
    assert ranks[0].consumed_samples == whole.consumed_samples
