"""Works out how much sooner an arm reaches what the shuffle ends on, and whether chance explains that.

A seed's speedup is the shuffle's cost to first reach its own last value, over the arm's cost to reach it. An arm that
never does is measured the other way round, by the shuffle's cost to reach what the arm ends on, and gets at most 1.
The logs of these have a t interval.

That target flatters the shuffle, which always reaches it, where an equal arm misses it half the time. So the interval
is widened to 1 unless a test that treats both alike agrees: on their last values, or on their mean values over the run.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from curriculum_sampler.errors import require
from curriculum_sampler.support.files import Array

# Rows of (cost, value), where lower values are better.
Curve: TypeAlias = Array
_COST = 0
_VALUE = 1

CONFIDENCE = 0.95
# For each of the two tests that treat both arms alike, so that together they err less often than the interval may.
_EVEN_CONFIDENCE = 0.98
_POINTS = 1000  # at which two curves are compared, for their mean difference


class _Interval(NamedTuple):
    low: float
    high: float


def statistics() -> Any:
    return require("scipy.stats", "compare", "compare")


def cost_to_reach(curve: Curve, target: float) -> float | None:
    """A value from before training counts at the first cost above 0, so that every ratio is finite."""
    costs = curve[:, _COST]
    has_reached = curve[:, _VALUE] <= target
    if not has_reached.any():
        return None
    first_cost_above_0 = costs[costs > 0][0]
    return float(max(costs[has_reached.argmax()], first_cost_above_0))


def judge(arm: Sequence[Curve], shuffle: Sequence[Curve]) -> dict[str, Any]:
    """An arm's speedup over the shuffle and its verdict, from the curves of the same seeds."""
    pairs = list(zip(arm, shuffle, strict=True))
    speedups = [_speedup(own, shuffled) for own, shuffled in pairs]
    reached = sum(cost_to_reach(own, shuffled[-1, _VALUE]) is not None for own, shuffled in pairs)
    mean_leads = [_mean_lead(own, shuffled) for own, shuffled in pairs]
    end_leads = [shuffled[-1, _VALUE] - own[-1, _VALUE] for own, shuffled in pairs]

    logs = np.log(speedups)
    low, high = np.exp(_interval_of_mean(logs, CONFIDENCE)).tolist()
    mean_lead = _interval_of_mean(np.array(mean_leads), _EVEN_CONFIDENCE)
    end_lead = _interval_of_mean(np.array(end_leads), _EVEN_CONFIDENCE)
    is_ahead = mean_lead.low > 0 or end_lead.low > 0
    is_behind = mean_lead.high < 0 or end_lead.high < 0
    if not is_ahead:
        low = min(low, 1.0)
    if not is_behind:
        high = max(high, 1.0)
    return {
        "speedup": float(np.clip(np.exp(logs.mean()), low, high)),
        "interval": [low, high],
        "verdict": _verdict(_Interval(low, high), even=1, above="faster", below="slower"),
        "speedups": speedups,
        "reached": reached,
        "ends": _verdict(end_lead, even=0, above="better", below="worse"),
    }


def _speedup(own: Curve, shuffled: Curve) -> float:
    target = shuffled[-1, _VALUE]
    own_cost = cost_to_reach(own, target)
    if own_cost is not None:
        shuffle_cost = cost_to_reach(shuffled, target) or np.nan
        return shuffle_cost / own_cost
    shuffle_cost = cost_to_reach(shuffled, own[-1, _VALUE]) or np.nan
    return min(1.0, shuffle_cost / float(own[-1, _COST]))


def _mean_lead(own: Curve, shuffled: Curve) -> float:
    """Give how much lower the arm's value is than the shuffle's, on average over the run."""
    first_cost = max(own[0, _COST], shuffled[0, _COST])
    last_cost = max(own[-1, _COST], shuffled[-1, _COST])
    costs = np.linspace(first_cost, last_cost, _POINTS)
    own_values = np.interp(costs, own[:, _COST], own[:, _VALUE])
    shuffle_values = np.interp(costs, shuffled[:, _COST], shuffled[:, _VALUE])
    return float((shuffle_values - own_values).mean())


def _verdict(interval: _Interval, even: float, above: str, below: str) -> str:
    if interval.low > even:
        return above
    if interval.high < even:
        return below
    return "no clear difference"


def _interval_of_mean(values: Array, confidence: float) -> _Interval:
    mean = float(values.mean())
    t_value = statistics().t.ppf((1 + confidence) / 2, len(values) - 1)
    margin = t_value * values.std(ddof=1) / np.sqrt(len(values))
    return _Interval(mean - margin, mean + margin)
