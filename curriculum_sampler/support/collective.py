"""Gathering results across ranks, so that an error on one rank leaves none of the others waiting."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from curriculum_sampler.errors import CurriculumError

Result = TypeVar("Result")


def gather_or_fail(
    work: Callable[[], Result], group: Any, error_of_other: Callable[[int, str], CurriculumError]
) -> dict[int, Result]:
    """The result of `work` on each rank of a torch.distributed group, by global rank.

    A rank where it fails raises its own error, and the others raise `error_of_other(rank, message)`.
    """
    distributed = import_module("torch.distributed")
    result, failure = None, None
    try:
        result = work()
    except (CurriculumError, OSError) as error:
        failure = error
    own = distributed.get_rank(), result, None if failure is None else str(failure)
    reports: list[Any] = [own] * distributed.get_world_size(group)
    if len(reports) > 1:
        distributed.all_gather_object(reports, own, group=group)
    if failure is not None:
        raise failure
    for rank, _, message in reports:
        if message is not None:
            raise error_of_other(rank, message)
    return {rank: result for rank, result, _ in reports}
