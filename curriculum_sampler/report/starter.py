"""A config section to start from, for indexes that were just written."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from curriculum_sampler.config.schema import MetricConfig
from curriculum_sampler.index.reader import Index
from curriculum_sampler.pool.filters import Filter
from curriculum_sampler.pool.intersection import within_cuts

_STARTS = (10, 20, 30, 40, 50, 60, 70, 80, 90, 100)
_SMALLEST_FIRST_POOL = 0.05
# The ramp lasts about an epoch at this global batch size.
_ASSUMED_BATCH = 64


def starter_config(indexes: Mapping[str, Index], output_dir: Path) -> dict[str, Any]:
    """Percentiles, starting where the metrics together admit a fair pool."""
    orders = [index.ids for index in indexes.values()]
    size = len(orders[0])
    for start in _STARTS:
        metrics = {name: _metric(index, start, max(10, size // _ASSUMED_BATCH)) for name, index in indexes.items()}
        cuts = [Filter(name, MetricConfig(**metrics[name]), index).cut(start) for name, index in indexes.items()]
        pool = cuts[0] if len(cuts) == 1 else np.count_nonzero(within_cuts(orders, cuts))
        if pool >= _SMALLEST_FIRST_POOL * size:
            break
    learning = {
        "enabled": True,
        "data_cluster_path": str(output_dir.absolute() / ".clusters"),
        "curriculum_metrics": metrics,
    }
    sampling = {"enabled": True, "num_epochs": 3, "curriculum_learning": learning}
    return {"data_efficiency": {"enabled": True, "seed": 1234, "data_sampling": sampling}}


def _metric(index: Index, start: int, steps: int) -> dict[str, Any]:
    sample_path, metric_path = index.paths or (None, None)
    return {
        "index_to_sample_path": sample_path,
        "index_to_metric_path": metric_path,
        "difficulty_type": "percentile",
        "clustering_type": "schedule_based",
        "min_difficulty": start,
        "max_difficulty": 100,
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": steps, "difficulty_step": 1},
    }
