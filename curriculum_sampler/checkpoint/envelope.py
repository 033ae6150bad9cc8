"""The format of a state: a summary, the run's fingerprint, the position, the data's contents and a checksum.

torch.distributed.checkpoint takes each dict apart, and loads only into the keys of a fresh state. So all that can
vary with the run is JSON text.
"""

import json
from collections.abc import Mapping
from typing import Any

import xxhash

from curriculum_sampler.checkpoint.integrity import SUMMARY, SUMMARY_KINDS, check_rng_state
from curriculum_sampler.checkpoint.legacy import is_global_rng_state
from curriculum_sampler.checkpoint.migrate import OLDER_FORMATS, upgraded_parts
from curriculum_sampler.errors import CheckpointError, damaged, show
from curriculum_sampler.order.shuffle.generator import advanced
from curriculum_sampler.stream.position import Position

FORMAT_VERSION = 4
_TEXTS = ("position", "contents")
_KINDS = {**SUMMARY_KINDS, "fingerprint": Mapping, **dict.fromkeys(_TEXTS, str), "checksum": str}


def encode(position: Position) -> dict[str, Any]:
    parts = position.encode()
    summary = {key: parts[part].pop(key) for part, keys in SUMMARY.items() for key in keys}
    # A second copy, so that a state whose generator was replaced by a legacy one loses nothing.
    parts["source"]["np_rng_state"] = summary["np_rng_state"]
    state = {
        "format_version": FORMAT_VERSION,
        **summary,
        "np_rng_state": advanced(summary["np_rng_state"], 0),  # which shares nothing with the position
        "fingerprint": dict(position.curriculum.fingerprint),
        "position": json.dumps(parts, sort_keys=True, separators=(",", ":")),
        "contents": position.curriculum.contents.text,
    }
    state["checksum"] = _checksum(state)
    return state


def decode(state: Mapping[str, Any]) -> dict[str, Any]:
    """Give the fingerprint, the contents and each part of the position, from a state of any format."""
    check_intact(state)
    if state["format_version"] in OLDER_FORMATS:
        parts = upgraded_parts(state)
    else:
        parts = {**json.loads(state["position"]), "contents": json.loads(state["contents"])}
        for part, keys in SUMMARY.items():
            parts[part] = {key: state[key] for key in keys} | parts[part]
    return {"fingerprint": state["fingerprint"], **parts}


def is_ours(state: Mapping[str, Any]) -> bool:
    return "format_version" in state or "checksum" in state


def unknown_keys(state: Mapping[str, Any]) -> list[Any]:
    known = {"format_version", *_kinds_in(state["format_version"])}
    return [key for key in state if key not in known]


def check_intact(state: Mapping[str, Any]) -> None:
    version = state.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise CheckpointError(
            f"The sampler state has format_version {show(version)}, newer than {FORMAT_VERSION}, the last that this "
            "release knows.",
            "Upgrade curriculum-sampler.",
        )
    if type(version) is not int or version < 1:
        raise damaged(f"format_version is {show(version)}")
    for key, kind in _kinds_in(version).items():
        if key not in state:
            raise damaged(f"{key} is missing")
        if state[key] is None or not isinstance(state[key], kind):
            raise damaged(f"{key} is {show(state[key])}")
    is_intact = OLDER_FORMATS[version].is_intact if version in OLDER_FORMATS else _is_intact
    if not is_intact(state):
        raise damaged("it does not match its checksum. It was edited, or saved by a tool that rounds large integers")


def _kinds_in(version: int) -> Mapping[str, type]:
    return OLDER_FORMATS[version].KINDS if version in OLDER_FORMATS else _KINDS


def _is_intact(state: Mapping[str, Any]) -> bool:
    try:
        rng_state = state["np_rng_state"]
        if is_global_rng_state(rng_state):  # the position has a second copy of ours
            rng_state = json.loads(state["position"])["source"]["np_rng_state"]
        with_own_generator = {**state, "np_rng_state": check_rng_state(rng_state, "np_rng_state")}
        return bool(_checksum(with_own_generator) == state["checksum"])
    except (KeyError, TypeError, ValueError, RecursionError):
        return False


def _checksum(state: Mapping[str, Any]) -> str:
    values = [state[key] for key in ("format_version", "fingerprint", *SUMMARY_KINDS)]
    hasher = xxhash.xxh3_64(json.dumps(values, sort_keys=True, default=dict).encode())
    for key in _TEXTS:
        hasher.update(b"\0" + state[key].encode())
    return hasher.hexdigest()
