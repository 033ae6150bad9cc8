"""The private generator, handled by its state, so that any place in the stream can be left and taken up again."""

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

RngState: TypeAlias = dict[str, Any]

_PCG64_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_PERIOD = 2**128


def new_generator(seed: int = 0) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(seed))


def seed_state(seed: int) -> RngState:
    return dict(np.random.PCG64(seed).state)


def first_draw(rng_state: RngState) -> int:
    """The raw draw that follows this state, by PCG64's output function. Making a generator takes ten times as long."""
    upper, lower = divmod(advanced(rng_state, 1)["state"]["state"], 2**64)
    folded: int = upper ^ lower
    rotation: int = upper >> 58
    return (folded >> rotation | folded << (64 - rotation)) % 2**64


def advanced(rng_state: RngState, draws: int) -> RngState:
    """A new state, `draws` raw draws later, or earlier if that is negative.

    `PCG64.advance` would move a generator, and a save from a signal handler may come while that one is drawing.
    """
    state = rng_state["state"]["state"]
    increment = rng_state["state"]["inc"]
    state_factor, increment_factor = _jump(draws % _PERIOD)
    state = (state * state_factor + increment * increment_factor) % _PERIOD
    return {**rng_state, "state": {"state": state, "inc": increment}}


@lru_cache(maxsize=4096)
def _jump(draws: int) -> tuple[int, int]:
    """A draw maps s to a*s + c, so n draws map it to a^n * s + c * (a^n - 1) / (a - 1)."""
    power = pow(_PCG64_MULTIPLIER, draws, (_PCG64_MULTIPLIER - 1) * _PERIOD)
    return power, (power - 1) // (_PCG64_MULTIPLIER - 1)
