"""The states that DeepSpeed's own sampler writes, recognised by shape."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from curriculum_sampler.checkpoint.integrity import USE_ANOTHER, check_rng_state
from curriculum_sampler.checkpoint.legacy import is_global_rng_state
from curriculum_sampler.config.values import Number, plain_number
from curriculum_sampler.errors import CheckpointError, show

_KEYS = (
    "batch",
    "consumed_samples",
    "curriculum_step",
    "current_difficulties",
    "data_cluster_paths",
    "data_cluster_current_position",
    "np_rng_state",
)


@dataclass(frozen=True)
class DeepSpeedState:
    step: int
    consumed: int  # lags what was delivered by a micro-batch
    difficulties: dict[str, Number]
    files: list[str]
    positions: list[int]
    pending: list[int]
    rng_state: dict[str, Any] | None  # None in a legacy state, which saved NumPy's global generator instead
    writer: str


def unknown_keys(state: Mapping[str, Any]) -> list[Any]:
    return [key for key in state if key not in (*_KEYS, "sampler_rng_state")]


def parse_deepspeed_state(state: Mapping[str, Any]) -> DeepSpeedState:
    if missing := [key for key in _KEYS if key not in state]:
        raise CheckpointError(
            "This is not a sampler state, or it is damaged: it lacks our format_version and DeepSpeed's "
            f"{', '.join(missing)}. Its keys are {show(list(state))}.",
            "Give the dict that state_dict() returned.",
        )

    def damaged(key: str) -> CheckpointError:
        return CheckpointError(f"DeepSpeed's sampler state is damaged: {key} is {show(state[key])}.", USE_ANOTHER)

    def counts(key: str, values: Any) -> list[int]:
        if not isinstance(values, list | tuple) or not all(
            isinstance(value, numbers.Integral) and 0 <= int(value) < 2**62 for value in values
        ):
            raise damaged(key)
        return [int(value) for value in values]

    try:
        difficulties = {str(name): plain_number(value) for name, value in state["current_difficulties"].items()}
    except (AttributeError, ValueError):
        raise damaged("current_difficulties") from None
    paths = state["data_cluster_paths"]
    positions = counts("data_cluster_current_position", state["data_cluster_current_position"])
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str) for path in paths):
        raise damaged("data_cluster_paths")
    if len(paths) != len(positions):
        raise damaged("data_cluster_current_position")

    saved_rng = state["np_rng_state"]
    if state.get("sampler_rng_state") is not None:
        rng_state, writer = (
            check_rng_state(state["sampler_rng_state"], "sampler_rng_state"),
            "DeepSpeed 0.20.2 or later",
        )
    elif is_global_rng_state(saved_rng):
        rng_state, writer = None, "DeepSpeed before 0.20.2 (legacy)"
    elif isinstance(saved_rng, Mapping):
        rng_state, writer = check_rng_state(saved_rng, "np_rng_state"), "a patched DeepSpeed"
    else:
        raise damaged("np_rng_state")
    (step,), (consumed,) = (counts(key, [state[key]]) for key in ("curriculum_step", "consumed_samples"))
    pending = counts("batch", state["batch"])
    if (step == 0) != (not paths) or (step == 0 and pending):
        raise damaged("curriculum_step")
    # Early releases stored whole paths.
    files = [path.rpartition("/")[2] for path in paths]
    return DeepSpeedState(step, consumed, difficulties, files, positions, pending, rng_state, writer)
