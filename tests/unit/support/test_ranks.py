import pytest

from curriculum_sampler import ConfigError

from support import make, take


def test_rank_comes_from_the_launcher_and_must_be_inside_the_world(monkeypatch):
    with pytest.raises(ConfigError, match="world_size 2, rank is 2"):
        make(rank=2, world_size=2)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert take(make(rank=None, world_size=None)) == take(make(rank=1, world_size=2))
