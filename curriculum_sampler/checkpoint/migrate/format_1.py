"""Format 1 is flat: the keys of the cursor, the batcher and both of its orders stand side by side."""

import struct
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import xxhash

from curriculum_sampler.checkpoint.integrity import check_rng_state
from curriculum_sampler.checkpoint.legacy import is_global_rng_state
from curriculum_sampler.checkpoint.migrate import format_2
from curriculum_sampler.checkpoint.migrate.lost_generator import is_plausible, keyed_generators
from curriculum_sampler.order.shuffle.generator import RngState, seed_state
from curriculum_sampler.stream.feedback.state import no_feedback

_COUNTERS = ("consumed_samples", "curriculum_step", "epoch", "epoch_samples", "step_samples", "global_batch_size")
_LISTS = ("cluster_cuts", "cluster_sizes", "cluster_keys", "cluster_draws")
KINDS: dict[str, type] = {
    **dict.fromkeys(_COUNTERS, int),
    **dict.fromkeys(_LISTS, list),
    **dict.fromkeys(("current_difficulties", "fingerprint"), Mapping),
    **dict.fromkeys(("order", "journal", "checksum"), str),
    "undershoot": bool,
    "np_rng_state": object,
}

_checked_scalars = itemgetter(*_COUNTERS, "order", "journal", "undershoot")
_FINGERPRINT_KINDS = {"seed": int, "num_samples": int, "schedules": str, "indexes": str}
# What the parts have, and this format has no key for.
_UNSAID: dict[str, Any] = {
    "own_cuts": (),
    "run_steps": 0,
    "is_frameworks_run": False,
    "kind": "fixed",
    "consumed_tokens": 0,
    "tokens_in_step": 0,
    "samples": (),
    **no_feedback(),
    **{field: value for fields in format_2.UNSAID.values() for field, value in fields.items()},
}


def parts_of(state: Mapping[str, Any]) -> dict[str, Any]:
    flat = {**state, "np_rng_state": _generator(state), **_UNSAID, "drop_last": _drops_last(state)}
    return {"cursor": flat, "batcher": flat, "source": flat}


def _drops_last(state: Mapping[str, Any]) -> bool | None:
    """Work out `drop_last`. It is not saved, but it shows once the run is at an epoch's end."""
    size = state["global_batch_size"]
    whole_steps = state["fingerprint"]["num_samples"] // size
    if state["epoch_samples"] - state["step_samples"] >= whole_steps * size:
        return False
    in_finished_epochs = state["consumed_samples"] - state["epoch_samples"]
    by_epoch_length = {state["epoch"] * whole_steps * size: True, state["epoch"] * (whole_steps + 1) * size: False}
    return by_epoch_length.get(in_finished_epochs) if state["epoch"] else None


def _generator(state: Mapping[str, Any]) -> RngState | None:
    """The saved one. Of a legacy state, the one that fits its checksum, else a guess; None if a replay will find it."""
    if not is_global_rng_state(state["np_rng_state"]):
        return check_rng_state(state["np_rng_state"], "np_rng_state")
    if state["journal"]:
        return None
    fitting = (rng for rng in keyed_generators(state) if _fits_checksum(state, rng))
    return next(fitting, None) or next(keyed_generators(state))


def _fits_checksum(state: Mapping[str, Any], rng_state: RngState) -> bool:
    return bool(_checksum({**state, "np_rng_state": rng_state}) == state["checksum"])


def _checksum(state: Mapping[str, Any]) -> str:
    rng = state["np_rng_state"]
    values = [*_checked_scalars(state), rng["bit_generator"], rng["state"]["state"], rng["state"]["inc"]]
    values += [rng["has_uint32"], rng["uinteger"]]
    for key in ("fingerprint", "current_difficulties"):
        for pair in sorted(state[key].items()):
            values += pair
    text = "\0".join(map(str, values))
    hasher = xxhash.xxh3_64(text.encode(errors="replace"))
    for key in _LISTS:
        numbers = state[key]
        hasher.update(struct.pack(f"<{len(numbers) + 1}Q", len(numbers), *numbers))
    return hasher.hexdigest()


def is_intact(state: Mapping[str, Any]) -> bool:
    is_legacy = is_global_rng_state(state["np_rng_state"])
    rng_state = seed_state(0) if is_legacy else check_rng_state(state["np_rng_state"], "np_rng_state")
    try:
        has_its_values = _fits_checksum(state, rng_state) or (is_legacy and is_plausible(state))
        return has_its_values and _has_its_types(state)
    except (AttributeError, KeyError, TypeError, ValueError, struct.error):
        return False


def _has_its_types(state: Mapping[str, Any]) -> bool:
    """The checksum is over values as text, so it cannot tell 3 from "3"."""
    if not all(isinstance(state["fingerprint"][key], kind) for key, kind in _FINGERPRINT_KINDS.items()):
        return False
    difficulties = state["current_difficulties"]
    return all(isinstance(name, str) and isinstance(value, int | float) for name, value in difficulties.items())
