import json
from pathlib import Path

import numpy as np
import pytest
import torch

from curriculum_sampler import CheckpointError, CurriculumSampler
from curriculum_sampler.checkpoint import takeover
from curriculum_sampler.order import deepspeed as deepspeed_order

from support import flat, global_generators, make, snapshot, take, through_json

LEGACY = "0.19.6-seqlen"
CURRENT = "0.20.3-voc"
every_folder = pytest.mark.parametrize("folder", [LEGACY, "0.19.6-two-metrics", CURRENT])
pytestmark = pytest.mark.usefixtures("made")


def saved(folder):
    return torch.load(f"{folder}/data_sampler.pt", weights_only=False)


def sampler_for(folder, *arguments, **keywords):
    return CurriculumSampler(f"{folder}/ds_config.json", 1000, *arguments, **keywords)


def loaded(folder, state=None, **keywords):
    """Unless the keywords say otherwise, a legacy state goes on as in DeepSpeed."""
    sampler = sampler_for(folder, recover=False)
    sampler.load_state_dict(saved(folder) if state is None else state, **keywords)
    return sampler


def expected(folder, key="after_deepspeed_resume"):
    return json.loads(Path(folder, "batches.json").read_text())[key][-200:]


def reshuffle(folder):
    path = sorted(Path(folder, "clusters").glob("*.bin"))[0]
    np.fromfile(path, np.uint16)[::-1].tofile(path)
    return path


@every_folder
def test_goes_on_as_deepspeed_does_and_then_exactly(folder, warned):
    files = snapshot(f"{folder}/clusters")
    generators = global_generators()
    sampler = loaded(folder)
    assert (sampler.curriculum_step, sampler.consumed_samples) == (26, 404)
    sampler.load_state_dict(saved(folder))
    run = []
    for count in (0, 1, 2, 97, 100):
        run += take(sampler, count)
        sampler = loaded(folder, through_json(sampler.state_dict()))
    assert run == expected(folder) != take(sampler_for(folder), 200)
    assert (sampler.state_dict()["format_version"], sampler.state_dict()["order"]) == (4, "deepspeed")
    assert ["starts again from its seed" in warning for warning in warned()] == [True] * (folder != CURRENT)
    assert {path: content for path, content in snapshot(f"{folder}/clusters").items() if path in files} == files
    assert global_generators() == generators


@pytest.mark.parametrize("folder", [LEGACY, "0.19.6-two-metrics"])
def test_by_default_a_legacy_state_is_replayed(folder, warned):
    reshuffle(folder)
    sampler = sampler_for(folder)
    generators = global_generators()
    sampler.load_state_dict(saved(folder))
    assert take(sampler, 200) == expected(folder, "uninterrupted") != expected(folder)
    assert global_generators() == generators
    (warning,) = warned()
    assert "legacy" in warning and "batches of an uninterrupted one" in warning


@pytest.mark.parametrize(("seed", "limit", "reason"), [(7, 26, "does not reach"), (None, 25, "too long")])
def test_a_legacy_state_that_cannot_be_replayed_goes_on_from_its_files(seed, limit, reason, warned, monkeypatch):
    monkeypatch.setattr(takeover, "MAX_REPLAY_STEPS", limit)
    sampler, as_deepspeed = sampler_for(LEGACY, seed=seed), sampler_for(LEGACY, seed=seed, recover=False)
    for each in (sampler, as_deepspeed):
        each.load_state_dict(saved(LEGACY))
    assert take(sampler, 200) == take(as_deepspeed, 200) != expected(LEGACY, "uninterrupted")
    (warning,) = warned()
    assert reason in warning and "differs from that of an uninterrupted run" in warning


def test_the_legacy_warning_is_given_once_and_by_global_rank_0(warned, monkeypatch):
    state = saved(LEGACY)
    state["np_rng_state"] = list(state["np_rng_state"])
    sampler_for(LEGACY, 2, 4, 1, 2).load_state_dict(state)
    monkeypatch.setenv("RANK", "3")
    sampler_for(LEGACY, 2, 4, 0, 2).load_state_dict(state)
    assert warned() == []
    monkeypatch.setenv("RANK", "0")
    for _ in range(2):
        sampler_for(LEGACY, 2, 4, 1, 2).load_state_dict(state)
    assert len(warned()) == 1
    assert "legacy" in warned()[0]


def test_a_used_sampler_on_two_ranks_takes_over_alike():
    ranks = [sampler_for(LEGACY, 2, 4, rank, 2) for rank in range(2)]
    for sampler in ranks:
        take(sampler, 7)
        sampler.load_state_dict(saved(LEGACY))
    assert flat(flat(zip(*(take(sampler, 200) for sampler in ranks), strict=True))) == flat(
        expected(LEGACY, "uninterrupted")
    )


