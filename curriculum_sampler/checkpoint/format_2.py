"""Format 2 nests each part's state. What hooks and tools read is also at the top, under format 1's names.

torch.distributed.checkpoint takes every dict apart by its keys, so a part keeps whatever varies in lists.
"""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

from curriculum_sampler.checkpoint.integrity import check_rng_state
from curriculum_sampler.checkpoint.legacy import is_global_rng_state
from curriculum_sampler.stream.shuffle.generator import advanced

SUMMARY: dict[str, dict[str, type]] = {
    "cursor": {"curriculum_step": int},
    "batcher": dict.fromkeys(("consumed_samples", "epoch", "epoch_samples", "step_samples", "global_batch_size"), int),
    "source": {"order": str, "current_difficulties": Mapping, "np_rng_state": object},
}
KINDS: dict[str, type] = {
    **SUMMARY["cursor"],
    **SUMMARY["batcher"],
    **SUMMARY["source"],
    **dict.fromkeys(SUMMARY, Mapping),  # the parts themselves
    "fingerprint": Mapping,
    "checksum": str,
}
# The fields of each part that this format has no key for, and what they are in its runs.
UNSAID: dict[str, dict[str, Any]] = {
    "cursor": {
        "shift": 0,
        "truncation": None,
        "truncated_by": None,
        "run_samples": None,
        "timetable": None,
        "batch_schedule": [],
        "sample_results": None,
        "samples_by_result": {},
    },
    "batcher": {"steering": None, "scheduled": None},
}


def encode(fingerprint: dict[str, Any], parts: dict[str, dict[str, Any]], version: int = 2) -> dict[str, Any]:
    for part, fields in UNSAID.items():
        for field in fields:
            parts[part].pop(field, None)
    summary = {key: parts[part][key] for part, keys in SUMMARY.items() for key in keys}
    state = {"format_version": version, "fingerprint": fingerprint, **summary, **parts}
    # The source keeps its own generator, so that a legacy one at the top loses nothing. They must not be one object.
    state["np_rng_state"] = advanced(parts["source"]["np_rng_state"], 0)
    del parts["source"]["current_difficulties"]  # which may be empty, and torch saves nothing for an empty dict
    state["checksum"] = _checksum(state)
    return state


def decode(state: Mapping[str, Any]) -> dict[str, Any]:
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
