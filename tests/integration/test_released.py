"""Programs written against a release keep working. If a test here fails, fix the code, not the record."""

import inspect
import json
import pickle

import pytest

from release_record import FOLDER_MARK, flags, parameters, resolve, summary
from support import TESTS

RELEASES = ("5077cd1", "d915025", "0.2.0", "0.3.0")


def record_of(release):
    return TESTS / "fixtures" / f"released-{release}"


def entries(kind):
    """By release and name."""
    return {
        f"{release} {name}": value
        for release in RELEASES
        for name, value in json.loads((record_of(release) / f"{kind}.json").read_text()).items()
    }


NAMES, FLAGS, BATCHES = map(entries, ("names", "flags", "batches"))


# By name and released default. CHANGELOG.md has the upgrade step of each.
CHANGED_DEFAULTS = {
    ("seed_batches", "False"): "True",
    ("recover", "False"): "None",
    ("--starter", "'default'"): "'one-pass'",
}


def check_accepts_the_same_calls(released, function):
    released = [[name, kind, CHANGED_DEFAULTS.get((name, default), default)] for name, kind, default in released]
    required = {name for name, _, default in released if default is None}  # which may since have gained a default
    today = [[name, kind, None if name in required else default] for name, kind, default in parameters(function)]
    by_place = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert today[: len(by_place)] == by_place
    assert [each for each in released if each not in today] == []
    assert all(default is not None for name, kind, default in today if [name, kind, default] not in released)


@pytest.mark.parametrize("name", NAMES)
def test_names_and_signatures(name):
    value = resolve(name.partition(" ")[2])
    if not inspect.isclass(value):
        check_accepts_the_same_calls(NAMES[name], value)
        return
    for member, released in NAMES[name].items():
        assert hasattr(value, member), member
        if released is not None:
            check_accepts_the_same_calls(released, getattr(value, member))


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    today = flags()[command.partition(" ")[2]]
    for flag, released in FLAGS[command].items():
        now = today.pop(flag)
        assert set(released["choices"]) - {"default"} <= set(now["choices"])
        assert now["required"] <= released["required"]
        default = CHANGED_DEFAULTS.get((flag, released["default"]), released["default"])
        assert (now["nargs"], now["default"]) == (released["nargs"], default)
    assert not any(added["required"] for added in today.values())


@pytest.mark.parametrize("name", BATCHES)
def test_pickles_go_on_with_the_same_batches(name):
    release, title = name.split(" ", 1)
    data = (
        (record_of(release) / f"{title}.pickle")
        .read_bytes()
        .replace(FOLDER_MARK, bytes(TESTS / "fixtures" / "format-1"))
    )
    loaded = pickle.loads(data)
    again = pickle.loads(pickle.dumps(loaded))
    assert getattr(loaded, "sampler", loaded).curriculum_step == 3
    assert summary(loaded) == summary(again) == BATCHES[name]


@pytest.mark.parametrize("release", RELEASES)
def test_the_record_is_whole(release):
    assert f"{release} curriculum_sampler.CurriculumSampler" in NAMES
    assert f"{release} plan" in FLAGS
    pickles = {f"{release} {path.stem}" for path in record_of(release).glob("*.pickle")}
    assert pickles == {name for name in BATCHES if name.startswith(release)} != set()