@pytest.mark.parametrize("fork", [False, True])
def test_the_replay_is_trusted_over_rewritten_files(fork, warned):
    state = saved(CURRENT)
    if fork:
        state["np_rng_state"] = state.pop("sampler_rng_state")
    reshuffle(CURRENT)
    assert take(loaded(CURRENT, state), 200) == expected(CURRENT)
    assert warned() == []


def test_without_a_replay_the_files_are_used_with_a_warning(warned, monkeypatch):
    assert take(sampler_for(CURRENT, seed=7), 9) != take(sampler_for(CURRENT), 9)
    other_seed = sampler_for(CURRENT, seed=7)
    other_seed.load_state_dict(saved(CURRENT))
    monkeypatch.setattr(takeover, "MAX_REPLAY_STEPS", 25)
    assert take(other_seed, 200) == take(loaded(CURRENT), 200) == expected(CURRENT)
    assert ["does not reach" in warned()[0], "too long" in warned()[1]] == [True, True]
    assert all("exact only if" in warning for warning in warned())


def test_a_changed_or_missing_cluster_file_is_named():
    ours = loaded(LEGACY).state_dict()
    path = reshuffle(LEGACY)
    with pytest.raises(CheckpointError, match=f"{path.stem}.*changed"):
        loaded(LEGACY, ours)
    np.zeros(path.stat().st_size, np.uint8).tofile(path)
    with pytest.raises(CheckpointError, match=f"{path.stem} does not hold"):
        loaded(LEGACY)
    path.unlink()
    for state in (ours, saved(LEGACY)):
        with pytest.raises(CheckpointError, match=path.stem):
            loaded(LEGACY, state)
        assert loaded(LEGACY, state, strict=False).curriculum_step == 26


@every_folder
def test_recovery_needs_no_files_and_gives_the_uninterrupted_run(folder, warned):
    for path in Path(folder, "clusters").iterdir():
        path.unlink()
    state = loaded(folder, recover=True).state_dict()
    assert take(loaded(folder, state), 200) == expected(folder, "uninterrupted")
    assert warned() == []


def test_a_checkpoint_of_another_config_is_refused():
    with pytest.raises(CheckpointError, match="disagrees"):
        sampler_for(LEGACY, seed=7).load_state_dict(saved(LEGACY), recover=True)
    with pytest.raises(CheckpointError, match="metrics are"):
        loaded(CURRENT, saved(LEGACY))
    with pytest.raises(CheckpointError, match="gives 176 in the checkpoint"):
        loaded(LEGACY, saved(LEGACY) | {"curriculum_step": 5, "consumed_samples": 64})
    with pytest.raises(CheckpointError, match="middle of a step"):
        sampler_for(LEGACY, 4, 8).load_state_dict(saved(LEGACY))


def test_whole_paths_of_early_releases():
    state = saved(LEGACY)
    state["data_cluster_paths"] = [f"/old/place/{name}" for name in state["data_cluster_paths"]]
    assert take(loaded(LEGACY, state), 200) == expected(LEGACY)


@pytest.mark.parametrize("kind", ["value", "two metrics", "two falling"])
def test_milestones_shorten_a_replay_and_change_nothing(kind, tmp_path, monkeypatch):
    def sampler():
        return make(kind, order="deepspeed", cache=tmp_path / "cache", epochs=9)

    monkeypatch.setattr(deepspeed_order, "MILESTONE_STEPS", 10)
    first = sampler()
    take(first, 49)
    state = first.state_dict()
    rest = take(first)
    files = snapshot(tmp_path / "cache")
    replayed = []
    monkeypatch.setattr(deepspeed_order, "replay_bar", lambda steps, show: replayed.append(steps) or steps)
    for damage in (False, True):
        for path in (tmp_path / "cache").glob("*.cache"):
            assert snapshot(path.parent)[path] == files[path]
            if damage:
                path.write_bytes(files[path][0][:-8])
        second = sampler()
        second.load_state_dict(state)
        assert take(second) == rest
    assert replayed == [range(21, 26), range(1, 26)]


def test_unknown_keys_of_a_fork_are_named(warned):
    assert take(loaded(CURRENT, saved(CURRENT) | {"skipped": 2}), 200) == expected(CURRENT)
    assert ["'skipped'" in warning for warning in warned()] == [True]


def test_an_override_skips_the_pending_batch():
    sampler = make(size=1000, micro=4, accumulation=4)
    sampler.load_state_dict(saved(LEGACY), strict=False)
    assert (sampler.curriculum_step, sampler.consumed_samples) == (26, 26 * 16)
    assert len(list(sampler)) == (63 - 26) * 4


def test_the_global_generator_as_a_dict_is_legacy_too():
    state = saved(LEGACY) | {"np_rng_state": np.random.get_state(legacy=False)}
    assert take(loaded(LEGACY, state), 200) == expected(LEGACY)
