"""Which class a step's rows put their sample into."""

from collections import Counter

import numpy as np
import pytest

from curriculum_sampler import CheckpointError, CurriculumSampler

from support import with_results

BOUNDS = {"failed_at": 0.25, "solved_at": 0.75}


@pytest.mark.parametrize(
    ("keys", "rows", "expected"),
    [
        ({}, [0.5, 0.5, 0.5], "failed"),
        ({}, [0.1, 0.1, 0.1], "failed"),
        ({}, [1, 1, 1], "solved"),
        ({}, [1.5, 1.5, 1.5], "solved"),
        ({}, [0.5, 1.5, 1.5], "mixed"),
        ({}, [-1, 0, -2], "mixed"),
        ({}, [0.5], "mixed"),
        ({}, [0], "failed"),
        ({}, [1], "solved"),
        ({}, [0.5, float("nan")], "mixed"),
        (BOUNDS, [1, 1, 1, 0], "solved"),
        (BOUNDS, [1, 0, 0, 0], "failed"),
        (BOUNDS, [1, 0], "mixed"),
        (BOUNDS, [0.5, 0.5], "failed"),
        ({"solved_at": 1.5}, [1, 1], "failed"),
    ],
)
def test_the_class_of_a_samples_rows(keys, rows, expected):
    sampler = CurriculumSampler(with_results(**keys), 30, len(rows), num_generations=len(rows))
    sampler.report_samples(next(iter(sampler)), rows)
    sampler.skip(2)
    classes = Counter(sampler.samples_by_result) - Counter(unseen=30, mixed=2)  # two are drawn and not reported
    assert classes == {expected: 1}


def test_a_reward_for_the_format_does_not_draw_the_prompts_that_are_never_solved(warned):
    chances = np.repeat([0, 0.5], 20)
    draw = np.random.default_rng(0)

    def groups_with_a_gradient(settings):
        sampler = CurriculumSampler(settings, 40, 32, num_generations=8, total_steps=60)
        count = 0
        for rows in sampler.until_done():
            rewards = (draw.random(32) < chances[rows]) + 0.5
            sampler.report_samples(rows, rewards)
            count += np.count_nonzero(rewards.reshape(4, 8).std(axis=1))
        return count

    assert groups_with_a_gradient(with_results()) > 180 > 130 > groups_with_a_gradient(None)
    assert warned() == []


def test_naming_the_default_bounds_is_a_change():
    state = CurriculumSampler(with_results(), 30, 2).state_dict()
    with pytest.raises(CheckpointError, match="has_given_bounds False in the checkpoint and True here"):
        CurriculumSampler(with_results(solved_at=1), 30, 2).load_state_dict(state)
