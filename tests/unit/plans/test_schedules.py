import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from curriculum_sampler import ConfigError, CurriculumError, CurriculumLoader, batches, plan
from curriculum_sampler.config.metric import MetricConfig
from curriculum_sampler.config.settings import load_settings
from curriculum_sampler.plans.clock import Point, Reading
from curriculum_sampler.plans.plan import Plan
from curriculum_sampler.plans.schedules import build_schedule

from support import config, lines, make, metric, scores, stages, take


def by_step(keys):
    settings = MetricConfig(**keys)
    built = build_schedule("a", settings, list(map(Point, settings.marks)))
    return lambda step: built(Reading.of_step(step))


def schedule(*arguments, **keywords):
    return by_step(metric("value", *arguments, **keywords))


def test_fractions_are_not_floored():
    ramp = schedule(0.1, 0.9, total_curriculum_step=8, difficulty_step=0.1)
    assert [ramp(step) for step in range(1, 11)] == [0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.9, 0.9]


@pytest.mark.parametrize("wrap", [int, float, np.int64, np.float32, torch.tensor])
def test_custom_schedule_counts_from_one_and_may_fall(wrap):
    sampler, asked = make({"a": metric(schedule="custom")}, accumulation=1), []
    sampler.set_custom_curriculum_learning_schedule({"a": lambda step: asked.append(step) or wrap(110 - 10 * step)})
    for step, batch in enumerate(take(sampler, 8), 1):
        assert scores("a")[batch].max() <= 110 - 10 * step
    assert asked == list(range(1, 9))
    assert type(sampler.current_difficulties["a"]) is int


@pytest.mark.parametrize("value", [None, "5", float("nan"), [1], True, np.ones(2)])
def test_custom_schedule_must_return_a_number(value):
    sampler = make({"a": metric(schedule="custom")})
    with pytest.raises(ConfigError, match="never set"):
        take(sampler, 1)
    sampler.set_custom_curriculum_learning_schedule({"a": lambda step: value})
    with pytest.raises(ConfigError, match="'a' returned .* at step 1"):
        take(sampler, 1)
    assert sampler.curriculum_step == 0


@pytest.mark.parametrize(
    ("functions", "message"), [({"b": abs}, "no metric"), ({"a": abs}, "fixed_linear"), (abs, "dict")]
)
def test_a_function_that_would_be_ignored_is_refused(functions, message):
    with pytest.raises(ConfigError, match=message):
        make().set_custom_curriculum_learning_schedule(functions)


@pytest.mark.slow
def test_a_stop_iteration_in_a_schedule_is_an_error_wherever_it_is_called():
    metrics, functions = {"a": metric(schedule="custom")}, {"a": lambda step: next(iter([50][: step < 3]))}
    reports = {"global_batch_size": 8, "scores": {"a": scores("a")}, "schedules": functions}
    for use in (
        list,
        lambda sampler: list(CurriculumLoader(range(60), sampler, num_workers=1)),
        lambda sampler: sampler.skip(5),
        lambda _: plan(config(metrics), **reports),
        lambda _: list(batches(config(metrics), 1, 5, **reports)),
    ):
        sampler = make(metrics)
        sampler.set_custom_curriculum_learning_schedule(functions)
        with pytest.raises(CurriculumError, match="step 3.*'a' raised StopIteration"):
            use(sampler)


def test_lines_join_their_points_and_round_as_ramps_do():
    def course(*points, **keys):
        return list(map(by_step(lines(*points, **keys)), range(1, 11)))

    assert course([2, 5, 9], [10, 37, 21]) == [10, 10, 15, 25, 37, 30, 25, 25, 20, 20]
    assert course([2, 5, 9], [10, 37, 21], easy="high") == [10, 10, 20, 30, 35, 35, 30, 25, 25, 25]
    assert course([1, 9], [1, 0.2], "quantile", 0.1) == [1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.2]
    assert course([4], [7]) == [7] * 10


@st.composite
def schedules(draw):
    points = draw(st.dictionaries(st.integers(0, 80), st.integers(1, 100), min_size=1, max_size=5))
    steps, levels = sorted(points), list(points.values())
    ramp = metric(low=levels[0], total_curriculum_step=steps[-1] + 1, schedule="fixed_root")
    return draw(st.sampled_from([lines(steps, levels), stages(levels, steps[1:]), ramp]))


@given(schedules(), st.integers(1, 90))
def test_no_threshold_moves_in_the_steps_that_a_plan_says_stand_still(keys, first):
    own = Plan.of(load_settings(config({"a": keys})))
    steps = own.steps_with_same_thresholds(Reading.of_step(first), ["a"], 200)
    course = by_step(keys)
    assert len(set(map(course, range(first, first + steps)))) == 1
    stops_at_a_mark = any(mark - first in (steps - 1, steps) for mark in MetricConfig(**keys).marks)
    assert steps == 200 or stops_at_a_mark or course(first + steps) != course(first)
