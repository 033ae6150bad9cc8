"""Says what a plan can and cannot know of a run with an adaptive level."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.report.feedback import use_of_feedback

_LEVELS_SHOWN = 11
_OF_THE_WHOLE_RUN = ("easiest_visits", "never_seen_share", "repeats")
_OF_A_BUDGET = ("samples_per_step", "tokens_per_step", "fill", "real_share")


def known_steps(curriculum: Curriculum, steps: int) -> int:
    """The first report is on step 1."""
    return min(steps, curriculum.settings.sampling.feedback_delay) if use_of_feedback(curriculum) else steps


def beyond_known_steps(curriculum: Curriculum, plan: dict[str, Any], steps: int) -> dict[str, Any]:
    """Give the keys that differ between the plan of the known steps and that of the whole run."""
    note = (
        f"{use_of_feedback(curriculum)}, so only the steps up to {plan['steps']:,} are known. The later thresholds, "
        "pools and visits depend on the run's reports."
    )
    unknown = dict.fromkeys(_OF_THE_WHOLE_RUN)
    if "max_tokens" in plan:
        unknown |= dict.fromkeys(_OF_A_BUDGET)
    levels = {name: _pools_by_level(curriculum, name) for name in curriculum.plan.adaptive}
    return {
        "steps": steps,
        "known_steps": plan["steps"],
        **unknown,
        "levels": levels,
        "notes": [note, *plan["notes"]],
        "warnings": list(_small_pools(levels, plan["samples_per_step"])),
    }


def _pools_by_level(curriculum: Curriculum, name: str) -> list[dict[str, Any]]:
    """Give what this metric alone admits, from its easy end to its hard one."""
    metric = curriculum.plan.metrics[name]
    schedule = curriculum.plan.adaptive[name]
    pools = curriculum.pool.members.values()
    filters = [each for pool in pools for each in pool.filters if each.name == name]
    low_to_high = np.linspace(metric.min_difficulty, metric.max_difficulty, _LEVELS_SHOWN).tolist()
    easy_to_hard = low_to_high[:: metric.sign]

    by_level = []
    for threshold in dict.fromkeys(map(schedule.threshold, easy_to_hard)):
        admits = sum(each.cut(threshold) - each.retired(threshold) for each in filters)
        by_level.append({"threshold": threshold, "admits": admits if filters else None})
    return by_level


def _small_pools(levels: dict[str, list[dict[str, Any]]], batch: float) -> Iterator[str]:
    for name, pools in levels.items():
        smallest = min(pools, key=lambda each: each["admits"] or 0)
        if smallest["admits"] is not None and smallest["admits"] < batch:
            yield (
                f"At threshold {smallest['threshold']}, metric {name!r} admits {smallest['admits']:,} samples, fewer "
                f"than a batch of {batch:,.0f}, so batches there repeat samples. Widen its bounds or its window."
            )
