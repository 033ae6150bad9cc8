"""Gathering results across ranks, so that an error on one rank leaves none of the others waiting."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from curriculum_sampler.errors import CurriculumError

Result = TypeVar("Result")


def gather_or_fail(
    work: Callable[[], Result], group: Any, kind: type[CurriculumError], failed: str
) -> dict[int, Result]:
    """The result of `work` on each rank of a torch.distributed group, by global rank.

    A rank where it fails raises its own error. The others raise a `kind`, saying that this rank has `failed`.
    """
    distributed = import_module("torch.distributed")
    result, failure, wording = None, None, None
    try:
        result = work()
    except (CurriculumError, OSError) as error:
        failure = error
        wording = (error.cause, error.remedy) if isinstance(error, CurriculumError) else (str(error), "See its log.")
    own = distributed.get_rank(), result, wording
    reports: list[Any] = [own] * distributed.get_world_size(group)
    if len(reports) > 1:
        distributed.all_gather_object(reports, own, group=group)
    if failure is not None:
        raise failure
    for rank, _, wording in reports:
        if wording is not None:
            raise kind(f"Rank {rank} {failed}: {wording[0]}", wording[1])
    return {rank: result for rank, result, _ in reports}
