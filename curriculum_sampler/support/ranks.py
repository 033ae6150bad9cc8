"""What surrounds this process: its rank among others, and the framework that is calling."""

import os
import sys
from types import FrameType

from curriculum_sampler.errors import ConfigError, whole_number

MAX_WORLD_SIZE = 2**24

_LAUNCHER_VARIABLES = [("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")]


def process_group_placement() -> tuple[int, int] | None:
    """(rank, world size) of torch.distributed, without importing torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.get_rank(), distributed.get_world_size()


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ConfigError(f"The environment variable {name} is {text!r}.", "Set it to a number, or unset it.") from None


def launched_placement() -> tuple[int, int] | None:
    """(rank, world size) from torch.distributed, else from the launcher's variables."""
    if placement := process_group_placement():
        return placement
    for rank_name, size_name in _LAUNCHER_VARIABLES:
        rank, size = _variable(rank_name), _variable(size_name)
        if size is None:
            continue
        if rank is None:  # Lightning's own launcher sets only LOCAL_RANK
            rank = 0 if size == 1 else _variable("LOCAL_RANK")
        if rank is None:
            raise ConfigError(
                f"{size_name} is {size}, but {rank_name} is not set.", "Set it, or pass rank and world_size."
            )
        return rank, size
    return None


def resolve_placement(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The data-parallel rank and world size: the arguments, completed from the launcher."""
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        launched_rank, launched_size = launched_placement() or (0, 1)
        if world_size is not None and launched_size not in (1, world_size):
            raise ConfigError(
                f"world_size is {world_size}, but the job has {launched_size} processes.", "Pass rank too."
            )
        rank = launched_rank if rank is None else rank
        world_size = launched_size if world_size is None else world_size
    world_size = whole_number("world_size", world_size, 1, MAX_WORLD_SIZE)
    return whole_number(f"With world_size {world_size}, rank", rank, 0, world_size - 1), world_size


def global_rank(fallback: int) -> int:
    if placement := process_group_placement():
        return placement[0]
    rank = _variable("RANK")
    return fallback if rank is None else rank


def called_from(module: str, within: int = 8) -> bool:
    """Whether code of `module` is among the nearest callers.

    Only for frameworks that offer no hook, where not knowing would mean wrong batches.
    """
    frame: FrameType | None = sys._getframe(1)
    for _ in range(within):
        if frame is None:
            break
        if str(frame.f_globals.get("__name__")).startswith(module):
            return True
        frame = frame.f_back
    return False
