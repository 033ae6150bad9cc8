"""torchdata's StatefulDataLoader, and torch.distributed.checkpoint."""

from itertools import islice

import pytest
import torch
from torch.distributed import checkpoint
from torchdata.stateful_dataloader import StatefulDataLoader

from curriculum_sampler import CheckpointError, CurriculumLoader, CurriculumSampler
from curriculum_sampler.integrations import dcp
from curriculum_sampler.testing import assert_resumes

from ranks import launch
from support import NEW_KINDS, ORDERS, flat, make, metric, take

DATA = list(range(60))


def stateful(workers, **options):
    return StatefulDataLoader(DATA, batch_sampler=make("two metrics", **options), num_workers=workers)


def epochs(loader):
    sampler = loader.sampler if isinstance(loader, CurriculumLoader) else loader.batch_sampler
    run = []
    while sampler.epoch < 3:
        run += [batch.tolist() for batch in loader]
    return run


@pytest.mark.parametrize("workers", [0, 2])
def test_stateful_dataloader(workers):
    loader, run = stateful(workers), []
    saves = [(0, loader.state_dict())]
    for _ in range(2):
        for number, batch in enumerate(loader, 1):
            run.append(batch.tolist())
            if number in (5, 15, 16):
                saves.append((len(run), loader.state_dict()))
        saves.append((len(run), loader.state_dict()))
    run += epochs(loader)
    assert run == take(make("two metrics"))
    assert_resumes(lambda: stateful(workers), 18)
    for cut, state in saves:
        resumed = stateful(workers)
        resumed.load_state_dict(state)
        assert epochs(resumed) == run[cut:]
        assert cut == 0 or run[cut:][:4] != run[:4]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_from_before_our_sampler_is_refused(workers, warned):
    old = StatefulDataLoader(DATA, batch_size=4, shuffle=True, num_workers=workers)
    list(islice(old, 3))
    loader = stateful(workers)
    loader.load_state_dict(old.state_dict())
    with pytest.raises(CheckpointError, match="no sampler state.*make the sampler with strict=False"):
        iter(loader)
    loader = CurriculumLoader(DATA, make("two metrics"))
    with pytest.raises(CheckpointError, match="no sampler state.*load with strict=False"):
        loader.load_state_dict(old.state_dict())
    loader.load_state_dict(old.state_dict(), strict=False)
    assert epochs(loader) == take(make("two metrics"))[3:]
    assert warned() == []


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "snapshot_every_n_steps": 3}], ids=str)
@pytest.mark.parametrize("kind", ["plain", "two metrics"])
def test_our_loader_goes_on_from_a_stateful_dataloaders_state(kind, options, tmp_path, warned):
    old, run, saves = StatefulDataLoader(DATA, batch_sampler=make(kind), **options), take(make(kind)), []
    for epoch in range(2):
        saves += [(16 * epoch + number, old.state_dict()) for number, _ in enumerate(old, 1)]
        saves.append((16 * epoch + 16, old.state_dict()))
    for cut, state in saves:
        loader = CurriculumLoader(DATA, make(kind))
        loader.load_state_dict(state)
        assert take(loader) == run[cut:] != run[:-cut]
    cut, state = saves[21]
    checkpoint.save({"loader": state}, checkpoint_id=tmp_path)
    dcp.load({"loader": loader}, tmp_path)
    assert take(loader) == run[cut:]
    assert warned() == []


def test_batches_of_another_size_since_a_snapshot_get_a_warning(warned):
    old = StatefulDataLoader(DATA, batch_sampler=make(), num_workers=1, snapshot_every_n_steps=4)
    list(islice(old, 6))
    make(micro=2, accumulation=4).load_state_dict(old.state_dict())
    assert "2 batches past its snapshot" in warned()[0]


