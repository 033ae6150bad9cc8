"""Quantiles, "easy": "high" and windows."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler import CheckpointError, ConfigError, CurriculumSampler, IndexFileError, write_index

from support import config, flat, lines, make, metric, paths, scores, stages, take

tied_scores = st.lists(st.integers(-4, 9), min_size=1, max_size=60).map(np.array)


def pool(sampler):
    take(sampler, 1)
    return set(sampler.cursor.position.order.block.clusters.pool().tolist())


def held_at(threshold, given, kind, **keys):
    settings = metric(kind, threshold, 100 if kind == "percentile" else threshold, "fixed_discrete", **keys)
    settings["schedule_config"] = {"difficulty": [threshold], "max_step": []}
    return CurriculumSampler(config({"a": settings}), len(given), 4, scores={"a": given})


def up_to_quantile(given, share):
    rank = math.ceil(len(given) * share)
    return set(np.flatnonzero(given <= np.sort(given)[rank - 1]).tolist()) if rank > 0 else set()


@pytest.mark.slow
@given(tied_scores, st.integers(1, 100), st.none() | st.integers(1, 100), st.sampled_from([1, -1]))
def test_a_quantile_keeps_ties_together(given, percent, window, sign):
    keys = {"easy": "low" if sign > 0 else "high", "window": window and window / 100}
    right = up_to_quantile(sign * given, Fraction(percent, 100))
    if window:
        hardest = {sample for sample in right if sign * given[sample] == max(sign * given[list(right)])}
        right = right - up_to_quantile(sign * given, Fraction(percent - window, 100)) | hardest
    assert pool(held_at(percent / 100, given, "quantile", **keys)) == right


def test_a_window_is_exact_in_decimals():
    given = np.arange(10) / 10
    assert pool(held_at(0.7, given, "value", window=0.3)) == {5, 6, 7}
    assert pool(held_at(0.1, given, "value", window=0.2, easy="high")) == {1, 2}
    assert pool(held_at(50, np.arange(100), "percentile", window=3)) == {47, 48, 49}
    assert pool(held_at(50, np.array([1, 2, 2, 99]), "value", window=3)) == {1, 2}


@pytest.mark.slow
@pytest.mark.parametrize("order", ["keyed", "once"])
@pytest.mark.parametrize("others", [{}, {"b": metric(low=70)}])
@pytest.mark.parametrize(
    ("high", "negated"),
    [
        (metric(low=3, high=77), metric(low=-77, high=-3)),
        (metric(low=0.5, high=80.2, schedule="fixed_root"), metric(low=-80.2, high=-0.5, schedule="fixed_root")),
        (lines([2, 9], [71, 8]), lines([2, 9], [-71, -8])),
        (stages([70, 9], [4]), metric("value", -70, 0, "fixed_discrete", difficulty=[-70, -9], max_step=[4])),
        (metric("percentile", 23),) * 2,
        (metric("quantile", 0.3, 1, difficulty_step=0.05),) * 2,
    ],
)
def test_easy_high_is_the_run_of_the_negated_scores(high, negated, others, order, tmp_path):
    given = {name: scores(name, 300) for name in ("a", *others)}
    write_index(given["a"], tmp_path, "a")
    high = {**high, "easy": "high"}
    from_files = {name: given[name] for name in others}
    runs = [
        CurriculumSampler(config({"a": settings, **others}, order=order), 300, 8, scores=own)
        for settings, own in (
            (high, given),
            (high | paths(tmp_path, "a"), from_files),
            (negated, given | {"a": -given["a"]}),
        )
    ]
    for _ in range(45):
        assert take(runs[0], 1) * 2 == take(runs[1], 1) + take(runs[2], 1)
        sign = -1 if high["difficulty_type"] == "value" else 1
        assert runs[0].current_difficulties["a"] == sign * runs[2].current_difficulties["a"]
    assert runs[0].state_dict() == runs[1].state_dict()


@pytest.mark.slow
@given(st.lists(st.integers(10, 100), min_size=1, max_size=12), st.integers(1, 60), st.booleans())
def test_a_window_that_wanders_gives_its_pool_and_resumes(levels, window, has_second):
    metrics = {"a": stages(levels, list(range(1, len(levels))), window=window)}
    metrics |= {"b": stages([100], [])} if has_second else {}
    sampler, given = make(metrics, 200, 8, 1), scores("a", 200)
    for level in levels:
        again = make(metrics, 200, 8, 1)
        again.load_state_dict(sampler.state_dict())
        inside = (given <= level) & ((given > level - window) | (given == given[given <= level].max()))
        assert pool(sampler) == pool(again) == set(np.flatnonzero(inside).tolist())
        assert inside[sampler.cursor.position.current.batches.ids].all()
    assert take(sampler, 20) == take(again, 20)


def test_a_window_has_whole_passes():
    visits = np.bincount(flat(take(held_at(50, np.arange(100), "value", window=20), 10)), minlength=100)
    assert visits.tolist() == [0] * 31 + [2] * 20 + [0] * 49


def test_a_quantile_needs_no_scores_file_but_whole_rows(tmp_path):
    write_index(scores("a"), tmp_path, "a")
    settings, path = metric("quantile", 0.3, 1, difficulty_step=0.1), paths(tmp_path, "a")["index_to_sample_path"]
    assert take(CurriculumSampler(config({"a": settings | {"index_to_sample_path": path}}), 60, 4, 2)) == take(
        make({"a": settings})
    )
    with pytest.raises(IndexFileError, match="percentile_merged file.*tie.*Use .*a_index_to_sample.$"):
        CurriculumSampler(config({"a": settings | {"index_to_sample_path": f"{path}_percentile_merged"}}), 60, 4)


def test_other_ties_in_the_same_order_are_another_run():
    first, second = (held_at(0.5, np.arange(8) // each, "quantile") for each in (1, 3))
    with pytest.raises(CheckpointError, match="other content"):
        second.load_state_dict(first.state_dict())


def test_a_custom_quantile_is_checked():
    sampler = make({"a": metric("quantile", 0.1, 1, "custom")})
    sampler.set_custom_curriculum_learning_schedule({"a": lambda step: 50})
    with pytest.raises(ConfigError, match="returned 50 at step 1.*write 0.5"):
        take(sampler, 1)
