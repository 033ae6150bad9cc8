"""Format 2 nests each part's state in a dict. What hooks and tools read is also at the top."""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

from curriculum_sampler.checkpoint.integrity import SUMMARY_KINDS, check_rng_state
from curriculum_sampler.checkpoint.legacy import is_global_rng_state

KINDS: dict[str, type] = {
    **SUMMARY_KINDS,
    **dict.fromkeys(("cursor", "batcher", "source", "fingerprint"), Mapping),
    "checksum": str,
}
# The fields of each part that this format has no key for, and what they are in its runs.
UNSAID: dict[str, dict[str, Any]] = {
    "cursor": {
        "truncation": None,
        "truncated_by": None,
        "run_samples": None,
        "batch_schedule": [],
        "sample_results": None,
        "samples_by_result": {},
    },
    "batcher": {"scheduled": None},
}


def parts_of(state: Mapping[str, Any]) -> dict[str, Any]:
    source = {**state["source"], "current_difficulties": state["current_difficulties"]}
    source["np_rng_state"] = check_rng_state(source["np_rng_state"], "np_rng_state")
    completed = {part: {**state[part], **fields} for part, fields in UNSAID.items()}
    return {"source": source, **completed}


def is_intact(state: Mapping[str, Any]) -> bool:
    is_legacy = is_global_rng_state(state["np_rng_state"])
    holder_of_generator = state["source"] if is_legacy else state
    rng_state = check_rng_state(holder_of_generator.get("np_rng_state"), "np_rng_state")
    try:
        return bool(_checksum({**state, "np_rng_state": rng_state}) == state["checksum"])
    except (TypeError, ValueError, RecursionError):
        return False


def _checksum(state: Mapping[str, Any]) -> str:
    covered = {key: state[key] for key in KINDS if key != "checksum"}
    if state["format_version"] != 2:
        covered["format_version"] = state["format_version"]
    text = json.dumps(covered, sort_keys=True, default=dict)
    return xxhash.xxh3_64_hexdigest(text.encode())
