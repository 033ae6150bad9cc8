"""Holds what all formats share in refusing a damaged state."""

from collections.abc import Mapping
from typing import Any

from curriculum_sampler.errors import damaged, show

# What hooks and tools read stands at the top of a state. These are its keys, by the part that they come from.
SUMMARY: dict[str, dict[str, type]] = {
    "cursor": {"curriculum_step": int, "current_difficulties": Mapping},
    "batcher": dict.fromkeys(("consumed_samples", "epoch", "epoch_samples", "step_samples", "global_batch_size"), int),
    "source": {"order": str, "np_rng_state": object},
}
SUMMARY_KINDS = {key: kind for kinds in SUMMARY.values() for key, kind in kinds.items()}


def check_rng_state(rng: Any, key: str) -> dict[str, Any]:
    """A copy of a PCG64 state, with nothing else in it."""
    try:
        state = rng["state"]["state"]
        increment = rng["state"]["inc"]
        has_spare = rng["has_uint32"]
        spare = rng["uinteger"]
        is_in_range = _fits(state, 128) and _fits(increment, 128) and _fits(has_spare, 1) and _fits(spare, 32)
        is_valid = is_in_range and str(rng["bit_generator"]) == "PCG64"
    except (KeyError, TypeError, IndexError):
        is_valid = False
    if not is_valid:
        raise damaged(f"{key} is {show(rng)}, not a PCG64 state")
    counter = {"state": state, "inc": increment}
    return {"bit_generator": "PCG64", "state": counter, "has_uint32": has_spare, "uinteger": spare}


def _fits(number: object, bits: int) -> bool:
    return type(number) is int and 0 <= number < 1 << bits
