"""Defines what a state keeps of its run's seed, data and plan, so that a load can tell whether they have changed."""

import json
from typing import Any

from curriculum_sampler.data.data import Data
from curriculum_sampler.plans.plan import Plan

_METRIC_KEYS = {"difficulty_type", "clustering_type", "min_difficulty", "max_difficulty", "schedule_type"}
_METRIC_KEYS_AFTER_FORMAT_1 = {"easy", "window"}


def fingerprint_of(seed: int, data: Data, plan: Plan) -> dict[str, Any]:
    """Make the fingerprint. Its keys are fixed, so whatever goes by the user's names is JSON text."""
    fingerprint = {
        "seed": seed,
        "num_samples": data.num_samples,
        "schedules": _schedules(plan),
        "indexes": data.index_fingerprint,
    }
    if data.weights is not None:
        fingerprint["sample_weights"] = data.weights.fingerprint
        fingerprint["samples_per_epoch"] = data.draws_per_epoch or 0
    if plan.blend is not None:
        fingerprint["mixture"] = json.dumps(plan.blend.described(), sort_keys=True)
    return fingerprint


def _schedules(plan: Plan) -> str:
    described = {
        name: {
            **metric.model_dump(include=_METRIC_KEYS),
            **metric.schedule_values,
            **metric.model_dump(include=_METRIC_KEYS_AFTER_FORMAT_1, exclude_defaults=True),
        }
        for name, metric in plan.metrics.items()
    }
    for name, metric in plan.metrics.items():
        if metric.mark_key is not None:
            marks = [point.described for point in plan.points[name]]
            is_listed = isinstance(metric.schedule_values[metric.mark_key], list)
            described[name][metric.mark_key] = marks if is_listed else marks[0]
    return json.dumps(described, sort_keys=True)
