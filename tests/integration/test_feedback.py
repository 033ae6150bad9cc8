"""Feedback on real ranks, and across a kill."""

import json
import math
import os
import signal
from itertools import islice
from pathlib import Path

import pytest
import torch

from curriculum_sampler import ConfigError, CurriculumLoader, CurriculumSampler
from curriculum_sampler.integrations import dcp

from ranks import launch, new_warnings
from support import adaptive, batches, config, parts_of, reward_at, scores, take, with_delay, with_mixture, with_results


def make(delay=1):
    whole = with_delay(with_mixture(config({"a": adaptive()}, epochs=99)), delay)
    return CurriculumSampler(whole, None, 4, scores={"a": scores("a", 90)}, sources={"x": 60, "y": 30})


def on_two_ranks():
    torch.distributed.init_process_group("gloo")
    sampler, rank, found = make(), torch.distributed.get_rank(), []
    own_group = [torch.distributed.new_group([each]) for each in range(2)][rank]
    take(sampler, 1)
    for values, group in (((1, 0.5), None), ((math.nan, 1), None), ((0.25, 0.75), own_group)):
        sampler.report({"a": torch.tensor(values[rank])}, group=group)
        sampler.set_weights([{"x": 1}, {"x": 2, "y": 1}][rank])
        if group is None:
            torch.distributed.checkpoint.save({"data": sampler}, checkpoint_id="saved")
            dcp.load({"data": (sampler := make())}, "saved")
        take(sampler, 1)
        found.append(sampler.current_difficulties["a"])
    with pytest.raises(ConfigError, match="'b', which is no metric"):
        sampler.report({"ab"[rank]: 1})
    take(sampler, rank)
    with pytest.raises(ConfigError, match="different steps"):
        sampler.report({"a": 1})
    return found, sampler.current_weights, len(new_warnings())


def test_two_ranks_move_by_their_mean(tmp_path):
    weights = {"x": 0.75, "y": 0.25}
    assert launch(on_two_ranks, 2, tmp_path) == [[[30, 50, 40], weights, 1], [[30, 50, 60], weights, 0]]


def train(count, kill_at=None):
    loader, seen = CurriculumLoader(range(90), make(3), num_workers=0 if kill_at else 4), []
    if Path("state.json").exists():
        loader.load_state_dict(json.loads(Path("state.json").read_text()))
    for batch in islice(batches(loader), count):
        seen.append(batch)
        loader.report({"a": reward_at(sum(batch))})
        loader.set_weights({"x": 1, "y": batch[0] % 4})
        if len(seen) == kill_at:
            Path("state.json").write_text(json.dumps(loader.state_dict()))
            os.kill(os.getpid(), signal.SIGKILL)
    return seen


def test_a_kill_with_reports_pending(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train(40)
    with pytest.raises(AssertionError):
        launch(train, 1, tmp_path, 40, 11)
    assert len(parts_of(json.loads(Path("state.json").read_text()))["cursor"]["pending"]) == 3
    assert launch(train, 1, tmp_path, 29) == [run[11:]] != [run[:29]]


def learning(micro):
    return CurriculumSampler(with_results(), 90, micro, num_generations=4)


def result_of(sample, row):
    """On two ranks, a group spans both, and only its second half may be right."""
    return float(sample % 3 == 0 or (sample % 3 == 1 and row % 4 > 1))


def learn(loader, count):
    seen = []
    for rows in islice(batches(loader), count):
        first_row = loader.sampler.rank * len(rows)
        loader.report_samples(rows, [result_of(sample, row) for row, sample in enumerate(rows, first_row)])
        loader.exclude([sample for sample in rows if sample % 10 == 0])
        seen.append(rows)
    return seen


def results_on_two_ranks():
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    loader = CurriculumLoader(range(90), learning(6), num_workers=1)
    seen = learn(loader, 25)
    before = loader.state_dict()
    for bad_call in (
        lambda: loader.report_samples(seen[-1], [1] * (6 - rank)),
        lambda: loader.report_samples([seen[-1][0] + 0.5 * rank], [1]),
        lambda: loader.exclude([89 + rank]),
    ):
        with pytest.raises(ConfigError, match="Rank 1 failed" if rank == 0 else "got"):
            bad_call()
    assert loader.state_dict() == before
    torch.distributed.checkpoint.save({"data": loader}, checkpoint_id="saved")
    return seen


def test_ranks_pool_their_rows_and_one_rank_goes_on(tmp_path):
    right = learn(CurriculumLoader(range(90), learning(12)), 60)
    first, second = launch(results_on_two_ranks, 2, tmp_path)
    assert [own + other for own, other in zip(first, second, strict=True)] == right[:25]
    resumed = CurriculumLoader(range(90), learning(12))
    dcp.load({"data": resumed}, tmp_path / "saved")
    assert learn(resumed, 35) == right[25:] != right[:35]


def on_ranks_report_dtensors():
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard

    from support import with_results

    mesh = init_device_mesh("cpu", (2,))
    states = []
    for placement in (None, Shard(0), Replicate()):
        sampler = CurriculumSampler(with_results(), 16, 4)
        ids = next(iter(sampler))
        values = torch.tensor([1.0, 0, 0.5, 1])
        sampler.report_samples(ids, values if placement is None else DTensor.from_local(values, mesh, [placement]))
        states.append(sampler.state_dict())
    return states


def test_results_may_be_a_dtensor(tmp_path):
    for plain, sharded, replicated in launch(on_ranks_report_dtensors, 2, tmp_path):
        assert plain == sharded == replicated
