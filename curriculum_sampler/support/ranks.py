"""Finds this process's rank among others."""

import os
import sys
from typing import TypeAlias

from curriculum_sampler.errors import ConfigError, whole_number

MAX_WORLD_SIZE = 2**24

# This process's rank, if that is known yet, and the number of processes.
Job: TypeAlias = tuple[int | None, int]

_LAUNCHERS = [("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")]
# A scheduler's tasks may be unrelated runs, or start ranks of their own. So they count only if world_size is as many.
_SCHEDULERS = [("SLURM_PROCID", "SLURM_NTASKS"), ("PMI_RANK", "PMI_SIZE")]


def process_group() -> tuple[int, int] | None:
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


def launched_job() -> Job | None:
    """Find the job in torch.distributed, or else in the launcher's variables."""
    group = process_group()
    if group is not None:
        return group
    for rank_name, size_name in _LAUNCHERS:
        rank = _variable(rank_name)
        size = _variable(size_name)
        if size is None:
            continue
        if rank is None and not _variable("NODE_RANK"):  # Lightning's own launcher sets only LOCAL_RANK
            rank = 0 if size == 1 else _variable("LOCAL_RANK")
        return rank, size
    return None


def _scheduled_rank(world_size: int) -> int | None:
    for rank_name, size_name in _SCHEDULERS:
        if _variable(size_name) == world_size:
            return _variable(rank_name)
    return None


def unknown_rank_error(size: int) -> ConfigError:
    return ConfigError(
        f"There are {size} ranks (by world_size or WORLD_SIZE), but nothing says which one this process is, so all "
        "would take the same samples.",
        "Pass rank, start torch.distributed first, or set RANK and WORLD_SIZE.",
    )


class Placement:
    """A data-parallel rank and world size: the arguments, completed from the job. Its group may start late."""

    def __init__(self, rank: int | None, world_size: int | None, last_seen: Job | None = None) -> None:
        self._given_rank = 0 if rank is None and world_size == 1 else rank
        self._given_size = world_size
        self._needs_job = self._given_rank is None or self._given_size is None
        job = None
        if self._needs_job:
            job = launched_job() or last_seen
        self._follow(job)

    def current(self) -> tuple[int, int]:
        """The rank and the world size. An unknown rank is given as 0, which serves for anything but making a batch."""
        if self._needs_job:
            # Once the rank is known, only a process group can overrule it.
            job = launched_job() if self._rank is None else process_group()
            if job is not None and job != self.job:
                self._follow(job)
        return self._rank or 0, self._size

    def require_rank(self) -> None:
        if self._rank is None:
            raise unknown_rank_error(self._size)

    def _follow(self, job: Job | None) -> None:
        job_rank, job_size = job or (0, 1)
        size = job_size if self._given_size is None else self._given_size
        size = whole_number("world_size", size, 1, MAX_WORLD_SIZE)
        if self._given_rank is not None:
            rank: int | None = self._given_rank
        elif job_size == size:
            rank = job_rank
        elif job_size > 1:
            raise ConfigError(f"world_size is {size}, but the job has {job_size} processes.", "Pass rank too.")
        else:
            rank = _scheduled_rank(size)
        if rank is not None:
            rank = whole_number(f"With world_size {size}, rank", rank, 0, size - 1)
        self._rank: int | None = rank
        self._size = size
        self.job = job


def global_rank(fallback: int) -> int:
    group = process_group()
    if group is not None:
        group_rank, _ = group
        return group_rank
    rank = _variable("RANK")
    return fallback if rank is None else rank
