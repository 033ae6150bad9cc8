"""Pickles of older releases. That of format 1, 5077cd1, pickled a sampler's inner objects, not its arguments.

Inert classes stand in for those that are gone, and `upgrade` reads the arguments off them. Those pickles also name
`config`'s classes, and `Index` and `open_index` of `index.reader`.
"""

import sys
from types import ModuleType
from typing import Any

from curriculum_sampler.checkpoint.migrate import OLDER_FORMATS
from curriculum_sampler.config.settings import load_settings
from curriculum_sampler.pool.arguments import data_arguments

_RETIRED_CLASSES = {
    "cache": ["Cache"],
    "clusters": ["Clusters", "OneMetric"],
    "curriculum": ["Curriculum"],
    "filters": ["Filter"],
    "intersection": ["Intersection", "_Staged"],
    "messages": ["Messenger"],
    "orders": [],
    "orders.deepspeed": ["Journal", "Origin", "ShuffledState"],
    "orders.keyed": ["KeyedOrder", "KeyedState", "_Block", "_Lottery"],
    "schedule": ["Custom", "Ramp", "Stages"],
    "stream": ["Position", "Progress", "Step"],
}
_RETIRED_ATTRIBUTES = {"_messenger", "_schedule_changes", "_previewed"}


class _Retired:
    def __new__(cls, *fields: object) -> "_Retired":
        return super().__new__(cls)


def _provide_retired_classes() -> None:
    for name, classes in _RETIRED_CLASSES.items():
        path = f"curriculum_sampler.{name}"
        module = sys.modules.setdefault(path, ModuleType(path))
        vars(module).update(dict.fromkeys(classes, _Retired))


_provide_retired_classes()


def upgrade(pickled: dict[str, Any]) -> dict[str, Any]:
    """Give a pickle of any release in today's form. It carries its config, so it keeps that release's `last_step`."""
    if "_stream" in pickled:
        pickled = _from_inner_objects(pickled)
    if pickled["state"]["format_version"] not in OLDER_FORMATS:
        return pickled
    config = load_settings(pickled["arguments"]["config"]).for_one_shape()
    return {**pickled, "arguments": {**pickled["arguments"], "config": config}}


def _from_inner_objects(old: dict[str, Any]) -> dict[str, Any]:
    curriculum, shape = old.pop("_stream")
    micro, accumulation = old.pop("_batch_arguments")
    follows_group = old.pop("_follows_process_group")
    arguments = {
        "micro_batch_size": micro,
        "gradient_accumulation_steps": accumulation,
        "rank": None if follows_group else shape.rank,
        "world_size": None if follows_group else shape.world_size,
        "strict": old.pop("_strict"),
        "recover": old.pop("_recover"),
    }
    indexes = {each.name: each.index for each in curriculum.filters}
    arguments |= data_arguments(curriculum.settings, curriculum.cache.folder, curriculum.num_samples, indexes)
    schedules = vars(curriculum)["_schedules"][False]
    old["whole_run"] = old.pop("_whole_run", False)
    return {
        "arguments": arguments,
        "job": (shape.rank, shape.world_size),
        "schedules": {name: each.function for name, each in schedules.items() if vars(each).get("function")},
        "state": old.pop("_position"),
        "attributes": {key: old[key] for key in old.keys() - _RETIRED_ATTRIBUTES},
    }
