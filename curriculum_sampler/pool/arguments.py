"""Holds what a pickled sampler keeps of its curriculum: the arguments that make it again, in any directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from curriculum_sampler.config.settings import Settings
from curriculum_sampler.index.reader import Index
from curriculum_sampler.pool.curriculum import Curriculum


def curriculum_arguments(curriculum: Curriculum) -> dict[str, Any]:
    data = curriculum.data
    arguments = data_arguments(curriculum.settings, curriculum.pool.cache.folder, data.num_samples, data.given_indexes)
    if curriculum.settings.sampling.exclude:  # its file may move
        arguments["config"]["data_efficiency"]["data_sampling"]["exclude"] = curriculum.excluded.tolist()
    if data.weights is not None:
        arguments["sample_weights"] = data.weights.path or data.weights.values
    if data.layout is not None:
        arguments["sources"] = data.layout.as_argument()
    if data.lengths is None:
        return arguments
    if data.lengths.folder is None:
        arguments["lengths"] = data.lengths.as_argument() if data.lengths.widths else data.lengths.values
    else:
        sampling = arguments["config"]["data_efficiency"]["data_sampling"]
        sampling["dynamic_batching"]["metrics_path"] = data.lengths.folder
    return arguments


def data_arguments(
    settings: Settings, cache_folder: Path | None, num_samples: int, indexes: Mapping[str, Index]
) -> dict[str, Any]:
    """An index that has files goes into the config by their full paths, and any other goes as its scores."""
    config = settings.whole.model_dump(exclude_unset=True)
    sampling = config.get("data_efficiency", {}).get("data_sampling", {})
    learning = sampling.get("curriculum_learning", {})
    learning["data_cluster_path"] = None if cache_folder is None else str(cache_folder)

    metrics = dict(learning.get("curriculum_metrics", {}))
    mixture = sampling.get("mixture") or {}
    for source, keys in mixture.get("sources", {}).items():
        for name, metric in (keys.get("curriculum_metrics") or {}).items():
            metrics[f"{source}/{name}"] = metric

    scores = {}
    for name, index in indexes.items():
        if index.paths is None:
            scores[name] = index.scores()
        else:
            metrics[name]["index_to_sample_path"], metrics[name]["index_to_metric_path"] = index.paths
    return {"config": config, "num_samples": num_samples, "scores": scores}
