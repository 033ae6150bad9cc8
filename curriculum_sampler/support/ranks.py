"""This process's rank among others."""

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
    """From torch.distributed, else from the launcher's variables."""
    if group := process_group():
        return group
    for rank_name, size_name in _LAUNCHERS:
        rank, size = _variable(rank_name), _variable(size_name)
        if size is None:
            continue
        if rank is None and not _variable("NODE_RANK"):  # Lightning's own launcher sets only LOCAL_RANK
            rank = 0 if size == 1 else _variable("LOCAL_RANK")
        return rank, size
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
        self._given = (0 if rank is None and world_size == 1 else rank), world_size
        self._follow((launched_job() or last_seen) if None in self._given else None)

    def current(self) -> tuple[int, int]:
        """An unknown rank is given as 0, which serves for all but a batch."""
        if None in self._given:
            job = process_group() if self._rank is not None else launched_job()
            if job not in (None, self.job):
                self._follow(job)
        return self._rank or 0, self._size

    def require_rank(self) -> None:
        if self._rank is None:
            raise unknown_rank_error(self._size)

    def _follow(self, job: Job | None) -> None:
        (rank, size), (job_rank, job_size) = self._given, job or (0, 1)
        size = whole_number("world_size", job_size if size is None else size, 1, MAX_WORLD_SIZE)
        if rank is None and job_size == size:
            rank = job_rank
        elif rank is None and job_size > 1:
            raise ConfigError(f"world_size is {size}, but the job has {job_size} processes.", "Pass rank too.")
        elif rank is None:
            rank = next((_variable(own) for own, count in _SCHEDULERS if _variable(count) == size), None)
        self._rank: int | None = (
            None if rank is None else whole_number(f"With world_size {size}, rank", rank, 0, size - 1)
        )
        self._size, self.job = size, job


def global_rank(fallback: int) -> int:
    if group := process_group():
        return group[0]
    rank = _variable("RANK")
    return fallback if rank is None else rank
