"""This process's rank among others."""

import os
import sys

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


class Placement:
    """A data-parallel rank and world size: the arguments, completed from the job. Its group may start late."""

    def __init__(self, rank: int | None, world_size: int | None, job: tuple[int, int] | None = None) -> None:
        """`job` is the (rank, size) that was last seen, which holds while nothing here says otherwise."""
        self._follows_group = rank is None and world_size is None
        self._given = (0 if rank is None and world_size == 1 else rank), world_size
        self.job = (launched_placement() or job) if None in self._given else None
        self._resolved = self._resolve()

    def current(self) -> tuple[int, int]:
        if self._follows_group and (group := process_group_placement()) not in (None, self.job):
            self.job = group
            self._resolved = self._resolve()
        return self._resolved

    def _resolve(self) -> tuple[int, int]:
        (rank, size), (job_rank, job_size) = self._given, self.job or (0, 1)
        if rank is None and size is not None and job_size not in (1, size):
            raise ConfigError(f"world_size is {size}, but the job has {job_size} processes.", "Pass rank too.")
        size = whole_number("world_size", job_size if size is None else size, 1, MAX_WORLD_SIZE)
        return whole_number(f"With world_size {size}, rank", job_rank if rank is None else rank, 0, size - 1), size


def global_rank(fallback: int) -> int:
    if placement := process_group_placement():
        return placement[0]
    rank = _variable("RANK")
    return fallback if rank is None else rank
