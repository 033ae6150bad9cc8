"""Our schedules, indexes and "deepspeed" order beside the installed DeepSpeed's own."""

import copy
import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler import CheckpointError, CurriculumSampler, write_index
from curriculum_sampler.config.settings import load_settings
from curriculum_sampler.plans.clock import Reading
from curriculum_sampler.plans.plan import Plan

from ranks import skip_compiling_deepspeed
from support import config, metric, parts_of, paths, scores, stages, take, through_json


@pytest.fixture(scope="module")
def stock_class(tmp_path_factory):
    import deepspeed
    from deepspeed.runtime.data_pipeline.data_sampling.data_sampler import DeepSpeedDataSampler

    skip_compiling_deepspeed()
    store = tmp_path_factory.mktemp("group") / "store"
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=0, world_size=1)
    deepspeed.init_distributed("gloo")
    yield DeepSpeedDataSampler
    torch.distributed.destroy_process_group()


def build(cls, settings, size, micro=4, accumulation=2):
    return cls(settings["data_efficiency"], size, micro, 0, 1, torch.distributed.group.WORLD, accumulation, 0)


def indexed(folder, metrics, size, **settings):
    for name in metrics:
        write_index(scores(name, size), folder, name)
    metrics = {name: each | paths(folder, name) for name, each in metrics.items()}
    return config(metrics, cache=folder / "clusters", epochs=99, **settings)


@given(
    st.integers(0, 300), st.integers(0, 5000), st.integers(1, 400), st.integers(1, 64), st.sampled_from([1, 2, 3, 1.5])
)
def test_schedules_equal_deepspeeds(low, span, length, unit, degree):
    from deepspeed.runtime.data_pipeline.curriculum_scheduler import CurriculumScheduler

    ramp = {"total_curriculum_step": length, "difficulty_step": unit}
    for settings in (
        metric("value", low, low + span, "fixed_linear", **ramp),
        metric("value", low, low + span, "fixed_root", **ramp, root_degree=degree),
        metric(
            "value", low, low + span, "fixed_discrete", difficulty=[low, span, unit], max_step=[unit, unit + length]
        ),
    ):
        plan, stock = Plan.of(load_settings(config({"a": settings}))), CurriculumScheduler(settings)
        for step in range(1, 2 * length + 70):
            ours = plan.difficulties(Reading.of_step(step))["a"]
            assert (type(ours), ours) == (int, stock.get_difficulty(step))


@pytest.mark.parametrize("seed", range(24))
def test_batch_for_batch(stock_class, tmp_path, seed):
    draw = random.Random(seed)

    def random_metric(kind, **extra):
        schedule = draw.choice(["fixed_linear", "fixed_root"])
        ramp = {"total_curriculum_step": draw.randint(5, 60), "difficulty_step": draw.choice([20, 25])}
        return metric(kind, draw.randint(20, 50), 100, schedule, **ramp, **extra)

    metrics = [
        {"a": random_metric("value")},
        {"a": random_metric("percentile")},
        {"b": random_metric("percentile"), "a": random_metric("value")},
        {"a": random_metric("value"), "b": random_metric("value", clustering_type="single_cluster")},
        {"a": random_metric("value", clustering_type="single_cluster")},
        {"a": stages([30, 60, 100], [4, 19])},
    ][seed % 6]
    size = draw.randint(700, 1100)
    settings = indexed(tmp_path, metrics, size, order="deepspeed", seed=seed)
    stock = build(stock_class, settings, size, 8, 3)
    iterator, ours = iter(stock), CurriculumSampler(settings, size, 8, 3)
    count = draw.randint(1, 250)
    assert take(ours, count) == list(islice(iterator, count))
    state, rest = copy.deepcopy(stock.state_dict()), list(islice(iterator, 300))  # stock now rewrites its files
    assert take(ours, 300) == rest
    ours.load_state_dict(state)
    assert take(ours, 300) == rest


def as_legacy(sampler):
    return {key: value for key, value in copy.deepcopy(sampler.state_dict()).items() if key != "sampler_rng_state"}


