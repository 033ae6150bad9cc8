"""Seeded damage to indexes, configs and states: the right result or a CurriculumError, within memory and time."""

import copy
import json
import logging
import random
import resource
import signal
from pathlib import Path

import pytest

from curriculum_sampler import CurriculumError, CurriculumSampler, write_index
from curriculum_sampler.checkpoint.files import read_state

from features import FEATURES, build, drive
from ranks import launch
from support import (
    KINDS,
    MIXTURE,
    NEW_KINDS,
    ORDERS,
    QUANTILE,
    STRESS,
    TWO,
    adaptive,
    config,
    lines,
    make,
    metric,
    paths,
    scores,
    stages,
    take,
    with_budget,
    with_delay,
    with_mixture,
)

ROUNDS = 30_000 if STRESS else 1500
ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**62, 2**64, 10**400, 0.5, 1e-9, 1e300, float("nan"), "", "auto", "\0"]
ODD_VALUES += [[], [[]], [-1], [2**70], {}, {"a": None}, {1: 2}, "custom", "percentile", "fixed_discrete"]


def mutate_bytes(draw, data, reach=None):
    data, place = bytearray(data), draw.randrange(min(len(data), reach or len(data)))
    change = draw.randrange(5)
    if change == 0:
        data[place] ^= 1 << draw.randrange(8)
    elif change == 1:
        data[place : place + 8] = draw.choice([b"\xff", b"\0", b"\x7f"]) * 8
    elif change == 2:
        del data[place : draw.choice([place + 1, len(data)])]
    else:
        data[place:place] = draw.choice([b"/*", b"'''", b'"', b"{", b"[", b"#", b"e999", b"9" * 30, b"\\u", b"-"])
    return bytes(data)


def mutate_tree(draw, tree):
    node = tree = copy.deepcopy(tree)
    while True:
        key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and draw.random() < 0.93):
            break
        node = node[key]
    if draw.random() < 0.15:
        del node[key]
    elif type(node[key]) is int and draw.random() < 0.4:
        node[key] += draw.choice([-1, 1])
    else:
        node[key] = draw.choice(ODD_VALUES)
    return tree


def index_headers():
    write_index(scores("a"), ".", "a")
    write_index(scores("b") + 0.5, ".", "b")
    settings = config({name: metric(low=50, **paths(".", name)) for name in "ab"})
    right, files = take(CurriculumSampler(settings, 60, 8)), sorted(Path().glob("?/*_index_to_*[ec].[in]*"))

    def attempt(draw):
        file = draw.choice(files)
        whole = file.read_bytes()
        file.write_bytes(mutate_bytes(draw, whole, 128 if file.suffix == ".npy" else draw.choice([34, None])))
        try:
            assert take(CurriculumSampler(settings, 60, 8)) == right
        finally:
            file.write_bytes(whole)

    return attempt


def configs():
    settings = config(
        {"a": metric(schedule="fixed_root"), "b": stages([70, 100], [5], "percentile")}, train_batch_size=8
    )
    newer = config({"a": QUANTILE, "b": lines([1, "50%"], [70, 100])}, order="once", train_batch_size=8)
    newer["data_efficiency"]["data_sampling"]["total_steps"] = 30
    choices = [settings, newer, config({"a": QUANTILE | {"window": 0.5}, "b": metric(low=90)}, train_batch_size=8)]

    sources = {"x": {"num_samples": 40, "max_epochs": 2}, "y": {"num_samples": 20}}
    choices.append(with_mixture(settings, sources=sources, **MIXTURE))
    choices.append(with_delay(config({"a": adaptive(window=40), "b": metric(low=90)}, train_batch_size=8), 3))

    def attempt(draw):
        given, settings = Path("c.json"), draw.choice(choices)
        if draw.random() < 0.4:
            given.write_bytes(mutate_bytes(draw, json.dumps(settings, indent=1).encode()))
        else:
            given = mutate_tree(draw, settings)
        sampler = CurriculumSampler(given, 60, scores={name: scores(name) for name in TWO})
        for batch in take(sampler, 20):
            assert 0 < len(batch) <= sampler.micro_batch_size
            assert set(batch) <= set(range(60))

    return attempt


def states():
    runs = []
    budgets = [
        CurriculumSampler(with_budget(cost=cost), 60, None, 2, lengths=scores("b")) for cost in ("packed", "padded")
    ]
    for sampler in (
        budgets + [make(kind, order=order) for kind in KINDS for order in ORDERS] + list(map(make, NEW_KINDS))
    ):
        take(sampler, 19)
        runs.append((sampler, sampler.state_dict(), take(sampler, 5)))
    for feature in FEATURES.values():
        drive(sampler := build(*feature), 19)
        runs.append((sampler, sampler.state_dict(), take(sampler, 5)))

    def attempt(draw):
        sampler, state, right = draw.choice(runs)
        before = sampler.state_dict()
        try:
            if draw.random() < 0.2:
                Path("s.json").write_bytes(mutate_bytes(draw, json.dumps(state).encode()))
                sampler.load_state_dict(read_state("s.json")[1])
            else:
                sampler.load_state_dict(mutate_tree(draw, state), strict=draw.random() < 0.5)
        except CurriculumError:
            assert sampler.state_dict() == before
            raise
        assert take(sampler, 5) == right

    return attempt


def legacy_states():
    """Ours, with NumPy's global generator in them. The checksum is of no use, so the batches need only be valid."""
    runs = [make(kind, order=order, epochs=99) for kind in KINDS for order in ORDERS]
    for sampler in runs:
        take(sampler, 19)
    runs = [(sampler, sampler.state_dict() | {"np_rng_state": ["MT19937", 0, 0, 0, 0]}) for sampler in runs]

    def attempt(draw):
        sampler, state = draw.choice(runs)
        sampler.load_state_dict(mutate_tree(draw, state), strict=draw.random() < 0.8)
        assert all(len(batch) == 4 and set(batch) <= set(range(60)) for batch in take(sampler, 8))

    return attempt


def deepspeed_states():
    """They have no checksum, so a plausible change gives other batches, but valid ones."""
    runs = []
    for folder in ("0.19.6-two-metrics", "0.20.3-voc"):
        state = json.loads(Path(folder, "state.json").read_text())
        runs.append((CurriculumSampler(f"{folder}/ds_config.json", 1000), state))

    def attempt(draw):
        sampler, state = draw.choice(runs)
        sampler.load_state_dict(mutate_tree(draw, state), strict=draw.random() < 0.8, recover=draw.random() < 0.2)
        sampler.load_state_dict(sampler.state_dict())
        assert all(len(batch) == 4 and set(batch) <= set(range(1000)) for batch in take(sampler, 8))

    return attempt


def on_ranks_mutate(name):
    attempt, refused = globals()[name](), 0
    logging.disable()
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("an attempt hangs"))
    for seed in range(ROUNDS):
        signal.setitimer(signal.ITIMER_VIRTUAL, 30)
        try:
            attempt(random.Random(seed))
        except CurriculumError:
            refused += 1
        except BaseException as error:
            raise AssertionError(f"seed {seed}") from error
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return refused


@pytest.mark.parametrize("name", ["index_headers", "configs", "states", "legacy_states", "deepspeed_states"])
def test_mutations(made, name):
    for file in made.glob("*/data_sampler.pt"):
        file.with_name("state.json").write_text(json.dumps(read_state(file)[1], default=lambda array: array.tolist()))
    (refused,) = launch(on_ranks_mutate, 1, made, name, launcher=False)
    assert refused > ROUNDS // 3
