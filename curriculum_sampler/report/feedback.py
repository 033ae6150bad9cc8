"""What a report can and cannot know of a run that takes feedback."""

from typing import Any

import numpy as np

from curriculum_sampler.errors import ConfigError
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.pool.mixture.layout import listing
from curriculum_sampler.stream.feedback.pace import has_set_weights
from curriculum_sampler.stream.position import Position

_LEVELS_SHOWN = 11
_OF_THE_WHOLE_RUN = ("easiest_visits", "never_seen_share", "repeats")
_OF_A_BUDGET = ("samples_per_step", "tokens_per_step", "fill", "real_share")


def known_steps(curriculum: Curriculum, steps: int) -> int:
    """The first report is on step 1."""
    return min(steps, curriculum.settings.sampling.feedback_delay) if curriculum.plan.adaptive else steps


def notes_on_weights(curriculum: Curriculum) -> list[str]:
    """A config that names a delay is meant for feedback."""
    is_meant = curriculum.data.layout is not None and "feedback_delay" in curriculum.settings.sampling.model_fields_set
    return ["The sources' shares are the config's. They hold only if the run never calls set_weights."] * is_meant


def beyond_known_steps(curriculum: Curriculum, plan: dict[str, Any], steps: int) -> dict[str, Any]:
    """From the plan of the steps that are known, the keys that differ for the whole run."""
    note = (
        f"The level of {listing(curriculum.plan.adaptive)} is adaptive, so only the steps up to {plan['steps']:,} are "
        "known. The later thresholds, pools and visits depend on the run's reports."
    )
    unknown = _OF_THE_WHOLE_RUN + _OF_A_BUDGET * ("max_tokens" in plan)
    return {
        "steps": steps,
        "known_steps": plan["steps"],
        **dict.fromkeys(unknown),
        "levels": {name: _pools_by_level(curriculum, name) for name in curriculum.plan.adaptive},
        "notes": [note, *plan["notes"]],
        "warnings": list(_small_pools(curriculum, plan)),
    }


def _pools_by_level(curriculum: Curriculum, name: str) -> list[dict[str, Any]]:
    """What this metric alone admits, from its easy end to its hard one."""
    metric, schedule = curriculum.plan.metrics[name], curriculum.plan.adaptive[name]
    members = getattr(curriculum, "members", {0: curriculum}).values()
    filters = [each for member in members for each in member.pool.filters if each.name == name]
    levels = np.linspace(metric.min_difficulty, metric.max_difficulty, _LEVELS_SHOWN)[:: metric.sign].tolist()
    return [
        {"threshold": at, "admits": sum(each.cut(at) - each.retired(at) for each in filters) if filters else None}
        for at in dict.fromkeys(map(schedule.threshold, levels))
    ]


def _small_pools(curriculum: Curriculum, plan: dict[str, Any]) -> list[str]:
    return [
        f"At threshold {level['threshold']}, metric {name!r} admits {level['admits']:,} samples, fewer than a batch "
        f"of {plan['samples_per_step']:,.0f}, so batches there repeat samples. Widen its bounds or its window."
        for name in curriculum.plan.adaptive
        if (level := min(_pools_by_level(curriculum, name), key=lambda each: each["admits"] or 0))["admits"] is not None
        and level["admits"] < plan["samples_per_step"]
    ]


def check_batches_are_known(position: Position, last: int) -> None:
    curriculum, pace = position.curriculum, position.pace
    if pace is None:
        return
    has_weights = has_set_weights(pace.encode(curriculum, position.step))
    if (curriculum.plan.adaptive or has_weights) and last > (known := position.step + pace.log.delay):
        cause = (
            f"The level of {listing(curriculum.plan.adaptive)} is adaptive"
            if curriculum.plan.adaptive
            else "This run sets its weights"
        )
        raise ConfigError(
            f"{cause}, so the batches after step {known:,} depend on feedback that is not known here.",
            f"Ask for steps up to {known:,}, or give a checkpoint from at most feedback_delay steps before yours.",
        )
    if (curriculum.plan.adaptive or has_weights) and position.step:
        curriculum.messenger.warn(
            f"These batches hold only if the run gave no more feedback on the steps up to {position.step:,} after this "
            "checkpoint was saved."
        )
    elif not curriculum.plan.adaptive:
        for note in notes_on_weights(curriculum):
            curriculum.messenger.warn(note)
