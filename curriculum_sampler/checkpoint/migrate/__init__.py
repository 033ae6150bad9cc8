"""All that knows of the formats before today's. Their known faults end with the migration."""

import json
from collections.abc import Mapping
from typing import Any

from curriculum_sampler.checkpoint.migrate import format_1, format_2, format_3

# Each has `KINDS`, `is_intact` and `parts_of`.
OLDER_FORMATS = {1: format_1, 2: format_2, 3: format_3}


def upgraded_parts(state: Mapping[str, Any]) -> dict[str, Any]:
    """Turn an intact state of an older format into the parts of today's."""
    parts: dict[str, Any] = OLDER_FORMATS[state["format_version"]].parts_of(state)
    cursor: dict[str, Any] = {**parts["cursor"], "layout": None, "is_frameworks_seed": False}
    if cursor["sample_results"] is not None:
        cursor["sample_results"] = {**cursor["sample_results"], "has_given_bounds": None}
    return {**parts, "cursor": cursor, "source": _upgraded_source(parts["source"]), "contents": {}}


def _upgraded_source(source: Mapping[str, Any]) -> Mapping[str, Any]:
    """A mixture held each source's place as JSON text."""
    if "places" not in source:
        return source
    places = [json.loads(text or "[]") for text in source["places"]]
    absent = [[*fields, json.loads(text or "[]")] for *fields, text in source["absent"]]
    return {**source, "places": places, "absent": absent}


def may_change_epoch_length(state: Mapping[str, Any]) -> bool:
    """Tell whether the migration may give an epoch more steps, as it does under a budget of format 2."""
    batcher = state.get("batcher")
    return state.get("format_version") == 2 and isinstance(batcher, Mapping) and batcher.get("kind") == "tokens"


def size_of_unaligned_step(state: Mapping[str, Any]) -> int | None:
    """Give the size of the saved step, if that is unfinished and need not have been a step of the framework's.

    The release of format 1 went by the sampler's own accumulation.
    """
    size = state.get("global_batch_size")
    is_unfinished = state.get("format_version") == 1 and state.get("step_samples")
    return size if is_unfinished and isinstance(size, int) else None
