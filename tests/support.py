"""Configs and helpers that the tests share."""

import copy
import json
import os
import pickle
import random
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np

from curriculum_sampler import CurriculumSampler
from curriculum_sampler.checkpoint.envelope import decode
from curriculum_sampler.checkpoint.integrity import SUMMARY_KINDS
from curriculum_sampler.index.reader import open_with_siblings
from curriculum_sampler.plans.clock import Reading

TESTS = Path(__file__).parent
ROOT = TESTS.parent
DEEPSPEED_MADE = TESTS / "fixtures" / "deepspeed-made"
STRESS = bool(os.environ.get("STRESS"))
TOO_SHORT = "too short to see what it admits"
ORDERS = ["keyed", "deepspeed"]


def metric(kind="value", low=20, high=100, schedule="fixed_linear", **extra):
    settings = {
        "fixed_linear": {"total_curriculum_step": 12, "difficulty_step": 10},
        "fixed_root": {"total_curriculum_step": 12, "difficulty_step": 10, "root_degree": 2},
    }.get(schedule, {})
    outer = {key: extra.pop(key) for key in list(extra) if key.endswith(("_path", "_type", "easy", "window"))}
    return {
        "difficulty_type": kind,
        "clustering_type": "schedule_based",
        "min_difficulty": low,
        "max_difficulty": high,
        "schedule_type": schedule,
        "schedule_config": settings | extra,
        **outer,
    }


def stages(difficulty, max_step, kind="value", **extra):
    return metric(kind, min(difficulty), 100, "fixed_discrete", difficulty=difficulty, max_step=max_step, **extra)


def lines(step, difficulty, kind="value", difficulty_step=5, **extra):
    points = {"step": step, "difficulty": difficulty, "difficulty_step": difficulty_step}
    return metric(kind, min(difficulty), max(difficulty), "piecewise_linear", **points, **extra)


def adaptive(kind="value", low=20, high=100, target=0.5, gain=40, difficulty_step=5, **extra):
    return metric(kind, low, high, "adaptive", target=target, gain=gain, difficulty_step=difficulty_step, **extra)


def with_sampling_keys(whole, **keys):
    whole = copy.deepcopy(whole) or {"data_efficiency": {"enabled": True, "data_sampling": {"enabled": True}}}
    whole["data_efficiency"]["data_sampling"].update(keys)
    return whole


def with_delay(whole, delay):
    return with_sampling_keys(whole, feedback_delay=delay)


def reward_at(step):
    """It moves the usual adaptive level up and down, at nearly every step."""
    return (1, 0.75, 1, 0.25, 0.875, 0, 1)[step % 7]


def paths(folder, name):
    return {f"index_to_{part}_path": f"{folder}/{name}/{name}_index_to_{part}" for part in ("sample", "metric")}


def config(metrics=None, *, epochs=3, seed=1234, order=None, cache=None, workers=0, **top):
    learning = {"enabled": True, "curriculum_metrics": metrics or {"a": metric()}}
    learning |= {"order": order} if order else {}
    learning |= {"data_cluster_path": str(cache)} if cache else {}
    sampling = {"enabled": True, "num_epochs": epochs, "num_workers": workers, "curriculum_learning": learning}
    return {**top, "data_efficiency": {"enabled": True, "seed": seed, "data_sampling": sampling}}


def with_budget(whole=None, max_tokens=200, **keys):
    return with_sampling_keys(whole, dynamic_batching={"enabled": True, "max_tokens": max_tokens, **keys})


def with_mixture(whole=None, **keys):
    return with_sampling_keys(whole, mixture=keys)


def with_results(whole=None, **keys):
    return with_sampling_keys(whole, sample_results={"enabled": True, **keys})


def with_short_steps(whole=None):
    return with_sampling_keys(whole, last_step="short")


def scores(name, size=60):
    """Whole scores from 1 to 100, the same on every NumPy."""
    generator = random.Random(name)
    return np.array([int(generator.random() * 100) + 1 for _ in range(size)])


