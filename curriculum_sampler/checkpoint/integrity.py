"""What all formats share in refusing a damaged state."""

from typing import Any

from curriculum_sampler.errors import CheckpointError, show

USE_ANOTHER = "Use another checkpoint."


def damaged(fault: str) -> CheckpointError:
    return CheckpointError(f"The sampler state is damaged: {fault}.", USE_ANOTHER)


def check_rng_state(rng: Any, key: str) -> dict[str, Any]:
    """A copy of a PCG64 state, with nothing else in it."""
    try:
        numbers = rng["state"]["state"], rng["state"]["inc"], rng["has_uint32"], rng["uinteger"]
        in_range = (type(n) is int and 0 <= n < 2**bits for n, bits in zip(numbers, (128, 128, 1, 32), strict=True))
        valid = all(in_range) and str(rng["bit_generator"]) == "PCG64"
    except (KeyError, TypeError, IndexError):
        valid = False
    if not valid:
        raise damaged(f"{key} is {show(rng)}, not a PCG64 state")
    counter = {"state": numbers[0], "inc": numbers[1]}
    return {"bit_generator": "PCG64", "state": counter, "has_uint32": numbers[2], "uinteger": numbers[3]}
