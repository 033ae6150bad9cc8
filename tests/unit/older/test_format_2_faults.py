"""Format 3, and the way to it from a run of format 2 that had a fault. Those runs were recorded at d915025."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp

from curriculum_sampler import CheckpointError, CurriculumLoader, CurriculumSampler, inspect

from faulty_runs import LENGTHS, ONLY_B_LATER, RUNS, SIZE, SOURCES, build, ids_of, stored
from features import FORMAT_3, drive
from features import build as build_feature
from support import config, flat, metric, scores, stages, take, through_json, with_budget, with_mixture

KEEPS = "goes on with the batches of format 2"


def loaded(name, **options):
    run = build(name)
    run.load_state_dict(stored(name)["state"], **options)
    return run


@pytest.mark.parametrize("name", RUNS)
def test_a_faulty_run_keeps_its_batches_and_warns_once(name, warned):
    record, first = stored(name), loaded(name)
    seen = take(first, 7)
    second = build(name)
    second.load_state_dict(through_json(first.state_dict()))
    assert ids_of(seen + take(second)) == record["batches"] != ids_of(take(build(name)))[len(record["before"]) :]
    assert (len(second), second.state_dict()["format_version"]) == (record["len"], 2)
    (warning,) = warned()
    assert KEEPS in warning
    assert 'allow_changes={"format"}' in warning


@pytest.mark.parametrize("name", RUNS)
def test_allowing_the_format_moves_it_and_resumes_without_asking_again(name, warned):
    moved = loaded(name, allow_changes={"format"})
    take(moved, 2)
    again = build(name)
    again.load_state_dict(through_json(moved.state_dict()))
    assert take(again) == take(moved) != []
    assert (again.state_dict()["format_version"], warned()) == (3, [])


def after_the_move(name):
    return stored(name)["before"], ids_of(take(loaded(name, allow_changes={"format"})))


@pytest.mark.parametrize("name", ["one-pass", "one-window"])
def test_the_move_loses_and_repeats_nothing_of_a_pass(name):
    before, after = after_the_move(name)
    assert sorted(flat(before + after)) == list(range(SIZE))


@pytest.mark.parametrize("name", ["stage", "resized"])
def test_the_move_puts_a_stage_at_its_share_of_the_data(name):
    before, after = after_the_move(name)
    amounts = LENGTHS if name == "stage" else np.ones(SIZE)

    def share_of_b(batches):
        ids = np.array(flat(batches))
        return amounts[ids[ids >= 300]].sum() / amounts[ids].sum()

    assert share_of_b(before + after) == pytest.approx(0.2, abs=0.025)
    assert share_of_b(before + stored(name)["batches"]) < 0.1


def test_the_move_ends_what_an_anneal_has_shut_out():
    _, after = after_the_move("anneal")
    assert (
        scores("a", SIZE)[flat(after[7:])].max() <= 20 < scores("a", SIZE)[flat(stored("anneal")["batches"][7:])].max()
    )


def test_the_move_fills_the_budget_after_truncation():
    _, after = after_the_move("truncation")
    assert len(after[0]) >= 20 > len(stored("truncation")["batches"][0])


@pytest.mark.parametrize("change", ["step", "plan"])
def test_a_load_with_another_step_or_plan_takes_the_corrections(change, warned):
    sooner = with_mixture(weights={"a": 1, "b": 0}, stages=[{"from_step": 9, "weights": {"b": 1}}])
    settings = with_budget(sooner if change == "plan" else ONLY_B_LATER, 400, cost="packed")
    accumulation = 2 if change == "step" else 1
    sampler = CurriculumSampler(settings, SIZE, None, accumulation, lengths=LENGTHS, num_epochs=1, **SOURCES)
    sampler.load_state_dict(stored("stage")["state"], allow_changes={"mixture"})
    assert min(flat(take(sampler)[-10:])) >= 300
    assert sampler.state_dict()["format_version"] == 3
    assert not any(KEEPS in warning for warning in warned())


def test_a_loader_that_is_made_after_the_load_changes_nothing(warned):
    for state in (stored("truncation")["state"], loaded("truncation", allow_changes={"format"}).state_dict()):
        early, late = build("truncation"), build("truncation")
        early.load_state_dict(state)
        sampler = CurriculumSampler(RUNS["truncation"][0], SIZE, lengths=LENGTHS, num_epochs=1)
        sampler.load_state_dict(state)
        loader = CurriculumLoader(range(SIZE), sampler, collate_fn=late._options["collate_fn"])
        loader.post_process = late.post_process
        assert take(loader) == take(early)
    assert [KEEPS in warning for warning in warned()] == [True]


def test_a_copy_of_a_faulty_run_keeps_its_batches():
    assert take(pickle.loads(pickle.dumps(loaded("stage")))) == stored("stage")["batches"]


def test_inspect_calls_a_faulty_run_exact_and_names_the_fault(tmp_path):
    (tmp_path / "state.json").write_text(json.dumps(stored("stage")["state"]))
    settings = copy.deepcopy(RUNS["stage"][0])
    settings["data_efficiency"]["data_sampling"]["num_epochs"] = 1
    report = inspect(tmp_path / "state.json", settings, lengths=LENGTHS, **SOURCES)
    assert report["resumes_exactly"]
    assert "keep the mix in which they were drawn" in report["notes"][0]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["stage", "one-pass", "resized"])
@pytest.mark.parametrize("allowed", [(), {"format"}])
def test_torchs_own_load_takes_either_format_into_a_fresh_sampler(name, allowed, tmp_path):
    first, second = loaded(name, allow_changes=allowed), build(name)
    dcp.save({"sampler": first}, checkpoint_id=tmp_path)
    dcp.load({"sampler": second}, checkpoint_id=tmp_path)
    assert second.state_dict() == first.state_dict()


@pytest.mark.parametrize(
    ("settings", "size", "version"),
    [
        (with_budget(None, 400, cost="packed"), SIZE, 2),
        (with_budget(None, 400), 5000, 2),
        (with_budget(config(order="once"), 400, lookahead=32), SIZE, 2),
        (with_budget(config(), 400, cost="packed", lookahead=32), SIZE, 2),
        (config({"a": stages([100, 20], [10])}), SIZE, 1),
        (with_budget(None, 400), SIZE, 3),
        (with_budget(config({"a": metric(low=100)}), 400, lookahead=32), SIZE, 3),
        (with_budget(config(), 400, cost="packed"), SIZE, 3),
        (config({"a": stages([100, 20], [10])}, order="once"), SIZE, 3),
    ],
)
def test_a_fresh_run_writes_the_oldest_format_that_is_right_for_it(settings, size, version, warned):
    lengths = scores("lengths", size) if "dynamic_batching" in str(settings) else None
    first, second = (
        CurriculumSampler(settings, size, 4, scores={"a": scores("a", size)}, lengths=lengths) for _ in "12"
    )
    second.load_state_dict(first.state_dict(), allow_changes={"format"})
    assert (first.state_dict()["format_version"], second.state_dict(), warned()) == (version, first.state_dict(), [])


def key_paths(node):
    if not isinstance(node, dict):
        return {()}
    return {(key, *path) for key, value in node.items() for path in key_paths(value)}


@pytest.mark.parametrize("name", FORMAT_3)
def test_a_state_has_fixed_keys_and_resumes_on_other_ranks(name):
    whole, ranks = build_feature(*FORMAT_3[name]), [build_feature(*FORMAT_3[name], rank, 2) for rank in range(2)]
    fresh = whole.state_dict()
    drive(whole, 36)
    state = whole.state_dict()
    assert (state["format_version"], key_paths(state), through_json(state)) == (3, key_paths(fresh), state)
    for rank in ranks:
        rank.load_state_dict(state)
    assert ranks[0].state_dict() == ranks[1].state_dict()
    for edit in ({"format_version": 2}, {"batcher": state["batcher"] | {"kind": "fixed"}}):
        with pytest.raises(CheckpointError, match="damaged"):
            whole.load_state_dict(state | edit)
