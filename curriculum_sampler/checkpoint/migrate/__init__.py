"""Holds all that knows of the older formats. Their known faults end with the migration."""

from collections.abc import Mapping
from typing import Any

from curriculum_sampler.checkpoint.migrate import format_1, format_2, format_3
from curriculum_sampler.checkpoint.migrate.counts import upgraded_counts
from curriculum_sampler.checkpoint.migrate.marks import listed_thresholds, upgraded_fingerprint
from curriculum_sampler.checkpoint.migrate.orders import upgraded_order

# Each has `KINDS`, `is_intact` and `parts_of`.
OLDER_FORMATS = {1: format_1, 2: format_2, 3: format_3}


def upgraded_parts(state: Mapping[str, Any]) -> dict[str, Any]:
    """Turn an intact state of an older format into the parts of today's."""
    parts: dict[str, Any] = OLDER_FORMATS[state["format_version"]].parts_of(state)
    cursor: dict[str, Any] = {**parts["cursor"], "listed_sources": [], "is_frameworks_seed": False}
    cursor |= {"excluded_by_config": 0, "is_resized": False}
    cursor["current_difficulties"] = state["current_difficulties"]
    if cursor["sample_results"] is not None:
        cursor["sample_results"] = {**cursor["sample_results"], "has_given_bounds": None}
    source = upgraded_order(parts["source"], state["fingerprint"]["num_samples"])
    keeps_its_batches = parts["batcher"]["kind"] == "fixed" and "cluster_keys" in source
    cursor["listed_thresholds"] = listed_thresholds(state["fingerprint"], cursor) if keeps_its_batches else {}
    if parts["batcher"]["kind"] == "tokens" and "credit" in source:  # it counted what was drawn, not delivered
        source = {**source, "credit": [0 for _ in source["credit"]]}
    return {
        "fingerprint": upgraded_fingerprint(state["fingerprint"]),
        "cursor": cursor,
        "batcher": upgraded_counts(parts["batcher"]),
        "source": source,
        "contents": {},
    }


def size_of_unaligned_step(state: Mapping[str, Any]) -> int | None:
    """Give the size of the saved step, if that is unfinished and need not have been a step of the framework's.

    The release of format 1 went by the sampler's own accumulation.
    """
    size = state.get("global_batch_size")
    is_unfinished = state.get("format_version") == 1 and state.get("step_samples")
    return size if is_unfinished and isinstance(size, int) else None
