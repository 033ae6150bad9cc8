"""What all formats share in refusing a damaged state."""

from typing import Any

from curriculum_sampler.errors import CheckpointError, show

USE_ANOTHER = "Use another checkpoint."


def damaged(fault: str) -> CheckpointError:
    return CheckpointError(f"The sampler state is damaged: {fault}.", USE_ANOTHER)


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
