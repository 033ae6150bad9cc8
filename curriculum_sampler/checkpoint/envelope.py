"""The envelope around the parts' states: version, fingerprint and checksum.

Format 1 is flat: the keys of the cursor, the batcher and both orders stand side by side.
"""

import json
import struct
from collections.abc import Mapping
from typing import Any

import xxhash

from curriculum_sampler.errors import CheckpointError, mismatch_error, show
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.cursor import Position

FORMAT_VERSION = 1

_COUNTERS = ("consumed_samples", "curriculum_step", "epoch", "epoch_samples", "step_samples", "global_batch_size")
_LISTS = ("cluster_cuts", "cluster_sizes", "cluster_keys", "cluster_draws")
_KINDS: dict[str, type] = {
    **dict.fromkeys(_COUNTERS, int),
    **dict.fromkeys(_LISTS, list),
    **dict.fromkeys(("np_rng_state", "current_difficulties", "fingerprint"), Mapping),
    **dict.fromkeys(("order", "journal", "checksum"), str),
    "undershoot": bool,
}

_FINGERPRINT_KINDS = {"seed": int, "num_samples": int, "schedules": str, "indexes": str}

USE_ANOTHER = "Use another checkpoint."


def encode(curriculum: Curriculum, position: Position) -> dict[str, Any]:
    state = {"format_version": FORMAT_VERSION, "fingerprint": dict(curriculum.fingerprint)}
    state |= {"cluster_keys": [], "journal": "", "undershoot": False}  # each is left out by one of the orders
    for part in position.encode().values():
        state |= part
    state["checksum"] = _checksum(state)
    return state


def decode(state: Mapping[str, Any]) -> dict[str, Any]:
    """The fingerprint and each part's state, from a state that is intact. In format 1 the parts share one dict."""
    check_intact(state)
    flat = {**state, "np_rng_state": check_rng_state(state["np_rng_state"], "np_rng_state")}
    return {"fingerprint": state["fingerprint"], "cursor": flat, "batcher": flat, "source": flat}


def check_fingerprint(saved: Mapping[str, Any], here: Mapping[str, Any]) -> None:
    found = [
        f"{label} is {saved[key]} in the checkpoint and {here[key]} here"
        for key, label in (("seed", "the seed"), ("num_samples", "the dataset's size (num_samples)"))
        if saved[key] != here[key]
    ]
    old, new = json.loads(saved["schedules"]), json.loads(here["schedules"])
    if old.keys() != new.keys():
        raise mismatch_error([*found, f"the scheduled metrics are {list(old)} in the checkpoint and {list(new)} here"])
    for name in old:
        found += [
            f"the schedule of {name!r} has {key} {show(old[name].get(key))} in the checkpoint and "
            f"{show(new[name].get(key))} here"
            for key in {**old[name], **new[name]}
            if old[name].get(key) != new[name].get(key)
        ]
    old, new = json.loads(saved["indexes"]), json.loads(here["indexes"])
    found += [f"the index (scores) of {name!r} has other content" for name in old if old[name] != new.get(name)]
    if found:
        raise mismatch_error(found)


def _checksum(state: Mapping[str, Any]) -> str:
    rng = state["np_rng_state"]
    values = [state[key] for key in (*_COUNTERS, "order", "journal", "undershoot")]
    values += [rng["bit_generator"], rng["state"]["state"], rng["state"]["inc"], rng["has_uint32"], rng["uinteger"]]
    for key in ("fingerprint", "current_difficulties"):
        values += [part for pair in sorted(state[key].items()) for part in pair]
    hasher = xxhash.xxh3_64("\0".join(map(str, values)).encode(errors="replace"))
    for key in _LISTS:
        hasher.update(struct.pack(f"<{len(state[key]) + 1}Q", len(state[key]), *state[key]))
    return hasher.hexdigest()


def is_ours(state: Mapping[str, Any]) -> bool:
    return "format_version" in state or "checksum" in state


def check_intact(state: Mapping[str, Any]) -> None:
    version = state.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise CheckpointError(
            f"The sampler state has format_version {show(version)}, newer than {FORMAT_VERSION}, the last that this "
            "release knows.",
            "Upgrade curriculum-sampler.",
        )
    if type(version) is not int or version < 1:
        raise CheckpointError(f"The sampler state is damaged: format_version is {show(version)}.", USE_ANOTHER)
    for key, kind in _KINDS.items():
        if not isinstance(state.get(key), kind):
            found = f"is {show(state[key])}" if key in state else "is missing"
            raise CheckpointError(f"The sampler state is damaged: {key} {found}.", USE_ANOTHER)
    check_rng_state(state["np_rng_state"], "np_rng_state")
    try:
        # The checksum is over values as text, so it cannot tell 3 from "3".
        intact = (
            _checksum(state) == state["checksum"]
            and all(isinstance(state["fingerprint"][key], kind) for key, kind in _FINGERPRINT_KINDS.items())
            and all(
                isinstance(key, str) and isinstance(value, int | float)
                for key, value in state["current_difficulties"].items()
            )
        )
    except (KeyError, TypeError, ValueError, struct.error):
        intact = False
    if not intact:
        raise CheckpointError(
            "The sampler state is damaged: it does not match its checksum. It was edited, or saved by a tool that "
            "rounds large integers.",
            USE_ANOTHER,
        )


def check_rng_state(rng: Any, key: str) -> dict[str, Any]:
    """A copy of a PCG64 state, with nothing else in it."""
    try:
        numbers = rng["state"]["state"], rng["state"]["inc"], rng["has_uint32"], rng["uinteger"]
        in_range = (type(n) is int and 0 <= n < 2**bits for n, bits in zip(numbers, (128, 128, 1, 32), strict=True))
        valid = all(in_range) and str(rng["bit_generator"]) == "PCG64"
    except (KeyError, TypeError, IndexError):
        valid = False
    if not valid:
        raise CheckpointError(f"The sampler state is damaged: {key} is {show(rng)}, not a PCG64 state.", USE_ANOTHER)
    counter = {"state": numbers[0], "inc": numbers[1]}
    return {"bit_generator": "PCG64", "state": counter, "has_uint32": numbers[2], "uinteger": numbers[3]}
