"""The states that DeepSpeed's own sampler writes, recognised by shape."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from curriculum_sampler.checkpoint.integrity import check_rng_state
from curriculum_sampler.checkpoint.legacy import is_global_rng_state
from curriculum_sampler.config.values import Number, plain_number
from curriculum_sampler.errors import USE_ANOTHER, CheckpointError, show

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
    missing = [key for key in _KEYS if key not in state]
    if missing:
        raise CheckpointError(
            "This is not a sampler state, or it is damaged: it lacks our format_version and DeepSpeed's "
            f"{', '.join(missing)}. Its keys are {show(list(state))}.",
            "Give the dict that state_dict() returned.",
        )
    difficulties = _difficulties(state)
    positions = _counts(state, "data_cluster_current_position")
    files = _file_names(state)
    if len(files) != len(positions):
        raise _damaged(state, "data_cluster_current_position")
    rng_state, writer = _generator_and_writer(state)
    step = _count(state, "curriculum_step")
    consumed = _count(state, "consumed_samples")
    pending = _counts(state, "batch")
    is_consistent = bool(files) if step else not (files or pending)  # the first step makes the first file
    if not is_consistent:
        raise _damaged(state, "curriculum_step")
    return DeepSpeedState(step, consumed, difficulties, files, positions, pending, rng_state, writer)


def _damaged(state: Mapping[str, Any], key: str) -> CheckpointError:
    return CheckpointError(f"DeepSpeed's sampler state is damaged: {key} is {show(state[key])}.", USE_ANOTHER)


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and 0 <= int(value) < 2**62


def _count(state: Mapping[str, Any], key: str) -> int:
    if not _is_count(state[key]):
        raise _damaged(state, key)
    return int(state[key])


def _counts(state: Mapping[str, Any], key: str) -> list[int]:
    values = state[key]
    if not isinstance(values, list | tuple) or not all(map(_is_count, values)):
        raise _damaged(state, key)
    return [int(value) for value in values]


def _difficulties(state: Mapping[str, Any]) -> dict[str, Number]:
    try:
        return {str(name): plain_number(value) for name, value in state["current_difficulties"].items()}
    except (AttributeError, ValueError):
        raise _damaged(state, "current_difficulties") from None


def _file_names(state: Mapping[str, Any]) -> list[str]:
    paths = state["data_cluster_paths"]
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str) for path in paths):
        raise _damaged(state, "data_cluster_paths")
    return [path.split("/")[-1] for path in paths]  # early releases stored whole paths


def _generator_and_writer(state: Mapping[str, Any]) -> tuple[dict[str, Any] | None, str]:
    """Find the sampler's generator. Where it is saved, if at all, tells which DeepSpeed wrote the state."""
    if state.get("sampler_rng_state") is not None:
        return check_rng_state(state["sampler_rng_state"], "sampler_rng_state"), "DeepSpeed 0.20.2 or later"
    if is_global_rng_state(state["np_rng_state"]):
        return None, "DeepSpeed before 0.20.2 (legacy)"
    if isinstance(state["np_rng_state"], Mapping):
        return check_rng_state(state["np_rng_state"], "np_rng_state"), "a patched DeepSpeed"
    raise _damaged(state, "np_rng_state")
