"""The orders of formats 1 to 3. Each held the orders inside it as JSON text."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from curriculum_sampler.checkpoint.migrate.marks import upgraded_schedules
from curriculum_sampler.order.id_set import IdSet
from curriculum_sampler.order.results.id_queue import ids_from_text

_EXCLUSIONS = ("excluded", "excluded_unseen")


def upgraded_order(old: Mapping[str, Any], num_samples: int) -> Mapping[str, Any]:
    if isinstance(old.get("legs"), str):
        return _of_falling(old, num_samples)
    if "first_visits" in old:
        return _of_results(old, num_samples)
    if "places" not in old:
        return old
    places = list(map(_of_source, old["places"], old["sizes"]))
    absent = [[name, size, *fields, _of_source(text, size)] for name, size, *fields, text in old["absent"]]
    return {**old, "places": places, "absent": absent}


def _of_falling(old: Mapping[str, Any], num_samples: int) -> dict[str, Any]:
    record = json.loads(old["legs"])
    new = {**old, "segments": record["legs"]}
    rising = record["rising"]
    if rising is not None:
        new["earlier"] = {**rising, "schedules": upgraded_schedules(rising["schedules"]), "num_samples": num_samples}
    return new


def _of_results(old: Mapping[str, Any], num_samples: int) -> dict[str, Any]:
    excluded = np.union1d(*(ids_from_text(old[key], num_samples) for key in _EXCLUSIONS))
    sieve = {"excluded": IdSet(excluded).text, "pending": None, "pass_number": 0, "is_changed": False}
    kept = {key: value for key, value in old.items() if key not in _EXCLUSIONS}
    return {**kept, "first_visits": {**json.loads(old["first_visits"]), "sieve": sieve}}


def _of_source(text: str, size: int) -> list[Any]:
    if not text:
        return []
    schedules, order = json.loads(text)
    return [json.loads(upgraded_schedules(schedules)), upgraded_order(order, size)]
