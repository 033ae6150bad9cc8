"""Samplers that are made before their process group, under torch's own `spawn`. This file is also the script."""

import json
from pathlib import Path

import pytest
import torch

from curriculum_sampler import ConfigError, CurriculumLoader

from support import make, python, take


def state_inside_a_step():
    sampler = make(world_size=2)
    take(sampler, 3)
    return sampler.state_dict()


def child(rank, from_parent):
    samplers = {
        "from the parent": from_parent,
        "world only": make(rank=None, world_size=2),
        "neither": make(rank=None, world_size=None),
        "peeked": make(rank=None, world_size=None),
        "loaded": make(rank=None, world_size=2),
    }
    if rank == 0:
        samplers["rank only"] = make(rank=0, world_size=None)
    start = samplers["peeked"].state_dict()
    take(samplers["peeked"], 2)
    samplers["peeked"].load_state_dict(start)
    samplers["loaded"].load_state_dict(state_inside_a_step())
    too_many, early = make(rank=None, world_size=4), samplers["neither"]
    before = early.cursor.position
    torch.distributed.init_process_group("gloo", init_method=Path("store").absolute().as_uri(), rank=rank, world_size=2)
    assert (early.rank, early.world_size, early.global_batch_size, len(early)) == (rank, 2, 16, 8)
    assert early.cursor.position is before  # no getter rebuilds the stream
    for _ in range(2):
        with pytest.raises(ConfigError, match="world_size is 4, but the job has 2"):
            take(too_many, 1)
    first = {name: take(source, 1) for name, source in samplers.items()}
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    Path(f"{rank}.json").write_text(json.dumps({name: first[name] + take(each) for name, each in samplers.items()}))


def test_each_process_gets_its_true_rank(tmp_path):
    python(__file__, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    for rank in range(2):
        found, right = json.loads((tmp_path / f"{rank}.json").read_text()), take(make(rank=rank, world_size=2))
        assert found.pop("loaded") == right[3:]
        assert list(found.values()) == [right] * (5 - rank)


if __name__ == "__main__":
    torch.multiprocessing.spawn(child, (CurriculumLoader(range(60), make(rank=None, world_size=2)),), 2)
