"""The faults of format 2 end with a load. Those runs were recorded at d915025."""

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp

from curriculum_sampler import CurriculumLoader, CurriculumSampler

from faulty_runs import LENGTHS, ONLY_B_LATER, RUNS, SIZE, SOURCES, build, ids_of, stored
from support import flat, scores, take, through_json, with_budget, with_mixture


def loaded(name, **options):
    run = build(name)
    run.load_state_dict(stored(name)["state"], **options)
    return run


@pytest.mark.parametrize("name", RUNS)
def test_a_migrated_run_resumes_exactly(name, warned):
    moved = loaded(name)
    assert moved.state_dict() == loaded(name, allow_changes={"format"}).state_dict()
    take(moved, 2)
    again = build(name)
    again.load_state_dict(through_json(moved.state_dict()))
    assert take(again) == take(moved) != []
    assert warned() == []


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["stage", "one-pass", "resized"])
def test_torchs_own_load_takes_a_migrated_run_into_a_fresh_sampler(name, tmp_path):
    first, second = loaded(name), build(name)
    dcp.save({"sampler": first}, checkpoint_id=tmp_path)
    dcp.load({"sampler": second}, checkpoint_id=tmp_path)
    assert second.state_dict() == first.state_dict()


def after_the_move(name):
    return stored(name)["before"], ids_of(take(loaded(name)))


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
def test_a_load_with_another_step_or_plan_takes_the_corrections(change):
    sooner = with_mixture(weights={"a": 1, "b": 0}, stages=[{"from_step": 9, "weights": {"b": 1}}])
    settings = with_budget(sooner if change == "plan" else ONLY_B_LATER, 400, cost="packed")
    accumulation = 2 if change == "step" else 1
    sampler = CurriculumSampler(settings, SIZE, None, accumulation, lengths=LENGTHS, num_epochs=1, **SOURCES)
    sampler.load_state_dict(stored("stage")["state"], allow_changes={"mixture"})
    assert min(flat(take(sampler)[-10:])) >= 300


def test_a_loader_that_is_made_after_the_load_changes_nothing(warned):
    for state in (stored("truncation")["state"], loaded("truncation").state_dict()):
        early, late = build("truncation"), build("truncation")
        early.load_state_dict(state)
        sampler = CurriculumSampler(RUNS["truncation"][0], SIZE, lengths=LENGTHS, num_epochs=1)
        sampler.load_state_dict(state)
        loader = CurriculumLoader(range(SIZE), sampler, collate_fn=late._options["collate_fn"])
        loader.post_process = late.post_process
        assert take(loader) == take(early)
    assert warned() == []
