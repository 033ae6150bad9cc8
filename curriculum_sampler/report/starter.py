"""A config section to start from, for indexes that were just written."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from curriculum_sampler.config.metric import MetricConfig
from curriculum_sampler.config.presets import one_pass
from curriculum_sampler.data.filters import Filter
from curriculum_sampler.index.reader import Index
from curriculum_sampler.pool.intersection import within_cuts

STARTERS = ("one-pass", "deepspeed")

_STARTS = (10, 20, 30, 40, 50, 60, 70, 80, 90, 100)
_SMALLEST_FIRST_POOL = 0.05
# The ramp lasts about an epoch at this global batch size.
_ASSUMED_BATCH = 64


def starter_config(
    indexes: Mapping[str, Index],
    output_dir: Path,
    starter: str = STARTERS[0],
    easy: str = "low",
    epochs: int | None = None,
) -> dict[str, Any]:
    if starter == "one-pass":
        config = one_pass(*indexes, easy=easy, num_epochs=epochs or 1)
    else:
        learning = {"enabled": True, "data_cluster_path": None, "curriculum_metrics": _percentiles(indexes, easy)}
        sampling = {"enabled": True, "num_epochs": epochs or 3, "curriculum_learning": learning}
        config = {"data_efficiency": {"enabled": True, "seed": 1234, "data_sampling": sampling}}
    section = config["data_efficiency"]["data_sampling"]["curriculum_learning"]
    section["data_cluster_path"] = str(output_dir.absolute() / ".clusters")
    metrics = section["curriculum_metrics"]
    for name, index in indexes.items():
        sample_path, metric_path = index.paths or (None, None)
        metrics[name] = {"index_to_sample_path": sample_path, "index_to_metric_path": metric_path, **metrics[name]}
    return config


def _percentiles(indexes: Mapping[str, Index], easy: str) -> dict[str, Any]:
    """Make metrics that start where they admit a fair pool together."""
    size = len(next(iter(indexes.values())))
    for start in _STARTS:
        metric = _ramp(start, size, easy)
        if _first_pool(indexes, metric) >= _SMALLEST_FIRST_POOL * size:
            break
    return dict.fromkeys(indexes, metric)


def _ramp(start: int, size: int, easy: str) -> dict[str, Any]:
    return {
        "difficulty_type": "percentile",
        "clustering_type": "schedule_based",
        **({} if easy == "low" else {"easy": easy}),
        "min_difficulty": start,
        "max_difficulty": 100,
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": max(10, size // _ASSUMED_BATCH), "difficulty_step": 1},
    }


def _first_pool(indexes: Mapping[str, Index], metric: dict[str, Any]) -> int:
    """Count the first pool's samples, if every index gets this metric's settings."""
    filters = [Filter(name, MetricConfig.model_validate(metric), index) for name, index in indexes.items()]
    cuts = [each.cut(metric["min_difficulty"]) for each in filters]
    if len(cuts) == 1:
        return cuts[0]
    is_admitted = within_cuts([each.easy_first[:] for each in filters], cuts)
    return int(np.count_nonzero(is_admitted))