TWO = {"a": metric(low=40), "b": metric("percentile", 50, schedule="fixed_root")}
FALLING = {"a": stages([60, 30, 100, 45, 80], [3, 7, 11, 16])}
KINDS = {
    "value": {"a": metric()},
    "percentile": {"a": metric("percentile", schedule="fixed_root")},
    "two metrics": TWO,
    "falling": FALLING,
    "two falling": FALLING | {"b": stages([70, 100, 55], [5, 13], "percentile")},
    "single cluster": {"a": metric(clustering_type="single_cluster")},
    "plain": None,
}
QUANTILE = metric("quantile", 0.2, 1, total_curriculum_step="50%", difficulty_step=0.1, easy="high")
# What DeepSpeed lacks, as metrics and an order.
NEW_KINDS = {
    "once": ({"a": metric(low=5, high=90)}, "once"),
    "once, two metrics": ({"a": QUANTILE, "b": metric()}, "once"),
    "quantile": ({"a": QUANTILE}, "keyed"),
    "window": ({"a": metric(window=25)}, "keyed"),
    "two windows": ({"a": metric(low=60, window=65), "b": QUANTILE | {"min_difficulty": 0.7, "window": 0.75}}, "keyed"),
    "anneal": ({"a": lines([1, "30%", "100%"], [20, 100, 30], easy="high")}, "keyed"),
    "mixture": ({"a": QUANTILE}, "keyed"),
    "mixture, once": ({"a": QUANTILE}, "once"),
}
MIXTURE = {"weights": {"x": 1, "y": 2}, "stages": [{"from_step": 4, "ramp_steps": 3, "weights": {"x": 3, "y": 1}}]}


def make(kind="value", size=60, micro=4, accumulation=2, rank=0, world_size=1, cls=CurriculumSampler, **settings):
    is_mixed = isinstance(kind, str) and "mixture" in kind
    if isinstance(kind, str) and kind in NEW_KINDS:
        kind, settings["order"] = NEW_KINDS[kind]
    metrics = KINDS[kind] if isinstance(kind, str) else kind
    shape = (size, micro, accumulation, rank, world_size)
    options = {key: settings.pop(key) for key in ("total_steps", "allow_changes", "drop_last") if key in settings}
    last_step = {"last_step": settings.pop("last_step")} if "last_step" in settings else {}
    if metrics is None:
        return cls(
            with_sampling_keys(None, **last_step) if last_step else None,
            *shape,
            num_epochs=settings.get("epochs", 3),
            seed=settings.get("seed"),
            **options,
        )
    whole = with_mixture(config(metrics, **settings), **MIXTURE) if is_mixed else config(metrics, **settings)
    whole = with_sampling_keys(whole, **last_step)
    options |= {"sources": ["xy"[sample % 3 == 0] for sample in range(size)]} if is_mixed else {}
    return cls(whole, *shape, scores={name: scores(name, size) for name in metrics}, **options)


def batches(source):
    """Every batch to the end of the run, epoch after epoch."""
    sampler = getattr(source, "sampler", source)
    while sampler.epoch < sampler.num_epochs:
        for batch in source:
            yield batch.tolist() if hasattr(batch, "tolist") else batch


def take(source, count=None):
    return list(islice(batches(source), count))


def flat(rows):
    return [item for row in rows for item in row]


def parts_of(state):
    """The parts of the position that a state of any format holds."""
    parts = decode(state)
    return {name: parts[name] for name in ("cursor", "batcher", "source")}


def summary_of(state):
    return {key: state[key] for key in ("fingerprint", *SUMMARY_KINDS)}


def through_json(state):
    return json.loads(json.dumps(state))


def global_generators():
    import torch

    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def environment(**extra):
    search = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)]))
    return {**os.environ, "PYTHONPATH": search, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", **extra}


def python(*arguments, cwd=None, code=0, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=400)
    assert done.returncode == code, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def stored_scores(folder, name):
    """Each sample's score, as the sampler reads it from the index."""
    index = open_with_siblings(Path(folder, name, f"{name}_index_to_sample"), whole=True)
    return [index.score_at(place) for place in np.argsort(index.ids).tolist()]


def index_bytes(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*/*")}


def scheduled_at(sampler, step):
    """The thresholds of the sampler's schedules at a step."""
    return sampler.cursor.curriculum.plan.difficulties(Reading.of_step(step))


def counters_of(state):
    return {key: state[key] for key in SUMMARY_KINDS}


def filled(whole=None):
    """With the default `last_step` of the releases up to 0.2.0."""
    sampling = (whole or {}).get("data_efficiency", {}).get("data_sampling", {})
    return whole if "last_step" in sampling else with_sampling_keys(whole, last_step="fill")
