"""The ranks that work on one analysis. They exchange file names and errors; scores go through the output folder."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from curriculum_sampler.errors import AnalysisError, require
from curriculum_sampler.support.collective import Result, gather_or_fail
from curriculum_sampler.support.ranks import launched_job, unknown_rank_error

# One rank may wait for all of another's chunks, or for the final sort.
_PATIENCE = timedelta(days=7)
_calls = itertools.count()


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    group: Any = None

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result of `work`. If it fails on one rank, it fails on all."""
        if self.size == 1:
            return [work()]
        return list(gather_or_fail(work, self.group, AnalysisError, "failed").values())


@contextmanager
def join_team(is_distributed: bool) -> Iterator[Team]:
    job = launched_job() if is_distributed else None
    rank, size = job or (0, 1)
    if size == 1:
        yield Team()
        return
    if rank is None:
        raise unknown_rank_error(size)
    distributed = require("torch.distributed", "torch", "Sharing an analysis among ranks")
    if distributed.is_initialized():
        group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    else:
        try:
            store, _, _ = next(distributed.rendezvous("env://", rank, size))
        except ValueError as error:
            raise AnalysisError(
                f"This is rank {rank} of {size}, but {error}.", "Start the ranks with torchrun."
            ) from None
        # torchrun's store outlives a group, so each analysis needs keys of its own.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"curriculum_sampler/{restarts}/{next(_calls)}"
        store = distributed.PrefixStore(prefix, store)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_PATIENCE)
        group = None
    try:
        yield Team(rank, size, group)
    finally:
        distributed.destroy_process_group(group)
