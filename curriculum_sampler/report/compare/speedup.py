"""How much sooner an arm reaches what the shuffle ends on, and whether chance explains that.

A seed's speedup is the shuffle's cost to first reach its own last value, over the arm's cost to reach it. An arm that
never does is measured the other way round, by the shuffle's cost to reach what the arm ends on, and gets at most 1.
The logs of these have a t interval.

That target flatters the shuffle, which always reaches it, where an equal arm misses it half the time. So the interval
is widened to 1 unless a test that treats both alike agrees: on their last values, or on their mean values over the run.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from curriculum_sampler.errors import require
from curriculum_sampler.support.files import Array

# Rows of (cost, value), where lower values are better.
Curve: TypeAlias = Array

CONFIDENCE = 0.95
# For each of the two even tests, so that together they err less often than the interval may.
_EVEN_CONFIDENCE = 0.98
_POINTS = 1000


def statistics() -> Any:
    return require("scipy.stats", "compare", "compare")


def cost_to_reach(curve: Curve, target: float) -> float | None:
    """A value from before training counts at the first cost above 0, so that every ratio is finite."""
    costs, has_reached = curve[:, 0], curve[:, 1] <= target
    return float(max(costs[has_reached.argmax()], costs[costs > 0][0])) if has_reached.any() else None


def judge(arm: Sequence[Curve], shuffle: Sequence[Curve]) -> dict[str, Any]:
    """From the curves of the same seeds."""
    speedups, reached, leads, gaps = [], 0, [], []
    for own, other in zip(arm, shuffle, strict=True):
        costs = np.linspace(max(own[0, 0], other[0, 0]), max(own[-1, 0], other[-1, 0]), _POINTS)
        leads.append((np.interp(costs, *other.T) - np.interp(costs, *own.T)).mean())
        gaps.append(other[-1, 1] - own[-1, 1])
        if (cost := cost_to_reach(own, other[-1, 1])) is None:
            speedups.append(min(1.0, (cost_to_reach(other, own[-1, 1]) or np.nan) / float(own[-1, 0])))
        else:
            speedups.append((cost_to_reach(other, other[-1, 1]) or np.nan) / cost)
            reached += 1
    logs = np.log(speedups)
    low, high = np.exp(_interval(logs, CONFIDENCE)).tolist()
    by_mean, by_end = (_interval(np.array(each), _EVEN_CONFIDENCE) for each in (leads, gaps))
    low = low if by_mean[0] > 0 or by_end[0] > 0 else min(low, 1.0)
    high = high if by_mean[1] < 0 or by_end[1] < 0 else max(high, 1.0)
    return {
        "speedup": float(np.clip(np.exp(logs.mean()), low, high)),
        "interval": [low, high],
        "verdict": "faster" if low > 1 else "slower" if high < 1 else "no clear difference",
        "speedups": speedups,
        "reached": reached,
        "ends": "better" if by_end[0] > 0 else "worse" if by_end[1] < 0 else "no clear difference",
    }


def _interval(values: Array, confidence: float) -> tuple[float, float]:
    """Of their mean."""
    stats, mean = statistics(), float(values.mean())
    margin = stats.t.ppf((1 + confidence) / 2, len(values) - 1) * values.std(ddof=1) / np.sqrt(len(values))
    return mean - margin, mean + margin
