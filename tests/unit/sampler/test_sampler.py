from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from curriculum_sampler import ConfigError, CurriculumSampler
from curriculum_sampler.testing import assert_resumes

from support import (
    KINDS,
    ORDERS,
    TWO,
    config,
    filled,
    flat,
    make,
    metric,
    python,
    scheduled_at,
    scores,
    stages,
    take,
    through_json,
)

levels = st.lists(st.integers(45, 100), min_size=1, max_size=6)
staged = st.builds(
    lambda values, rising, length, kind: stages(
        sorted(values) if rising else values, [length * n for n in range(1, len(values))], kind
    ),
    *(levels, st.booleans(), st.integers(1, 5), st.sampled_from(["value", "percentile"])),
)
curricula = st.lists(staged, min_size=1, max_size=3).map(lambda each: dict(zip("abc", each, strict=False)))
sizes = st.integers(50, 400)


def pool_of(metrics, difficulties, size):
    """The rules of docs/config.md, written out plainly."""
    pool = set(range(size))
    for name, threshold in difficulties.items():
        values = scores(name, size).tolist()
        if metrics[name]["difficulty_type"] == "value":
            pool &= {sample for sample in range(size) if values[sample] <= threshold}
        elif threshold < 100:
            count = size // 100 * threshold if size >= 100 else size * threshold // 100
            pool &= set(sorted(range(size), key=values.__getitem__)[:count])
    return pool


@pytest.mark.slow
@given(curricula, sizes, st.integers(1, 90))
def test_no_sample_is_too_hard_and_each_pass_is_a_permutation(metrics, size, batch_size):
    sampler = make(metrics, size, batch_size, 1, epochs=99)
    signatures, passes = [()] * size, defaultdict(list)
    for _ in range(30):
        (batch,) = take(sampler, 1)
        pool = pool_of(metrics, sampler.current_difficulties, size)
        assert len(batch) == batch_size
        assert set(batch) <= pool
        assert sampler.cursor.position.order.block.clusters.pool_size == len(pool)
        signatures = [(*signature, sample in pool) for sample, signature in enumerate(signatures)]
        clusters = defaultdict(set)
        for sample, signature in enumerate(signatures):
            clusters[signature].add(sample)
        for sample in batch:
            cluster = frozenset(clusters[signatures[sample]])
            assert sample not in passes[cluster]
            passes[cluster].append(sample)
            if len(passes[cluster]) == len(cluster):
                passes[cluster].clear()


@pytest.mark.slow
@given(curricula, sizes, st.sampled_from(ORDERS), st.integers(0, 50))
def test_any_cut_resumes(metrics, size, order, cut):
    first, second = (make(metrics, size, 7, 3, order=order, epochs=99) for _ in range(2))
    take(first, cut)
    second.load_state_dict(through_json(first.state_dict()))
    assert take(second, 60) == take(first, 60)
    assert second.state_dict() == first.state_dict()


@pytest.mark.slow
@settings(max_examples=15)
@given(curricula | st.none(), st.sampled_from(ORDERS), st.integers(0, 2))
def test_any_rank_resumes_at_every_batch(metrics, order, rank):
    assert_resumes(lambda: make(metrics, 100, 3, 2, rank, 3, order=order), 16)