def on_ranks_save():
    early = make("two metrics", micro=2, rank=None, world_size=None)
    torch.distributed.init_process_group("gloo")
    rest = {}
    for order in ORDERS:
        loader = CurriculumLoader(DATA, make("two metrics", 60, 2, 2, None, None, order=order), num_workers=1)
        take(loader, 19)
        checkpoint.save({"loader": loader, "weight": torch.ones(2)}, checkpoint_id=order)
        rest[order] = take(loader)
    loader = stateful(2, micro=2, rank=None, world_size=None)
    assert next(iter(loader)).tolist() == take(early, 1)[0]
    torch.save(loader.state_dict(), f"stateful {early.rank}.pt")
    return rest


def test_from_two_ranks_to_one_in_a_new_process(tmp_path):
    ranks = launch(on_ranks_save, 2, tmp_path)
    for order, load in zip(ORDERS, (checkpoint.load, dcp.load), strict=True):
        loader = CurriculumLoader(DATA, make("two metrics"))
        load({"loader": loader}, checkpoint_id=tmp_path / order)
        expected = [flat(pair) for pair in zip(*(rest[order] for rest in ranks), strict=True)]
        assert take(loader) == expected != take(make("two metrics", order=order), len(expected))
    loader = stateful(2)
    loader.load_state_dict(torch.load(tmp_path / "stateful 1.pt"))
    assert epochs(loader) == take(make("two metrics"))[1:]


def test_a_plain_shuffle_through_a_distributed_checkpoint(tmp_path):
    first, second = (CurriculumLoader(DATA, make("plain")) for _ in range(2))
    start = take(first, 21)
    checkpoint.save({"loader": first}, checkpoint_id=tmp_path)
    checkpoint.load({"loader": second}, checkpoint_id=tmp_path)
    assert take(second, 21) == take(first, 21) != start


def test_a_distributed_checkpoint_from_before_our_loader_is_refused(tmp_path, warned):
    checkpoint.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path)
    state = {"weight": torch.zeros(2), "loader": CurriculumLoader(DATA, make())}
    with pytest.raises(CheckpointError, match="no sampler state.*strict=False"):
        dcp.load(state, tmp_path)
    state["loader"] = CurriculumLoader(DATA, CurriculumSampler(None, 60, 4, strict=False))
    dcp.load(state, tmp_path)
    assert (state["weight"].tolist(), warned()) == ([1, 1], [])


@pytest.mark.parametrize("kind", NEW_KINDS)
def test_each_kind_through_a_distributed_checkpoint(kind, tmp_path):
    first, *others = (CurriculumLoader(DATA, make(kind)) for _ in range(3))
    start = take(first, 19)
    checkpoint.save({"loader": first}, checkpoint_id=tmp_path)
    checkpoint.load({"loader": others[0]}, checkpoint_id=tmp_path)
    dcp.load({"loader": others[1]}, tmp_path)
    assert take(others[0], 19) == take(others[1], 19) == take(first, 19) != start


def test_a_changed_schedule_from_a_distributed_checkpoint(tmp_path):
    first, (second, third) = make(), (make({"a": metric(window=50)}, allow_changes={"schedule"}) for _ in range(2))
    take(first, 19)
    checkpoint.save({"loader": first}, checkpoint_id=tmp_path)
    dcp.load({"loader": second}, tmp_path)
    third.load_state_dict(first.state_dict())
    assert (second.curriculum_step, take(second)) == (10, take(third))


def test_our_load_takes_a_url_as_torchs_does(tmp_path):
    from torch.distributed import checkpoint

    from curriculum_sampler.integrations import dcp

    first, resumed = (CurriculumSampler(None, 40, 4) for _ in range(2))
    take(first, 3)
    url = f"memory://{tmp_path.name}"
    checkpoint.save({"data": first}, checkpoint_id=url)
    dcp.load({"data": resumed}, url)
    assert take(resumed, 5) == take(first, 5) != take(CurriculumSampler(None, 40, 4), 5)
