"""The envelope around the parts' states: version, fingerprint and checksum.

Format 1 is flat: the keys of the cursor, the batcher and both orders stand side by side.
"""

import struct
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import xxhash

from curriculum_sampler.checkpoint.legacy import is_global_rng_state, is_plausible, keyed_generators
from curriculum_sampler.errors import CheckpointError, show
from curriculum_sampler.pool.curriculum import Curriculum
from curriculum_sampler.stream.cursor import Position
from curriculum_sampler.stream.generator import RngState, seed_state

FORMAT_VERSION = 1

_COUNTERS = ("consumed_samples", "curriculum_step", "epoch", "epoch_samples", "step_samples", "global_batch_size")
_LISTS = ("cluster_cuts", "cluster_sizes", "cluster_keys", "cluster_draws")
_KINDS: dict[str, type] = {
    **dict.fromkeys(_COUNTERS, int),
    **dict.fromkeys(_LISTS, list),
    **dict.fromkeys(("current_difficulties", "fingerprint"), Mapping),
    **dict.fromkeys(("order", "journal", "checksum"), str),
    "undershoot": bool,
    "np_rng_state": object,
}

_checked_scalars = itemgetter(*_COUNTERS, "order", "journal", "undershoot")
_FINGERPRINT_KINDS = {"seed": int, "num_samples": int, "schedules": str, "indexes": str}

USE_ANOTHER = "Use another checkpoint."


def encode(curriculum: Curriculum, position: Position) -> dict[str, Any]:
    state = {"format_version": FORMAT_VERSION, "fingerprint": dict(curriculum.fingerprint)}
    state |= {"cluster_keys": [], "journal": "", "undershoot": False}  # each is left out by one of the orders
    for part in position.encode().values():
        state |= part
    del state["drop_last"]  # format 1 has no key for it
    state["checksum"] = _checksum(state)
    return state


def decode(state: Mapping[str, Any]) -> dict[str, Any]:
    """The fingerprint and each part's state, from a state that is intact. In format 1 the parts share one dict."""
    check_intact(state)
    flat = {**state, "np_rng_state": _generator(state), "drop_last": None}
    return {"fingerprint": state["fingerprint"], "cursor": flat, "batcher": flat, "source": flat}


def _generator(state: Mapping[str, Any]) -> RngState | None:
    """The saved one. Of a legacy state, the one that fits its checksum, else a guess; None if a replay will find it."""
    if not is_global_rng_state(state["np_rng_state"]):
        return check_rng_state(state["np_rng_state"], "np_rng_state")
    if state["journal"]:
        return None
    fitting = (rng for rng in keyed_generators(state) if _checksum({**state, "np_rng_state": rng}) == state["checksum"])
    return next(fitting, None) or next(keyed_generators(state))


def unknown_keys(state: Mapping[str, Any]) -> list[Any]:
    return [key for key in state if key not in _KINDS and key != "format_version"]


def _checksum(state: Mapping[str, Any]) -> str:
    rng = state["np_rng_state"]
    values = [*_checked_scalars(state), rng["bit_generator"], rng["state"]["state"], rng["state"]["inc"]]
    values += rng["has_uint32"], rng["uinteger"]
    for key in ("fingerprint", "current_difficulties"):
        for pair in sorted(state[key].items()):
            values += pair
    hasher = xxhash.xxh3_64(("%s\0" * len(values) % tuple(values))[:-1].encode(errors="replace"))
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
        if state.get(key) is None or not isinstance(state[key], kind):
            found = f"is {show(state[key])}" if key in state else "is missing"
            raise CheckpointError(f"The sampler state is damaged: {key} {found}.", USE_ANOTHER)
    is_legacy = is_global_rng_state(state["np_rng_state"])
    rng_state = seed_state(0) if is_legacy else check_rng_state(state["np_rng_state"], "np_rng_state")
    try:
        # The checksum is over values as text, so it cannot tell 3 from "3".
        intact = (
            (
                _checksum({**state, "np_rng_state": rng_state}) == state["checksum"]
                or (is_legacy and is_plausible(state))
            )
            and all(isinstance(state["fingerprint"][key], kind) for key, kind in _FINGERPRINT_KINDS.items())
            and all(
                isinstance(key, str) and isinstance(value, int | float)
                for key, value in state["current_difficulties"].items()
            )
        )
    except (AttributeError, KeyError, TypeError, ValueError, struct.error):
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
