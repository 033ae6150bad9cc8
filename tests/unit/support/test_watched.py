"""Files that change under a running sampler, or between a pickle and its load."""

import copy
import os
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from curriculum_sampler import CheckpointError, CurriculumLoader, CurriculumSampler, IndexFileError, write_index
from curriculum_sampler.index.binidx import SMALL

from support import ORDERS, TWO, config, metric, paths, scores, take

SIZE = 1000
FILES = ["sample.bin", "sample.idx", "metric.bin", "metric.idx"]


@pytest.fixture(autouse=True)
def _indexes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_index(scores(name, SIZE), "index", name)
    write_index(scores("other", SIZE) + 1, "other", "a")
    time.sleep(0.02)  # a file's times move in ticks


def on_files(metrics=None, size=SIZE, **settings):
    metrics = {name: each | paths("index", name) for name, each in (metrics or {"a": metric()}).items()}
    return CurriculumSampler(config(metrics, **settings), size, 8, strict=False)


@pytest.mark.parametrize("order", ORDERS)
def test_a_copy_whose_index_was_rebuilt_is_refused_or_goes_on(order):
    sampler, right = on_files(order=order), take(on_files(order=order))
    take(sampler, 3)
    pickled, copied = pickle.dumps(CurriculumLoader(range(SIZE), sampler)), copy.deepcopy(sampler)
    write_index(scores("other", SIZE), "index", "a", overwrite=True)
    for make_copy in (lambda: pickle.loads(pickled), lambda: copy.deepcopy(sampler)):
        with pytest.raises(CheckpointError, match="pickled or copied.*index .* of 'a'.*Put"):
            make_copy()
    assert take(copied) == take(sampler) == right[3:]


def test_a_pickle_is_plain_values_and_needs_no_working_directory(monkeypatch):
    sampler = on_files(TWO, cache="cache")
    sampler.note = "mine"
    take(sampler, 3)
    pickled = pickle.dumps(sampler)
    monkeypatch.chdir("other")
    assert pickled.count(b"curriculum_sampler") == 1
    assert (take(loaded := pickle.loads(pickled)), loaded.note) == (take(sampler), "mine")
    assert not Path("cache").exists()


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    "harm", [lambda path, other: os.truncate(path, 0), lambda path, other: shutil.copy2(other, path)]
)
def test_a_file_written_in_place_stops_the_run_and_loses_nothing(order, file, harm):
    sampler, right, path = on_files(order=order), take(on_files(order=order)), f"index/a/a_index_to_{file}"
    take(sampler, 40)
    shutil.copy(path, "kept")
    if file == "metric.idx":  # its table is the same in both indexes
        write_index(scores("other", SIZE) // 2, "other", "a", overwrite=True)
    harm(path, f"other/a/a_index_to_{file}")
    state = sampler.state_dict()
    for use in (lambda: take(sampler, 1), lambda: sampler.skip(1), lambda: sampler.load_state_dict(state)):
        with pytest.raises(IndexFileError, match=f"{file} was written over.*resume"):
            use()
    shutil.copy("kept", path)
    resumed = on_files(order=order)
    resumed.load_state_dict(sampler.state_dict())
    assert take(resumed) == right[40:]


def test_float_scores_and_the_cache_are_watched_too(tmp_path):
    write_index(scores("a", SIZE) + 0.5, "index", "a", overwrite=True)
    for pattern in ("cache/*.cache", "index/a/a_index_to_metric.npy"):
        sampler = on_files(TWO, cache="cache")
        (path,) = tmp_path.glob(pattern)
        os.truncate(path, 10)
        with pytest.raises(IndexFileError, match=path.name):
            take(sampler, 1)


def test_touching_recopying_and_deleting_do_no_harm(tmp_path):
    sampler, right = on_files(TWO, cache="cache"), take(on_files(TWO))
    files, run = [*tmp_path.glob("index/*/*"), *tmp_path.glob("cache/*")], []
    for change in (os.utime, lambda path: path.write_bytes(path.read_bytes()), os.unlink):
        for path in files:
            change(path)
        run += take(sampler, 5)
    assert run + take(sampler) == right


@pytest.mark.slow
def test_a_large_file_is_compared_in_spots():
    values = np.arange(SMALL + 9999) % 100
    write_index(values, "index", "a", overwrite=True)
    write_index(values[::-1], "other", "a", overwrite=True)
    sampler = on_files(size=len(values))
    os.utime("index/a/a_index_to_sample.bin")
    take(sampler, 1)
    time.sleep(0.02)
    shutil.copy("other/a/a_index_to_sample.bin", "index/a")
    with pytest.raises(IndexFileError, match="written over"):
        take(sampler, 1)
