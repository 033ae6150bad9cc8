"""Sampler states in files, read without running any code from them."""

import argparse
import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from curriculum_sampler.checkpoint.deepspeed_state import parse_deepspeed_state
from curriculum_sampler.checkpoint.envelope import check_intact, is_ours
from curriculum_sampler.checkpoint.search import find_state
from curriculum_sampler.errors import CheckpointError, about_file, require, show
from curriculum_sampler.support.files import PathLike, atomic_file

CheckpointLike: TypeAlias = PathLike | Mapping[str, Any]

MAX_JSON_BYTES = 2**28

_TORCH_OPENINGS = (b"PK", b"\x80")  # a zip file, or a bare pickle

_TRAINERS_FILE = "trainer_state.json"
# In a checkpoint folder: ours under Accelerate, the Trainer's, and DeepSpeed's.
_STATE_FILES = ("curriculum_sampler_0.json", _TRAINERS_FILE, "*mp_rank_*_model_states.pt")


def write_json_state(state: Mapping[str, Any], path: Path) -> None:
    try:
        with atomic_file(path) as file:
            file.write(json.dumps(state).encode())
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {path}: {error.strerror}.", "Free some space or choose another path."
        ) from error


def read_json_state(path: Path) -> Any:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes for a state.", "Check the path.")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged or is not JSON ({error}).", "Use another checkpoint.") from None


class FoundState(NamedTuple):
    file: Path | None  # None for one that was given as a dict
    state: Mapping[str, Any]
    micro_batch_size: int | None = None  # a state does not depend on it, but the Trainer's file tells it


def read_state(checkpoint: CheckpointLike) -> FoundState:
    """Find the sampler state in a file, a checkpoint folder or a dict."""
    if isinstance(checkpoint, Mapping):
        return FoundState(None, _state_in(checkpoint, "The checkpoint"))
    try:
        file = _state_file(Path(checkpoint))
        with file.open("rb") as stream:
            is_torch = stream.read(2).startswith(_TORCH_OPENINGS)
        content = read_torch(file) if is_torch else read_json_state(file)
    except OSError as error:
        raise CheckpointError(
            f"Cannot read the checkpoint {checkpoint}: {error.strerror}.", "Check the path."
        ) from None
    state = _state_in(content, str(file))
    return FoundState(file, state, content.get("train_batch_size") if file.name == _TRAINERS_FILE else None)


def _state_in(content: object, name: str) -> Mapping[str, Any]:
    """Find the sampler state in what a checkpoint holds, and check it."""
    state = find_state(content)
    if state is None and isinstance(content, Mapping) and "format_version" in content:
        state = content  # a later format need not have today's keys; `check_intact` says that it is too new
    if state is None:
        raise CheckpointError(f"{name} holds no sampler state.", "It was saved without this loader or a curriculum.")
    try:
        if is_ours(state):
            check_intact(state)
        else:
            parse_deepspeed_state(state)
    except CheckpointError as error:
        raise about_file(name, error) from None
    return state


def _state_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    latest = path / "latest"  # DeepSpeed's pointer to the folder of its last save
    if latest.is_file():
        with latest.open(errors="replace") as file:
            tag = file.read(1000).strip()
        if "\0" in tag or not (path / tag).is_dir():
            raise CheckpointError(f"{latest} names {show(tag)}, which is not there.", "Give a tag's folder.")
        path = path / tag
    for pattern in _STATE_FILES:
        found = sorted(path.glob(pattern))
        if found:
            return found[0]
    raise CheckpointError(f"{path} holds none of {', '.join(_STATE_FILES)}.", "Give a checkpoint's folder or file.")


def _allowed_types() -> list[Any]:
    """Beyond torch's own list: NumPy's numbers and arrays, under their names in NumPy 1 and 2, and parsed flags."""
    is_numpy_1 = np.__version__.startswith("1.")
    multiarray = import_module("numpy.core.multiarray" if is_numpy_1 else "numpy._core.multiarray")
    builders = []
    for package in ("core", "_core"):
        for name in ("_reconstruct", "scalar"):
            builders.append((getattr(multiarray, name), f"numpy.{package}.multiarray.{name}"))
    number_dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefd"}
    return [*builders, np.ndarray, np.dtype, *number_dtypes, argparse.Namespace]


def read_torch(file: Path) -> Any:
    torch = require("torch", "torch", f"Reading {file}")
    try:
        with torch.serialization.safe_globals(_allowed_types()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # a damaged pickle can raise nearly anything
        refused = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if refused is None:
            raise CheckpointError(
                f"{file} is damaged, or was not written by torch.save ({type(error).__name__}).",
                "Use another checkpoint.",
            ) from None
        raise CheckpointError(
            f"{file} was refused: it holds a {refused[1]}, and loading that could run code.",
            "If you trust the file, load it yourself and save its sampler state alone with torch.save.",
        ) from None
