"""Kills, races, full disks and damaged caches. Victims are forked from a small process, so a kill costs little."""

import itertools
import json
import os
import random
import resource
import shutil
import signal
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from curriculum_sampler import CheckpointError, CurriculumError, CurriculumSampler, analyze, analyze_files, write_index
from curriculum_sampler.checkpoint.files import write_json_state
from curriculum_sampler.pool.intersection import Intersection
from curriculum_sampler.support.progress_bars import progress_bar

from features import FEATURES, build, drive
from ranks import launch, new_warnings
from support import ORDERS, STRESS, TWO, batches, config, index_bytes, make, metric, paths, scores, snapshot, take

KILLS = 500 if STRESS else 30


def fork(work):
    if pid := os.fork():
        return pid
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def time_of(work):
    start = time.monotonic()
    assert status_of(fork(work)) == 0
    return time.monotonic() - start


def killed_after(seconds, work):
    """Whether the kill came before the work was done."""
    pid = fork(work)
    time.sleep(seconds)
    os.kill(pid, signal.SIGKILL)
    status = status_of(pid)
    assert status in (0, -signal.SIGKILL)
    return status != 0


def moments(longest):
    draw = random.Random(0)
    return (draw.uniform(0, longest) for _ in itertools.count())


def on_ranks_kill_training(order):
    def resumed():
        sampler = make("two falling", order=order, cache="cache", epochs=10**6)
        if Path("state.json").exists():
            sampler.load_state_dict(json.loads(Path("state.json").read_text()))
        return sampler

    def train():
        sampler = resumed()
        for _ in batches(sampler):
            write_json_state(sampler.state_dict(), Path("state.json"))

    reference, run, places = batches(resumed()), [], set()
    for moment in itertools.islice(moments(0.02), KILLS):
        assert killed_after(time_of(resumed) + moment, train)
        sampler = resumed()
        place = sampler.consumed_samples // 4
        run += itertools.islice(reference, max(0, place + 9 - len(run)))
        assert take(sampler, 9) == run[place : place + 9]
        assert place == 0 or run[place : place + 9] != run[:9]
        places.add(place)
    return len(places)


@pytest.mark.parametrize("order", ORDERS)
def test_sigkill_during_training(tmp_path, order):
    assert launch(on_ranks_kill_training, 1, tmp_path, order)[0] > 1


