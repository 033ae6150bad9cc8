import pickle

import pytest

from curriculum_sampler import ConfigError, CurriculumLoader

from support import make, take


def test_rank_comes_from_the_launcher_and_must_be_inside_the_world(monkeypatch):
    with pytest.raises(ConfigError, match="world_size 2, rank is 2"):
        make(rank=2, world_size=2)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert take(make(rank=None, world_size=None)) == take(make(rank=1, world_size=2))


@pytest.mark.parametrize(("own", "count"), [("SLURM_PROCID", "SLURM_NTASKS"), ("PMI_RANK", "PMI_SIZE")])
def test_a_schedulers_tasks_count_when_world_size_is_as_many(monkeypatch, own, count):
    monkeypatch.setenv(own, "1")
    monkeypatch.setenv(count, "2")
    assert take(make(rank=None, world_size=2)) == take(make(rank=1, world_size=2)) != take(make(world_size=2))
    assert take(make(rank=None, world_size=None)) == take(make())
    with pytest.raises(ConfigError, match="3 ranks.*Pass rank"):
        take(make(rank=None, world_size=3))


@pytest.mark.parametrize(
    ("world_size", "variables"),
    [
        (2, {}),
        (2, {"SLURM_PROCID": "0"}),
        (2, {"RANK": "0", "WORLD_SIZE": "1"}),
        (None, {"WORLD_SIZE": "2"}),
        (None, {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "NODE_RANK": "1"}),
    ],
)
def test_only_a_batch_needs_the_rank(monkeypatch, world_size, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    sampler, known = make(rank=None, world_size=world_size), make(rank=1, world_size=2)
    for each in (sampler, known):
        each.skip(2)
    sampler = pickle.loads(pickle.dumps(sampler))
    assert (len(sampler), sampler.state_dict()) == (len(known), known.state_dict())
    for source in (sampler, CurriculumLoader(range(60), sampler)):
        with pytest.raises(ConfigError, match="2 ranks.*which one.*Pass rank"):
            take(source, 1)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert take(sampler) == take(known)


def test_a_pickle_keeps_its_rank_where_nothing_says_otherwise(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    pickled = pickle.dumps(make(rank=None, world_size=None))
    monkeypatch.setenv("RANK", "0")
    assert take(pickle.loads(pickled)) == take(make(rank=0, world_size=2))
    monkeypatch.delenv("WORLD_SIZE")
    assert take(pickle.loads(pickled)) == take(make(rank=1, world_size=2))
