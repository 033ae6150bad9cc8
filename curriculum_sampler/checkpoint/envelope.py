"""The envelope around the parts' states: version, fingerprint and checksum. A run writes the oldest format that fits.

A format's module has `KINDS`, `encode`, `is_intact` and `decode`. Every format has the keys of `format_2.SUMMARY`.
"""

from collections.abc import Mapping
from typing import Any

from curriculum_sampler.checkpoint import format_1, format_2, format_3
from curriculum_sampler.checkpoint.integrity import damaged
from curriculum_sampler.errors import CheckpointError, show
from curriculum_sampler.stream.position import Position

FORMATS = {1: format_1, 2: format_2, 3: format_3}
FORMAT_VERSION = max(FORMATS)


def encode(position: Position) -> dict[str, Any]:
    curriculum = position.curriculum
    parts = position.encode()
    fingerprint = dict(curriculum.fingerprint)
    if curriculum.rules.is_corrected:
        return format_3.encode(fingerprint, parts)
    if curriculum.additions or parts["source"].get("own_cuts"):
        return format_2.encode(fingerprint, parts)
    return format_1.encode(fingerprint, parts)


def decode(state: Mapping[str, Any]) -> dict[str, Any]:
    """The fingerprint and each part's state, from a state that is intact."""
    check_intact(state)
    parts: dict[str, Any] = FORMATS[state["format_version"]].decode(state)
    return {"format_version": state["format_version"], "fingerprint": state["fingerprint"], **parts}


def is_ours(state: Mapping[str, Any]) -> bool:
    return "format_version" in state or "checksum" in state


def unknown_keys(state: Mapping[str, Any]) -> list[Any]:
    known = {"format_version", *FORMATS[state["format_version"]].KINDS}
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
    for key, kind in FORMATS[version].KINDS.items():
        if key not in state:
            raise damaged(f"{key} is missing")
        if state[key] is None or not isinstance(state[key], kind):
            raise damaged(f"{key} is {show(state[key])}")
    if not FORMATS[version].is_intact(state):
        raise damaged("it does not match its checksum. It was edited, or saved by a tool that rounds large integers")