def on_ranks_kill_each_feature():
    places = set()
    for name, feature in FEATURES.items():
        path, run = Path(f"{name}.json"), drive(build(*feature), 400)

        def resumed(path=path, feature=feature):
            sampler, saved = build(*feature), json.loads(path.read_text()) if path.exists() else {"done": 0}
            if saved["done"]:
                sampler.load_state_dict(saved["sampler"])
            return sampler, saved["done"]

        def train(path=path, resumed=resumed):
            sampler, done = resumed()
            while done < 390 and drive(sampler, 1):
                write_json_state({"sampler": sampler.state_dict(), "done": (done := done + 1)}, path)

        for moment in itertools.islice(moments(0.02), KILLS // 10):
            killed_after(time_of(resumed) + moment, train)
            sampler, done = resumed()
            assert drive(sampler, 9) == run[done : done + 9], (name, done)
            assert done == 0 or run[done : done + 9] != run[:9]
            places.update([name] * bool(done))
            if done + 9 >= min(390, len(run)):
                path.unlink()
    return len(places)


def test_sigkill_under_each_feature(tmp_path):
    assert launch(on_ranks_kill_each_feature, 1, tmp_path)[0] > len(FEATURES) // 2


def two_metric_sampler(size=200_000, cache="cache"):
    metrics = {name: each | paths("index", name) for name, each in TWO.items()}
    for name in TWO:
        if not Path("index", name).exists():
            write_index(scores(name, size), "index", name)
    return CurriculumSampler(config(metrics, cache=cache), size, 64)


def on_ranks_kill_cache_build():
    right, kills = take(two_metric_sampler(cache=None), 30), 0
    for moment in moments(time_of(two_metric_sampler)):
        shutil.rmtree("cache")
        kills += killed_after(moment, two_metric_sampler)
        assert take(two_metric_sampler(), 30) == right
        assert (len(list(Path("cache").glob("*.cache"))), list(Path("cache").glob("*.partial"))) == (1, [])
        if kills == KILLS:
            return kills


def on_ranks_kill_analysis():
    Path("d.txt").write_text("".join(f"w{n % 89} " * (n % 5) + "\n" for n in range(9000)))

    def work():
        analyze_files("d.txt", ["seqlen", "voc"], "out", progress=False)

    longest, right, kills = time_of(work), index_bytes("out"), 0
    shutil.rmtree("out")
    for moment in moments(longest):
        kills += killed_after(moment, work)
        found = index_bytes("out")
        whole = [name for name in ("seqlen", "voc") if Path("out", name).exists()]
        assert found == {file: content for file, content in right.items() if file.split("_")[0] in whole}
        if len(whole) < 2:
            work()
        assert index_bytes("out") == right
        shutil.rmtree("out")
        if kills == KILLS:
            return kills


@pytest.mark.parametrize("scenario", [on_ranks_kill_cache_build, on_ranks_kill_analysis])
def test_sigkill_during_a_build(tmp_path, scenario):
    assert launch(scenario, 1, tmp_path) == [KILLS]


def on_ranks_race(first_builder_dies):
    right, build = take(two_metric_sampler(cache=None), 30), Intersection._sort_by_stage
    gate, opener = os.pipe()

    def noted_build(self, course):
        with Path("builders").open("a") as file:
            file.write("x")
        time.sleep(0.3)  # so that the others arrive
        if first_builder_dies and Path("builders").read_text() == "x":
            os.kill(os.getpid(), signal.SIGKILL)
        return build(self, course)

    def work():
        os.read(gate, 1)
        assert take(two_metric_sampler(), 30) == right

    Intersection._sort_by_stage = noted_build
    pids = [fork(work) for _ in range(8)]
    os.write(opener, bytes(8))
    return sorted(map(status_of, pids)), len(Path("builders").read_text())


@pytest.mark.parametrize(("dies", "expected"), [(False, [[0] * 8, 1]), (True, [[-9] + [0] * 7, 2])])
def test_eight_processes_on_one_empty_folder(tmp_path, dies, expected):
    assert launch(on_ranks_race, 1, tmp_path, dies) == [expected]


def on_ranks_die_in_a_progress_bar():
    bar = progress_bar("waiting", "steps", show=False)
    status = status_of(fork(lambda: (bar.get_lock().acquire(), os.kill(os.getpid(), signal.SIGKILL))))
    signal.alarm(60)
    return status, list(progress_bar("going on", "steps", show=False, iterable=range(2)))


def test_a_process_killed_in_a_progress_bar_blocks_nobody(tmp_path):
    assert launch(on_ranks_die_in_a_progress_bar, 1, tmp_path) == [[-9, [0, 1]]]


@contextmanager
def no_room():
    """Writes past 200 bytes fail in the kernel, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def read_only():
    folders = [Path(), Path("index"), Path("cache")]
    for folder in folders:
        folder.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may write anywhere
    try:
        yield
    finally:
        os.seteuid(user)
        for folder in folders:
            folder.chmod(0o755)


def on_ranks_cannot_write(fault):
    sampler = two_metric_sampler(2000, cache="warm")
    right = take(sampler, 30)
    write_json_state(sampler.state_dict(), Path("state.json"))
    Path("cache").mkdir()
    before = index_bytes("index"), Path("state.json").read_bytes()
    with globals()[fault]():
        assert take(two_metric_sampler(2000), 30) == right
        for write in (
            lambda: write_index(np.arange(2000), "index", "a", overwrite=True),
            lambda: analyze(range(2000), {"a": list}, "index", collate_fn=list, overwrite=True),
            lambda: write_json_state(make().state_dict(), Path("state.json")),
        ):
            with pytest.raises(CurriculumError, match="Cannot write"):
                write()
    assert (index_bytes("index"), Path("state.json").read_bytes()) == before
    assert list(Path().rglob("*.partial")) == list(Path("cache").glob("*.cache")) == []
    return new_warnings()


@pytest.mark.parametrize("fault", ["no_room", "read_only"])
def test_a_folder_that_takes_no_writes(tmp_path, fault):
    assert launch(on_ranks_cannot_write, 1, tmp_path, fault) == [[]]


@pytest.mark.parametrize("damage", [None, lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-99] + bytes(99)])
def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch, damage):
    monkeypatch.chdir(tmp_path)
    right = take(two_metric_sampler(2000))
    (file,) = Path("cache").glob("*.cache")
    whole = snapshot("cache")[file]
    assert (take(two_metric_sampler(2000)), snapshot("cache")[file]) == (right, whole)
    file.unlink() if damage is None else file.write_bytes(damage(whole[0]))
    assert (take(two_metric_sampler(2000)), file.read_bytes()) == (right, whole[0])


def test_an_index_replaced_between_save_and_load(tmp_path):
    settings, values = config({"a": metric(**paths(tmp_path, "a"))}), scores("a")
    write_index(values, tmp_path, "a")
    running = CurriculumSampler(settings, 60, 4, 2)
    state = running.state_dict()
    values[[3, 40]] = values[[40, 3]]
    write_index(values, tmp_path, "a", overwrite=True)
    with pytest.raises(CheckpointError, match="index"):
        CurriculumSampler(settings, 60, 4, 2).load_state_dict(state)
    assert take(running) == take(make())
