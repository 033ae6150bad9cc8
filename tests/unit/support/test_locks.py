"""Writing where there are no locks, and after a kill."""

import errno
import fcntl
from pathlib import Path

import pytest

from curriculum_sampler import CurriculumSampler, write_index

from support import TWO, config, metric, paths, scores, stored_scores, take


@pytest.fixture
def _without_flock(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.mark.usefixtures("_without_flock")
def test_the_marker_of_a_dead_node_holds_nobody_up(tmp_path):
    def run():
        return take(CurriculumSampler(config(TWO, cache=tmp_path), 60, 4, scores={name: scores(name) for name in TWO}))

    batches = run()
    (cached,) = tmp_path.glob("*.cache")
    cached.unlink()
    for lock in (cached.with_suffix(".lock"), tmp_path / ".a.lock"):
        lock.write_text("4242\nanother-node\n")
    assert run() == batches
    assert cached.exists()
    write_index([3, 1, 2], tmp_path, "a")
    assert stored_scores(tmp_path, "a") == [3, 1, 2]


def test_a_reader_finds_the_old_index_after_a_kill_between_the_renames(tmp_path, monkeypatch):
    write_index(scores("a"), tmp_path, "a")
    whole = config({"a": metric(**paths(tmp_path, "a"))})
    batches = take(CurriculumSampler(whole, 60, 4))
    rename = Path.rename

    def killed_at_the_second(path, target):
        if Path(target).name == "a":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", killed_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        write_index(scores("b"), tmp_path, "a", overwrite=True)
    monkeypatch.undo()
    assert not (tmp_path / "a").exists()
    assert take(CurriculumSampler(whole, 60, 4)) == batches
