"""Gathering results across ranks, so that an error on one rank leaves none of the others waiting."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from curriculum_sampler.errors import CurriculumError

Result = TypeVar("Result")


class _Report(NamedTuple):
    rank: int
    result: Any = None
    cause: str | None = None  # of a failure
    remedy: str = ""


def gather_or_fail(
    work: Callable[[], Result], group: Any, kind: type[CurriculumError], failed: str
) -> dict[int, Result]:
    """The result of `work` on each rank of a torch.distributed group, by global rank.

    A rank where it fails raises its own error. The others raise a `kind`, saying that this rank has `failed`.
    """
    distributed = import_module("torch.distributed")
    rank = distributed.get_rank()
    failure: Exception | None = None
    try:
        own = _Report(rank, work())
    except CurriculumError as error:
        failure = error
        own = _Report(rank, cause=error.cause, remedy=error.remedy)
    except OSError as error:
        failure = error
        own = _Report(rank, cause=str(error), remedy="See its log.")
    reports = [own for _ in range(distributed.get_world_size(group))]
    if len(reports) > 1:
        distributed.all_gather_object(reports, own, group=group)
    if failure is not None:
        raise failure
    for report in reports:
        if report.cause is not None:
            raise kind(f"Rank {report.rank} {failed}: {report.cause}", report.remedy)
    return {report.rank: report.result for report in reports}