@pytest.mark.parametrize("count", [3, 41])
def test_runs_that_rounded_below_the_minimum(stock_class, tmp_path, count):
    """Before 0.20, a minimum of 35 in steps of 10 began at 30. A custom schedule makes this release do the same."""
    settings = indexed(tmp_path, {"a": metric(low=35, total_curriculum_step=65)}, 500)
    old = copy.deepcopy(settings)
    old["data_efficiency"]["data_sampling"]["curriculum_learning"]["curriculum_metrics"]["a"]["schedule_type"] = (
        "custom"
    )
    stock, resumed = (build(stock_class, old, 500) for _ in range(2))
    for each in (stock, resumed):
        each.set_custom_curriculum_learning_schedule({"a": lambda step: min(100, (35 + step) // 10 * 10)})
    iterator = iter(stock)
    list(islice(iterator, count))
    state = as_legacy(stock)
    recovered, plain = (CurriculumSampler(settings, 500, 4, 2) for _ in range(2))
    recovered.load_state_dict(state, recover=True)
    recovered.load_state_dict(through_json(recovered.state_dict()))
    plain.load_state_dict(state, recover=False)
    resumed.load_state_dict(copy.deepcopy(state))
    assert take(plain, 8) == list(islice(resumed, 8))
    assert take(recovered, 8) == list(islice(iterator, 8))


def test_a_run_that_was_resumed_before_is_not_recovered(stock_class, tmp_path):
    settings = indexed(tmp_path, {"a": metric()}, 500)
    first, second = (build(stock_class, settings, 500) for _ in range(2))
    list(islice(first, 31))
    second.load_state_dict(as_legacy(first))
    list(islice(second, 30))
    with pytest.raises(CheckpointError, match="resumed before"):
        CurriculumSampler(settings, 500, 4, 2).load_state_dict(as_legacy(second), recover=True)


def test_a_run_with_short_batches_is_recovered(stock_class, tmp_path):
    settings = indexed(tmp_path, {"a": metric(low=2, difficulty_step=2, total_curriculum_step=49)}, 200)
    stock, short = build(stock_class, settings, 200, 16, 1), 0
    for _ in range(60):
        stock.get_next_global_batch()
        short += len(stock.batch) < 16
    ours = CurriculumSampler(settings, 200, 16, 1)
    ours.load_state_dict(as_legacy(stock) | {"batch": [], "consumed_samples": 59 * 16}, recover=True)
    assert short
    assert ours.state_dict()["np_rng_state"] == stock.np_rng.bit_generator.state


def test_clusters_that_deepspeed_doubled_are_left_out(stock_class, tmp_path, warned):
    length = metric(clustering_type="single_cluster", total_curriculum_step=24)
    settings = indexed(tmp_path, {"a": metric("percentile"), "b": length}, 550)
    stock = build(stock_class, settings, 550)
    list(islice(stock, 60))
    ours = CurriculumSampler(settings, 550, 4, 2)
    ours.load_state_dict(stock.state_dict())
    assert sum(parts_of(ours.state_dict())["source"]["cluster_sizes"]) == 550 < sum(stock.data_cluster_sizes)
    assert "admit no new samples" in warned()[0]


def test_our_class_stands_in_for_deepspeeds(stock_class, tmp_path):
    from deepspeed.runtime.data_pipeline.config import get_data_efficiency_config

    from curriculum_sampler.integrations.deepspeed import DeepSpeedDataSampler

    settings = {
        "data_efficiency": get_data_efficiency_config(indexed(tmp_path, {"a": metric()}, 500, order="deepspeed"))
    }
    stock, ours = (build(cls, settings, 500) for cls in (stock_class, DeepSpeedDataSampler))
    for _ in range(3):
        stock.get_next_global_batch()
        ours.get_next_global_batch()
        assert ours.batch == stock.batch
    assert list(islice(ours, 300)) == list(islice(stock, 300))
    assert (ours.get_start_end_idx(), ours.total_samples) == (stock.get_start_end_idx(), stock.total_samples)
    assert np.array_equal(ours.np_rng.random(3), stock.np_rng.random(3))
    assert len(ours) == len(list(ours)) + 304 == 99 * 62 * 2
