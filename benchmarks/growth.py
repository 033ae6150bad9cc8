"""Runs with very many clusters: CPU time of single runs, on scores in memory."""

import math
from collections.abc import Callable

import numpy as np
from common import cpu_seconds, duration, print_versions, row
from sampler import BATCH, endless, per_step, run

from curriculum_sampler import CurriculumSampler
from curriculum_sampler.checkpoint.envelope import decode

LEVELS = 10_000


def sampler_of(size: int, batch: int, scores: dict, **schedule: object) -> CurriculumSampler:
    metric = {"difficulty_type": "value", "min_difficulty": 1, "max_difficulty": LEVELS, **schedule}
    learning = {"enabled": True, "curriculum_metrics": dict.fromkeys(scores, metric)}
    sampling = {"enabled": True, "num_epochs": 10**6, "curriculum_learning": learning}
    return CurriculumSampler({"enabled": True, "data_sampling": sampling}, size, batch, scores=scores)


def swinging(period: float) -> Callable[[int], int]:
    return lambda step: int(LEVELS * (0.6 + 0.4 * math.sin(step / period)))


def two_swinging_metrics(steps: int, size: int = 10**5) -> None:
    scores = dict(zip("ab", np.random.default_rng(0).integers(1, LEVELS + 1, (2, size)), strict=True))
    first, second = (sampler_of(size, 64, scores, schedule_type="custom") for _ in range(2))
    first.set_custom_curriculum_learning_schedule({"a": swinging(7), "b": swinging(11)})
    running, state = run(endless(first), steps), first.state_dict()
    loading = cpu_seconds(lambda: second.load_state_dict(state))
    clusters = len(decode(state)["source"]["cluster_sizes"])
    title = f"two swinging metrics, 10^5 samples, {clusters:,} clusters"
    row(f"{title}: {steps:,} steps of 64; a load", f"{duration(running)}; {duration(loading)}")


def small_clusters(members: int) -> None:
    size, ramp = LEVELS * members, {"total_curriculum_step": LEVELS, "difficulty_step": 1}
    scores = {"a": np.random.default_rng(0).permutation(size) // members + 1}
    batches = endless(sampler_of(size, BATCH, scores, schedule_type="fixed_linear", schedule_config=ramp))
    run(batches, LEVELS - 500)
    during, (after,) = run(batches, 500) / 500, per_step(batches, after=256)
    row(f"10,000 clusters of {members}: a step late in the ramp; after it", f"{duration(during)}; {duration(after)}")


if __name__ == "__main__":
    print_versions("numpy")
    row("work", "time")
    row("---", "---")
    for count in (100, 1000):
        two_swinging_metrics(count)
    for count in (10, 100):
        small_clusters(count)