@pytest.mark.slow
@given(curricula | st.none(), st.sampled_from(ORDERS), st.integers(1, 5), st.integers(1, 3), st.integers(1, 4))
def test_any_split_gives_the_same_global_batches(metrics, order, micro, accumulation, world):
    ranks = [
        take(make(metrics, 200, micro, accumulation, rank, world, order=order, last_step="fill"))
        for rank in range(world)
    ]
    assert flat(flat(zip(*ranks, strict=True))) == flat(
        take(make(metrics, 200, micro * accumulation * world, 1, order=order, last_step="fill"))
    )


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("batch_size", [50, 5000])
def test_clusters_get_their_share_in_every_slot(order, batch_size):
    sampler = make({"a": stages([1, 10, 40, 100], [1, 2, 3])}, 3000, batch_size, 1, epochs=999, order=order)
    sampler.skip(3)
    cluster_of = np.searchsorted([1, 10, 40], scores("a", 3000))
    drawn = cluster_of[np.array(take(sampler, 200_000 // batch_size))]
    for slots in (drawn, drawn[:, : batch_size // 10], drawn[:, -batch_size // 10 :]):
        assert chisquare(np.bincount(slots.ravel()), np.bincount(cluster_of) / 3000 * slots.size).pvalue > 1e-4


def test_a_position_can_go_on_in_another_ranks_stream():
    own, whole = make("single cluster", rank=1, world_size=2), make("single cluster", micro=16, accumulation=1)
    take(own, 4)  # which works out later steps ahead, for rank 1
    assert own.run.reshaped(own.cursor.position, whole.cursor.shape).advanced()[0] == take(whole, 3)[2]


def test_the_planned_layout_is_only_a_shortcut(tmp_path):
    fixed = make(TWO, 5000, 64, 1, cache=tmp_path)
    custom = make({name: each | {"schedule_type": "custom"} for name, each in TWO.items()}, 5000, 64, 1)
    schedules = partial(scheduled_at, fixed)
    custom.set_custom_curriculum_learning_schedule({"a": lambda n: schedules(n)["a"], "b": lambda n: schedules(n)["b"]})
    assert take(custom) == take(fixed) == take(make(dict(reversed(TWO.items())), 5000, 64, 1))
    assert len(list(tmp_path.glob("*.cache"))) == 1


@pytest.mark.parametrize("size", [1, 5, 8, 61, 1000])
def test_plain_epochs_see_every_sample_and_fill_from_their_start(size):
    sampler = CurriculumSampler(filled(), size, 4, 2)
    epochs = [flat(sampler) for _ in range(3)]
    for epoch in epochs:
        assert len(epoch) == 4 * len(sampler) == -(-size // 8) * 8
        assert sorted(epoch[:size]) == list(range(size))
        assert epoch == [epoch[place % size] for place in range(len(epoch))]
    assert size < 8 or epochs[0] != epochs[1] != epochs[2]


@pytest.mark.parametrize(("size", "steps"), [(61, 7), (64, 8), (3, 1)])
def test_drop_last(size, steps):
    sampler = CurriculumSampler({"train_batch_size": 8, "dataloader_drop_last": True}, size)
    assert len(sampler) == len(list(sampler)) == steps
    assert len(set(flat(sampler))) == min(size, steps * 8)


def test_ids_above_32_bits():
    ids = flat(take(CurriculumSampler(None, 2**40, 4096), 8))
    assert len(set(ids)) == len(ids)
    assert max(ids) < 2**40
    assert chisquare(np.bincount(np.array(ids) >> 36)).pvalue > 1e-4


def test_epochs_are_windows_on_one_stream(warned):
    sampler, run = make(), []
    for epoch in range(3):
        sampler.set_epoch(0)
        iter(sampler)
        assert (sampler.epoch, len(sampler)) == (epoch, 16)
        run += sampler
    assert run == take(make())
    assert all(type(sample) is int for sample in flat(run))
    assert list(sampler.until_done()) == warned() == []


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("before", "steps"), [(0, 0), (0, 9), (3, 1), (3, 12), (4, 99)])
def test_skip_lands_where_drawing_does(kind, order, before, steps):
    skipping, drawing = make(kind, order=order), make(kind, order=order)
    take(skipping, before)
    skipping.skip(steps)
    take(drawing, before + 2 * steps)
    assert skipping.state_dict() == drawing.state_dict()
    assert take(skipping) == take(drawing)


def test_a_skip_too_long_to_draw_is_refused_but_one_past_a_short_run_is_not(noted, warned):
    endless, wide, short = make(epochs=10**13), CurriculumSampler(None, 2**40, 2**20), make()
    for sampler, steps, most in ((endless, 10**12, "10,000,000"), (wide, 10**4, "9,536")):
        with pytest.raises(ConfigError, match=f"limit of {most} steps.*checkpoint"):
            sampler.skip(steps)
        assert sampler.curriculum_step == 0
    short.skip(10**12)
    assert "end of the run, step 24" in noted()[0]
    assert warned() == []


def test_the_deepspeed_order_refuses_more_ids_than_it_can_hold():
    metrics = {"a": metric(clustering_type="single_cluster")}
    with pytest.raises(ConfigError, match='limit of 4,294,967,296.*"keyed"'):
        CurriculumSampler(config(metrics, order="deepspeed"), 2**40, 8)
    code = f"""import resource, curriculum_sampler as c
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
next(iter(c.CurriculumSampler({config(metrics, order="deepspeed")}, 2**32, 8)))"""
    assert "more than fit" in python("-c", code, code=1).stderr.splitlines()[-1]


def test_an_empty_pool_later_on_stops_at_its_step():
    sampler = make({"a": stages([50, 0], [2])})
    take(sampler, 4)
    with pytest.raises(ConfigError, match=f"step 3.*'a'.*threshold 0.*lowest score is {scores('a').min()}"):
        take(sampler, 1)
    with pytest.raises(ConfigError, match="-1"):
        sampler.skip(-1)


def test_float_scores_and_thresholds():
    fractional = config({"a": metric(low=0.25, high=0.75, difficulty_step=0.25, total_curriculum_step=50)})
    sampler = CurriculumSampler(fractional, 5, 40, scores={"a": [0.26, 0.25, -1.5, 0.5, float("inf")]})
    assert set(flat(sampler)) == {1, 2}


@pytest.mark.slow
def test_import_brings_no_framework():
    code = "import sys, curriculum_sampler as c; list(c.CurriculumSampler(None, 9, 3)); print(*sys.modules)"
    assert not {"torch", "deepspeed", "accelerate", "lightning"} & set(python("-c", code).stdout.split())
