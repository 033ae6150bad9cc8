"""A pickled sampler: its constructor's arguments and its state, as plain values.

Release 5077cd1 pickled its inner objects instead. Inert classes stand in for those that are gone, and `upgrade` reads
the arguments off them. Those pickles also name `config`'s classes and `index.reader`'s `Index` and `open_index`.
"""

import sys
from types import ModuleType
from typing import Any

from curriculum_sampler.pool.curriculum import Curriculum

_RETIRED_CLASSES = {
    "cache": "Cache",
    "clusters": "Clusters OneMetric",
    "curriculum": "Curriculum",
    "filters": "Filter",
    "intersection": "Intersection _Staged",
    "messages": "Messenger",
    "orders": "",
    "orders.deepspeed": "Journal Origin ShuffledState",
    "orders.keyed": "KeyedOrder KeyedState _Block _Lottery",
    "schedule": "Custom Ramp Stages",
    "stream": "Position Progress Step",
}


class _Retired:
    def __new__(cls, *fields: object) -> "_Retired":
        return super().__new__(cls)


for _name, _classes in _RETIRED_CLASSES.items():
    _module = sys.modules.setdefault(f"curriculum_sampler.{_name}", ModuleType(f"curriculum_sampler.{_name}"))
    vars(_module).update(dict.fromkeys(_classes.split(), _Retired))


def curriculum_arguments(curriculum: Curriculum) -> dict[str, Any]:
    """The arguments that make this curriculum again, from any working directory."""
    config, scores = curriculum.settings.whole.model_dump(exclude_unset=True), {}
    sampling = config.get("data_efficiency", {}).get("data_sampling", {})
    learning = sampling.get("curriculum_learning", {})
    learning["data_cluster_path"] = curriculum.cache.folder and str(curriculum.cache.folder)
    metrics = dict(learning.get("curriculum_metrics", {}))
    for source, keys in (sampling.get("mixture") or {}).get("sources", {}).items():
        metrics |= {f"{source}/{name}": each for name, each in (keys.get("curriculum_metrics") or {}).items()}
    for each in getattr(curriculum, "given_filters", curriculum.filters):
        if each.index.paths is None:
            scores[each.name] = each.index.scores()
        else:
            metrics[each.name]["index_to_sample_path"], metrics[each.name]["index_to_metric_path"] = each.index.paths
    layout = getattr(curriculum, "layout", None)
    lengths = getattr(curriculum, "lengths", None)  # which 5077cd1 did not have
    if lengths is not None and lengths.folder is not None:
        config["data_efficiency"]["data_sampling"]["dynamic_batching"]["metrics_path"], lengths = lengths.folder, None
    return {
        "config": config,
        "num_samples": curriculum.num_samples,
        "scores": scores,
        "lengths": lengths and lengths.values,
        "sources": layout and layout.as_argument(),
    }


def upgrade(old: dict[str, Any]) -> dict[str, Any]:
    """A pickle of 5077cd1 in today's form."""
    (curriculum, shape), (micro, accumulation) = old.pop("_stream"), old.pop("_batch_arguments")
    placed = shape.rank, shape.world_size
    rank, world_size = (None, None) if old.pop("_follows_process_group") else placed
    arguments = {"micro_batch_size": micro, "gradient_accumulation_steps": accumulation, "rank": rank}
    arguments |= {"world_size": world_size, "strict": old.pop("_strict"), "recover": old.pop("_recover")}
    schedules = vars(curriculum)["_schedules"][False]
    old["whole_run"] = old.pop("_whole_run", False)
    return {
        "arguments": arguments | curriculum_arguments(curriculum),
        "job": placed,
        "schedules": {name: each.function for name, each in schedules.items() if vars(each).get("function")},
        "state": old.pop("_position"),
        "attributes": {key: old[key] for key in old.keys() - {"_messenger", "_schedule_changes", "_previewed"}},
    }
